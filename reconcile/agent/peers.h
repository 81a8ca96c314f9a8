/*
 * peers.h - what a node knows of the others: their addresses, and how to log in to them.
 *
 * Neither a host file nor ssh_config can quote every value, so a value that could be read as
 * anything but itself is refused before a file is touched.
 */
#pragma once

#include "base/json.h"
#include "reconcile/agent/account.h"

/* Each of these takes the params of a configure call. */
bool peers_check(const json_object *config, const char *home, struct error *err);
/* Writes the host file, and sets up SSH between the peers or takes it away. */
bool peers_join(const json_object *config, const struct account *account, const char *home,
                struct error *err);

/* Takes the agent's lines out of ~/.ssh. */
bool peers_leave(const struct account *account, const char *home, struct error *err);
