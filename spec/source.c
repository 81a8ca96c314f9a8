/*
 * source.c - bytes to text, and text to the lines that a report quotes.
 *
 * Every offset is into the decoded text, which is UTF-8 without a byte-order mark.
 */
#include "spec/source.h"

#include <string.h>

#include "base/json.h"

#define QUOTE_BYTES 70 /* on each side of the caret */

struct source *source_new(const char *path, GString *text, guint order)
{
    struct source *source = g_new0(struct source, 1);
    g_autofree char *folder = g_path_get_dirname(path);

    source->path = g_strdup(path);
    source->directory = g_canonicalize_filename(folder, NULL);
    source->text = text;
    source->order = order;
    return source;
}

void source_free(void *pointer)
{
    struct source *source = pointer;

    g_free(source->path);
    g_free(source->directory);
    g_string_free(source->text, true);
    g_free(source);
}

static bool is_break(char c)
{
    return c == '\n' || c == '\r';
}

static bool is_continuation(char c)
{
    return (c & 0xc0) == 0x80;
}

guint source_line_start(const struct source *source, guint offset)
{
    while (offset > 0 && !is_break(source->text->str[offset - 1]))
        offset--;
    return offset;
}

guint source_line_end(const struct source *source, guint offset)
{
    return offset + strcspn(source->text->str + offset, "\r\n");
}

static struct place source_place(struct source *source, guint offset)
{
    struct place place = { source, offset, 1, 1 };
    const char *text = source->text->str;

    for (guint i = 0; i < offset; i++) {
        if (text[i] == '\n' || (text[i] == '\r' && text[i + 1] != '\n')) {
            place.line++;
            place.column = 1;
        } else if (!is_continuation(text[i])) {
            place.column++;
        }
    }
    return place;
}

static void source_replace(struct source *source, const char *text, gsize length)
{
    g_string_append_len(g_string_truncate(source->text, 0), text, (gssize)length);
}

/* libyaml reads UTF-16 too, but a report has to quote it. */
static bool decode_utf16(struct source *source, struct problems *problems)
{
    const GString *text = source->text;
    gsize used = 0, length = 0;
    g_autofree char *utf8 = NULL;

    if (!g_str_has_prefix(text->str, "\xff\xfe") && !g_str_has_prefix(text->str, "\xfe\xff"))
        return true;
    utf8 = g_convert(text->str, (gssize)text->len, "UTF-8", "UTF-16", &used, &length, NULL);
    if (!utf8 || used != text->len) {
        problems_add(problems, &(struct place){ source },
                     "the file begins as UTF-16, but is damaged or cut short at byte %zu", used);
        g_string_truncate(source->text, 0);
        return false;
    }
    source_replace(source, utf8, length);
    return true;
}

static bool yaml_allows(gunichar c)
{
    if (!g_unichar_validate(c) || c == 0xfffe || c == 0xffff)
        return false;
    return !g_unichar_iscntrl(c) || c == '\t' || c == '\n' || c == '\r';
}

static void report_character(struct source *source, guint offset, gunichar c,
                             struct problems *problems)
{
    struct place place = source_place(source, offset);
    unsigned char byte = source->text->str[offset];

    if (byte == 0)
        problems_add(problems, &place,
                     "a NUL byte: the file is binary, damaged, or UTF-16 without a byte-order "
                     "mark; save it as UTF-8");
    else if (!g_unichar_validate(c))
        problems_add(problems, &place,
                     "byte 0x%02X is not UTF-8: the file may be Latin-1 or Windows-1252; save it "
                     "as UTF-8",
                     byte);
    else
        problems_add(problems, &place, "the control character U+%04X is not allowed; remove it", c);
}

static bool decode_characters(struct source *source, struct problems *problems)
{
    char *text = source->text->str;
    bool good = true;

    for (guint i = 0; i < source->text->len; i += g_utf8_skip[(unsigned char)text[i]]) {
        gunichar c = g_utf8_get_char_validated(text + i, -1);

        if (yaml_allows(c))
            continue;
        if (good)
            report_character(source, i, c, problems);
        good = false;
        text[i] = '?';
    }
    return good;
}

