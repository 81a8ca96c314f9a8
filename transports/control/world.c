/*
 * world.c - the real world. Each library is started when it is first needed.
 */
#include "transports/control/world.h"

#include <sys/resource.h>

#include "transports/control/http.h"

#define OPEN_FILES_WANTED 65536

struct real_world {
    struct world world; /* first, so that its pointer leads here */
    char *home;
    bool closed;
    struct http_client *http;
};

static struct future *real_http(struct world *world, const struct http_request *request)
{
    struct real_world *real = (struct real_world *)world;

    if (real->closed)
        return future_failed(world->loop, &ERROR_CLOSING);
    if (!real->http)
        real->http = http_client_new(world->loop);
    return http_client_send(real->http, request);
}

static void real_close(struct world *world)
{
    struct real_world *real = (struct real_world *)world;

    real->closed = true;
    g_clear_pointer(&real->http, http_client_free);
}

static void real_free(struct world *world)
{
    struct real_world *real = (struct real_world *)world;

    real_close(world);
    loop_free(world->loop);
    g_free(real->home);
    g_free(real);
}

/* Each node takes a few descriptors, and the usual soft limit is 1,024. */
static void raise_open_file_limit(void)
{
    struct rlimit limit;

    if (getrlimit(RLIMIT_NOFILE, &limit) != 0)
        return;
    limit.rlim_cur = MAX(limit.rlim_cur, MIN(limit.rlim_max, OPEN_FILES_WANTED));
    setrlimit(RLIMIT_NOFILE, &limit);
}

struct world *world_new(const char *home)
{
    static const struct world_ops ops = {
        .http = real_http,
        .close = real_close,
        .free = real_free,
    };
    struct real_world *real = g_new0(struct real_world, 1);

    raise_open_file_limit();
    real->home = g_strdup(home);
    real->world = (struct world){ .ops = &ops, .loop = loop_new(), .home = real->home };
    return &real->world;
}

char *agent_program_path(void)
{
    const char *chosen = g_getenv("GPUPROV_AGENT");
    g_autofree char *program = g_file_read_link("/proc/self/exe", NULL);
    g_autofree char *folder = g_path_get_dirname(program ? program : ".");

    if (chosen && *chosen)
        return g_canonicalize_filename(chosen, NULL);
    return g_build_filename(folder, "gpuprov-agent", NULL);
}
