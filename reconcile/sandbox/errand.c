#include "reconcile/sandbox/errand.h"

#include <errno.h>
#include <signal.h>
#include <sys/stat.h>

/* A call that waits until so much input has been passed on. */
struct feeder {
    struct call *call;
    size_t until;
};

/* The errands that have names, by UID/NAME. No two managers share a uid. NULL while empty. */
static GHashTable *named;

static char *key_make(const struct visit *visit, const char *name)
{
    return g_strconcat(visit->uid, "/", name, NULL);
}

static struct errand *key_find(const char *key)
{
    return named && key ? g_hash_table_lookup(named, key) : NULL;
}

static void errand_enrol(struct errand *errand)
{
    if (!named)
        named = g_hash_table_new(g_str_hash, g_str_equal);
    g_hash_table_insert(named, errand->key, errand);
}

static void errand_unenrol(struct errand *errand)
{
    if (key_find(errand->key) != errand)
        return;
    g_hash_table_remove(named, errand->key);
    if (!g_hash_table_size(named))
        g_clear_pointer(&named, g_hash_table_unref);
}

static void input_refuse(struct call *call)
{
    call_refuse(call, STATUS_FAILED_PRECONDITION, NULL, "the process takes no more input");
}

static void errand_refused(void *arg)
{
    struct errand *errand = arg;

    while (errand->feeders.length) {
        g_autofree struct feeder *feeder = g_queue_pop_head(&errand->feeders);

        input_refuse(feeder->call);
    }
}

static void errand_consumed(void *arg, size_t length)
{
    struct errand *errand = arg;
    size_t credit = MIN(length, errand->owed);
    const struct feeder *first;

    errand->consumed += length;
    errand->owed -= credit;
    while ((first = g_queue_peek_head(&errand->feeders)) && first->until <= errand->consumed) {
        call_reply(first->call, NULL);
        g_free(g_queue_pop_head(&errand->feeders));
    }
    if (credit && errand->call->ops->consumed)
        errand->call->ops->consumed(errand->call, credit);
}

static bool errand_take(struct errand *errand, const void *data, size_t length)
{
    if (!pump_feed(errand->pump, data, length))
        return false;
    errand->fed += length;
    return true;
}

static void errand_input(void *arg, const void *data, size_t length)
{
    struct errand *errand = arg;

    if (errand_take(errand, data, length))
        errand->owed += length;
}

void errand_feed(struct errand *errand, struct call *call, GBytes *bytes, bool last)
{
    size_t length = bytes ? g_bytes_get_size(bytes) : 0;

    if (length && !errand_take(errand, g_bytes_get_data(bytes, NULL), length)) {
        input_refuse(call);
        return;
    }
    if (last)
        errand_take(errand, NULL, 0);
    if (length)
        g_queue_push_tail(&errand->feeders,
                          g_memdup2(&(struct feeder){ call, errand->fed }, sizeof(struct feeder)));
    else
        call_reply(call, NULL);
}

static void errand_output(void *arg, int stream, const void *data, size_t length)
{
    struct errand *errand = arg;
    GString *kept = errand->kept[stream];

    if (kept) {
        g_string_append_len(kept, data, (gssize)MIN(length, errand->kept_max[stream] - kept->len));
        return;
    }
    call_write(errand->call, stream, data, length);
    if (call_congested(errand->call))
        pump_pause(errand->pump, true);
}

static void errand_drained(void *arg)
{
    pump_pause(((struct errand *)arg)->pump, false);
}

void errand_signal(struct errand *errand, int number)
{
    errand->process->box->runtime->ops->signal(errand->process, number);
}

void errand_resize(struct errand *errand, int rows, int columns)
{
    errand->rows = rows;
    errand->columns = columns;
    pump_resize(errand->pump, rows, columns);
}

static void errand_terminal(void *arg, int master)
{
    struct errand *errand = arg;

    if (!errand->call) {
        close(master);
        return;
    }
    pump_terminal(errand->pump, master);
    if (errand->rows)
        pump_resize(errand->pump, errand->rows, errand->columns);
}

static void errand_expire(void *arg)
{
    struct errand *errand = arg;

    errand->deadline = NULL;
    errand->timed_out = true;
    errand_signal(errand, SIGKILL);
}

/* Lets go of everything but the call, before an answer that may go on to delete the sandbox. */
static void errand_leave(struct errand *errand)
{
    errand->call->watcher = NULL;
    errand_unenrol(errand);
    timer_cancel(&errand->deadline);
    if (errand->process)
        errand->process->box->runtime->ops->release(errand->process);
    pump_abandon(errand->pump);
    visit_end(errand->visit);
    errand_refused(errand);
}

static void errand_cut_short(struct errand *errand, const char *why)
{
    errand_leave(errand);
    call_refuse(g_steal_pointer(&errand->call), STATUS_ABORTED, NULL, "%s", why);
}

static void errand_gone(void *errand)
{
    errand_cut_short(errand, "the caller has gone");
}

static void errand_evict(void *arg)
{
    struct errand *errand = arg;

    pump_drain(errand->pump);
    errand_cut_short(errand, "the sandbox ended before the command did");
}

static void errand_free(struct errand *errand)
{
    for (size_t stream = 0; stream < G_N_ELEMENTS(errand->kept); stream++)
        if (errand->kept[stream])
            g_string_free(errand->kept[stream], true);
    g_free(errand->key);
    g_free(errand);
}

