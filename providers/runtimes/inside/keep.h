/*
 * keep.h - the two programs of inside.h that last as long as a box. Each returns its exit status.
 */
#pragma once

#include "spec/sandbox.h"

int keep_run(enum restart restart, char *const *words);
int pause_run(void);

/* In a child: clears its signals and runs the words, or says why not and ends with 126 or 127. */
G_GNUC_NORETURN void command_become(char *const *words);
/* From waitpid()'s status to a shell's. */
int command_status(int wait_status);
