/*
 * marked.h - one line of ours in a file of the user's.
 *
 * The line goes first and ends in a mark made from the agent's directory. So taking it out gives
 * back the user's bytes exactly, and agents that share a login leave each other's lines alone.
 */
#pragma once

#include "reconcile/agent/account.h"

/* As in gpuprov-0123456789abcdef. The caller frees it. */
char *marked_name(const char *home);

/* Makes `line` the text's one line with the mark, or with NULL none. Returns whether it changed. */
bool marked_edit(GString *text, const char *home, const char *line);

/* Held from reading such a text until writing it, also across hosts that share the user's home. */
struct marked_turn *marked_turn_take(const struct account *account, struct error *err);
void marked_turn_free(struct marked_turn *turn);
DEFINE_AUTO(marked_turn)

/* The same edit of a file in ~/.ssh, which keeps its mode and any link that leads to it. */
bool marked_ssh_file(const struct account *account, const char *name, const char *home,
                     const char *line, struct error *err);
