/*
 * registry_client.c - one request, to its end.
 *
 *   ask -> 2xx: done
 *       -> 3xx: ask there
 *       -> 401: get a token, or take the password, and ask again; once for each try
 *       -> what may pass: pause, and ask again for the bytes that are still missing
 */
#include "providers/runtimes/registry_client.h"

#include "base/text.h"

#define TRIES_MAX 4
#define REDIRECTS_MAX 10
#define PAUSE_FIRST_MS 250
#define PAUSE_MOST_MS SECONDS(30)

#define ACCEPT_MANIFESTS                                                                           \
    "Accept: application/vnd.oci.image.index.v1+json, "                                            \
    "application/vnd.oci.image.manifest.v1+json, "                                                 \
    "application/vnd.docker.distribution.manifest.list.v2+json, "                                  \
    "application/vnd.docker.distribution.manifest.v2+json"

struct exchange {
    struct registry_client *client;
    struct registry_request request;
    char *url;   /* being asked */
    char *realm; /* set while that is for a token */
    unsigned tries, redirects;
    bool challenged;
    bool flowing; /* this reply has begun to reach the sink */
    int64_t received;
    struct error sink_err;
};

const char *response_header(const struct http_response *response, const char *name)
{
    return response->headers ? g_hash_table_lookup(response->headers, name) : NULL;
}

/* Stricter than it need be: the text up to the path must be the same. */
static bool origins_equal(const char *a, const char *b)
{
    size_t length = (size_t)(strstr(b, "://") - b) + strlen("://");

    length += strcspn(b + length, "/?");
    return strncmp(a, b, length) == 0 && strchr("/?", a[length]);
}

static void exchange_end(struct exchange *exchange, const struct http_response *response,
                         const struct error *err)
{
    exchange->request.done(exchange->request.arg, response, err);
    g_free(exchange->url);
    g_free(exchange->realm);
    g_free(exchange);
}

static bool exchange_receive(void *arg, long status, const void *data, size_t length)
{
    struct exchange *exchange = arg;
    int64_t offset = exchange->flowing || status == 206 ? exchange->received : 0;

    exchange->flowing = true;
    exchange->received = offset + (int64_t)length;
    return exchange->request.sink(exchange->request.arg, offset, data, length, &exchange->sink_err);
}

static void exchange_answered(struct future *future, void *arg);

static void exchange_send(struct exchange *exchange, struct http_request *request)
{
    struct world *world = exchange->client->world;
    AUTO(future) sent = NULL;

    request->url = exchange->url;
    request->direct = url_is_loopback(exchange->url);
    exchange->flowing = false;
    sent = world->ops->http(world, request);
    future_then(sent, exchange_answered, exchange);
}

static void exchange_ask(struct exchange *exchange)
{
    const struct registry_client *client = exchange->client;
    g_autofree char *range = g_strdup_printf("Range: bytes=%jd-", (intmax_t)exchange->received);
    const char *headers[4] = { 0 }, **header = headers;

    if (str_equal(exchange->request.kind, "manifests"))
        *header++ = ACCEPT_MANIFESTS;
    else if (exchange->received)
        *header++ = range;
    if (origins_equal(exchange->url, client->reference->url))
        *header = client->authorization;
    exchange_send(exchange, &(struct http_request){
                                .method = exchange->request.method,
                                .headers = headers,
                                .sink = exchange->request.sink ? exchange_receive : NULL,
                                .arg = exchange,
                            });
}

static void exchange_ask_token(struct exchange *exchange)
{
    const struct registry_login *login = &exchange->client->login;
    bool trusted = origins_equal(exchange->url, exchange->realm);
    struct http_request request = { .method = "GET" };
    g_autofree char *token = NULL, *form = NULL;

    if (trusted && login->refresh_token) {
        token = g_uri_escape_string(login->refresh_token, NULL, false);
        form = g_strdup_printf("%s&grant_type=refresh_token&client_id=gpuprov&refresh_token=%s",
                               strchr(exchange->realm, '?') + 1, token);
        request = (struct http_request){ .method = "POST", .body = form };
    } else if (trusted) {
        request.user = login->user;
        request.password = login->password;
    }
    exchange_send(exchange, &request);
}

