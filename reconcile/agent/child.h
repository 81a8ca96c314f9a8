/*
 * child.h - starting processes, and ending them.
 *
 * 1. A child gets a session of its own, three descriptors, and every signal at its default.
 * 2. A pid is signalled only if it is an unreaped child, or carries the agent's own variable.
 */
#pragma once

#include "reconcile/agent/account.h"

#define CHILD_ARGV(...) ((const char *const[]){ __VA_ARGS__, NULL })

struct child {
    const char *const *argv;       /* the program is looked for on the PATH of env */
    char **env;                    /* NULL for this process's */
    const char *directory;         /* likewise */
    const struct account *account; /* likewise */
    int input;                     /* -1 for /dev/null */
    int output, errors;
    int orphan_signal; /* what it gets if this process dies, or 0 */
};

/* The pid, or -1; ERR_GONE if there is no such program. */
pid_t child_start(const struct child *child, struct error *err);
/* From waitpid()'s status to a shell's. */
int child_status(int wait_status);
/* The shell's status for a program that could not be started. */
int child_failure_status(const struct error *err);
/* bash if there is one, else sh. The caller frees it. */
char *child_shell(void);

/*
 * Runs a program to its end, and appends what it printed to output. The account, the input and the
 * output may be NULL. A status other than 0 is ERR_FAILED, with the program's complaint.
 */
bool child_run(const char *const *argv, const struct account *account, const GString *input,
               GString *output, int64_t timeout_ms, struct error *err);
/* Ends and reaps one child: by SIGTERM, and soon after by SIGKILL. */
void child_end(pid_t pid);

/* Likewise every descendant of this process, which is a subreaper. False if one will not end. */
bool children_end(void);
/* Likewise every other process that has this NAME=value in its environment. */
bool strays_end(const char *variable, struct error *err);
