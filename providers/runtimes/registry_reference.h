/*
 * registry_reference.h - [HOST[:PORT]/]REPOSITORY[:TAG][@DIGEST], as Docker reads it, and the login
 * that Docker's configuration has for it.
 */
#pragma once

#include "base/error.h"

#define REGISTRY_DEFAULT "docker.io"

struct reference {
    char *host;       /* with any port */
    char *repository; /* with the default registry's "library/" */
    char *tag;        /* "latest" if none was given */
    char *digest;     /* or NULL */
    char *url;        /* of the repository, in the distribution API */
};

struct reference *reference_parse(const char *text, struct error *err);
void reference_free(struct reference *reference);
DEFINE_AUTO(reference)

/* It accepts NULL. */
bool url_is_loopback(const char *url);

/* Any of it may be NULL. */
struct registry_login {
    char *file; /* where it was looked for */
    char *user, *password;
    char *refresh_token;
    char *helper; /* a credential helper that Docker would have run */
};

/* No file, or no entry for the host, is success. */
bool registry_login_read(struct registry_login *login, const char *host, struct error *err);
void registry_login_done(struct registry_login *login);