static void exchange_begin(void *arg)
{
    struct exchange *exchange = arg;

    g_clear_pointer(&exchange->realm, g_free);
    g_free(exchange->url);
    exchange->url = g_strjoin("/", exchange->client->reference->url, exchange->request.kind,
                              exchange->request.name, NULL);
    exchange->redirects = 0;
    exchange_ask(exchange);
}

static bool exchange_go(struct exchange *exchange, const char *url, struct error *err)
{
    if (!g_str_has_prefix(url, "https://") &&
        !(g_str_has_prefix(url, "http://") && url_is_loopback(url) &&
          url_is_loopback(exchange->client->reference->url)))
        return error_set(err, ERR_FAILED, "the registry leads to an address without HTTPS");
    if (exchange->redirects++ > REDIRECTS_MAX)
        return error_set(err, ERR_FAILED, "the registry redirects more than %d times",
                         REDIRECTS_MAX);
    str_set(&exchange->url, url);
    (exchange->realm ? exchange_ask_token : exchange_ask)(exchange);
    return true;
}

/* The value of a challenge's parameter, quoted or not, or NULL. */
static char *challenge_get(const char *challenge, const char *name)
{
    g_autofree char *pattern = g_strdup_printf("[ ,]%s *= *(?|\"([^\"]*)\"|([^ ,]+))", name);
    g_autoptr(GRegex) regex = g_regex_new(pattern, G_REGEX_CASELESS | G_REGEX_RAW, 0, NULL);
    g_autoptr(GMatchInfo) match = NULL;

    return g_regex_match(regex, challenge, 0, &match) ? g_match_info_fetch(match, 1) : NULL;
}

/* It asks for no more than this repository's images, whatever scope the challenge names. */
static char *challenge_url(const char *challenge, const char *repository)
{
    g_autofree char *realm = challenge_get(challenge, "realm");
    g_autofree char *service = challenge_get(challenge, "service");
    GString *url = g_string_new(realm);

    g_string_append_printf(url, "%cscope=repository%%3A", strchr(url->str, '?') ? '&' : '?');
    g_string_append_uri_escaped(url, repository, NULL, false);
    g_string_append(url, "%3Apull");
    if (service)
        g_string_append_uri_escaped(g_string_append(url, "&service="), service, NULL, false);
    return g_string_free(url, false);
}

static void exchange_authorize(struct exchange *exchange, const char *scheme, const char *secret)
{
    g_free(exchange->client->authorization);
    exchange->client->authorization = g_strconcat("Authorization: ", scheme, " ", secret, NULL);
    exchange_begin(exchange);
}

static bool login_refused(const struct registry_client *client, struct error *err)
{
    const struct registry_login *login = &client->login;

    if (login->user || login->refresh_token)
        return error_set(err, ERR_CREDENTIALS,
                         "access is denied to the login in %s, or there is no such repository",
                         login->file);
    if (login->helper)
        return error_set(err, ERR_CREDENTIALS,
                         "access is denied, and gpuprov does not run docker-credential-%s; put a "
                         "login for %s under \"auths\" in %s",
                         login->helper, client->reference->host, login->file);
    return error_set(err, ERR_CREDENTIALS,
                     "access is denied, or there is no such repository; if it is private, run "
                     "`docker login %s`, which writes %s",
                     client->reference->host, login->file);
}

static bool exchange_log_in(struct exchange *exchange, const char *challenge, struct error *err)
{
    const struct registry_client *client = exchange->client;
    g_autofree char *pair = NULL, *encoded = NULL;

    exchange->challenged = true;
    if (g_ascii_strncasecmp(challenge, "Bearer ", strlen("Bearer ")) == 0) {
        exchange->realm = challenge_url(challenge, client->reference->repository);
        return exchange_go(exchange, exchange->realm, err);
    }
    if (g_ascii_strncasecmp(challenge, "Basic", strlen("Basic")) != 0 || !client->login.user)
        return login_refused(client, err);
    pair = g_strconcat(client->login.user, ":", client->login.password, NULL);
    encoded = g_base64_encode((const guchar *)pair, strlen(pair));
    exchange_authorize(exchange, "Basic", encoded);
    return true;
}

