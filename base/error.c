#include "base/error.h"

#include <errno.h>
#include <string.h>

static const char *const kind_names[ERR_KIND_COUNT] = {
    [ERR_NONE] = "none",
    [ERR_FAILED] = "failed",
    [ERR_INVALID] = "invalid",
    [ERR_CREDENTIALS] = "credentials",
    [ERR_UNREACHABLE] = "unreachable",
    [ERR_TRANSIENT] = "transient",
    [ERR_THROTTLED] = "throttled",
    [ERR_OUTCOME_UNKNOWN] = "outcome_unknown",
    [ERR_CAPACITY] = "capacity",
    [ERR_QUOTA] = "quota",
    [ERR_BALANCE] = "balance",
    [ERR_UNAVAILABLE] = "unavailable",
    [ERR_GONE] = "gone",
    [ERR_EXISTS] = "exists",
    [ERR_BUSY] = "busy",
    [ERR_CANCELLED] = "cancelled",
};

/* Formats apart from err->text, which the arguments may point into. */
G_GNUC_PRINTF(4, 0)
static void error_compose(struct error *err, enum error_kind kind, const char *cause,
                          const char *format, va_list args)
{
    g_autoptr(GString) text = g_string_new(NULL);

    g_string_vprintf(text, format, args);
    if (cause)
        g_string_append_printf(text, ": %s", cause);
    err->kind = kind;
    g_strlcpy(err->text, text->str, sizeof err->text);
}

bool error_set(struct error *err, enum error_kind kind, const char *format, ...)
{
    va_list args;

    va_start(args, format);
    error_compose(err, kind, NULL, format, args);
    va_end(args);
    return false;
}

bool error_errno(struct error *err, const char *format, ...)
{
    int code = errno;
    va_list args;

    va_start(args, format);
    error_compose(err, code == ENOENT ? ERR_GONE : ERR_FAILED, strerror(code), format, args);
    va_end(args);
    return false;
}

bool error_prefix(struct error *err, const char *format, ...)
{
    va_list args;

    va_start(args, format);
    error_compose(err, err->kind, err->text, format, args);
    va_end(args);
    return false;
}

bool error_may_pass(const struct error *err)
{
    return err->kind == ERR_UNREACHABLE || err->kind == ERR_TRANSIENT || err->kind == ERR_THROTTLED;
}

const char *error_kind_name(enum error_kind kind)
{
    return kind_names[kind];
}

enum error_kind error_kind_from_name(const char *name)
{
    for (enum error_kind kind = ERR_FAILED; kind < ERR_KIND_COUNT; kind++)
        if (str_equal(name, kind_names[kind]))
            return kind;
    return ERR_FAILED;
}
