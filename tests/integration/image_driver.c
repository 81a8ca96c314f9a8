/*
 * image_driver.c - pulls a reference, unless it is a path, and unpacks it as a node would.
 *
 * Usage: image_driver HOME IMAGE DIRECTORY. It prints the digest, the tree and the environment.
 */
#include <stdio.h>
#include <sys/utsname.h>

#include "providers/runtimes/image.h"
#include "providers/runtimes/registry.h"

static char *text_wait(struct future *pending, struct error *err)
{
    AUTO(future) future = pending;

    return future_wait(future, err) ? g_strdup(future_value(future)) : NULL;
}

static bool unpack(struct world *world, const char *image, const char *directory, struct error *err)
{
    const struct site site = { world->loop, world->home, .ids = id_map_own() };
    bool local = *image == '/';
    g_autofree char *digest =
        local ? image_digest(image, NULL, err) : text_wait(registry_resolve(world, image), err);
    g_autofree char *source = NULL;
    AUTO(future) built = NULL;
    AUTO(root) root = NULL;
    struct utsname system;

    if (!digest)
        return false;
    uname(&system);
    source = local ? g_strdup(image)
                   : text_wait(registry_fetch(world, image, digest, system.machine), err);
    if (!source)
        return false;
    built = root_build(&site, source, directory);
    if (!future_wait(built, err) || !(root = root_load(directory, err)))
        return false;
    printf("%s\n%s\n", digest, root->path);
    EACH(const char, variable, root->env)
        puts(variable);
    return true;
}

int main(int argc, char **argv)
{
    struct error err = { 0 };
    struct world *world;
    bool unpacked;

    if (argc != 4)
        return 2;
    world = world_new(argv[1]);
    unpacked = unpack(world, argv[2], argv[3], &err);
    if (!unpacked)
        fprintf(stderr, "%s: %s\n", error_kind_name(err.kind), err.text);
    world->ops->close(world);
    loop_close(world->loop);
    world->ops->free(world);
    return unpacked ? 0 : 1;
}
