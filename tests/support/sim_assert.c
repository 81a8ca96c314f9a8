#include "tests/support/sim_assert.h"

#include "base/file.h"
#include "transports/control/keys.h"

void sim_assert_verdict(const struct sim *sim, enum verdict verdict, const char *file, int line)
{
    g_autofree char *what =
        g_strdup_printf("%s[%s] the verdict", sim->last->report->str, sim->last->left->str);

    unit_assert_int(sim->last->verdict, verdict, what, file, line);
}

void sim_assert_settled(struct sim *sim, const char *yaml, const char *file, int line)
{
    sim_apply(sim, yaml);
    sim_assert_verdict(sim, VERDICT_CONVERGED, file, line);
    unit_assert_text(sim->last->plan->str, "", true, file, line);
    unit_assert_int(sim_changes(sim), 0, "the number of changes", file, line);
}

void sim_assert_nothing_left(struct sim *sim, const char *file, int line)
{
    unit_assert_text(sim_fleet(sim->cloud), "", true, file, line);
    unit_assert_text(sim_sides(sim->cloud), "", true, file, line);
    sim_status(sim, NULL);
    unit_assert_text(json_text(sim->last->status), "[]", true, file, line);
}

struct sim *sim_with(const char *yaml)
{
    struct sim *sim = sim_new(1);

    ASSERT_CONVERGED(sim_apply(sim, yaml));
    sim_wait(sim, HOURS(1));
    return sim;
}

void sim_write_key(void)
{
    g_autofree char *path = g_build_filename(unit_directory(), "key", NULL);
    g_autofree char *private_key = NULL;
    g_autofree char *public_key = NULL;
    struct error err = { 0 };

    key_generate((const unsigned char[KEY_SEED_BYTES]){ 1 }, &private_key, &public_key);
    if (!file_write(path, private_key, -1, 0600, &err))
        g_error("%s", err.text);
}
