/*
 * boot.h - coming back after a reboot: by a systemd unit for root under systemd, else by cron.
 *
 * Where there is neither, both succeed and do nothing. Both can be repeated.
 */
#pragma once

#include "reconcile/agent/account.h"

bool boot_arrange(const struct account *account, const char *home, struct error *err);
bool boot_undo(const struct account *account, const char *home, struct error *err);
