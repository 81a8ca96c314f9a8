/*
 * syntax.c - why a file is not YAML, in terms of what its author did.
 */
#include <string.h>

#include "spec/document.h"

#define TAB_ADVICE "a tab cannot indent YAML; use spaces"

static const struct advice {
    const char *problem; /* the start of libyaml's words */
    const char *text;
    bool at_context; /* the fault is where the construct began, not where libyaml gave up */
} advices[] = {
    { "found a tab character", TAB_ADVICE },
    { "found character that cannot start", "a value that starts with this character needs quotes" },
    { "mapping values are not allowed",
      "unexpected colon; check the indentation and the colon of the line above, quote a value "
      "that holds \": \", and write GPUs without a space, as in H100:8" },
    { "could not find expected ':'", "expected \"key: value\", with a space after the colon",
      true },
    { "found unexpected end of stream", "this quote is never closed", true },
    { "found unexpected document indicator", "this quote is never closed", true },
    { "found unknown escape character",
      "unknown escape; between single quotes a backslash is plain text" },
    { "did not find expected key",
      "expected a key; check the indentation, and that a quoted value ends at its quote" },
    { "did not find expected '-'", "expected a list item; check the indentation" },
    { "did not find expected alphabetic", "a value that starts with * or & needs quotes", true },
    { "block sequence entries are not allowed",
      "a list starts on a line of its own; quote a value that starts with -" },
};

static const struct lookalike {
    const char *name;
    bool anywhere; /* the others mislead only at the start of a value */
    const char *characters[6];
} lookalikes[] = {
    { "a non-breaking space", true, { "\u00a0", "\u2007", "\u202f" } },
    { "an invisible character", true, { "\u200b", "\u2060", "\ufeff" } },
    { "a full-width space or colon", false, { "\u3000", "\uff1a" } },
    { "a smart quote", false, { "\u201c", "\u201d", "\u201e", "\u2018", "\u2019" } },
    { "a typographic dash", false, { "\u2013", "\u2014" } },
};

static const char *lookalike_find(const char *text, bool anywhere)
{
    if (g_str_is_ascii(text))
        return NULL;
    for (size_t i = 0; i < G_N_ELEMENTS(lookalikes); i++) {
        for (const char *const *c = lookalikes[i].characters; *c; c++) {
            const char *found = strstr(text, *c);

            if (found && (found == text || anywhere || lookalikes[i].anywhere))
                return lookalikes[i].name;
        }
    }
    return NULL;
}

const char *syntax_lookalike(const char *text)
{
    return lookalike_find(text, false);
}

static bool note_lookalike(const struct place *place, GString *text)
{
    guint start = source_line_start(place->source, place->offset);
    g_autofree char *line =
        g_strndup(place->source->text->str + start, source_line_end(place->source, start) - start);
    const char *name = lookalike_find(line, true);

    if (name)
        g_string_append_printf(text, " (line %u has %s)", place->line, name);
    return name != NULL;
}

static const struct advice *advice_find(const char *problem)
{
    for (size_t i = 0; i < G_N_ELEMENTS(advices); i++)
        if (g_str_has_prefix(problem, advices[i].problem))
            return &advices[i];
    return NULL;
}

void syntax_report(const yaml_parser_t *parser, const struct place *at, const struct place *context,
                   const struct place *parsed, struct problems *problems)
{
    const char *problem = parser->problem ? parser->problem : "out of memory";
    const char *here = at->source->text->str + at->offset;
    const struct advice *advice = advice_find(problem);
    const struct place *place = advice && advice->at_context ? context : at;
    g_autoptr(GString) text = g_string_new(NULL);

    if (*here == '\t' && place == at) {
        g_string_append(text, TAB_ADVICE);
    } else if (*here == '{' && at->offset > 0 && here[-1] == '$') {
        g_string_append(text, "inside [...] or {...}, a value with ${NAME} needs quotes");
    } else if (advice) {
        g_string_append(text, advice->text);
    } else if (g_str_has_prefix(problem, "did not find expected ','")) {
        g_string_printf(text, "expected a comma, or the end of the bracket opened on line %u",
                        context->line);
        place = *here ? at : context;
    } else {
        g_string_printf(text, *here ? "not valid YAML: %s" : "the file ends too soon: %s", problem);
    }
    if (!note_lookalike(place, text) && parsed->source)
        note_lookalike(parsed, text);
    problems_add(problems, place, "%s", text->str);
}
