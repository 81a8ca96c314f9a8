/*
 * inside_files.c - the calls that run one of the programs of inside.h.
 *
 * Those run as the sandbox's own commands do, so what they print is no more trusted.
 */
#include "providers/runtimes/inside/inside.h"
#include "reconcile/sandbox/errand.h"
#include "reconcile/sandbox/inside_calls.h"
#include "reconcile/sandbox/param_table.h"

#define COMPLAINT_BYTES_MAX 1000
#define LISTING_BYTES_MAX MIB(8)
#define PATH_BYTES_MAX 4095

#define WORDS(...) ((char *const *)(const char *const[]){ __VA_ARGS__, NULL })

static void builtin_conclude(struct errand *errand, int status)
{
    const GString *kept = errand->kept[STDERR_FILENO];
    g_autofree char *complaint = g_strstrip(g_utf8_make_valid(kept->str, (gssize)kept->len));
    enum status refusal = status == INSIDE_NOT_FOUND ? STATUS_NOT_FOUND
                          : status == INSIDE_FULL    ? STATUS_RESOURCE_EXHAUSTED
                                                     : STATUS_FAILED_PRECONDITION;

    if (!status)
        call_reply(errand->call, NULL);
    else if (*complaint)
        call_refuse(errand->call, refusal, NULL, "%s", complaint);
    else
        call_refuse(errand->call, STATUS_ABORTED, NULL,
                    "the work in the sandbox ended with status %d", status);
}

static bool mode_is_sound(const char *mode)
{
    return !mode || g_ascii_string_to_unsigned(mode, 8, 0, 07777, NULL, NULL);
}

static void file_call(struct manager *manager, struct call *call, const char *program, bool fed)
{
    const struct param params[] = {
        { "id", json_type_string, true },
        { "path", json_type_string, true },
        { str_equal(program, "write") ? "mode" : NULL, json_type_string },
        { 0 },
    };
    const char *path = json_get_string(call->params, "path");
    const char *mode = json_get_string(call->params, "mode");

    if (!params_check(call, call->params, params))
        return;
    if (!*path || strlen(path) > PATH_BYTES_MAX)
        call_refuse(call, STATUS_INVALID_ARGUMENT, NULL, "path must have 1 to 4095 bytes");
    else if (!mode_is_sound(mode))
        call_refuse(call, STATUS_INVALID_ARGUMENT, NULL, "mode must be octal, as in \"644\"");
    else if (fed && !call->has_input)
        call_refuse(call, STATUS_INVALID_ARGUMENT, NULL, "%s needs the call's input", program);
    else
        errand_start(
            manager, call,
            &(struct errand_plan){
                .argv = WORDS(program, path, mode),
                .builtin = true,
                .strict = fed,
                .kept_max = { [STDOUT_FILENO] = fed, [STDERR_FILENO] = COMPLAINT_BYTES_MAX },
                .conclude = builtin_conclude,
            });
}

void inside_read(struct manager *manager, struct call *call)
{
    file_call(manager, call, "read", false);
}

void inside_write(struct manager *manager, struct call *call)
{
    file_call(manager, call, "write", true);
}

void inside_pack(struct manager *manager, struct call *call)
{
    file_call(manager, call, "pack", false);
}

void inside_unpack(struct manager *manager, struct call *call)
{
    file_call(manager, call, "unpack", true);
}

static void processes_conclude(struct errand *errand, int status)
{
    const GString *text = errand->kept[STDOUT_FILENO];
    struct error err = { 0 };
    g_autoptr(json_object) list = json_parse(text->str, (gssize)text->len, &err);
    json_object *result;

    if (status) {
        builtin_conclude(errand, status);
    } else if (!json_object_is_type(list, json_type_array)) {
        call_refuse(errand->call, STATUS_INTERNAL, NULL,
                    "the sandbox's list of processes is garbled, or longer than 8 MiB");
    } else {
        result = json_object_new_object();
        json_set(result, "processes", g_steal_pointer(&list));
        call_reply(errand->call, result);
    }
}

void inside_processes(struct manager *manager, struct call *call)
{
    static const struct param params[] = { { "id", json_type_string, true }, { 0 } };

    if (params_check(call, call->params, params))
        errand_start(manager, call,
                     &(struct errand_plan){
                         .argv = WORDS("processes"),
                         .builtin = true,
                         .kept_max = { 0, LISTING_BYTES_MAX, COMPLAINT_BYTES_MAX },
                         .conclude = processes_conclude,
                     });
}
