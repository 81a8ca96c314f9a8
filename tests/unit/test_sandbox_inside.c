/*
 * The methods that work inside a sandbox, between a manager and a runtime that are the test's own.
 * The test holds the process's ends of the pipes, and answers the inner calls when it likes.
 */
#include <errno.h>
#include <fcntl.h>
#include <signal.h>

#include "reconcile/sandbox/inside_calls.h"
#include "tests/support/unit.h"

#define SANDBOX "{\"id\":\"job\",\"uid\":\"u1\",\"boot\":\"pool\"}"

struct caller {
    struct call call;
    GString *output;
    char *answer;
    size_t credit;
    bool congested;
};

static struct rig {
    struct loop *loop;
    struct runtime runtime;
    struct box box;
    struct box_process *process;
    int fds[3];
    char *command; /* its words, variables and directory */
    int signal;
    struct visit *visit; /* the first */
    int visits;
    struct call *held; /* an inner call other than exec */
    GString *inner;    /* all of those */
    GPtrArray *callers;
} rig;

static struct box_process *fake_exec(struct box *box, const struct box_command *command)
{
    g_autofree char *words = g_strjoinv(" ", (char **)command->argv);
    g_autofree char *env = g_strjoinv(" ", (char **)command->env);

    g_free(rig.command);
    rig.command = g_strjoin("|", words, env, command->workdir, NULL);
    for (int i = 0; i < 3; i++) {
        fd_close(&rig.fds[i]);
        rig.fds[i] = dup(command->fds[i]);
        fcntl(rig.fds[i], F_SETFL, O_NONBLOCK);
    }
    rig.process = g_new(struct box_process, 1);
    *rig.process = (struct box_process){ box, future_new(rig.loop) };
    return rig.process;
}

static void fake_signal(struct box_process *process, int number)
{
    rig.signal = number;
}

static void process_exit(int status)
{
    future_resolve(future_ref(rig.process->status), g_memdup2(&status, sizeof status), g_free);
}

static void fake_release(struct box_process *process)
{
    if (!future_settled(process->status)) {
        rig.signal = SIGKILL;
        process_exit(137);
    }
    future_free(process->status);
    g_clear_pointer(&rig.process, g_free);
}

struct visit *visit_begin(struct manager *manager, struct call *call)
{
    static const char *env[] = { "A=1", "B=2", NULL };
    struct visit *visit = g_new(struct visit, 1);

    *visit = (struct visit){ "u1", &rig.box, (char **)env, "/work" };
    if (!rig.visits++)
        rig.visit = visit;
    return visit;
}

void visit_end(struct visit *visit)
{
    rig.visits--;
    g_free(visit);
}

char *manager_log_path(struct manager *manager, struct call *call, bool *running)
{
    *running = true;
    return g_strdup("log");
}

struct loop *manager_loop(const struct manager *manager)
{
    return rig.loop;
}

void manager_call(struct manager *manager, const char *method, struct call *call)
{
    ASSERT_INT(call->role, ROLE_CONTROLLER);
    if (str_equal(method, "exec")) {
        inside_exec(manager, call);
        return;
    }
    g_string_append_printf(rig.inner, "%s%s", method, json_text(call->params));
    rig.held = call;
}

static void caller_answer(struct call *call, enum status status, json_object *body)
{
    struct caller *caller = (struct caller *)call;

    CU_ASSERT_PTR_NULL(caller->answer);
    caller->answer = g_strdup(json_text(body));
    json_object_put(body);
}

static void caller_write(struct call *call, int stream, const void *data, size_t length)
{
    g_string_append_len(((struct caller *)call)->output, length ? data : "", (gssize)length);
}

static bool caller_congested(const struct call *call)
{
    return ((const struct caller *)call)->congested;
}

static void caller_consumed(struct call *call, size_t length)
{
    ((struct caller *)call)->credit += length;
}

static void caller_free(void *pointer)
{
    struct caller *caller = pointer;

    CU_ASSERT_PTR_NOT_NULL(caller->answer);
    json_object_put(caller->call.params);
    g_string_free(caller->output, true);
    g_free(caller->answer);
    g_free(caller);
}

static struct caller *ask(manager_method *method, const char *params, bool has_input)
{
    static const struct call_ops ops = { caller_answer, caller_write, caller_congested,
                                         caller_consumed };
    struct caller *caller = g_new(struct caller, 1);

    *caller = (struct caller){ { &ops, ROLE_CONTROLLER, json_tokener_parse(params), has_input },
                               g_string_new(NULL) };
    g_ptr_array_add(rig.callers, caller);
    method(NULL, &caller->call);
    return caller;
}

static void nothing(void *unused)
{
}

