/*
 * sandbox.h - the `sandbox` commands, which both programs have. They differ only in a struct reach.
 */
#pragma once

#include "transports/control/world.h"

#define SANDBOX_SUMMARY "Make sandboxes, run commands in them, and copy their files"

/* How a program finds agents and calls them. A node is whatever the program takes it to be. */
struct reach {
    const char *program;
    const GOptionEntry *options; /* which every command takes */
    const char *authority;       /* of the policies that flags set */

    /* After the options are read. NULL means that it has reported why not. */
    struct loop *(*open)(void);
    /* Also after an open that failed. */
    void (*close)(void);

    /* Those that may have sandboxes of a template, or with NULL of any. The caller unrefs it. */
    GPtrArray *(*nodes)(const char *template, struct error *err);
    /* The node for a new sandbox. If *id is NULL, it may set one to ask for, which the caller
     * frees. */
    void *(*pick)(const char *template, char **id, struct error *err);
    /* The node that a name alone points to, and the id there, which is lent. Or NULL, ERR_GONE. */
    void *(*locate)(const char *name, const char **id, struct error *err);
    /* NULL where there is only ever one. */
    const char *(*label)(const void *node);
    struct future *(*send)(void *node, const struct agent_call *call);
};

/* argv[0] is the word after `sandbox`, or NULL. Returns the exit status. */
int sandbox_main(const struct reach *reach, char **argv);
