#include "providers/runtimes/registry_reference.h"

#include <arpa/inet.h>

#include "base/file.h"
#include "base/json.h"
#include "providers/runtimes/image_hash.h"

#define NAME_BYTES_MAX 255
#define TEXT_BYTES_MAX 1024
#define CONFIG_BYTES_MAX MIB(4)

#define LABEL "[a-zA-Z0-9]([a-zA-Z0-9-]*[a-zA-Z0-9])?"
#define HOST "(" LABEL "(\\." LABEL ")*|\\[[a-fA-F0-9:]+\\])(:[0-9]{1,5})?"
#define COMPONENT "[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*"
#define REPOSITORY COMPONENT "(/" COMPONENT ")*"
#define TAG "[a-zA-Z0-9_][a-zA-Z0-9_.-]{0,127}"
#define MATCHES(pattern, text) g_regex_match_simple("\\A" pattern "\\z", text, 0, 0)

bool url_is_loopback(const char *url)
{
    g_autofree char *host = NULL;
    struct in_addr address;

    if (!url || !g_uri_split_network(url, G_URI_FLAGS_ENCODED, NULL, &host, NULL, NULL))
        return false;
    return str_equal(host, "localhost") || str_equal(host, "::1") ||
           (inet_pton(AF_INET, host, &address) == 1 && ntohl(address.s_addr) >> 24 == 127);
}

/* Ends the text at a mark, if there is one, and gives a copy of what followed. */
static char *text_cut(char *mark)
{
    if (!mark)
        return NULL;
    *mark = '\0';
    return g_strdup(mark + 1);
}

/* The default registry goes by three names. */
static const char *host_canonical(const char *host)
{
    return str_equal(host, "index." REGISTRY_DEFAULT) ||
                   str_equal(host, "registry-1." REGISTRY_DEFAULT)
               ? REGISTRY_DEFAULT
               : host;
}

static void reference_split(struct reference *reference, const char *text)
{
    g_autofree char *name = g_strdup(text), *first = NULL;
    const char *path = name;
    char *last;

    reference->digest = text_cut(strchr(name, '@'));
    last = strrchr(name, '/');
    reference->tag = text_cut(strchr(last ? last : name, ':'));
    first = g_strndup(name, strcspn(name, "/"));
    /* The first name is a host if it could not be a repository's, or has a dot. */
    if (last && (strpbrk(first, ".:" G_CSET_A_2_Z) || str_equal(first, "localhost")))
        path += strlen(first) + 1;
    reference->host = g_strdup(path == name ? REGISTRY_DEFAULT : host_canonical(first));
    reference->repository = str_equal(reference->host, REGISTRY_DEFAULT) && !strchr(path, '/')
                                ? g_strconcat("library/", path, NULL)
                                : g_strdup(path);
    if (!reference->tag)
        reference->tag = g_strdup("latest");
}

static bool reference_check(const struct reference *reference, struct error *err)
{
    if (strlen(reference->repository) > NAME_BYTES_MAX)
        return error_set(err, ERR_INVALID, "its name is longer than the limit of %d bytes",
                         NAME_BYTES_MAX);
    if (!MATCHES(HOST, reference->host) || !MATCHES(REPOSITORY, reference->repository) ||
        !MATCHES(TAG, reference->tag))
        return error_set(
            err, ERR_INVALID,
            "not a reference such as example.com/team/name:tag, with a lowercase name");
    return !reference->digest || digest_check(reference->digest, err);
}

struct reference *reference_parse(const char *text, struct error *err)
{
    AUTO(reference) reference = g_new0(struct reference, 1);
    g_autofree char *plain = NULL;

    if (strlen(text) > TEXT_BYTES_MAX) {
        error_set(err, ERR_INVALID, "it is longer than the limit of %d bytes", TEXT_BYTES_MAX);
        return NULL;
    }
    reference_split(reference, text);
    if (!reference_check(reference, err))
        return NULL;
    plain = g_strconcat("http://", reference->host, NULL);
    reference->url = g_strconcat(url_is_loopback(plain) ? "http://" : "https://",
                                 str_equal(reference->host, REGISTRY_DEFAULT) ? "registry-1." : "",
                                 reference->host, "/v2/", reference->repository, NULL);
    return g_steal_pointer(&reference);
}

void reference_free(struct reference *reference)
{
    if (!reference)
        return;
    g_free(reference->host);
    g_free(reference->repository);
    g_free(reference->tag);
    g_free(reference->digest);
    g_free(reference->url);
    g_free(reference);
}

/* A key is a host, or a URL on it. */
static json_object *host_member(json_object *table, const char *host)
{
    if (json_get(table, host))
        return json_get(table, host);
    json_object_object_foreach(table, key, value) {
        const char *start = strstr(key, "://") ? strstr(key, "://") + strlen("://") : key;
        g_autofree char *name = g_strndup(start, strcspn(start, "/"));

        if (str_equal(host_canonical(name), host))
            return value;
    }
    return NULL;
}

static char *text_or_null(const char *text)
{
    return text && *text ? g_strdup(text) : NULL;
}

static bool login_decode(struct registry_login *login, const json_object *entry, struct error *err)
{
    g_autofree char *auth = text_or_null(json_get_string(entry, "auth"));
    gsize length = 0;

    login->refresh_token = text_or_null(json_get_string(entry, "identitytoken"));
    if (!auth) {
        login->user = text_or_null(json_get_string(entry, "username"));
        login->password = text_or_null(json_get_string(entry, "password"));
        return true;
    }
    if (strlen(auth) > 1)
        g_base64_decode_inplace(auth, &length);
    login->user = g_strndup(auth, length);
    login->password = text_cut(strchr(login->user, ':'));
    return login->password || error_set(err, ERR_CREDENTIALS,
                                        "%s: an auth is not USER:PASSWORD in base64", login->file);
}

bool registry_login_read(struct registry_login *login, const char *host, struct error *err)
{
    const char *directory = g_getenv("DOCKER_CONFIG"), *home = g_getenv("HOME");
    g_autoptr(GString) text = g_string_new(NULL);
    g_autoptr(json_object) config = NULL;
    struct error failure = { 0 };
    json_object *helper;

    login->file = directory && *directory ? g_build_filename(directory, "config.json", NULL)
                                          : g_build_filename(home ? home : g_get_home_dir(),
                                                             ".docker/config.json", NULL);
    if (!file_read(login->file, CONFIG_BYTES_MAX, text, &failure))
        return failure.kind == ERR_GONE || error_set(err, ERR_CREDENTIALS, "%s", failure.text);
    if (!*g_strstrip(text->str))
        return true;
    if (!(config = json_parse(text->str, -1, err)))
        return error_prefix(err, "%s", login->file);
    helper = host_member(json_get_object(config, "credHelpers"), host);
    login->helper =
        text_or_null(json_object_get_string(helper ? helper : json_get(config, "credsStore")));
    return login_decode(login, host_member(json_get_object(config, "auths"), host), err);
}

void registry_login_done(struct registry_login *login)
{
    g_free(login->file);
    g_free(login->user);
    g_free(login->password);
    g_free(login->refresh_token);
    g_free(login->helper);
}