static void turn(int times)
{
    while (times--) {
        loop_after(rig.loop, 1, nothing, NULL);
        loop_turn(rig.loop);
    }
}

#define AWAIT(condition)                                                                           \
    do {                                                                                           \
        for (int turns = 0; turns < 30000 && !(condition); turns++)                                \
            turn(1);                                                                               \
        CU_ASSERT_FATAL((condition) != 0);                                                         \
    } while (0)

static void process_print(int stream, const char *text)
{
    ASSERT_INT(write(rig.fds[stream], text, strlen(text)), strlen(text));
}

/* -1 if nothing has come, and 0 at the end. */
static ssize_t process_read(void)
{
    char chunk[65536];

    return read(rig.fds[0], chunk, sizeof chunk);
}

static void held_reply(const char *result)
{
    CU_ASSERT_PTR_NOT_NULL_FATAL(rig.held);
    call_reply(g_steal_pointer(&rig.held), json_tokener_parse(result));
}

static void rig_open(void)
{
    static const struct runtime_ops ops = { .exec = fake_exec,
                                            .signal = fake_signal,
                                            .release = fake_release };

    signal(SIGPIPE, SIG_IGN);
    rig = (struct rig){ .loop = loop_new(),
                        .runtime = { &ops },
                        .box = { &rig.runtime },
                        .fds = { -1, -1, -1 },
                        .inner = g_string_new(NULL),
                        .callers = g_ptr_array_new_with_free_func(caller_free) };
}

static void rig_close(void)
{
    loop_free(rig.loop);
    ASSERT_INT(rig.visits, 0);
    CU_ASSERT_PTR_NULL(rig.process);
    for (int i = 0; i < 3; i++)
        fd_close(&rig.fds[i]);
    g_ptr_array_unref(rig.callers);
    g_string_free(rig.inner, true);
    g_free(rig.command);
}

static void test_output_waits_for_the_caller_and_all_of_it_precedes_the_answer(void)
{
    struct caller *caller;

    rig_open();
    caller = ask(inside_exec, "{'id':'job','script':'x','env':{'B':'3'},'workdir':'d'}", false);
    ASSERT_TEXT(rig.command, "sh -c -- x|A=1 B=3|/work/d");
    caller->congested = true;
    process_print(1, "a");
    AWAIT(caller->output->len);
    process_print(1, "b");
    turn(5);
    ASSERT_TEXT(caller->output->str, "a");
    call_drained(&caller->call);
    AWAIT(caller->output->len == 2);
    process_print(2, "c");
    process_exit(3);
    AWAIT(caller->answer);
    ASSERT_TEXT(caller->output->str, "abc");
    ASSERT_TEXT(caller->answer, "{\"status\":3}");
    process_print(1, "from a daemon");
    rig_close();
}

static void test_input_is_credited_only_as_the_process_takes_it(void)
{
    g_autofree char *data = g_malloc0(MIB(1));
    struct caller *caller, *feeder;
    ssize_t total = 0, count;

    rig_open();
    caller = ask(inside_exec, "{'id':'job','argv':['x'],'process':'p'}", true);
    call_input(&caller->call, data, MIB(1));
    feeder = ask(inside_input, "{'id':'job','process':'p','data':'a\\u0000','close':true}", false);
    turn(5);
    CU_ASSERT(caller->credit > 0 && caller->credit < MIB(1));
    CU_ASSERT_PTR_NULL(feeder->answer);
    for (int turns = 0; turns < 30000 && (count = process_read()); turns++, turn(1))
        total += MAX(count, 0);
    ASSERT_INT(total, MIB(1) + 2);
    ASSERT_INT(caller->credit, MIB(1));
    ASSERT_TEXT(feeder->answer, "{}");
    process_exit(0);
    rig_close();
}

static void test_input_that_the_process_will_not_take_is_refused(void)
{
    struct caller *feeder;

    rig_open();
    ask(inside_exec, "{'id':'job','argv':['x'],'process':'p'}", false);
    fd_close(&rig.fds[0]);
    feeder = ask(inside_input, "{'id':'job','process':'p','data':'a'}", false);
    AWAIT(feeder->answer);
    ASSERT_CONTAINS(feeder->answer, "takes no more input");
    process_exit(0);
    rig_close();
}

