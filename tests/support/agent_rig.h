/*
 * agent_rig.h - the built agent, run in the test's directory.
 *
 * The test's PATH begins with stand-ins: sudo refuses, systemctl finds no systemd, and crontab
 * keeps its table in ./crontab. So no test can reach the machine's own.
 */
#pragma once

#include <sys/types.h>

#include "tests/support/unit.h"
#include "transports/control/rpc.h"

#define RIG_BOUND_MS SECONDS(60)

struct rig {
    struct loop *loop;
    struct rpc_client *client;
    GString *out, *err;  /* of the latest script or call */
    json_object *result; /* of the latest call, or NULL and */
    struct error failure;
};

extern struct rig rig;

/* Scripts then find the agent as $AGENT, and the node's directory, ./node at first, as $NODE. */
void rig_open(void);
/* Opens the rig, starts the agent and connects. */
void rig_start(void);
void rig_connect(void);
/* Stops the node, and checks that this left nothing and that no sanitizer spoke. */
void rig_close(void);

/* Runs a script in the test's directory, and returns its status. */
int rig_shell(const char *script);
void rig_stand_in(const char *program, const char *script);
/* Whether the script comes to succeed within the bound. Scripts can ask `ended PID`. */
bool rig_eventually(const char *script);
/* A file's text, which lasts until the next is asked for, or NULL. */
const char *rig_file(const char *path);

/* Params are JSON, in which strings may be 'quoted so'. They may be NULL. */
struct future *rig_send(const char *method, const char *params);
/* Both give the result's text, or the failure's. */
const char *rig_await(struct future *taken);
const char *rig_call(const char *method, const char *params);
/* Runs a script on the node, and returns its status, or -1. */
int64_t rig_exec(const char *script);
/* Makes the node a cluster of one, with these params on top. */
const char *rig_configure(const char *params);

#define ASSERT_SHELL(script)                                                                       \
    unit_assert_text(rig_shell(script) == 0 ? "success" : rig.err->str, "success", true, __FILE__, \
                     __LINE__)
/* The status, and then what it printed. */
#define ASSERT_EXEC(script, printed)                                                               \
    (ASSERT_INT(rig_exec(script), 0), ASSERT_TEXT(rig.out->str, printed))
#define ASSERT_REFUSED(answer, error_kind, part)                                                   \
    (ASSERT_CONTAINS(answer, part), ASSERT_INT(rig.failure.kind, error_kind))
