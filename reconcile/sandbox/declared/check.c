/*
 * check.c - what is wrong with templates and sandboxes given the rest of the spec, found offline.
 */
#include "reconcile/sandbox/declared/estate.h"

static void check_unknown(struct spec *spec, const void *object, const char *key,
                          const struct section *section, const char *name)
{
    g_autoptr(GPtrArray) names = g_ptr_array_new();
    const char *nearest;

    if (spec_defines(spec, section, name))
        return; /* It has a problem of its own. */
    EACH(const struct spec_head, entry, spec_entries(spec, section))
        g_ptr_array_add(names, entry->name);
    g_ptr_array_add(names, NULL);
    nearest = spec_nearest(name, (const char *const *)names->pdata);
    if (nearest)
        spec_problem(spec, object, key, "unknown %s `%s`; did you mean `%s`?", key, name, nearest);
    else
        spec_problem(spec, object, key, "unknown %s `%s`; declare it under `%s`", key, name,
                     section->key);
}

void templates_check(const struct registry *registry, struct spec *spec, bool to_apply)
{
    EACH(const struct template_spec, template, spec_entries(spec, &template_section)) {
        const struct cluster_spec *cluster = spec_find(spec, &cluster_section, template->cluster);

        if (!cluster)
            check_unknown(spec, template, "cluster", &cluster_section, template->cluster);
        else if (cluster->wait_for == WAIT_FOR_RUNNING)
            spec_problem(spec, template, "cluster",
                         "a template needs the agents of %s, which has \"wait_for: running\", "
                         "under which no node is contacted",
                         template->cluster);
        if (to_apply && *template->image == '/' &&
            !g_file_test(template->image, G_FILE_TEST_EXISTS))
            spec_problem(spec, template, "image", "the image %s does not exist", template->image);
    }
}

void sandboxes_check(const struct registry *registry, struct spec *spec, bool to_apply)
{
    EACH(const struct sandbox_spec, sandbox, spec_entries(spec, &sandbox_section)) {
        const struct template_spec *template =
            spec_find(spec, &template_section, sandbox->template);

        if (!template)
            check_unknown(spec, sandbox, "template", &template_section, sandbox->template);
        else if (spec_project(spec)->owner &&
                 (spec_given(sandbox, "ttl") ? sandbox->settings : template->defaults).ttl)
            spec_problem(spec, sandbox, "ttl",
                         "with `owner`, runs share no memory of what has expired, so this sandbox "
                         "would be made again; give it `ttl: off`, and use `idle_timeout`");
    }
}
