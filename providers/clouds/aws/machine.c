/*
 * machine.c - keys that AWS gives to the container or the instance that this program runs in.
 */
#include "providers/clouds/aws/login.h"

#define METADATA_TIMEOUT_MS SECONDS(1)
#define CONTAINER_URL "http://169.254.170.2"
#define METADATA_URL "http://169.254.169.254"
#define METADATA_ROLES "latest/meta-data/iam/security-credentials/"

static struct future *machine_ask(struct cloud_call *call, const char *method)
{
    const struct login_state *login = aws_state(call);
    struct world *world = call->provider->world;
    const char *const headers[] = { login->header, NULL };

    return world->ops->http(world, &(struct http_request){ .method = method,
                                                           .url = login->url,
                                                           .headers = headers,
                                                           .direct = true,
                                                           .timeout_ms = METADATA_TIMEOUT_MS });
}

static struct future *machine_get(struct cloud_call *call, void *arg, const char *page)
{
    return machine_ask(call, "GET");
}

static struct future *machine_put(struct cloud_call *call, void *arg, const char *page)
{
    return machine_ask(call, "PUT");
}

static bool machine_key_read(struct cloud_call *call, struct cloud_reply *reply, struct error *err)
{
    if (!reply->failure)
        return login_key_take_json(reply->arg, reply->http->body, "Token", err);
    *err = *reply->failure;
    return login_source_failed(reply->arg, err);
}

static void machine_key_get(struct login_state *login)
{
    cloud_send(login->call, &(struct cloud_request){ .send = machine_get,
                                                     .parse = machine_key_read,
                                                     .arg = login,
                                                     .tolerate = TOLERATE_ALL });
}

static bool header_set(struct login_state *login, const char *name, const char *value,
                       struct error *err)
{
    if (!login_text_is_line(value))
        return error_set(err, ERR_CREDENTIALS, "%s: its token is not one line", login->source);
    g_free(login->header);
    login->header = g_strjoin(": ", name, value, NULL);
    return true;
}

/* A token may go in the clear only to this machine, or to the agents of ECS and EKS. */
static bool container_url_is_safe(const char *url)
{
    return g_regex_match_simple("^(https://|http://(localhost|127(\\.[0-9]+){3}|\\[::1\\]|"
                                "169\\.254\\.170\\.23?|\\[fd00:ec2::23\\])(:[0-9]+)?(/|\\z))",
                                url, G_REGEX_RAW, 0);
}

enum outcome from_container(struct login_state *login, const char *profile, struct error *err)
{
    const char *relative = login_variable(login, "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI");
    const char *full = login_variable(login, "AWS_CONTAINER_CREDENTIALS_FULL_URI");
    const char *path = login_variable(login, "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE");
    g_autofree char *token = NULL;

    if (!relative && !full)
        return SOURCE_SKIPPED;
    login_source_name(login, "the container's credentials", NULL);
    login->url = relative ? g_strconcat(CONTAINER_URL, relative, NULL) : g_strdup(full);
    if (!container_url_is_safe(login->url))
        return taken_if(error_set(err, ERR_CREDENTIALS,
                                  "%s: the URI must use https, or name this machine",
                                  login->source));
    token = path ? login_token_read(login, path, err)
                 : g_strdup(login_variable(login, "AWS_CONTAINER_AUTHORIZATION_TOKEN"));
    if ((path && !token) || (token && !header_set(login, "Authorization", token, err)))
        return SOURCE_FAILED;
    machine_key_get(login);
    return SOURCE_TAKEN;
}

static void metadata_url_set(struct login_state *login, const char *path, const char *role)
{
    const char *endpoint = login_variable(login, "AWS_EC2_METADATA_SERVICE_ENDPOINT");

    g_free(login->url);
    login->url = g_build_path("/", endpoint ? endpoint : METADATA_URL, path, role, NULL);
}

/* Most machines are not instances. On one that has given a key before, silence is an outage. */
static bool metadata_failed(struct cloud_call *call, struct cloud_reply *reply, struct error *err)
{
    *err = *reply->failure;
    return aws_session(call)->key.id ? login_source_failed(reply->arg, err)
                                     : login_key_missing(err);
}

static bool metadata_role_read(struct cloud_call *call, struct cloud_reply *reply,
                               struct error *err)
{
    if (reply->failure)
        return metadata_failed(call, reply, err);
    metadata_url_set(reply->arg, METADATA_ROLES, g_strstrip(reply->http->body->str));
    machine_key_get(reply->arg);
    return true;
}

static bool metadata_token_read(struct cloud_call *call, struct cloud_reply *reply,
                                struct error *err)
{
    if (reply->failure)
        return metadata_failed(call, reply, err);
    if (!header_set(reply->arg, "x-aws-ec2-metadata-token", reply->http->body->str, err))
        return login_key_missing(err);
    metadata_url_set(reply->arg, METADATA_ROLES, NULL);
    cloud_send(call, &(struct cloud_request){ .send = machine_get,
                                              .parse = metadata_role_read,
                                              .arg = reply->arg,
                                              .tolerate = TOLERATE_ALL });
    return true;
}

enum outcome from_metadata(struct login_state *login, const char *profile, struct error *err)
{
    if (aws_config_flag(login->config, "AWS_EC2_METADATA_DISABLED"))
        return SOURCE_SKIPPED;
    login_source_name(login, "the instance's role", NULL);
    metadata_url_set(login, "latest/api/token", NULL);
    header_set(login, "x-aws-ec2-metadata-token-ttl-seconds", "60", err);
    cloud_send(login->call, &(struct cloud_request){ .send = machine_put,
                                                     .parse = metadata_token_read,
                                                     .arg = login,
                                                     .once = !aws_session(login->call)->key.id,
                                                     .tolerate = TOLERATE_ALL });
    return SOURCE_TAKEN;
}
