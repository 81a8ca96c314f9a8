/*
 * accounts.h - every cloud account that the user has, asked at once, with no journal and no lock.
 *
 * 1. An account is one that the spec or the user names, or a cloud of the registry whose login
 *    finds credentials in the environment or in a file. No request is sent to find that out.
 * 2. No account waits for another, and all are given up on together.
 */
#pragma once

#include "reconcile/kind.h"

enum account_state {
    ACCOUNT_ANSWERED, /* all that it was asked, which may be nothing */
    ACCOUNT_UNCONFIGURED,
    ACCOUNT_FAILED,
    ACCOUNT_LATE,
};

struct account {
    char *name;
    const struct cloud_ops *ops;
    struct provider *provider; /* NULL if the type needs settings and has none */
    bool named;                /* by the spec or the user, */
    bool needed;               /* and by a cluster */
    GPtrArray *regions;        /* that clusters name for it */
    enum account_state state;
    struct error err; /* why it is in any other state than answered */

    GPtrArray *calls;
    unsigned pending;
};

struct accounts {
    struct world *world;
    GPtrArray *all; /* by name */
};

/*
 * Takes the world. The spec may be NULL. So may `only`, a list of providers' names or types that
 * ends in NULL; one that is neither gives NULL and an error.
 */
struct accounts *accounts_new(const struct registry *registry, const struct spec *spec,
                              const char *const *only, struct world *world, struct error *err);
/* Cancels what is still under way, whose callbacks run. */
void accounts_free(struct accounts *accounts);
DEFINE_AUTO(accounts)

/* Begins the login. False if that shows at once that there is no use in asking. */
bool account_open(struct account *account);
/* Lends the call's future. What the input points to must outlive the accounts. */
struct future *account_ask(struct account *account, enum cloud_op op, struct cloud_input input);
/* Those that clusters name for it, or else its default ones. None means one call, with none. */
GPtrArray *account_regions(const struct account *account);
/* Until every call, and every one made from an answer, has ended or the time is up. */
void accounts_wait(struct accounts *accounts, int64_t timeout_ms);
