/*
 * gpu_driver.c - GPUs as NVIDIA's driver lays them out, on a node that has no CDI file.
 *
 * A GPU is a /dev/nvidiaN. /proc may list more, as it does inside a container. The driver's
 * libraries are those whose names end in the kernel module's version.
 */
#include <stdlib.h>

#include "base/file.h"
#include "providers/runtimes/gpu_edits.h"

#define PROC "/proc/driver/nvidia"
#define PROC_BYTES_MAX 65536
#define MINORS 254 /* the next two are nvidia-modeset and nvidiactl */

static const char *const library_directories[] = {
    "/usr/lib/x86_64-linux-gnu",
    "/usr/lib/aarch64-linux-gnu",
    "/usr/lib64",
    "/usr/lib",
    "/usr/local/nvidia/lib64",
    "/usr/local/nvidia/lib",
    "/var/lib/nvidia/lib64",
};
static const char *const program_directories[] = { "/usr/bin", "/usr/local/bin",
                                                   "/usr/local/nvidia/bin", "/var/lib/nvidia/bin" };
static const char *const optional_devices[] = { "/dev/nvidia-uvm-tools", "/dev/nvidia-modeset" };

static bool path_exists(const char *prefix, const char *path)
{
    g_autofree char *whole = g_strconcat(prefix, path, NULL);

    return access(whole, F_OK) == 0;
}

/* What a pattern's first group matches in a file, or NULL. The caller frees it. */
static char *file_find(const char *prefix, const char *directory, const char *name,
                       const char *pattern)
{
    g_autofree char *path = g_strconcat(prefix, directory, "/", name, NULL);
    g_autoptr(GString) text = g_string_new(NULL);
    g_autoptr(GRegex) regex = g_regex_new(pattern, G_REGEX_RAW, 0, NULL);
    g_autoptr(GMatchInfo) match = NULL;
    struct error ignored = { 0 };

    if (!file_read(path, PROC_BYTES_MAX, text, &ignored) ||
        !g_regex_match(regex, text->str, 0, &match))
        return NULL;
    return g_match_info_fetch(match, 1);
}

char *gpu_address(const char *prefix, const char *device)
{
    g_autoptr(GPtrArray) directories = paths_matching(prefix, PROC "/gpus", "*");

    EACH(const char, directory, directories) {
        g_autofree char *minor =
            file_find(prefix, directory, "information", "Device Minor:\\s*(\\d+)");
        g_autofree char *path = g_strconcat("/dev/nvidia", minor, NULL);

        if (minor && str_equal(path, device))
            return g_path_get_basename(directory);
    }
    return NULL;
}

static void libraries_add(struct edits *edits, const char *prefix, const char *directory,
                          const char *version)
{
    g_autofree char *whole = g_strconcat(prefix, directory, NULL);
    g_autofree char *pattern = g_strconcat("lib*.so.", version, NULL);

    g_ptr_array_extend_and_steal(edits->libraries, paths_matching("", whole, pattern));
}

/* Debian keeps some of the libraries in a directory of their own, which libcuda's link leads to. */
static bool libraries_find(struct gpus *gpus, const char *directory, const char *loaded)
{
    g_autofree char *link = g_strconcat(gpus->prefix, directory, "/libcuda.so.1", NULL);
    g_autofree char *real = realpath(link, NULL);
    g_autofree char *home = NULL;
    const char *version;

    if (!real || !g_str_has_prefix(basename(real), "libcuda.so."))
        return false;
    version = basename(real) + strlen("libcuda.so.");
    if (loaded && !str_equal(version, loaded))
        return false;
    home = g_path_get_dirname(real);
    libraries_add(gpus->shared, "", home, version);
    if (!g_str_has_suffix(home, directory))
        libraries_add(gpus->shared, gpus->prefix, directory, version);
    return true;
}

static void shared_read(struct gpus *gpus)
{
    g_autofree char *loaded =
        file_find(gpus->prefix, PROC, "version", "NVRM version:.*? (\\d+\\.\\d+[.\\d]*) ");

    for (size_t i = 0; i < G_N_ELEMENTS(optional_devices); i++)
        if (path_exists(gpus->prefix, optional_devices[i]))
            edits_device(gpus->shared, gpus->prefix, optional_devices[i], optional_devices[i]);
    for (size_t i = 0; i < G_N_ELEMENTS(program_directories); i++) {
        g_autofree char *path = g_build_filename(program_directories[i], "nvidia-smi", NULL);

        if (path_exists(gpus->prefix, path))
            edits_program(gpus->shared, gpus->prefix, path);
    }
    for (size_t i = 0; i < G_N_ELEMENTS(library_directories); i++)
        if (libraries_find(gpus, library_directories[i], loaded))
            return;
    error_set(&gpus->shared->problem, ERR_UNAVAILABLE,
              "no libcuda.so.1 on this node matches the loaded driver (%s); install its libraries, "
              "reboot if they were upgraded, or run `nvidia-ctk cdi generate`",
              loaded ? loaded : "version unknown");
}

void gpus_read_driver(struct gpus *gpus)
{
    if (!path_exists(gpus->prefix, "/dev/nvidiactl"))
        return;
    for (int minor = 0; minor < MINORS; minor++) {
        g_autofree char *device = g_strdup_printf("/dev/nvidia%d", minor);
        g_autofree char *address = NULL;
        struct edits *gpu;

        if (!path_exists(gpus->prefix, device))
            continue;
        address = gpu_address(gpus->prefix, device);
        /* Installers make nodes ahead for GPUs that the machine does not have. */
        if (!address && path_exists(gpus->prefix, PROC "/gpus"))
            continue;
        gpu = edits_new(address ? address : basename(device));
        edits_device(gpu, gpus->prefix, device, device);
        g_ptr_array_add(gpus->each, gpu);
    }
    shared_read(gpus);
}
