/*
 * test_spec_properties.c - what holds of any spec, tried on seeded random ones.
 *
 * One generator decides what a spec means and another how it is spelt, so two texts can share the
 * first seed and differ in the second. meaning() checks the round trip of whatever it reads.
 */
#include <stdio.h>

#include "tests/unit/test_spec.h"

#define SEEDS 300
#define MUTATIONS 20

/* Each row is one meaning of a field, in several spellings. A field's rows are adjacent. */
static const struct {
    const char *key;
    const char *spellings[5];
} meanings[] = {
    { "regions", { "us-east-1", "[US-East-1]", "[us-east-1, \"us-east-1\"]" } },
    { "regions", { "[b, a]", "[B, A, b]" } },
    { "gpus", { "H100:8", "{h100: 8}", "[\"H100 : 8\"]", "\"NVIDIA H100:8..8\"" } },
    { "gpus", { "{A100-80GB:8, H100:8}", "{H100: 8, \"a100:80g\": 8}" } },
    { "gpus", { "\"A10G,L4:2+\"", "[A10G:2.., l4:2+]" } },
    { "gpus", { "24GB..40GB:2", "2:24..40GiB" } },
    { "image", { "a$$b", "a$b", "\"${UNSET:-a$$b}\"" } },
    { "spot", { "true", "YES", "spot", "\"on\"" } },
    { "spot", { "false", "on-demand", "~", "No" } },
    { "max_price", { "2.5", "$2.50", "'2.500000'" } },
    { "fallbacks", { "{provider: y, spot: no}", "[{spot: off, provider: Y}]" } },
    { "fallbacks",
      { "[{regions: q}, {instance_type: t}]", "[{regions: [Q]}, {instance_type: 't'}]" } },
    { "wait_for_capacity", { "90m", "1h30m", "1.5h", "5400 s" } },
    { "nodes", { "4", "'4'", "\"${FOUR}\"" } },
    { "nodes", { "0", "\"0\"" } },
    { "disk", { "1TB", "1024", "1024gb+", "1TiB.." } },
    { "ports", { "[80, 53/udp]", "[53/UDP, {port: 80}, 80/tcp]" } },
    { "ports",
      { "{port: 1-9, from: [10.0.0.0/8, 1.1.1.1]}",
        "[{port: 1-9, from: 1.1.1.1/32}, {port: 1-9, from: 10.0.0.0/8}]" } },
    { "labels", { "{a: é, b: 1}", "{\"b\": \"1\", a: \"\\u00e9\"}" } },
    { "env", { "{A: no, B: ''}", "{B: , <<: {A: 'no', B: x}}" } },
    { "secrets", { "[S, T]", "[T, S, T]" } },
    { "setup", { "[a, '${b}']", "\"a\\n${b}\\n\"", "\"a\\r\\n${b}\"" } },
    { "ssh", { "{}", "{from: 0.0.0.0/0, address: PUBLIC}", "null" } },
    { "ssh", { "{key_file: /k, from: []}", "{from: [], key_file: /a/../k}" } },
    { "replace", { "delete_first", "Delete-First" } },
    { "protect", { "true", "On" } },
};

static guint32 below(GRand *random, size_t limit)
{
    return g_rand_int_range(random, 0, (gint32)limit);
}

static void append_cluster(GString *out, GRand *what, GRand *how)
{
    g_autoptr(GPtrArray) fields = g_ptr_array_new_with_free_func(g_free);
    bool flow = g_rand_boolean(how);
    const char *last = NULL;

    g_ptr_array_add(fields, g_strdup(g_rand_boolean(how) ? "provider: x" : "\"provider\": X"));
    for (size_t i = 0; i < G_N_ELEMENTS(meanings); i++) {
        const char *const *spellings = meanings[i].spellings;

        if (str_equal(last, meanings[i].key) || below(what, 3) > 0)
            continue;
        last = meanings[i].key;
        g_ptr_array_insert(
            fields, (int)below(how, fields->len + 1),
            g_strdup_printf("%s: %s", last,
                            spellings[below(how, g_strv_length((char **)spellings))]));
    }
    g_string_append(out, flow ? " {" : " # a comment\n");
    EACH(char, field, fields)
        g_string_append_printf(out, flow ? "%s, " : "    %s\n", field);
    g_string_append(out, flow ? "}\n" : "");
}

