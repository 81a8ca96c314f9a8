/*
 * egress.h - a box's way out. Its namespace has no route to anywhere: the agent listens inside it,
 * and makes the connections that the policy allows. So with no agent, nothing gets out.
 */
#pragma once

#include "providers/runtimes/runtime.h"

/* Opens nothing until a box needs it. */
struct egress *egress_new(const struct site *site);
/* After every box is detached. */
void egress_free(struct egress *egress);

/*
 * Gives a live box this policy, which is copied and may be NULL for none. It may be new, adopted,
 * or have another policy, whose connections end unless this one allows them. None costs nothing.
 */
struct future *egress_set(struct egress *egress, const struct box *box,
                          const struct network_spec *policy);
/* Ends its connections and frees all that was kept for it, if anything. */
void egress_drop(struct egress *egress, const char *uid);
