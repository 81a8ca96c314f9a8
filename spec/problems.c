/*
 * problems.c - what is wrong with a spec, in a compiler's words.
 *
 * A problem that aliases repeat is kept once, and only the first PROBLEMS_MAX are kept at all.
 */
#include "base/text.h"
#include "spec/source.h"

#define PROBLEMS_MAX 100

struct problem {
    struct place place;
    char *text;
};

static void problem_free(void *pointer)
{
    struct problem *problem = pointer;

    g_free(problem->text);
    g_free(problem);
}

static int place_compare(const struct place *a, const struct place *b)
{
    guint first = a->source ? a->source->order : G_MAXUINT;
    guint second = b->source ? b->source->order : G_MAXUINT;

    if (first != second)
        return first < second ? -1 : 1;
    return (a->offset > b->offset) - (a->offset < b->offset);
}

static int problem_compare(const void *a, const void *b)
{
    return place_compare(&(*(struct problem *const *)a)->place,
                         &(*(struct problem *const *)b)->place);
}

void problems_add(struct problems *problems, const struct place *place, const char *format, ...)
{
    g_autofree char *text = NULL;
    struct problem *problem;
    va_list args;

    problems->count++;
    if (problems->more)
        return;
    va_start(args, format);
    text = g_strdup_vprintf(format, args);
    va_end(args);
    EACH(struct problem, known, problems->kept)
        if (place_compare(&known->place, place) == 0 && str_equal(known->text, text))
            return;
    problems->more = array_length(problems->kept) == PROBLEMS_MAX;
    if (problems->more)
        return;
    if (!problems->kept)
        problems->kept = g_ptr_array_new_with_free_func(problem_free);
    problem = g_new(struct problem, 1);
    *problem = (struct problem){ *place, g_steal_pointer(&text) };
    g_ptr_array_add(problems->kept, problem);
}

const char *problems_first(const struct problems *problems)
{
    const struct problem *problem = array_at(problems->kept, 0);

    return problem ? problem->text : NULL;
}

static void problem_print(const struct problem *problem, GString *out)
{
    const struct place *place = &problem->place;
    g_autoptr(GString) line = g_string_new(place->source ? place->source->path : NULL);
    g_autofree char *printable = NULL;

    if (place->line)
        g_string_append_printf(line, ":%u:%u", place->line, place->column);
    g_string_append_printf(line, "%serror: %s", place->source ? ": " : "", problem->text);
    printable = text_printable(g_strdelimit(line->str, "\n", ' '));
    g_string_append_printf(out, "%s\n", printable);
    if (place->line)
        source_quote(place, out);
}

char *problems_report(const struct problems *problems)
{
    g_autoptr(GPtrArray) sorted = NULL;
    GString *out;

    if (!problems->kept)
        return NULL;
    out = g_string_new(NULL);
    sorted = g_ptr_array_copy(problems->kept, NULL, NULL);
    g_ptr_array_set_free_func(sorted, NULL);
    g_ptr_array_sort(sorted, problem_compare);
    EACH(struct problem, problem, sorted)
        problem_print(problem, out);
    if (problems->more)
        g_string_append_printf(out, "error: there are more problems than these %d\n", PROBLEMS_MAX);
    return g_string_free(out, false);
}

void problems_done(struct problems *problems)
{
    g_clear_pointer(&problems->kept, g_ptr_array_unref);
}
