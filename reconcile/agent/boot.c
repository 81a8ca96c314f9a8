#include "reconcile/agent/boot.h"

#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "reconcile/agent/child.h"
#include "reconcile/agent/home.h"
#include "reconcile/agent/marked.h"

#define TOOL_TIMEOUT_MS SECONDS(30)

/* The service holds the user's jobs: it must not cap their threads, nor end when one is killed. */
#define UNIT_TEXT                                                                                  \
    "[Unit]\n"                                                                                     \
    "Description=gpuprov agent\n"                                                                  \
    "Wants=network-online.target\n"                                                                \
    "After=network-online.target remote-fs.target\n"                                               \
    "\n"                                                                                           \
    "[Service]\n"                                                                                  \
    "Type=oneshot\n"                                                                               \
    "RemainAfterExit=yes\n"                                                                        \
    "ExecStart=/bin/sh -c \"%s\"\n"                                                                \
    "TasksMax=infinity\n"                                                                          \
    "OOMPolicy=continue\n"                                                                         \
    "\n"                                                                                           \
    "[Install]\n"                                                                                  \
    "WantedBy=multi-user.target\n"

#define SYSTEMCTL(output, err, ...)                                                                \
    child_run(CHILD_ARGV("systemctl", __VA_ARGS__), NULL, NULL, output, TOOL_TIMEOUT_MS, err)

static GString *launch_command(const char *home)
{
    g_autofree char *quoted = g_shell_quote(home);
    GString *command = g_string_new(NULL);

    g_string_printf(command, "exec %s/" HOME_PROGRAM " launch %s", quoted, quoted);
    return command;
}

/* Where the agent's unit belongs, or NULL unless it is root under systemd. */
static char *unit_path(const struct account *account, const char *home)
{
    g_autoptr(GString) output = g_string_new(NULL);
    g_autofree char *name = marked_name(home);
    g_auto(GStrv) folders = NULL;
    struct error ignored;

    if ((account->uid != 0 && !account->elevated) ||
        !SYSTEMCTL(output, &ignored, "show", "--property=UnitPath"))
        return NULL;
    folders = g_strsplit_set(output->str, "= \n", -1);
    for (char **folder = folders; *folder; folder++)
        if (g_str_has_suffix(*folder, "/etc/systemd/system"))
            return g_strdup_printf("%s/%s.service", *folder, name);
    return NULL;
}

static bool unit_install(const char *path, const char *home, struct error *err)
{
    g_autoptr(GString) command = launch_command(home);
    g_autofree char *escaped = g_strescape(command->str, NULL);
    g_autofree char *text = NULL;

    g_string_assign(command, escaped);
    g_string_replace(command, "%", "%%", 0);
    g_string_replace(command, "$", "$$", 0);
    text = g_strdup_printf(UNIT_TEXT, command->str);
    return file_write(path, text, -1, 0644, err) &&
           SYSTEMCTL(NULL, err, "enable", "--no-reload", basename(path));
}

/* The stop is not waited for, since this process may be part of the service. */
static bool unit_remove(const char *path, struct error *err)
{
    return !g_file_test(path, G_FILE_TEST_EXISTS) ||
           (SYSTEMCTL(NULL, err, "disable", "--no-reload", "--now", "--no-block", basename(path)) &&
            file_remove_tree(path, err) && SYSTEMCTL(NULL, err, "daemon-reload"));
}

static bool crontab_run(const struct account *account, const char *option, const GString *input,
                        GString *output, struct error *err)
{
    return child_run(CHILD_ARGV("crontab", option), account->elevated ? NULL : account, input,
                     output, TOOL_TIMEOUT_MS, err);
}

/* Any other failure to list must not pass for an empty table, or the user's would be replaced. */
static bool crontab_read(const struct account *account, GString *table, struct error *err)
{
    return crontab_run(account, "-l", NULL, g_string_truncate(table, 0), err) ||
           (err->kind == ERR_FAILED &&
            (strstr(err->text, "no crontab") || strstr(err->text, "No such file")));
}

static bool crontab_set(const struct account *account, const char *home, const char *line,
                        struct error *err)
{
    g_autoptr(GString) table = g_string_new(NULL);
    AUTO(marked_turn) turn = NULL;

    if (!crontab_read(account, table, err))
        return !line || err->kind == ERR_GONE;
    if (!marked_edit(table, home, line))
        return true;
    account_own_files(account);
    turn = marked_turn_take(account, err);
    account_own_files(NULL);
    if (!turn || !crontab_read(account, table, err))
        return false;
    return !marked_edit(table, home, line) ||
           crontab_run(account, table->len ? "-" : "-r", table, NULL, err);
}

bool boot_arrange(const struct account *account, const char *home, struct error *err)
{
    g_autofree char *path = unit_path(account, home);
    g_autoptr(GString) line = launch_command(home);

    if (path)
        return unit_install(path, home, err);
    /* To cron % ends the command, and a backslash before % or another backslash is an escape. */
    g_string_replace(line, "\\", "\\''", 0);
    g_string_replace(line, "%", "\\%", 0);
    return crontab_set(account, home, g_string_prepend(line, "@reboot ")->str, err);
}

bool boot_undo(const struct account *account, const char *home, struct error *err)
{
    g_autofree char *path = unit_path(account, home);

    return crontab_set(account, home, NULL, err) && (!path || unit_remove(path, err));
}