static gboolean join_surrogates(const GMatchInfo *match, GString *out, void *unused)
{
    g_autofree char *escape = g_match_info_fetch(match, 0);
    gunichar2 pair[2];
    g_autofree gunichar *joined = NULL;

    if (escape[1] != 'u') {
        g_string_append(out, escape);
        return false;
    }
    pair[0] = g_ascii_strtoull(escape + 2, NULL, 16);
    pair[1] = g_ascii_strtoull(escape + 8, NULL, 16);
    joined = g_utf16_to_ucs4(pair, 2, NULL, NULL, NULL);
    g_string_append_printf(out, "\\U%08X", joined[0]);
    return false;
}

/* JSON escapes a character past U+FFFF as a surrogate pair, which YAML does not have. */
static void decode_json_escapes(struct source *source)
{
    const GString *text = source->text;
    struct error err = { 0 };
    g_autoptr(json_object) json = NULL;
    g_autoptr(GRegex) escapes = NULL;
    g_autofree char *joined = NULL;

    if (strstr(text->str, "\\ud") || strstr(text->str, "\\uD"))
        json = json_parse(text->str, -1, &err);
    if (!json)
        return;
    escapes = g_regex_new("\\\\\\\\|\\\\u[dD][89abAB]..\\\\u[dD][c-fC-F]..", G_REGEX_RAW, 0, NULL);
    joined = g_regex_replace_eval(escapes, text->str, (gssize)text->len, 0, 0, join_surrogates,
                                  NULL, NULL);
    source_replace(source, joined, strlen(joined));
}

bool source_decode(struct source *source, struct problems *problems)
{
    if (!decode_utf16(source, problems))
        return false;
    if (g_str_has_prefix(source->text->str, "\xef\xbb\xbf"))
        g_string_erase(source->text, 0, 3);
    if (!decode_characters(source, problems))
        return false;
    decode_json_escapes(source);
    return true;
}

void source_hide(struct source *source, guint from, guint to)
{
    for (guint i = from; i < to; i++)
        if (!is_break(source->text->str[i]))
            source->text->str[i] = SOURCE_HIDDEN;
}

/* Appends one character as it is shown, and returns how many columns it takes. */
static guint quote_character(const char *at, bool first, GString *out)
{
    gunichar c = g_utf8_get_char_validated(at, -1);

    if (c == SOURCE_HIDDEN) {
        const char *word = first || at[-1] != SOURCE_HIDDEN ? "(hidden)" : "";

        g_string_append(out, word);
        return strlen(word);
    }
    if (c == '\t')
        c = ' ';
    if (!g_unichar_validate(c) || !g_unichar_isprint(c))
        c = '?';
    g_string_append_unichar(out, c);
    return g_unichar_iszerowidth(c) ? 0 : 1 + g_unichar_iswide(c);
}

void source_quote(const struct place *place, GString *out)
{
    const char *text = place->source->text->str;
    guint from = place->offset, at, caret = 0;

    while (from > 0 && !is_break(text[from - 1]) && place->offset - from < QUOTE_BYTES)
        from--;
    g_string_append_printf(out, "%5u | ", place->line);
    if (from > 0 && !is_break(text[from - 1])) {
        g_string_append(out, "...");
        caret = 3;
    }
    for (at = from; text[at] && !is_break(text[at]) && at < place->offset + QUOTE_BYTES; at++) {
        guint width = is_continuation(text[at]) ? 0 : quote_character(text + at, at == from, out);

        caret += at < place->offset ? width : 0;
    }
    g_string_append_printf(out, "%s\n%*s | %*s^\n", text[at] && !is_break(text[at]) ? "..." : "",
                           MAX(5, g_snprintf(NULL, 0, "%u", place->line)), "", (int)caret, "");
}
