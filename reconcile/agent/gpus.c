#include "reconcile/agent/gpus.h"

#include <signal.h>
#include <string.h>

#include "base/file.h"
#include "base/text.h"
#include "reconcile/agent/child.h"
#include "reconcile/agent/command.h"

/* Without persistence mode, the driver takes seconds to wake each GPU. */
#define QUERY_TIMEOUT_MS SECONDS(45)
#define OUTPUT_BYTES_MAX 65536
#define FAULT_BYTES_MAX 500

struct query {
    struct agent *agent;
    struct rpc_request *request;
    json_object *params;
    gpus_found *found;
    struct command *command;
    int64_t timeout_ms;
    struct timer *deadline;
    GString *output, *errors;
};

static void query_free(struct query *query)
{
    timer_cancel(&query->deadline);
    json_object_put(query->params);
    g_string_free(query->output, true);
    g_string_free(query->errors, true);
    g_free(query);
}

/* "NVIDIA H100 80GB HBM3, 81559". A GPU that shares the host's memory has "[N/A]". */
static json_object *gpu_parse(const char *line)
{
    const char *comma = g_strrstr(line, ", ");
    g_autofree char *name = comma ? g_utf8_make_valid(line, comma - line) : NULL;
    gint64 memory_mib = 0;
    json_object *gpu;

    if (!comma || (!g_ascii_string_to_signed(comma + 2, 10, 0, G_MAXINT64, &memory_mib, NULL) &&
                   comma[2] != '[' && !str_equal(comma + 2, "N/A")))
        return NULL;
    gpu = json_object_new_object();
    json_set_string(gpu, "name", name);
    json_set_int(gpu, "memory_mib", memory_mib);
    return gpu;
}

/* nvidia-smi prints its complaints on standard output, among the GPUs that it could read. */
static void query_finish(struct query *query, const char *failure)
{
    g_auto(GStrv) lines = g_strsplit(query->output->str, "\n", -1);
    g_autoptr(json_object) gpus = json_object_new_array();
    g_autoptr(GString) fault = g_string_new(failure);
    g_autofree char *valid = NULL;

    for (char **line = lines; *line; line++) {
        json_object *gpu = gpu_parse(g_strstrip(*line));

        if (gpu)
            json_object_array_add(gpus, gpu);
        else if (**line)
            g_string_append_printf(fault, "%s: %s", fault->len ? "" : "nvidia-smi", *line);
    }
    if (failure && *g_strstrip(query->errors->str))
        g_string_append_printf(fault, ": %s", query->errors->str);
    valid = g_utf8_make_valid(fault->str, (gssize)MIN(fault->len, FAULT_BYTES_MAX));
    query->found(query->agent, query->request, query->params, gpus, *valid ? valid : NULL);
    query_free(query);
}

static void query_output(void *arg, int stream, const void *data, size_t length)
{
    struct query *query = arg;
    GString *text = stream == 1 ? query->output : query->errors;

    g_string_append_len(text, data, (gssize)MIN(length, OUTPUT_BYTES_MAX - text->len));
}

static void query_ended(void *arg, int status)
{
    g_autofree char *failure = g_strdup_printf("nvidia-smi exited with %d", status);

    query_finish(arg, status ? failure : NULL);
}

static void query_expire(void *arg)
{
    struct query *query = arg;
    g_autofree char *limit = text_duration(query->timeout_ms);
    g_autofree char *failure = g_strdup_printf("nvidia-smi did not answer within %s", limit);

    query->deadline = NULL;
    command_abandon(query->command, SIGKILL);
    query_finish(query, failure);
}

static void query_gone(void *arg)
{
    struct query *query = arg;

    command_abandon(query->command, SIGKILL);
    query_free(query);
}

void gpus_find(struct agent *agent, struct rpc_request *request, json_object *params,
               gpus_found *found)
{
    static const struct command_handlers handlers = { query_output, query_ended };
    int64_t asked_ms = json_get_int(params, "gpu_timeout_ms");
    struct query *query = g_new(struct query, 1);
    struct error err = { 0 };

    *query = (struct query){ agent,
                             request,
                             json_object_get(params),
                             found,
                             .timeout_ms = asked_ms > 0 ? MIN(asked_ms, DAYS(1)) : QUERY_TIMEOUT_MS,
                             .output = g_string_new(NULL),
                             .errors = g_string_new(NULL) };
    if (file_make_directory(agent->work, &err))
        query->command = command_start(agent,
                                       CHILD_ARGV("nvidia-smi", "--query-gpu=name,memory.total",
                                                  "--format=csv,noheader,nounits"),
                                       &handlers, query, &err);
    if (!query->command) {
        query_finish(query, err.kind == ERR_GONE ? NULL : err.text);
        return;
    }
    query->deadline = loop_after(agent->loop, query->timeout_ms, query_expire, query);
    rpc_request_watch(request, &(struct rpc_watcher){ query_gone }, query);
}
