/*
 * account.h - the login that the agent works for.
 *
 * `start` runs as that login and records what it finds about itself, since a static program cannot
 * ask NSS, and since neither sudo nor a boot would pass any of it on.
 */
#pragma once

#include <sys/resource.h>
#include <sys/types.h>

#include "base/error.h"

#define ACCOUNT_LIMIT_COUNT 4

struct account {
    uid_t uid;
    gid_t gid;
    GArray *groups; /* of gid_t */
    mode_t umask;
    struct rlimit limits[ACCOUNT_LIMIT_COUNT];
    char **env;
    bool resident; /* the machine is a node, and not the controller's own */
    bool elevated; /* the agent became root through sudo */
};

/* This process's. Unless resident, it keeps only the plainest variables. */
struct account *account_capture(bool resident);
/* Fails as home_read() does. */
struct account *account_load(const char *home, struct error *err);
bool account_save(const struct account *account, const char *home, struct error *err);
void account_free(struct account *account);
DEFINE_AUTO(account)

/*
 * From here on a root process opens and makes files as the account would, or with NULL as root
 * again. So they belong to the login, and a home on NFS that distrusts root still works.
 */
void account_own_files(const struct account *account);
/* For good, between fork and exec. */
bool account_become(const struct account *account);
