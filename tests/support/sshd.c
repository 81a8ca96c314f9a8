#include "tests/support/sshd.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>

#include "tests/support/unit.h"

struct sshd_rig sshd;

static char *script;
static GPid server;
static FILE *requests, *replies;
static char *key_file, *last_output;

/* Each test runs in a directory of its own. */
__attribute__((constructor)) static void find_script(void)
{
    script = g_canonicalize_filename("tests/support/sshd.py", NULL);
}

static void read_state(void)
{
    struct error err = { 0 };
    char *line = NULL;

    json_object_put(sshd.state);
    if (getline(&line, &(size_t){ 0 }, replies) < 0 || !(sshd.state = json_parse(line, -1, &err)))
        g_error("%s did not answer", script);
    free(line);
}

static const char *pin_get(void *pins, const char *alias)
{
    return g_hash_table_lookup(pins, alias);
}

static void pin_set(void *pins, const char *alias, const char *key)
{
    g_hash_table_insert(pins, g_strdup(alias), g_strdup(key));
}

static void end_world(void)
{
    if (!sshd.world)
        return;
    sshd.world->ops->close(sshd.world);
    loop_close(sshd.world->loop);
    sshd.world->ops->free(sshd.world);
    sshd.world = NULL;
}

void sshd_new_world(void)
{
    end_world();
    sshd.world = world_new(unit_directory());
    sshd.world->host_keys = (struct host_keys){ pin_get, pin_set, sshd.pins };
}

void sshd_begin(int hosts, const char *config)
{
    g_autofree char *count = g_strdup_printf("%d", hosts);
    g_autofree char *program = g_file_read_link("/proc/self/exe", NULL);
    g_autofree char *agent = g_canonicalize_filename("../../../gpuprov-agent", program);
    const char *argv[] = { "/usr/bin/python3", "-I", script, count, config, NULL };
    int input, output;

    if (!g_spawn_async_with_pipes(NULL, (char **)argv, NULL,
                                  G_SPAWN_DO_NOT_REAP_CHILD | G_SPAWN_CLOEXEC_PIPES, NULL, NULL,
                                  &server, &input, &output, NULL, NULL))
        g_error("cannot run %s", argv[0]);
    requests = fdopen(input, "w");
    replies = fdopen(output, "r");
    read_state();
    key_file = g_strdup(sshd_get("key_file"));
    sshd.target = (struct ssh_target){
        .alias = "first",
        .host = "127.0.0.1",
        .port = json_get_int(sshd.state, "port"),
        .user = g_get_user_name(),
        .key_file = key_file,
    };
    sshd.pins = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, g_free);
    g_setenv("GPUPROV_AGENT", agent, true);
    g_setenv("SSHD", sshd_get("directory"), true);
    sshd_new_world();
}

void sshd_end(void)
{
    end_world();
    fclose(requests);
    fclose(replies);
    waitpid(server, NULL, 0);
    g_clear_pointer(&sshd.pins, g_hash_table_unref);
    g_clear_pointer(&sshd.state, json_release);
    g_clear_pointer(&key_file, g_free);
}

void sshd_call(const char *method, const char *arguments)
{
    fprintf(requests, "[\"%s\"%s%s]\n", method, *arguments ? ", " : "", arguments);
    fflush(requests);
    read_state();
}

const char *sshd_get(const char *attribute)
{
    return json_get_string(sshd.state, attribute);
}

int sshd_count_log(const char *text)
{
    return (int)strtol(sshd_sh("grep -cF '%s' $SSHD/log || true", text), NULL, 10);
}

static bool run(const char *command)
{
    const char *argv[] = { "/bin/sh", "-ec", command, NULL };
    int status = -1;

    g_clear_pointer(&last_output, g_free);
    if (!g_spawn_sync(NULL, (char **)argv, NULL, 0, NULL, NULL, &last_output, NULL, &status, NULL))
        g_error("cannot run %s", argv[0]);
    g_strchomp(last_output);
    return status == 0;
}

const char *sshd_sh(const char *format, ...)
{
    g_autofree char *command = NULL;
    va_list args;

    va_start(args, format);
    command = g_strdup_vprintf(format, args);
    va_end(args);
    CU_assertImplementation(run(command), __LINE__, command, __FILE__, "", CU_FALSE);
    return last_output;
}

static void set_flag(void *flag)
{
    *(bool *)flag = true;
}

void sshd_await(const char *format, ...)
{
    int64_t deadline_ms = loop_now_ms(sshd.world->loop) + SECONDS(30);
    g_autofree char *command = NULL;
    va_list args;

    va_start(args, format);
    command = g_strdup_vprintf(format, args);
    va_end(args);
    while (!run(command)) {
        bool paused = false;

        if (loop_now_ms(sshd.world->loop) > deadline_ms) {
            CU_assertImplementation(false, __LINE__, command, __FILE__, "", CU_FALSE);
            return;
        }
        loop_after(sshd.world->loop, 10, set_flag, &paused);
        while (!paused)
            loop_turn(sshd.world->loop);
    }
}

void *sshd_value(struct future *future)
{
    struct error err = { 0 };

    if (!future_wait(future, &err))
        g_error("%s: %s", error_kind_name(err.kind), err.text);
    return future_value(future);
}

void sshd_assert_fails(struct future *future, enum error_kind kind, const char *text,
                       const char *file, int line)
{
    struct error err = { 0 };

    future_wait(future, &err);
    future_free(future);
    unit_assert_text(error_kind_name(err.kind), error_kind_name(kind), true, file, line);
    unit_assert_text(err.text, text, false, file, line);
}
