/*
 * registry.h - images in an OCI registry, for the controller. The agent contacts none.
 */
#pragma once

#include "transports/control/world.h"

/* Gives the digest, as text, that a reference has now. One that names a digest asks nobody. */
struct future *registry_resolve(struct world *world, const char *reference);
/*
 * Gives the path of an OCI layout under the world's home that holds the image of that digest for a
 * processor, as uname names it. What is there already is not fetched again.
 */
struct future *registry_fetch(struct world *world, const char *reference, const char *digest,
                              const char *machine);