static GString *random_spec(guint32 meaning_seed, guint32 spelling_seed)
{
    g_autoptr(GRand) what = g_rand_new_with_seed(meaning_seed);
    g_autoptr(GRand) how = g_rand_new_with_seed(spelling_seed);
    GString *out = g_string_new("project: p\nproviders: {ssh: {hosts: [u@a:23]}}\nclusters:\n");

    g_setenv("FOUR", "4", true);
    for (guint32 left = 1 + below(what, 3); left > 0; left--) {
        g_string_append_printf(out, "  c%u:", left);
        append_cluster(out, what, how);
        if (left > 1 && g_rand_boolean(how))
            g_string_append(out, "---\nclusters:\n");
    }
    if (g_rand_boolean(how))
        g_string_replace(out, "\n", "\r\n", 0);
    return out;
}

static bool holds(guint32 seed, const GString *text)
{
    if (CU_get_number_of_failures())
        printf("\nseed %u:\n%s\n", seed, text->str);
    return !CU_get_number_of_failures();
}

static void test_respellings_mean_the_same(void)
{
    for (guint32 seed = 1; seed <= SEEDS; seed++) {
        g_autoptr(GString) one = random_spec(seed, seed + SEEDS);
        g_autoptr(GString) other = random_spec(seed, seed + 2 * SEEDS);
        g_autofree char *expected = meaning(one->str);

        ASSERT_CONTAINS(expected, "c1={'provider':'x'");
        assert_file_reads(other->str, expected);
        if (!holds(seed, other))
            return;
    }
}

static void mutate(GString *text, GRand *random)
{
    static const char *const scraps[] = {
        "\t", "\n",      "\r",     " ",  ":",  ": ", ",",  "{",    "}",     "[",
        "]",  "'",       "\"",     "\\", "#",  "- ", "? ", "&a ",  "*a",    "<<: ",
        "!",  "|\n",     "${",     "$",  "..", "+",  "0",  "9999", "\xff",  "\x01",
        "界", "\n---\n", "\u00a0", "@",  "/",  "~",  "GB", "x",    "env: ", "\u2028",
    };
    guint32 at = below(random, text->len + 1), span = below(random, 12);
    g_autofree char *copy = g_strndup(text->str + below(random, text->len + 1), 4 * (gsize)span);

    switch (below(random, 8)) {
    case 0:
        g_string_truncate(text, at);
        break;
    case 1:
        g_string_insert(text, at, copy);
        break;
    case 2:
        g_string_erase(text, at, (gssize)MIN(span, text->len - at));
        break;
    default:
        g_string_insert(text, at, scraps[below(random, G_N_ELEMENTS(scraps))]);
    }
}

static void test_damaged_text_is_read_or_reported(void)
{
    for (guint32 seed = 1; seed <= SEEDS * MUTATIONS; seed++) {
        g_autoptr(GString) text = random_spec(seed, seed);
        g_autoptr(GRand) random = g_rand_new_with_seed(seed);
        AUTO(spec) spec = NULL;
        g_autofree char *report = NULL;

        for (guint32 left = 1 + below(random, 3); left > 0; left--)
            mutate(text, random);
        spec = spec_parse(sections, "t.yaml", text->str);
        report = spec_report(spec);
        if (report) {
            CU_ASSERT(g_str_has_prefix(report, "t.yaml:") && g_utf8_validate(report, -1, NULL));
            CU_ASSERT_PTR_NULL(strpbrk(report, "\x01\r"));
        } else {
            CU_ASSERT_PTR_NOT_NULL(spec_project(spec)->project);
        }
        EACH(void, cluster, spec_entries(spec, &cluster_section))
            g_free(canonical(cluster));
        if (!holds(seed, text))
            return;
    }
}

const struct test tests[] = {
    { TEST(test_respellings_mean_the_same) },
    { TEST(test_damaged_text_is_read_or_reported) },
    { 0 },
};
