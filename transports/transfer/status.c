#include "transports/transfer/runtime.h"

static _Thread_local int last_status;
static _Thread_local char last_error[2048];

int refuse(int status, const char *format, ...)
{
    char text[sizeof last_error]; /* an argument may be the last error */
    va_list arguments;

    va_start(arguments, format);
    g_vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    g_strlcpy(last_error, text, sizeof last_error);
    return last_status = status;
}

const char *refusal_text(int status)
{
    switch (status) {
    case GPT_BOUNDS:
        return "the request is out of its bounds";
    case GPT_DENIED:
        return "its rights do not allow the request";
    case GPT_STALE:
        return "it has been unregistered";
    default:
        return "the peer could not read or write it";
    }
}

bool refusal_is_valid(int status)
{
    return status == GPT_OK || status == GPT_BOUNDS || status == GPT_DENIED ||
           status == GPT_STALE || status == GPT_FAILED;
}

const char *gpt_last_error(void)
{
    return last_error;
}

int gpt_last_status(void)
{
    return last_status;
}
