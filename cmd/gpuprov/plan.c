#include "base/log.h"
#include "cmd/common/terminal.h"
#include "cmd/gpuprov/render.h"
#include "cmd/gpuprov/session.h"

#define EXIT_CHANGES 2

static gboolean detailed_exitcode;

static int plan_run(const struct registry *registry, const struct arguments *arguments)
{
    AUTO(session) session = session_new(registry, arguments, GOAL_SPEC, false);
    const struct plan *plan;
    struct error err = { 0 };

    if (!session)
        return EXIT_USAGE;
    session->options.yes = true; /* Show what an approved apply would do. */
    if (!session_load(session))
        return EXIT_USAGE;
    engine_observe(session->engine);
    plan = engine_plan(session->engine);
    if (!engine_check_options(session->engine, &err)) {
        log_error("%s", err.text);
        return EXIT_USAGE;
    }
    if (arguments->json) {
        json_object *document = document_new(session->project);

        plan_describe(plan, document);
        document_print(document, false);
    } else {
        plan_print(plan, session->project);
    }
    plan_print_problems(plan);
    if (plan->partial && !plan->problems->len)
        log_error("a provider could not be read, so the plan may be incomplete");
    if (plan->problems->len || plan->partial)
        return EXIT_USAGE;
    return detailed_exitcode && plan->actions->len ? EXIT_CHANGES : 0;
}

const struct command plan_command = {
    .name = "plan",
    .summary = "Show what apply would change, and what it would cost",
    .details = "It changes nothing anywhere, and works while an apply runs.\n\n"
               "Example:\n  gpuprov plan -f cluster.yaml --detailed-exitcode",
    .takes =
        TAKES_FILES | TAKES_JSON | TAKES_TARGETS | TAKES_CHANGES | TAKES_OWNERSHIP | TAKES_REFRESH,
    .options =
        (const GOptionEntry[]){
            { "detailed-exitcode", 0, 0, G_OPTION_ARG_NONE, &detailed_exitcode,
              "Exit 0 for no changes, 1 for an error and 2 for changes", NULL },
            { 0 },
        },
    .run = plan_run,
};
