/*
 * inside_run.c - run: create, exec and delete, as inner calls with the caller's role.
 *
 * 1. The command is checked before anything is made.
 * 2. It deletes only what it made: a requested id that is taken is refused.
 * 3. The sandbox is ephemeral, so if the delete is never made, the next manager makes it.
 */
#include "reconcile/sandbox/inside_calls.h"
#include "reconcile/sandbox/inside_exec.h"

struct run {
    struct call inner; /* one at a time */
    void (*next)(struct run *run, enum status status, json_object *body);
    struct manager *manager;
    struct call *outer;
    json_object *create, *exec; /* their params */
    json_object *sandbox;
    enum status status; /* exec's answer */
    json_object *body;
    GByteArray *early_input; /* what came before the command; NULL once that has started */
    bool input_ended;
    bool abandoned;
};

/* Takes the body. */
static void run_end(struct run *run, enum status status, json_object *body)
{
    struct call *outer = run->outer;

    json_object_put(run->inner.params);
    json_object_put(run->create);
    json_object_put(run->exec);
    json_object_put(run->sandbox);
    g_clear_pointer(&run->early_input, g_byte_array_unref);
    g_free(run);
    outer->watcher = NULL;
    outer->ops->answer(outer, status, body);
}

static void inner_answer(struct call *inner, enum status status, json_object *body)
{
    struct run *run = (struct run *)inner;

    inner->watcher = NULL;
    run->next(run, status, body);
}

static void inner_write(struct call *inner, int stream, const void *data, size_t length)
{
    struct run *run = (struct run *)inner;
    g_autoptr(GByteArray) early = g_steal_pointer(&run->early_input);

    /* The first write says that the command has started. */
    if (early && early->len)
        call_input(inner, early->data, early->len);
    if (early && run->input_ended)
        call_input(inner, NULL, 0);
    call_write(run->outer, stream, data, length);
}

static bool inner_congested(const struct call *inner)
{
    return call_congested(((const struct run *)inner)->outer);
}

static void inner_consumed(struct call *inner, size_t length)
{
    struct call *outer = ((struct run *)inner)->outer;

    if (outer->ops->consumed)
        outer->ops->consumed(outer, length);
}

static struct call *inner_prepare(struct run *run, json_object *params,
                                  void (*next)(struct run *, enum status, json_object *))
{
    static const struct call_ops ops = { inner_answer, inner_write, inner_congested,
                                         inner_consumed };

    json_object_put(run->inner.params);
    run->inner = (struct call){ &ops, run->outer->role, json_object_get(params),
                                params == run->exec && run->outer->has_input };
    run->next = next;
    return &run->inner;
}

static void run_deleted(struct run *run, enum status status, json_object *body)
{
    struct error err = { 0 };

    if (!run->status) {
        json_set_string(run->body, "id", json_get_string(run->sandbox, "id"));
        json_set_string(run->body, "boot", json_get_string(run->sandbox, "boot"));
        /* The command has run, and a refusal would invite the caller to run it again. */
        if (!answer_check(body, &err))
            json_set_string(run->body, "cleanup_failure", err.text);
    }
    json_object_put(body);
    run_end(run, run->status, run->body);
}

static void run_executed(struct run *run, enum status status, json_object *body)
{
    g_autoptr(json_object) params = json_object_new_object();
    json_object *ids = json_object_new_array();

    run->status = status;
    run->body = body;
    json_object_array_add(ids, json_object_get(json_get(run->sandbox, "uid")));
    json_set(params, "ids", ids);
    manager_call(run->manager, "delete", inner_prepare(run, params, run_deleted));
}

static void run_created(struct run *run, enum status status, json_object *body)
{
    struct call *inner;

    if (status) {
        run_end(run, status, body);
        return;
    }
    run->sandbox = body;
    json_set_string(run->exec, "id", json_get_string(body, "uid"));
    inner = inner_prepare(run, run->exec, run_executed);
    if (run->abandoned)
        call_refuse(inner, STATUS_ABORTED, NULL, "the caller has gone");
    else
        manager_call(run->manager, "exec", inner);
}

static void run_create(struct run *run)
{
    json_set_bool(run->create, "ephemeral", true);
    manager_call(run->manager, "create", inner_prepare(run, run->create, run_created));
}

static void run_looked(struct run *run, enum status status, json_object *body)
{
    json_object_put(body);
    if (status)
        run_create(run);
    else
        call_refuse(inner_prepare(run, NULL, run_end), STATUS_ALREADY_EXISTS, NULL,
                    "sandbox %s exists, and run would delete it; use exec, or another id",
                    json_get_string(run->create, "id"));
}

static void run_gone(void *arg)
{
    struct run *run = arg;

    run->abandoned = true;
    if (run->next == run_executed)
        call_gone(&run->inner);
}

static void run_drained(void *arg)
{
    call_drained(&((struct run *)arg)->inner);
}

static void run_input(void *arg, const void *data, size_t length)
{
    struct run *run = arg;

    run->input_ended |= length == 0;
    if (!run->early_input)
        call_input(&run->inner, data, length);
    else if (length)
        g_byte_array_append(run->early_input, data, length);
}

static void run_divide_params(struct run *run)
{
    json_object *params = run->outer->params;

    if (!json_object_is_type(params, json_type_object))
        return;
    json_object_object_foreach(params, name, value) {
        bool execs = exec_takes(name) && !str_equal(name, "id");

        json_set(execs ? run->exec : run->create, name, json_object_get(value));
    }
}

void inside_run(struct manager *manager, struct call *call)
{
    static const struct call_watcher watcher = { run_gone, run_drained, run_input };
    g_autoptr(json_object) named = json_object_new_object();
    struct run *run = g_new(struct run, 1);

    *run = (struct run){ .manager = manager,
                         .outer = call,
                         .create = json_object_new_object(),
                         .exec = json_object_new_object(),
                         .early_input = g_byte_array_new() };
    call->watcher = &watcher;
    call->watcher_arg = run;
    run_divide_params(run);
    if (!exec_check(inner_prepare(run, run->exec, run_end)))
        return;
    json_set_string(named, "id", json_get_string(run->create, "id"));
    if (json_get(named, "id"))
        manager_call(manager, "get", inner_prepare(run, named, run_looked));
    else
        run_create(run);
}