static bool exchange_take_token(struct exchange *exchange, const GString *body, struct error *err)
{
    g_autoptr(json_object) reply = json_parse(body->str, -1, err);
    const char *token = json_get_string(reply, "token");

    if (!token || !*token)
        token = json_get_string(reply, "access_token");
    if (!token)
        return error_set(err, ERR_FAILED, "the registry's token service gave no token");
    exchange_authorize(exchange, "Bearer", token);
    return true;
}

static bool exchange_refused(const struct exchange *exchange, const struct http_response *response,
                             struct error *err)
{
    g_autoptr(json_object) reply = json_parse(response->body->str, -1, err);
    const char *message = json_get_string(json_at(json_get(reply, "errors"), 0), "message");
    g_autofree char *said = text_printable(message ? message : "");
    const char *name = exchange->request.name;
    long status = response->status;

    if (status == 401 || status == 403)
        return login_refused(exchange->client, err);
    if (status == 404 && !exchange->realm)
        return error_set(err, ERR_GONE, "the registry has no %s %s in %s",
                         strchr(name, ':') ? "digest" : "tag", name,
                         exchange->client->reference->repository);
    if (status == 429)
        return error_set(err, ERR_THROTTLED,
                         "the registry's rate limit is reached; wait, or log in for a higher one");
    return error_set(err, status >= 500 || status == 408 ? ERR_TRANSIENT : ERR_FAILED,
                     "the registry answered HTTP %ld%s%.300s", status, *said ? ": " : "", said);
}

/* Ends the exchange or carries it on. If it returns false, it did neither. */
static bool exchange_follow(struct exchange *exchange, const struct http_response *response,
                            struct error *err)
{
    const char *challenge = response_header(response, "www-authenticate");

    if (response->status / 100 == 2 && exchange->realm)
        return exchange_take_token(exchange, response->body, err);
    if (response->status / 100 == 2) {
        exchange_end(exchange, response, NULL);
        return true;
    }
    if (response->status / 100 == 3 && response->redirect)
        return exchange_go(exchange, response->redirect, err);
    if (response->status == 401 && challenge && !exchange->challenged &&
        origins_equal(exchange->url, exchange->client->reference->url))
        return exchange_log_in(exchange, challenge, err);
    return exchange_refused(exchange, response, err);
}

static void exchange_answered(struct future *future, void *arg)
{
    struct exchange *exchange = arg;
    struct loop *loop = exchange->client->world->loop;
    const struct http_response *response = future_error(future) ? NULL : future_value(future);
    int64_t pause_ms = response ? response->retry_after_ms : 0;
    struct error err = { 0 };

    if (!response)
        err = exchange->sink_err.kind ? exchange->sink_err : *future_error(future);
    else if (exchange_follow(exchange, response, &err))
        return;
    if (!error_may_pass(&err) || ++exchange->tries == TRIES_MAX || pause_ms > PAUSE_MOST_MS ||
        loop_closing(loop)) {
        exchange_end(exchange, NULL, &err);
        return;
    }
    exchange->challenged = false;
    pause_ms = MAX(pause_ms, loop_backoff_ms(loop, exchange->tries, PAUSE_FIRST_MS, PAUSE_MOST_MS));
    loop_after(loop, pause_ms, exchange_begin, exchange);
}

void registry_client_send(struct registry_client *client, const struct registry_request *request)
{
    struct exchange *exchange = g_new(struct exchange, 1);

    *exchange = (struct exchange){ client, *request };
    exchange_begin(exchange);
}

bool registry_client_init(struct registry_client *client, struct world *world,
                          const char *reference, struct error *err)
{
    *client = (struct registry_client){ world, reference_parse(reference, err) };
    return client->reference && registry_login_read(&client->login, client->reference->host, err);
}

void registry_client_done(struct registry_client *client)
{
    reference_free(client->reference);
    registry_login_done(&client->login);
    g_free(client->authorization);
}
