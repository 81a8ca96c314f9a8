/*
 * inside.h - programs that run inside a box, with no more privilege than its own commands. So a
 * path means what it does there, and the image need hold nothing.
 *
 *   keep RESTART WORD...   Runs the box's command, again as RESTART says (never, on-failure or
 *                          always). Descriptor 1 is its log, a file open to read and write, which
 *                          is kept to the last 4 to 8 MiB. Descriptor 2 is a file that is rewritten
 *                          as {"status", "restarts"} at each exit. At the end it ends the box, by
 *                          SIGTERM to process 1.
 *   pack PATH              A file or tree, as tar, on standard output.
 *   unpack PATH            The reverse, as cp -r would place it: under PATH if that is a directory.
 *   read PATH              A file's bytes.
 *   write PATH [MODE]      Standard input, whole or not at all; parents are made.
 *   processes              [{"pid", "parent", "command"}] of every other process.
 *   pause                  Process 1 for a runtime that has none: reaps, and ends on SIGTERM. If
 *                          that came from outside, it is passed on and the others are awaited. It
 *                          prints an empty line once it is ready.
 *
 * A failure is one line on standard error, and a status below.
 */
#pragma once

enum {
    INSIDE_FAILED = 1,
    INSIDE_NOT_FOUND = 2,
    INSIDE_FULL = 3,
};

/* argv[0] is the program's name above. Returns the exit status. */
int inside_main(char *const *argv);
