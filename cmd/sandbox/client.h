/*
 * client.h - what the sandbox commands share: their flags, and calls to nodes.
 *
 * A node that cannot be reached is ERR_UNREACHABLE. ERR_GONE is only ever a node's own answer.
 */
#pragma once

#include "cmd/sandbox/sandbox.h"

/* Of `exec` and `run`, whose other statuses are the command's. */
#define EXIT_TIMED_OUT 124
#define EXIT_NOT_RUN 255

#define LOOK_TIMEOUT_MS SECONDS(30)
#define CHANGE_TIMEOUT_MS MINUTES(10)

/* Lists end in NULL, and are NULL when empty. */
struct flags {
    char **words;   /* before any `--` */
    char **command; /* after it */
    char *id, *boot;
    char *cpus, *memory, *pids, *disk, *gpus, *restart;
    char **mounts;
    char *network, **allow, *idle_timeout, *ttl;
    char **env, *workdir;
    char *timeout, *grace;
    char *template;
    gboolean terminal, no_input, follow, json, all, no_wait;
};

struct client {
    const struct reach *reach;
    const struct flags *flags;
    struct loop *loop;
};

/* One sandbox. The id is lent. */
struct target {
    void *node;
    const char *id;
};

/* Each returns the exit status, or -1 with an error to report. */
typedef int sandbox_verb(const struct client *client, struct error *err);
sandbox_verb verb_create, verb_run, verb_exec, verb_logs, verb_cp, verb_list, verb_start, verb_stop,
    verb_delete;

/* The method is named without its prefix. */
struct future *client_send(const struct client *client, void *node, struct agent_call call);
/* The result, which the future lends, or NULL. */
json_object *client_await(const struct client *client, void *node, struct future *answer,
                          struct error *err);
/* Both in one. The caller puts the result. */
json_object *client_call(const struct client *client, void *node, struct agent_call call,
                         struct error *err);
/* Sends the same call to every node. The caller unrefs the array of futures. */
GPtrArray *client_send_all(const struct client *client, const GPtrArray *nodes,
                           struct agent_call call);
/* Asks all nodes at once, unless the name says where it is. */
bool client_locate(const struct client *client, const char *name, struct target *target,
                   struct error *err);
/* New params that name it. */
json_object *target_params(const struct target *target);

/* From the flags. Each adds to a call's params. */
bool params_add_create(const struct client *client, json_object *params, struct error *err);
/* A map of --env, under "env", and --workdir. */
bool params_add_surroundings(const struct flags *flags, json_object *params, struct error *err);
/* The text may be NULL. */
bool params_add_duration(json_object *params, const char *name, const char *flag, const char *text,
                         struct error *err);
/* The words after `--`, as a list. One word that is more than a name is given to a shell. */
json_object *command_words(const struct flags *flags);
