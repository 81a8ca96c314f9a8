#include "base/text.h"

#include <time.h>

char *text_printable(const char *text)
{
    GString *out = g_string_new(NULL);

    while (*text) {
        gunichar c = g_utf8_get_char_validated(text, -1);

        if (g_unichar_validate(c) && (!g_unichar_iscntrl(c) || c == '\n' || c == '\t')) {
            g_string_append_unichar(out, c);
            text = g_utf8_next_char(text);
        } else {
            g_string_append_printf(out, "\\x%02x", (unsigned char)*text++);
        }
    }
    return g_string_free(out, false);
}

char *text_duration(int64_t duration_ms)
{
    static const struct {
        const char *name;
        int64_t ms;
    } units[] = {
        { "d", DAYS(1) }, { "h", HOURS(1) }, { "m", MINUTES(1) }, { "s", SECONDS(1) }, { "ms", 1 },
    };
    GString *out = g_string_new(duration_ms > 0 ? NULL : "0s");

    for (size_t i = 0; i < G_N_ELEMENTS(units); i++) {
        if (duration_ms < units[i].ms)
            continue;
        g_string_append_printf(out, "%" G_GINT64_FORMAT "%s", duration_ms / units[i].ms,
                               units[i].name);
        duration_ms %= units[i].ms;
    }
    return g_string_free(out, false);
}

char *text_time(int64_t time_ms)
{
    time_t seconds = time_ms / 1000;
    struct tm parts = { 0 };
    char text[64];

    gmtime_r(&seconds, &parts);
    strftime(text, sizeof text, "%Y-%m-%dT%H:%M:%SZ", &parts);
    return g_strdup(text);
}

char *text_money(int64_t microusd)
{
    return g_strdup_printf("%s$%.2f", microusd < 0 ? "-" : "", (double)ABS(microusd) / 1e6);
}

char *text_rate(int64_t bytes_per_second)
{
    static const char *const prefixes[] = { "", "k", "M", "G", "T" };
    double rate = (double)bytes_per_second * 8;
    size_t prefix = 0;

    for (; rate >= 999.5 && prefix + 1 < G_N_ELEMENTS(prefixes); prefix++)
        rate /= 1000;
    return g_strdup_printf("%.*g%sbit/s", rate < 999.5 ? 3 : 12, rate, prefixes[prefix]);
}
