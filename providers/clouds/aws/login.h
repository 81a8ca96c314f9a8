/*
 * login.h - a search for a key, and the sources that it tries.
 *
 * An error names where a key came from, and never any part of it.
 */
#pragma once

#include "providers/clouds/aws/aws.h"

struct login_state {
    struct cloud_call *call;
    struct aws_config *config;
    GPtrArray *roles; /* the profiles whose roles are yet to be assumed, the next one last */
    struct aws_key key;
    char *source; /* where the key comes from, for errors */
    char **argv;
    char *url;
    char *header;
};

/* A source that is not set up is skipped. One that is set up and does not work ends the search. */
enum outcome {
    SOURCE_SKIPPED,
    SOURCE_TAKEN,
    SOURCE_FAILED,
};

static inline enum outcome taken_if(bool success)
{
    return success ? SOURCE_TAKEN : SOURCE_FAILED;
}

/* A source that is taken has set the key, or has sent the request that will. */
typedef enum outcome login_source(struct login_state *login, const char *profile,
                                  struct error *err);

/* credentials.c */
login_source from_variables, from_credentials_file, from_config_file, from_process, from_sso,
    from_console;
/* machine.c */
login_source from_container, from_metadata;

const char *login_variable(const struct login_state *login, const char *name);
const char *login_setting(const struct login_state *login, const char *profile, const char *key);
/* The name may be NULL. */
void login_source_name(struct login_state *login, const char *what, const char *name);
/* Makes it ERR_CREDENTIALS, unless it is an outage, which must not stop the provider for good. */
bool login_source_failed(const struct login_state *login, struct error *err);
bool login_key_missing(struct error *err);

/* The token and the expiry, which is ISO 8601, may be NULL. */
bool login_key_take(struct login_state *login, const char *id, const char *secret,
                    const char *token, const char *expiry, struct error *err);
bool login_key_take_json(struct login_state *login, const GString *text, const char *token_key,
                         struct error *err);
/* The caller frees it. */
char *login_token_read(const struct login_state *login, const char *path, struct error *err);
/* Whether it can go in a header. */
bool login_text_is_line(const char *text);
