/*
 * confine.h - what every runtime keeps from a box: system calls, capabilities, and parts of /proc
 * and /sys.
 */
#pragma once

#include <linux/capability.h>
#include <linux/filter.h>

#include "base/error.h"

/* Where no rule matches, a call gives ENOSYS, so that a library falls back to an older one. */
struct syscall_rule {
    const char *name; /* it may be of another processor, or newer than libseccomp */
    int refusal;      /* an errno, or 0 to allow it */
    /* Unless the mask is 0, only when (that argument & mask) == value. */
    unsigned argument;
    uint64_t mask, value;
};

/* Of struct syscall_rule. The caller unrefs it. */
GArray *confine_rules(void);
/*
 * The rules compiled, in memory that is never freed. They are for this processor's own calling
 * convention, and a call by any other ends the process.
 */
bool confine_filter(struct sock_fprog *filter, struct error *err);

/*
 * Keeps this process, which has CAP_SYS_ADMIN, and all that it starts from giving any file a
 * set-user-ID or set-group-ID bit. On the node such a program would run as the login.
 */
bool confine_set_id(struct error *err);

/* What a box that writes in place keeps in its user namespace, so that it can install packages. */
#define SETUP_CAPABILITIES                                                                         \
    (1U << CAP_CHOWN | 1U << CAP_DAC_OVERRIDE | 1U << CAP_FOWNER | 1U << CAP_FSETID |              \
     1U << CAP_KILL | 1U << CAP_SETGID | 1U << CAP_SETUID)
#define SETUP_CAPABILITY_NAMES                                                                     \
    "CAP_CHOWN CAP_DAC_OVERRIDE CAP_FOWNER CAP_FSETID CAP_KILL CAP_SETGID CAP_SETUID"

/* Each ends in NULL. A path may not exist. */
extern const char *const confine_masked_paths[];
extern const char *const confine_readonly_paths[];
