/*
 * setup.c - the setup call.
 *
 * The keeper may be an earlier agent's child, so a call learns of it by looking, again and again.
 */
#include "reconcile/agent/setup.h"

#include <signal.h>
#include <unistd.h>

#include "base/file.h"
#include "reconcile/agent/home.h"
#include "reconcile/agent/keeper.h"
#include "reconcile/agent/patience.h"

#define DISPLACING_PATIENCE_MS SECONDS(30)

struct wait {
    struct agent *agent;
    struct rpc_request *request;
    json_object *params;
    struct patience patience;
    struct timer *timer;
    bool joined; /* this call has started its script, or found it running */
};

bool setup_is_running(const char *home)
{
    return home_lock_holder(home, HOME_SETUP_STATUS) != 0;
}

static bool status_read(const char *home, gint64 *status)
{
    g_autofree char *path = home_path(home, HOME_SETUP_STATUS);
    g_autofree char *text = NULL;

    return g_file_get_contents(path, &text, NULL, NULL) &&
           g_ascii_string_to_signed(g_strstrip(text), 10, 0, 255, status, NULL);
}

json_object *setup_describe(const char *home)
{
    struct error ignored;
    g_autoptr(json_object) record = home_read(home, HOME_SETUP, &ignored);
    bool running = record && setup_is_running(home);
    json_object *setup;
    gint64 status = 0;

    if (!record || (!running && !status_read(home, &status)))
        return NULL;
    setup = json_object_new_object();
    json_set_string(setup, "digest", json_get_string(record, "digest"));
    json_set_string(setup, "state", running ? "running" : status ? "failed" : "succeeded");
    if (!running)
        json_set_int(setup, "status", status);
    return setup;
}

/* The status is blanked before the digest changes, so that it is never another script's. */
static bool setup_begin(struct agent *agent, const json_object *params, struct error *err)
{
    g_autoptr(json_object) record = json_object_new_object();
    g_autofree char *log = home_path(agent->home, HOME_SETUP_LOG);
    g_autofree char *older = home_path(agent->home, HOME_SETUP_OLDER_LOG);
    const char *script = json_get_string(params, "script");

    json_set_string(record, "digest", json_get_string(params, "digest"));
    return home_write_text(agent->home, HOME_SETUP_SCRIPT, script, err) &&
           home_write_text(agent->home, HOME_SETUP_STATUS, KEEPER_NO_STATUS, err) &&
           file_remove_tree(log, err) && file_remove_tree(older, err) &&
           home_write(agent->home, HOME_SETUP, record, err) && keeper_start(agent, err);
}

static bool setup_displace(const struct wait *wait, struct error *err)
{
    pid_t keeper = home_lock_holder(wait->agent->home, HOME_SETUP_STATUS);

    if (keeper > 0)
        kill(keeper, SIGTERM);
    return patience_spent_ms(&wait->patience) < DISPLACING_PATIENCE_MS ||
           error_set(err, ERR_BUSY, "the earlier setup will not end");
}

static bool state_is(const json_object *setup, const char *state)
{
    return str_equal(json_get_string(setup, "state"), state);
}

/* One look. It leaves *answer alone if there is more to wait for. */
static bool wait_step(struct wait *wait, json_object **answer, struct error *err)
{
    const char *home = wait->agent->home;
    g_autoptr(json_object) setup = setup_describe(home);
    bool ours =
        str_equal(json_get_string(setup, "digest"), json_get_string(wait->params, "digest"));
    bool again = !wait->joined && state_is(setup, "failed") && json_get_bool(wait->params, "retry");

    if (wait->joined && !setup)
        return error_set(err, ERR_TRANSIENT, "setup was cut short");
    if (wait->joined && !ours)
        return error_set(err, ERR_BUSY, "another setup script has taken this one's place");
    if (!ours && setup_is_running(home))
        return setup_displace(wait, err);
    wait->joined = true;
    if (!ours || again)
        return setup_begin(wait->agent, wait->params, err);
    if (!state_is(setup, "running") || !patience_lasts(&wait->patience))
        *answer = g_steal_pointer(&setup);
    return true;
}

static void wait_free(void *arg)
{
    struct wait *wait = arg;

    timer_cancel(&wait->timer);
    json_object_put(wait->params);
    g_free(wait);
}

static void wait_look(void *arg)
{
    struct wait *wait = arg;
    AS_LOGIN(wait->agent);
    json_object *answer = NULL;
    struct error err = { 0 };

    wait->timer = NULL;
    if (!wait_step(wait, &answer, &err)) {
        rpc_request_fail(wait->request, &err);
    } else if (answer) {
        g_autofree char *tail = setup_log_tail(wait->agent->home);

        json_object_object_del(answer, "digest");
        json_set_string(answer, "tail", tail);
        rpc_request_reply(wait->request, answer);
    } else {
        wait->timer =
            loop_after(wait->agent->loop, patience_pause_ms(&wait->patience), wait_look, wait);
        return;
    }
    wait_free(wait);
}

bool agent_setup(struct agent *agent, struct rpc_request *request, json_object *params,
                 struct error *err)
{
    struct wait *wait;

    if (!json_get_string(params, "script") || !json_get_string(params, "digest"))
        return error_set(err, ERR_INVALID, "setup needs a script and a digest");
    if (!agent_can_work(agent, err) || !home_may_write(agent->home, HOME_SETUP, err))
        return false;
    wait = g_new(struct wait, 1);
    *wait = (struct wait){ agent, request, json_object_get(params),
                           patience_for(json_get_int(params, "wait_ms")) };
    rpc_request_watch(request, &(struct rpc_watcher){ wait_free }, wait);
    wait_look(wait);
    return true;
}
