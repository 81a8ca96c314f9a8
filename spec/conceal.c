/*
 * conceal.c - keep secrets out of the lines that a report quotes.
 *
 * A line is quoted for one value and shows its neighbours, and a broken file may never reach a
 * schema. So secrets are told by their keys as well, and when in doubt more is hidden.
 */
#include <string.h>

#include "spec/document.h"

#define CREDENTIAL "secret|token|passw|passphrase|credential|(access|api|private)[-_]?key"
#define GUARD "env|envs|environment|secrets"
#define NAME_CHARACTERS G_CSET_a_2_z G_CSET_A_2_Z G_CSET_DIGITS "_- \t\"'"

enum pattern {
    PATTERN_CREDENTIAL,
    PATTERN_GUARD,
    PATTERN_SECRET_FOLLOWS,
    PATTERN_COUNT,
};

/* The offset after the first match, or 0. */
static guint pattern_end(enum pattern which, const char *text, gssize length)
{
    static const char *const patterns[PATTERN_COUNT] = {
        [PATTERN_CREDENTIAL] = CREDENTIAL,
        [PATTERN_GUARD] = "^(" GUARD ")$",
        [PATTERN_SECRET_FOLLOWS] = "(\\b(" GUARD ")|(" CREDENTIAL ")[\\w-]{0,40}+)[\"']? ?[:=] ?"
                                   "|://(?=[^/\\s]{1,256}@)",
    };
    static GRegex *compiled[PATTERN_COUNT];
    g_autoptr(GMatchInfo) match = NULL;
    int end = 0;

    if (!compiled[which])
        compiled[which] = g_regex_new(patterns[which],
                                      G_REGEX_RAW | G_REGEX_CASELESS | G_REGEX_OPTIMIZE, 0, NULL);
    if (g_regex_match_full(compiled[which], text, length, 0, 0, &match, NULL))
        g_match_info_fetch_pos(match, 0, NULL, &end);
    return end;
}

bool key_names_credential(const char *key)
{
    return pattern_end(PATTERN_CREDENTIAL, key, -1) > 0;
}

bool key_guards_secrets(const char *key)
{
    return pattern_end(PATTERN_GUARD, key, -1) > 0;
}

/* Where a secret may begin in a span, as after TOKEN=, or else the span's end. */
static guint secret_start(const struct source *source, guint from, guint to)
{
    const char *text = source->text->str + from;
    guint end = 0;

    /* A million plain values are passed over far faster than the pattern could. */
    if (memchr(text, ':', to - from) || memchr(text, '=', to - from))
        end = pattern_end(PATTERN_SECRET_FOLLOWS, text, to - from);
    return end ? from + end : to;
}

static void conceal(struct value *value, bool secret);

static void conceal_pair(struct value *key, struct value *value, bool secret)
{
    const char *name = key->text ? key->text : "";
    bool credential = value && !value->items && key_names_credential(name);

    /* Such a key is a value, or a part of one, that lost its quotes or its colon. */
    conceal(key, secret && (!value || value->missing || !key->text || strchr(name, '=')));
    if (value)
        conceal(value, secret || credential || key_guards_secrets(name));
}

static void conceal(struct value *value, bool secret)
{
    struct source *source = value->place.source;
    guint from = value->place.offset;
    bool *visited;

    secret |= value->secret;
    visited = secret ? &value->hidden : &value->checked;
    if (*visited)
        return;
    *visited = true;
    if (!value->items) {
        source_hide(source, secret ? from : secret_start(source, from, value->end), value->end);
    } else if (value->kind == VALUE_MAP) {
        for (guint i = 0; i < value->items->len; i += 2)
            conceal_pair(value->items->pdata[i], array_at(value->items, i + 1), secret);
    } else {
        EACH(struct value, item, value->items)
            conceal(item, secret || value->kind == VALUE_BROKEN);
    }
}

void conceal_value(struct value *value)
{
    conceal(value, false);
}

/* By indentation alone, since a quote left open above makes the parser's view of it worthless. */
static bool line_is_guarded(const struct source *source, guint line)
{
    const char *text = source->text->str;
    size_t depth = strspn(text + line, " ");

    while (line > 0 && depth > 0) {
        guint end = line - 1;
        size_t indent;

        line = source_line_start(source, end);
        indent = strspn(text + line, " ");
        if (indent >= depth || line + indent == end || text[line + indent] == '#')
            continue;
        if (pattern_end(PATTERN_SECRET_FOLLOWS, text + line, end - line))
            return true;
        depth = indent;
    }
    return false;
}

void conceal_unparsed(struct source *source, guint from, guint to, bool guarded)
{
    const char *text = source->text->str;
    guint last = source_line_start(source, to);

    if (line_is_guarded(source, last))
        from = guarded ? MIN(from, last) : last;
    else if (!guarded)
        from = MAX(from, secret_start(source, source_line_start(source, from), to));
    while (from < to) {
        guint end = source_line_end(source, from);
        guint name = from + strspn(text + from, NAME_CHARACTERS);
        bool keyed = from == source_line_start(source, from) && text[name] == ':';

        source_hide(source, keyed ? name + 1 + (text[name + 1] == ' ') : from, end);
        from = end + 1;
    }
}
