/*
 * box_rig.h - a real runtime over a site in the test's directory, with busybox as the image.
 *
 *   node/            the agent's directory, 0700    node/sandboxes/   the site's
 *   node/work/       its work directory             node/sandboxes/roots/busybox/
 */
#pragma once

#include "providers/runtimes/runtime.h"
#include "tests/support/unit.h"

/* As root, the login is this user, who has no account. */
#define RIG_LOGIN 61234

struct box_rig {
    struct site site;
    struct runtime *runtime;
    struct root root;
    struct box_config config; /* what box_rig_start() uses; its binds are the next member */
    GPtrArray *binds;
    GPtrArray *boxes; /* all that are open, which are destroyed at the end */
    char *node, *work;
    unsigned ended;   /* how many boxes have ended by themselves */
    struct error err; /* of the last box_rig_wait() */
    GString *output;  /* of the last command, both streams */
};

/* A tree with busybox and its commands in /bin, owned as the map says. */
void busybox_root_make(const char *path, const struct id_map *ids);

/* NULL, after saying that the test is skipped, where the runtime cannot run. */
struct box_rig *box_rig_new(const struct runtime_ops *ops);
void box_rig_free(struct box_rig *rig);
DEFINE_AUTO(box_rig)

/* Whether the config can run here. If not, the refusal is checked and the test says it skips. */
bool box_rig_can(struct box_rig *rig);
void box_rig_bind(struct box_rig *rig, const char *source, const char *dest, bool writable);
/* Takes the future. Its error is in rig->err. */
bool box_rig_wait(struct box_rig *rig, struct future *future);
void box_rig_pause(struct box_rig *rig, int64_t pause_ms);
#define RIG_UNTIL(rig, condition)                                                                  \
    do {                                                                                           \
        for (int waited = 0; !(condition) && waited < 4000; waited++)                              \
            box_rig_pause(rig, 5);                                                                 \
        CU_ASSERT(!!(condition));                                                                  \
    } while (0)

/* A NULL uid is a new one. */
struct box *box_rig_open(struct box_rig *rig, const char *uid);
void box_rig_close(struct box_rig *rig, struct box *box);
/* These assert that they succeed. A NULL box is a new one. */
struct box *box_rig_start(struct box_rig *rig, struct box *box);
void box_rig_stop(struct box_rig *rig, struct box *box);

/* What the command leaves out is filled in. Its output gathers in rig->output. */
struct box_process *box_rig_exec(struct box_rig *rig, struct box *box, struct box_command command);
struct box_process *box_rig_script(struct box_rig *rig, struct box *box, const char *script);
/* Waits, releases it, and gives its status, or -1 with rig->err. */
int box_rig_finish(struct box_rig *rig, struct box_process *process);
int box_rig_run(struct box_rig *rig, struct box *box, const char *script);
/* The output of a script that must succeed. */
const char *box_rig_says(struct box_rig *rig, struct box *box, const char *script);

/* What the node holds for a uid or this site: files, mounts, cgroups and loop devices. */
char *box_rig_remains(const struct box_rig *rig, const char *uid);
/* How many processes of the node have this word as an argument. */
unsigned processes_with(const char *word);
