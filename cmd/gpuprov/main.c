/*
 * main.c - what this program has: its commands, kinds, clouds and journal.
 */
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

#include "base/log.h"
#include "cmd/gpuprov/command.h"
#include "reconcile/cluster/cluster.h"
#include "reconcile/link/link.h"

static const struct kind *const kinds[] = { &cluster_kind, &link_kind, NULL };
static const struct cloud_ops *const clouds[] = {
    // clang-format off
    &aws_ops,
    &docker_ops,
    &gcp_ops,
    &lambda_ops,
    &local_ops,
    &massedcompute_ops,
    &ssh_ops,
    NULL,
    // clang-format on
};

static const struct command *const commands[] = {
    &init_command,    &validate_command, &schema_command,     &plan_command, &apply_command,
    &destroy_command, &status_command,   &events_command,     &logs_command, &gc_command,
    &ssh_command,     &exec_command,     &ssh_config_command, &cp_command,   &link_command,
};

static void usage_print(FILE *stream)
{
    fputs("gpuprov keeps GPU clusters equal to a YAML file.\n\n"
          "Usage: gpuprov COMMAND [OPTION...]\n\n",
          stream);
    for (size_t i = 0; i < G_N_ELEMENTS(commands); i++)
        fprintf(stream, "  %-12s%s\n", commands[i]->name, commands[i]->summary);
    fputs("\n`gpuprov COMMAND --help` lists a command's options.\n\n"
          "Example:\n  gpuprov init && gpuprov plan && gpuprov apply\n",
          stream);
}

static const struct command *command_find(const char *name)
{
    const char *names[G_N_ELEMENTS(commands) + 1] = { 0 };
    const char *nearest;

    for (size_t i = 0; i < G_N_ELEMENTS(commands); i++) {
        if (str_equal(commands[i]->name, name))
            return commands[i];
        names[i] = commands[i]->name;
    }
    nearest = spec_nearest(name, names);
    if (*name == '-')
        log_error("options go after the command, as in `gpuprov plan %s ...`", name);
    else if (nearest)
        log_error("unknown command `%s`; did you mean `%s`?", name, nearest);
    else
        log_error("unknown command `%s`; see `gpuprov --help`", name);
    return NULL;
}

static int dispatch(const struct registry *registry, char **argv)
{
    static char help[] = "--help";
    const char *word = argv[0];
    bool asks_help = str_equal(word, "help") || str_equal(word, "--help") || str_equal(word, "-h");
    const struct command *command;

    if (str_equal(word, "--version") || str_equal(word, "version")) {
        puts("gpuprov " GPUPROV_VERSION);
        return 0;
    }
    if (!word || (asks_help && !argv[1])) {
        usage_print(word ? stdout : stderr);
        return word ? 0 : EXIT_USAGE;
    }
    command = command_find(asks_help ? argv[1] : word);
    if (!command)
        return EXIT_USAGE;
    return command_run(command, registry, asks_help ? (char *[]){ argv[1], help, NULL } : argv);
}

static void print_as_is(const char *text)
{
    fputs(text, stdout);
}

/* A reader that has left, as `head` does, wanted no more. Any other loss is an error. */
static bool output_arrived(void)
{
    struct pollfd output = { STDOUT_FILENO, POLLOUT };

    if ((fflush(stdout) == 0 && !ferror(stdout)) ||
        (poll(&output, 1, 0) == 1 && (output.revents & (POLLERR | POLLHUP))))
        return true;
    log_error("standard output could not be written, so some of it is lost");
    return false;
}

int main(int argc, char **argv)
{
    struct registry registry = { kinds, clouds, &sqlite_journal_ops };
    int status;

    /* A closed pipe or a file-size limit must come back as an error, never end a run midway. */
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    g_set_print_handler(print_as_is);
    registry_init(&registry);
    status = dispatch(&registry, argv + 1);
    registry_done(&registry);
    return !output_arrived() && status == 0 ? EXIT_USAGE : status;
}
