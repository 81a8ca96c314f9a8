#include "reconcile/agent/worker/process.h"

#include <event2/event.h>
#include <signal.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "reconcile/agent/child.h"
#include "reconcile/agent/home.h"
#include "reconcile/agent/worker/worker.h"

/* A disk that hangs must not keep a port open. */
#define ENDING_SECONDS 10

struct envelope {
    char *from;
    json_object *letter;
};

pid_t worker_spawn(const char *program, const char *work, char **env, const struct account *account,
                   int *fd, struct error *err)
{
    int ends[2];
    pid_t pid;

    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) {
        error_errno(err, "cannot start the link's worker");
        return -1;
    }
    pid = child_start(&(struct child){ CHILD_ARGV(program, "link", work), env, "/", account,
                                       ends[1], STDERR_FILENO, STDERR_FILENO },
                      err);
    close(ends[1]);
    *fd = ends[0];
    if (pid < 0) {
        fd_close(fd);
        err->kind = ERR_FAILED;
        error_prefix(err, "cannot start the link's worker");
    }
    return pid;
}

/* Letters */

json_object *letter_new(const char *type)
{
    json_object *letter = json_object_new_object();

    json_set_string(letter, "type", type);
    return letter;
}

static void letter_post(struct worker *worker, const char *from, json_object *letter)
{
    struct envelope envelope = { g_strdup(from), letter };

    g_async_queue_push(worker->letters, g_memdup2(&envelope, sizeof envelope));
    eventfd_write(worker->bell, 1);
}

static void envelope_free(struct envelope *envelope)
{
    g_free(envelope->from);
    json_object_put(envelope->letter);
    g_free(envelope);
}

bool letter_send(struct worker *worker, const char *to, json_object *letter, struct error *err)
{
    g_autoptr(json_object) taken = letter;
    struct gpt_peer *peer;
    const char *text;

    if (str_equal(to, worker->self)) {
        letter_post(worker, to, g_steal_pointer(&taken));
        return true;
    }
    peer = gpt_peer_find(worker->engine, to);
    text = json_text(letter);
    return peer ? sync_send(worker->service, peer, text, strlen(text), err)
                : error_from_engine(err);
}

static void hook_message(void *worker, struct gpt_peer *peer, const void *message, size_t size)
{
    struct error ignored;

    letter_post(worker, gpt_peer_name(peer), json_parse(message, (gssize)size, &ignored));
}

static void hook_connection(void *data, struct gpt_peer *peer, bool connected)
{
    struct worker *worker = data;
    json_object *letter = letter_new("connection");

    json_set_string(letter, "peer", gpt_peer_name(peer));
    json_set_bool(letter, "connected", connected);
    letter_post(worker, worker->self, letter);
}

void letters_hook(struct sync_hooks *hooks)
{
    hooks->message = hook_message;
    hooks->connection = hook_connection;
}

static void connection_changed(struct worker *worker, const char *from, json_object *letter)
{
    const char *peer = json_get_string(letter, "peer");
    bool connected = json_get_bool(letter, "connected");

    if (!connected) {
        push_cancelled(worker, peer, NULL);
        probe_closed(worker, peer, NULL);
    }
    syncs_connection(worker, peer, connected);
}

/* Jobs */

static void *job_thread(void *arg)
{
    struct job *job = arg;
    json_object *letter = letter_new("ended");

    json_set_int(letter, "job", job->id);
    job->work(job);
    letter_post(job->worker, job->worker->self, letter);
    return NULL;
}

void job_start(struct job *job)
{
    job->id = ++job->worker->serial;
    g_ptr_array_add(job->worker->jobs, job);
    job->thread = g_thread_new("job", job_thread, job);
}

static void job_join(struct job *job)
{
    g_thread_join(job->thread);
    g_ptr_array_remove(job->worker->jobs, job);
    job->done(job);
}

static void job_ended(struct worker *worker, const char *from, json_object *letter)
{
    EACH(struct job, job, worker->jobs) {
        if (job->id == json_get_int(letter, "job")) {
            job_join(job);
            return;
        }
    }
}

void jobs_end(struct worker *worker)
{
    EACH(struct job, job, worker->jobs)
        job->cancel = true;
    while (worker->jobs->len)
        job_join(worker->jobs->pdata[0]);
}

