/*
 * numbers.c - counts, sizes, durations, bandwidths and money.
 *
 * Arithmetic is in integers, so nothing is rounded but a fraction of the smallest unit, and that
 * upward. A comma is never part of a number: it means a thousand to some and a fraction to others.
 */
#include <string.h>

#include "base/text.h"
#include "spec/type.h"

#define MILLION 1000000
/* Far past any real value, and low enough that callers can add and multiply a little. */
#define QUANTITY_MAX (INT64_MAX / 1024)

struct number {
    int64_t whole, millionths;
};

struct unit {
    int64_t scale;
    const char *names[6]; /* the first is the canonical one */
};

static const struct unit size_units[] = {
    { GIB(1024), { "TB", "TiB", "Ti", "T" } },
    { GIB(1), { "GB", "GiB", "Gi", "G", "" } },
    { MIB(1), { "MB", "MiB", "Mi", "M" } },
    { 1024, { "KB", "KiB", "Ki", "K" } },
    { 1, { "B" } },
    { 0 },
};

static const struct unit duration_units[] = {
    { DAYS(7), { "w", "week", "weeks" } },
    { DAYS(1), { "d", "day", "days" } },
    { HOURS(1), { "h", "hr", "hrs", "hour", "hours" } },
    { MINUTES(1), { "m", "min", "mins", "minute", "minutes" } },
    { SECONDS(1), { "s", "sec", "secs", "second", "seconds" } },
    { 1, { "ms" } },
    { 0 },
};

/* Each of these reads from the start of the text, and moves past what it read. */

static bool take_number(const char **text, struct number *number)
{
    const char *at = *text;
    int64_t place = MILLION;

    *number = (struct number){ 0 };
    for (; g_ascii_isdigit(*at) && number->whole <= QUANTITY_MAX; at++)
        number->whole = number->whole * 10 + (*at - '0');
    if (at[0] == '.' && g_ascii_isdigit(at[1])) {
        for (at++; g_ascii_isdigit(*at) && place > 1; at++) {
            place /= 10;
            number->millionths += place * (*at - '0');
        }
    }
    if (at == *text || g_ascii_isdigit(*at))
        return false;
    *text = at + strspn(at, " ");
    return true;
}

static bool number_scale(struct number number, int64_t scale, int64_t *quantity)
{
    if (number.whole >= QUANTITY_MAX / scale)
        return false;
    *quantity = number.whole * scale + (number.millionths * scale + MILLION - 1) / MILLION;
    return *quantity < QUANTITY_MAX / 2;
}

static bool take_quantity(const char **text, const struct unit *units, int64_t *quantity)
{
    struct number number;
    g_autofree char *name = NULL;

    if (!take_number(text, &number))
        return false;
    name = g_strndup(*text, strspn(*text, G_CSET_a_2_z G_CSET_A_2_Z));
    *text += strlen(name);
    *text += strspn(*text, " ");
    for (; units->scale; units++)
        if (word_index(name, units->names) >= 0)
            return number_scale(number, units->scale, quantity);
    return false;
}

static bool store_within(const struct field *field, int64_t number, void *member)
{
    if (number < field->min || (field->max && number > field->max))
        return false;
    *(int64_t *)member = number;
    return true;
}

bool count_parse_text(const char *text, int64_t min, int64_t max, int64_t *count)
{
    return g_ascii_isdigit(text[0]) && (text[0] != '0' || !text[1]) &&
           g_ascii_string_to_signed(text, 10, min, max, count, NULL);
}

static bool count_parse(const struct field *field, const char *text, void *member,
                        struct error *err)
{
    int64_t count = 0;

    if (text[0] == '0' && g_ascii_isdigit(text[1]))
        return error_set(err, ERR_INVALID,
                         "a leading zero is octal to some programs; leave it out");
    return count_parse_text(text, 0, QUANTITY_MAX, &count) && store_within(field, count, member);
}

static json_object *count_write(const struct field *field, const void *member)
{
    return json_object_new_int64(*(const int64_t *)member);
}

const struct type type_count = {
    .name = "number",
    .expected = "a whole number in plain digits",
    .parse = count_parse,
    .write = count_write,
};

static bool size_parse(const struct field *field, const char *text, void *member, struct error *err)
{
    static const char *const minimum_signs[] = { "", "+", "..", NULL };
    int64_t bytes = 0;

    return take_quantity(&text, size_units, &bytes) && word_index(text, minimum_signs) >= 0 &&
           store_within(field, bytes, member);
}

static json_object *size_write(const struct field *field, const void *member)
{
    int64_t bytes = *(const int64_t *)member;
    const struct unit *unit = size_units;

    while (unit->scale > 1 && (bytes == 0 || bytes % unit->scale != 0))
        unit++;
    return string_take(
        g_strdup_printf("%" G_GINT64_FORMAT "%s", bytes / unit->scale, unit->names[0]));
}

const struct type type_size = {
    .name = "size",
    .expected = "a size such as 200GB or 1.5TB",
    .json_schema = SCHEMA_EITHER(SCHEMA_NUMBER, SCHEMA_TEXT("^[0-9.]+ *[A-Za-z]* *([+]|[.][.])?$")),
    .parse = size_parse,
    .write = size_write,
};

#define DURATION_EXPECTED "a duration such as 90s, 1h30m or 3d, or off"

