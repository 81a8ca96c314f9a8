/*
 * sshd.h - the real world, and a real sshd for it to talk to, which sshd.py runs.
 *
 * Tests that use it start in the repository's root, as `make test` starts them.
 */
#pragma once

#include "transports/control/world.h"

struct sshd_rig {
    struct world *world;
    GHashTable *pins;
    struct ssh_target target; /* 127.0.0.1, with the rig's key file */
    json_object *state;       /* the attributes of sshd.py's Sshd */
};

extern struct sshd_rig sshd;

/*
 * `config` holds lines of sshd_config. $GPUPROV_AGENT becomes the agent built with this test, and
 * $SSHD the directory of the server, with its `home`, `key` and `authorized_keys`.
 */
void sshd_begin(int hosts, const char *config);
void sshd_end(void);
/* As the next run of the program: no connections, and the same pins. */
void sshd_new_world(void);

/* Calls a method of Sshd; `arguments` is JSON, as in "\"sudo\", \"exit 0\"", or empty. */
void sshd_call(const char *method, const char *arguments);
const char *sshd_get(const char *attribute);
/* How many lines of the server's log hold the text. */
int sshd_count_log(const char *text);

/* Runs a command here, in the test's directory, and returns its output, which lasts until the next.
 */
const char *sshd_sh(const char *format, ...) G_GNUC_PRINTF(1, 2);
/* Turns the loop until the command succeeds, and fails the test if that takes too long. */
void sshd_await(const char *format, ...) G_GNUC_PRINTF(1, 2);

/* Both wait for a future. The first stops the tests if it fails; the second drops it. */
void *sshd_value(struct future *future);
#define ASSERT_FAILS(future, kind, text) sshd_assert_fails(future, kind, text, __FILE__, __LINE__)
void sshd_assert_fails(struct future *future, enum error_kind kind, const char *text,
                       const char *file, int line);
