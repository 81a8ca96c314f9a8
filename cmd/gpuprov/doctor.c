#include "reconcile/doctor.h"

#include "cmd/common/terminal.h"
#include "cmd/gpuprov/session.h"

#define USUAL_TIMEOUT_MS SECONDS(10)
#define STATE_WIDTH 16

static enum color check_color(const char *state)
{
    if (str_equal(state, "not_configured"))
        return COLOR_DIM;
    return str_equal(state, "ok") ? COLOR_GREEN : state_color(state);
}

static void checks_print(const json_object *checks, bool healthy)
{
    int width = 0;

    EACH_JSON(check, checks)
        width = MAX(width, (int)strlen(json_get_string(check, "name")) + 2);
    EACH_JSON(check, checks) {
        const char *state = json_get_string(check, "state");
        g_autofree char *words = g_strdelimit(g_strdup(state), "_", ' ');

        print(stdout, COLOR_BOLD, "%-*s", width, json_get_string(check, "name"));
        print(stdout, check_color(state), "%-*s", STATE_WIDTH, words);
        print_lines(stdout, COLOR_NONE, width + STATE_WIDTH, json_get_string(check, "detail"));
    }
    puts(healthy ? "\nNo check failed." : "\nMend what failed, and run this again.");
}

static int doctor_run(const struct registry *registry, const struct arguments *arguments)
{
    AUTO(spec) spec = session_has_spec(arguments) ? session_open_spec(registry, arguments) : NULL;
    g_autofree char *home = session_home();
    g_autoptr(json_object) checks = json_object_new_array();
    int64_t timeout_ms = arguments->timeout_ms ? arguments->timeout_ms : USUAL_TIMEOUT_MS;
    bool healthy =
        doctor_examine(&(struct examination){ registry, spec, home, timeout_ms }, checks);

    if (arguments->json) {
        json_object *document = document_new(spec ? spec_project(spec)->project : NULL);

        json_set_bool(document, "healthy", healthy);
        json_set(document, "checks", json_object_get(checks));
        document_print(document, false);
    } else {
        checks_print(checks, healthy);
    }
    return healthy ? 0 : EXIT_USAGE;
}

const struct command doctor_command = {
    .name = "doctor",
    .summary = "Check this machine and each cloud's credentials, naming each fix",
    .details =
        "It changes nothing, and exits 1 if a check fails. With a spec, a provider fails it\n"
        "only if a cluster uses that provider.\n\n"
        "Example:\n  gpuprov doctor -f cluster.yaml",
    .takes = TAKES_FILES | TAKES_JSON | TAKES_PATIENCE,
    .run = doctor_run,
};