bool spec_read_duration(const char *text, int64_t *duration_ms, struct error *err)
{
    static const char *const off[] = { "off", "never", "false", "0", NULL };
    const char *at = text;
    struct number number;
    int64_t total = 0, part = 0;

    if (word_index(text, off) >= 0) {
        *duration_ms = 0;
        return true;
    }
    if (take_number(&at, &number) && !*at)
        return error_set(err, ERR_INVALID,
                         "a duration needs a unit: %sm for minutes, or %ss for seconds", text,
                         text);
    do {
        if (!take_quantity(&text, duration_units, &part) || (total += part) >= QUANTITY_MAX / 2)
            return error_set(err, ERR_INVALID, "expected " DURATION_EXPECTED);
    } while (*text);
    *duration_ms = total;
    return true;
}

static bool duration_parse(const struct field *field, const char *text, void *member,
                           struct error *err)
{
    int64_t duration_ms = 0;

    return spec_read_duration(text, &duration_ms, err) && store_within(field, duration_ms, member);
}

static json_object *duration_write(const struct field *field, const void *member)
{
    int64_t duration_ms = *(const int64_t *)member;

    return string_take(duration_ms ? text_duration(duration_ms) : g_strdup("off"));
}

const struct type type_duration = {
    .name = "duration",
    .expected = DURATION_EXPECTED,
    /* To YAML 1.1, off is false. */
    .json_schema = SCHEMA_EITHER("{\"enum\": [false, 0]}",
                                 SCHEMA_TEXT("^([0-9.]+ *[A-Za-z]+ *)+$|^[A-Za-z]+$|^0$")),
    .parse = duration_parse,
    .write = duration_write,
};

static const struct unit rate_prefixes[] = {
    { 1000LL * 1000 * MILLION, { "T" } },
    { 1000LL * MILLION, { "G" } },
    { MILLION, { "M" } },
    { GIB(1), { "Gi" } },
    { MIB(1), { "Mi" } },
    { 1000, { "k" } },
    { 1024, { "Ki" } },
    { 1, { "" } },
    { 0 },
};

/* The bits in a rate's unit, or 0. Its b may say which only where the prefix shows a care for case.
 */
static int rate_unit_bits(const char *unit, bool cased)
{
    static const char *const bits[] = { "bit", "bits", "bit/s", "bits/s", NULL };
    static const char *const bytes[] = { "byte/s", "bytes/s", NULL };

    if (word_index(unit, bits) >= 0 || str_equal(unit, "bps") || (cased && str_equal(unit, "b/s")))
        return 1;
    return word_index(unit, bytes) >= 0 || str_equal(unit, "B/s") ? 8 : 0;
}

static bool bandwidth_parse(const struct field *field, const char *text, void *member,
                            struct error *err)
{
    struct number number;
    int64_t rate = 0;

    if (!take_number(&text, &number))
        return false;
    for (const struct unit *prefix = rate_prefixes; prefix->scale; prefix++) {
        const char *name = prefix->names[0];
        int bits = g_ascii_strncasecmp(text, name, strlen(name)) == 0
                       ? rate_unit_bits(text + strlen(name), g_str_has_prefix(text, name))
                       : 0;

        if (bits)
            return number_scale(number, prefix->scale, &rate) && rate > 0 &&
                   rate < QUANTITY_MAX / 16 && store_within(field, (rate * bits + 7) / 8, member);
    }
    return error_set(err, ERR_INVALID,
                     "say whether this is bits or bytes a second, as in 10Gbit or 1.25GB/s");
}

static json_object *bandwidth_write(const struct field *field, const void *member)
{
    int64_t bits = *(const int64_t *)member * 8;
    const struct unit *prefix = rate_prefixes;

    while (prefix->scale > 1 && (bits == 0 || bits % prefix->scale != 0))
        prefix++;
    return string_take(
        g_strdup_printf("%" G_GINT64_FORMAT "%sbit", bits / prefix->scale, prefix->names[0]));
}

const struct type type_bandwidth = {
    .name = "bandwidth",
    .expected = "a rate such as 10Gbit, 100Mbps or 1.25GB/s",
    .json_schema = SCHEMA_TEXT("^[0-9.]+ *[A-Za-z]+(/[Ss])?$"),
    .parse = bandwidth_parse,
    .write = bandwidth_write,
};

static bool money_parse(const struct field *field, const char *text, void *member,
                        struct error *err)
{
    struct number number;
    int64_t microusd = 0;

    text += *text == '$';
    return take_number(&text, &number) && !*text && number_scale(number, MILLION, &microusd) &&
           store_within(field, microusd, member);
}

static json_object *money_write(const struct field *field, const void *member)
{
    int64_t microusd = *(const int64_t *)member;
    char *text = g_strdup_printf("$%" G_GINT64_FORMAT ".%06d", microusd / MILLION,
                                 (int)(microusd % MILLION));

    for (char *last = text + strlen(text) - 1; *last == '0' && last[-2] != '.'; last--)
        *last = '\0';
    return string_take(text);
}

const struct type type_money = {
    .name = "dollars",
    .expected = "US dollars such as 400 or $3.50",
    .json_schema = SCHEMA_EITHER(SCHEMA_NUMBER, SCHEMA_TEXT("^[$]{0,2}[0-9.]+$")),
    .parse = money_parse,
    .write = money_write,
};
