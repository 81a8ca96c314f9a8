#include <errno.h>
#include <stdio.h>

#include "base/log.h"
#include "cmd/common/terminal.h"
#include "cmd/gpuprov/command.h"

#define NAME_LENGTH_MAX 40

static const char starter[] =
    "\n"
    "clusters:\n"
    "  dev:\n"
    "    provider: local   # nodes on this machine; needs no account\n"
    "    nodes: 2\n"
    "    setup: echo \"node $GPUPROV_NODE_RANK of $GPUPROV_NUM_NODES\" > hello.txt\n"
    "\n"
    "  # train:\n"
    "  #   provider: aws\n"
    "  #   regions: [us-east-1, us-west-2]\n"
    "  #   gpus: H100:8\n"
    "  #   nodes: 2\n";

/* The directory's name, as far as a project may have it. */
static char *project_name(void)
{
    g_autofree char *directory = g_get_current_dir();
    g_autofree char *name = g_path_get_basename(directory);
    const char *start = g_strcanon(name, G_CSET_A_2_Z G_CSET_a_2_z G_CSET_DIGITS "_", '-');

    while (*start && !g_ascii_isalnum(*start))
        start++;
    return g_ascii_strdown(*start ? start : "demo", NAME_LENGTH_MAX);
}

static int init_run(const struct registry *registry, const struct arguments *arguments)
{
    const char *path = arguments->files ? arguments->files[0] : "gpuprov.yaml";
    g_autofree char *name = project_name();
    bool to_output = str_equal(path, "-");
    FILE *file = to_output ? stdout : fopen(path, "wxe");
    struct error err = { 0 };

    if (!file && errno == EEXIST) {
        log_error("%s exists already, and was left as it is", path);
        return EXIT_USAGE;
    }
    if (file)
        fprintf(file, "project: \"%s\"\n%s", name, starter);
    if (to_output)
        return 0;
    if (!file || fclose(file) != 0) {
        error_errno(&err, "cannot write %s", path);
        log_error("%s", err.text);
        if (file)
            remove(path);
        return EXIT_USAGE;
    }
    print(stdout, COLOR_NONE, "Wrote %s. See what it would do with `gpuprov plan%s%s`.\n", path,
          arguments->files ? " -f " : "", arguments->files ? path : "");
    return 0;
}

const struct command init_command = {
    .name = "init",
    .summary = "Write a starter spec",
    .details = "It never overwrites a file.\n\nExample:\n  gpuprov init -f cluster.yaml",
    .takes = TAKES_FILES,
    .run = init_run,
};