/* The loop */

static void letter_read(struct worker *worker, const struct envelope *envelope)
{
    static const struct {
        const char *type;
        letter_reader *read;
        bool own; /* no peer may send it */
    } readers[] = {
        { "push", push_ordered },     { "cancel", push_cancelled },
        { "report", run_reported },   { "probe", probe_opened },
        { "probed", probe_closed },   { "connection", connection_changed, true },
        { "ended", job_ended, true },
    };

    for (size_t i = 0; i < G_N_ELEMENTS(readers); i++)
        if (str_equal(readers[i].type, json_get_string(envelope->letter, "type")) &&
            (!readers[i].own || str_equal(envelope->from, worker->self)))
            readers[i].read(worker, envelope->from, envelope->letter);
}

static void bell_rung(evutil_socket_t fd, short what, void *arg)
{
    struct worker *worker = arg;

    eventfd_read(fd, &(eventfd_t){ 0 });
    for (struct envelope *envelope; (envelope = g_async_queue_try_pop(worker->letters));) {
        letter_read(worker, envelope);
        envelope_free(envelope);
    }
}

void letters_drop(struct worker *worker)
{
    for (struct envelope *envelope; (envelope = g_async_queue_try_pop(worker->letters));)
        envelope_free(envelope);
}

static bool worker_remove(struct worker *worker, struct rpc_request *request, json_object *params,
                          struct error *err)
{
    alarm(ENDING_SECONDS);
    worker_close(worker);
    worker->ending = true;
    rpc_request_reply(request, NULL);
    return true;
}

static bool worker_dispatch(void *arg, struct rpc_request *request, const char *method,
                            json_object *params, struct error *err)
{
    static const struct {
        const char *name;
        worker_method *run;
        bool needs_engine;
    } methods[] = {
        { "link_set", worker_set },
        { "link_remove", worker_remove },
        { "link_status", worker_status, true },
        { "link_probe", worker_probe, true },
        { "link_sync", worker_sync, true },
        { "link_tunnel", worker_tunnel, true },
    };
    struct worker *worker = arg;

    for (size_t i = 0; i < G_N_ELEMENTS(methods); i++)
        if (str_equal(methods[i].name, method))
            return worker->engine || !methods[i].needs_engine
                       ? methods[i].run(worker, request, params, err)
                       : error_set(err, ERR_TRANSIENT, "the link's port is not open");
    return error_set(err, ERR_INVALID, "a link's worker has no call named \"%s\"", method);
}

static void worker_hung_up(void *worker, const void *caller)
{
    ((struct worker *)worker)->ending = true;
}

static void worker_signalled(evutil_socket_t number, short what, void *worker)
{
    worker_hung_up(worker, NULL);
}

static void worker_serve(struct worker *worker)
{
    struct event_base *base = loop_events(worker->loop);
    struct event *events[] = {
        event_new(base, worker->bell, EV_READ | EV_PERSIST, bell_rung, worker),
        evsignal_new(base, SIGTERM, worker_signalled, worker),
    };
    struct rpc_server *server =
        rpc_server_new_on(worker->loop, STDIN_FILENO, worker_dispatch, worker);

    rpc_server_on_hangup(server, worker_hung_up);
    for (size_t i = 0; i < G_N_ELEMENTS(events); i++)
        event_add(events[i], NULL);
    while (!worker->ending)
        loop_turn(worker->loop);
    alarm(ENDING_SECONDS);
    worker_close(worker);
    rpc_server_free(server);
    for (size_t i = 0; i < G_N_ELEMENTS(events); i++)
        event_free(events[i]);
}

bool worker_main(const char *work, struct error *err)
{
    AUTO(loop) loop = loop_new();
    AUTO_FD bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    g_autoptr(GAsyncQueue) letters = g_async_queue_new();
    g_autoptr(GPtrArray) jobs = g_ptr_array_new();
    /* A relay may still be reporting on a leg of the worker before this one. */
    struct worker worker = { loop, work, false, letters, bell, jobs, g_get_real_time() };

    if (bell < 0)
        return error_errno(err, "cannot start the link's worker");
    prctl(PR_SET_NAME, "gpuprov-link");
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    worker_serve(&worker);
    return true;
}
