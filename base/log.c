#include "base/log.h"

#include <stdio.h>

#include "base/text.h"

G_GNUC_PRINTF(2, 0)
static void log_line(const char *level, const char *format, va_list args)
{
    g_autofree char *raw = g_strdup_vprintf(format, args);
    g_autofree char *line = text_printable(raw);

    fflush(stdout);
    fprintf(stderr, "%s: %s\n", level, line);
}

void log_error(const char *format, ...)
{
    va_list args;

    va_start(args, format);
    log_line("error", format, args);
    va_end(args);
}

void log_warning(const char *format, ...)
{
    va_list args;

    va_start(args, format);
    log_line("warning", format, args);
    va_end(args);
}

bool log_debugging(void)
{
    return str_equal(g_getenv("GPUPROV_LOG"), "debug");
}

void log_debug(const char *format, ...)
{
    va_list args;

    if (!log_debugging())
        return;
    va_start(args, format);
    log_line("debug", format, args);
    va_end(args);
}
