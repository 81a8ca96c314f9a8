#include "cmd/common/terminal.h"
#include "cmd/gpuprov/command.h"

static gboolean markdown;

static int schema_run(const struct registry *registry, const struct arguments *arguments)
{
    g_autofree char *page = markdown ? schema_to_markdown(registry->sections) : NULL;

    if (page)
        fputs(page, stdout);
    else
        document_print(schema_to_json_schema(registry->sections), false);
    return 0;
}

const struct command schema_command = {
    .name = "schema",
    .summary = "Print the spec's JSON Schema, for editors",
    .details = "Example:\n  gpuprov schema > gpuprov.schema.json",
    .takes = TAKES_JSON,
    .options =
        (const GOptionEntry[]){
            { "markdown", 0, 0, G_OPTION_ARG_NONE, &markdown, "Print the reference page instead",
              NULL },
            { 0 },
        },
    .run = schema_run,
};
