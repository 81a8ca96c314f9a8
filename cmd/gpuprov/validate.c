#include "cmd/common/terminal.h"
#include "cmd/gpuprov/session.h"

static int validate_run(const struct registry *registry, const struct arguments *arguments)
{
    AUTO(spec) spec = session_read_spec(registry, arguments, false);
    const char *project = spec ? spec_project(spec)->project : NULL;

    if (arguments->json) {
        json_object *document = document_new(project);

        json_set_bool(document, "valid", spec != NULL);
        document_print(document, false);
    } else if (spec) {
        printf("The spec of project %s is valid.\n", project);
    }
    return spec ? 0 : EXIT_USAGE;
}

const struct command validate_command = {
    .name = "validate",
    .summary = "Check a spec, offline",
    .details =
        "It reports every problem in one pass, and needs no credentials, keys or secrets.\n\n"
        "Example:\n  gpuprov validate -f cluster.yaml",
    .takes = TAKES_FILES | TAKES_JSON,
    .run = validate_run,
};