static void test_a_write_that_is_cut_short_never_sees_the_end_of_its_input(void)
{
    for (int evicted = 0; evicted < 2; evicted++) {
        struct caller *caller;

        rig_open();
        caller = ask(inside_write, "{'id':'job','path':'f','mode':'600'}", true);
        ASSERT_CONTAINS(rig.command, "write f 600|");
        if (evicted)
            rig.visit->evict(rig.visit->arg);
        else
            call_gone(&caller->call);
        ASSERT_CONTAINS(caller->answer, "ABORTED");
        ASSERT_INT(rig.signal, SIGKILL);
        ASSERT_INT(rig.visits, 0);
        turn(5);
        ASSERT_INT(process_read(), -1);
        loop_close(rig.loop); /* which closes its descriptors, as the agent's death would */
        ASSERT_INT(process_read(), -1);
        ASSERT_INT(errno, ECONNRESET);
        rig_close();
    }
}

static void test_a_builtins_failure_becomes_a_refusal(void)
{
    static const char *const statuses[] = { NULL, "FAILED_PRECONDITION", "NOT_FOUND",
                                            "RESOURCE_EXHAUSTED" };
    struct caller *caller;

    rig_open();
    for (int status = 1; status < 4; status++) {
        caller = ask(inside_read, "{'id':'job','path':'f'}", false);
        process_print(2, "f: why\n");
        process_exit(status);
        AWAIT(caller->answer);
        ASSERT_CONTAINS(caller->answer, statuses[status]);
        ASSERT_CONTAINS(caller->answer, "\"message\":\"f: why\"");
        ASSERT_TEXT(caller->output->str, "");
    }
    caller = ask(inside_processes, "{'id':'job'}", false);
    process_print(1, "{\"error\": {\"status\": \"NOT_FOUND\"}}");
    process_exit(0);
    AWAIT(caller->answer);
    ASSERT_CONTAINS(caller->answer, "garbled");
    rig_close();
}

static void test_run_keeps_early_input_and_answers_after_the_delete(void)
{
    struct caller *caller;

    rig_open();
    caller = ask(inside_run, "{'template':'t','argv':['x']}", true);
    call_input(&caller->call, "abc", 3);
    call_input(&caller->call, NULL, 0);
    held_reply(SANDBOX);
    AWAIT(caller->credit == 3);
    ASSERT_INT(process_read(), 3);
    ASSERT_INT(process_read(), 0);
    process_exit(4);
    AWAIT(rig.held);
    ASSERT_TEXT(rig.inner->str,
                "create{\"template\":\"t\",\"ephemeral\":true}delete{\"ids\":[\"u1\"]}");
    CU_ASSERT_PTR_NULL(caller->answer);
    call_refuse(rig.held, STATUS_UNAVAILABLE, NULL, "why");
    ASSERT_TEXT(caller->answer,
                "{\"status\":4,\"id\":\"job\",\"boot\":\"pool\",\"cleanup_failure\":\"why\"}");
    rig_close();
}

static void test_run_deletes_what_was_made_for_a_caller_who_has_gone(void)
{
    rig_open();
    call_gone(&ask(inside_run, "{'template':'t','argv':['x']}", false)->call);
    held_reply(SANDBOX);
    CU_ASSERT_PTR_NULL(rig.command);
    ASSERT_CONTAINS(rig.inner->str, "delete{\"ids\":[\"u1\"]}");
    held_reply("{}");
    rig_close();
}

static void test_a_follower_goes_on_through_a_trim_and_reads_to_the_end(void)
{
    g_autofree char *old = g_strnfill(MIB(5), 'a');
    AUTO_FD log = open("log", O_RDWR | O_CREAT, 0600);
    struct caller *caller;

    rig_open();
    ASSERT_INT(write(log, old, MIB(5)), MIB(5));
    caller = ask(inside_logs, "{'id':'job','follow':true}", false);
    AWAIT(caller->output->len == MIB(5));
    CU_ASSERT(ftruncate(log, MIB(1)) == 0 && pwrite(log, "end", 3, MIB(1)) == 3);
    rig.visit->evict(rig.visit->arg);
    AWAIT(caller->answer);
    ASSERT_INT(caller->output->len, MIB(5) + 3);
    CU_ASSERT(g_str_has_suffix(caller->output->str, "aend"));
    rig_close();
}

const struct test tests[] = {
    { TEST(test_output_waits_for_the_caller_and_all_of_it_precedes_the_answer) },
    { TEST(test_input_is_credited_only_as_the_process_takes_it) },
    { TEST(test_input_that_the_process_will_not_take_is_refused) },
    { TEST(test_a_write_that_is_cut_short_never_sees_the_end_of_its_input) },
    { TEST(test_a_builtins_failure_becomes_a_refusal) },
    { TEST(test_run_keeps_early_input_and_answers_after_the_delete) },
    { TEST(test_run_deletes_what_was_made_for_a_caller_who_has_gone) },
    { TEST(test_a_follower_goes_on_through_a_trim_and_reads_to_the_end) },
    { 0 },
};