static void errand_finish(struct errand *errand, const struct future *status)
{
    const struct error *failure = future_error(status);

    if (failure && failure->kind == ERR_GONE) {
        errand_evict(errand);
        return;
    }
    pump_drain(errand->pump);
    if (!failure)
        pump_close_input(errand->pump);
    errand_leave(errand);
    if (failure)
        call_fail(errand->call, failure);
    else
        errand->conclude(errand, *(const int *)future_value(status));
}

static void errand_ended(struct future *status, void *arg)
{
    struct errand *errand = arg;

    if (errand->call)
        errand_finish(errand, status);
    errand_free(errand);
}

static char **environment_make(const struct visit *visit, const struct errand_plan *plan)
{
    char **env = g_strdupv(visit->env);

    if (plan->rows)
        env = g_environ_setenv(env, "TERM", "xterm", false);
    if (plan->env) {
        json_object_object_foreach((json_object *)plan->env, name, value)
            env = g_environ_setenv(env, name, json_object_get_string(value), true);
    }
    return env;
}

/* Open to all, since a command that opens /dev/stdout is another user than the pipe's maker. */
static int errand_pipe(struct errand *errand, const struct errand_plan *plan, int stream)
{
    bool strict = plan->strict && stream == STDIN_FILENO;
    int fd = strict ? pump_strict_input(errand->pump) : pump_pipe(errand->pump, stream);

    if (fd >= 0)
        fchmod(fd, 0666);
    return fd;
}

static bool errand_spawn(struct errand *errand, const struct errand_plan *plan, struct error *err)
{
    const struct visit *visit = errand->visit;
    g_auto(GStrv) env = environment_make(visit, plan);
    g_autofree char *workdir =
        plan->workdir ? g_canonicalize_filename(plan->workdir, visit->workdir) : NULL;
    AUTO_FD input = plan->rows ? -1 : errand_pipe(errand, plan, STDIN_FILENO);
    AUTO_FD output = plan->rows ? -1 : errand_pipe(errand, plan, STDOUT_FILENO);
    AUTO_FD errors = plan->rows ? -1 : errand_pipe(errand, plan, STDERR_FILENO);
    struct box_command command = {
        .argv = plan->argv,
        .env = env,
        .workdir = workdir ? workdir : visit->workdir,
        .makes_workdir = !workdir,
        .builtin = plan->builtin,
        .fds = { input, output, errors },
        .rows = plan->rows,
        .columns = plan->columns,
        .terminal = errand_terminal,
        .arg = errand,
    };

    if (!plan->rows && (input < 0 || output < 0 || errors < 0))
        return error_set(err, ERR_CAPACITY, "the agent cannot make a pipe: %s", g_strerror(errno));
    errand->process = visit->box->runtime->ops->exec(visit->box, &command);
    future_then(errand->process->status, errand_ended, errand);
    return true;
}

static void errand_prime(struct errand *errand, const struct errand_plan *plan)
{
    size_t length = plan->input ? g_bytes_get_size(plan->input) : 0;

    if (length)
        errand_take(errand, g_bytes_get_data(plan->input, NULL), length);
    if (plan->input || (!errand->call->has_input && !plan->name))
        errand_take(errand, NULL, 0);
}

static bool errand_begin(struct errand *errand, const struct errand_plan *plan, struct error *err)
{
    errand->key = plan->name ? key_make(errand->visit, plan->name) : NULL;
    if (key_find(errand->key))
        return error_set(err, ERR_EXISTS, "the sandbox already runs a process named %s",
                         plan->name);
    if (!errand_spawn(errand, plan, err))
        return false;
    if (errand->key)
        errand_enrol(errand);
    for (size_t stream = 0; stream < G_N_ELEMENTS(errand->kept); stream++) {
        errand->kept_max[stream] = plan->kept_max[stream];
        errand->kept[stream] = plan->kept_max[stream] ? g_string_new(NULL) : NULL;
    }
    errand_prime(errand, plan);
    return true;
}

void errand_start(struct manager *manager, struct call *call, const struct errand_plan *plan)
{
    static const struct pump_handlers streams = { errand_output, errand_consumed, errand_refused };
    static const struct call_watcher watcher = { errand_gone, errand_drained, errand_input };
    struct visit *visit = visit_begin(manager, call);
    struct loop *loop = manager_loop(manager);
    struct error err = { 0 };
    struct errand *errand;

    if (!visit)
        return;
    errand = g_new(struct errand, 1);
    *errand = (struct errand){ .call = call,
                               .terminal = plan->rows,
                               .pump = pump_new(loop, &streams, errand),
                               .visit = visit,
                               .conclude = plan->conclude };
    visit->evict = errand_evict;
    visit->arg = errand;
    if (!errand_begin(errand, plan, &err)) {
        errand_leave(errand);
        errand_free(errand);
        call_fail(call, &err);
        return;
    }
    call->watcher = &watcher;
    call->watcher_arg = errand;
    if (plan->timeout_ms)
        errand->deadline = loop_after(loop, plan->timeout_ms, errand_expire, errand);
    if (!plan->builtin)
        call_write(call, STDOUT_FILENO, NULL, 0);
}

struct errand *errand_find(struct manager *manager, struct call *call)
{
    const char *name = json_get_string(call->params, "process");
    struct visit *visit = visit_begin(manager, call);
    g_autofree char *key = visit ? key_make(visit, name) : NULL;
    struct errand *errand = key_find(key);

    if (!visit)
        return NULL;
    visit_end(visit);
    if (!errand)
        call_refuse(call, STATUS_NOT_FOUND, NULL, "the sandbox runs no process named %s", name);
    return errand;
}
