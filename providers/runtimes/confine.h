/*
 * confine.h - what every runtime keeps from a box: system calls, and parts of /proc and /sys.
 */
#pragma once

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

/* Each ends in NULL. A path may not exist. */
extern const char *const confine_masked_paths[];
extern const char *const confine_readonly_paths[];
