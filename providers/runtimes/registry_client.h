/*
 * registry_client.h - requests to one repository, with logging in, redirects and repeats.
 *
 * 1. A login goes only to the registry and the token service that it names, and a token only to
 *    the registry. Where a redirect leads to another origin, neither follows.
 * 2. Nothing goes without TLS, except between a registry on loopback and other such addresses.
 */
#pragma once

#include "providers/runtimes/registry_reference.h"
#include "transports/control/world.h"

struct registry_client {
    struct world *world;
    struct reference *reference;
    struct registry_login login;
    char *authorization; /* the header that the registry last led to */
};

struct registry_request {
    const char *method;
    const char *kind; /* "manifests" or "blobs" */
    const char *name; /* a tag or a digest */
    /* Optional: takes the body. After a repeat, the offset may go back to 0. */
    bool (*sink)(void *arg, int64_t offset, const void *data, size_t length, struct error *err);
    /* Called once, from the loop, with a response of status 2xx or else the error. */
    void (*done)(void *arg, const struct http_response *response, const struct error *err);
    void *arg;
};

/* After a failure too, it needs registry_client_done(). */
bool registry_client_init(struct registry_client *client, struct world *world,
                          const char *reference, struct error *err);
void registry_client_done(struct registry_client *client);
/* The client and the request's texts last until it is done. */
void registry_client_send(struct registry_client *client, const struct registry_request *request);
/* Or NULL. */
const char *response_header(const struct http_response *response, const char *name);
