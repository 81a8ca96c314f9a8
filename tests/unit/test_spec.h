/*
 * test_spec.h - what the spec's suites share: a providers section, and ways to ask what a text
 * means.
 */
#pragma once

#include <string.h>

#include "base/file.h"
#include "spec/cluster.h"
#include "tests/support/unit.h"

struct account {
    struct spec_head head;
    char *type, *endpoint, *key_file;
    GPtrArray *hosts, *options;
    struct login *jump;
};

#define ACCOUNT(member) .key = #member, .offset = offsetof(struct account, member)
static const struct field cloud_fields[] = {
    { ACCOUNT(type), &type_name },
    { ACCOUNT(endpoint), &type_url, .doc = "Either http | https." },
    { ACCOUNT(options), &type_strings },
    { 0 },
};
static const struct field rack_fields[] = {
    { ACCOUNT(type), &type_name },
    { ACCOUNT(hosts), &type_logins, .flags = FIELD_REQUIRED },
    { ACCOUNT(jump), &type_login },
    { ACCOUNT(key_file), &type_path },
    { 0 },
};
static const struct schema cloud_schema = { "aws", NULL, sizeof(struct account), cloud_fields };
static const struct schema rack_schema = { "ssh", NULL, sizeof(struct account), rack_fields };
static const struct schema *const variants[] = { &cloud_schema, &rack_schema, NULL };
static const struct section accounts = { "providers", .variants = variants };
static const struct section *const sections[] = { &accounts, &cluster_section, NULL };

/* A text, and all of what it means or a part of why it is refused. */
struct example {
    const char *text, *expected;
};

/* The canonical form of an object, once it is seen to come back the same from its own text. */
static inline char *canonical(const void *object)
{
    g_autoptr(json_object) json = spec_to_json(object);
    struct error err = { 0 };
    g_autoptr(json_object) stored = json_parse(json_text(json), -1, &err);
    void *again = spec_from_json(spec_schema(object), stored, &err);
    g_autoptr(json_object) second = again ? spec_to_json(again) : NULL;

    ASSERT_TEXT(err.text, "");
    ASSERT_TEXT(json_text(second), json_text(json));
    spec_object_free(again);
    return g_strdup(json_text(json));
}

/* The report if there is one. Otherwise each entry as name={...}, with ' for ". */
static inline char *meaning_of(const struct spec *spec)
{
    char *report = spec_report(spec);
    GString *out;

    if (report)
        return report;
    out = g_string_new(NULL);
    for (const struct section *const *section = sections; *section; section++) {
        EACH(struct spec_head, entry, spec_entries(spec, *section)) {
            g_autofree char *json = canonical(entry);

            g_string_append_printf(out, "%s%s=%s", out->len ? " " : "", entry->name, json);
        }
    }
    return g_strdelimit(g_string_free(out, false), "\"", '\'');
}

static inline char *meaning(const char *text)
{
    AUTO(spec) spec = spec_parse(sections, "t.yaml", text);

    return meaning_of(spec);
}

/* A file with the cluster c, whose further fields are these lines. The first is line 5. */
static inline char *cluster_file(const char *lines)
{
    g_autoptr(GString) indented = g_string_new(lines);

    g_string_replace(indented, "\n", "\n    ", 0);
    return g_strdup_printf("project: p\nclusters:\n  c:\n    provider: x\n    %s\n", indented->str);
}

static inline struct spec *cluster_parse(const char *lines)
{
    g_autofree char *text = cluster_file(lines);

    return spec_parse(sections, "t.yaml", text);
}

/* The lines give these canonical members, beside the provider. */
static inline void assert_reads(const char *lines, const char *members)
{
    AUTO(spec) spec = cluster_parse(lines);
    g_autofree char *actual = meaning_of(spec);
    g_autofree char *expected =
        g_strdup_printf("c={'provider':'x'%s%s}", *members ? "," : "", members);

    ASSERT_TEXT(actual, expected);
}

static inline void assert_refused(const char *lines, const char *message)
{
    AUTO(spec) spec = cluster_parse(lines);
    g_autofree char *report = spec_report(spec);

    ASSERT_CONTAINS(report, message);
    ASSERT_TEXT(spec_find(spec, &cluster_section, "c") ? lines : NULL, NULL);
}

static inline void assert_file_reads(const char *text, const char *expected)
{
    g_autofree char *actual = meaning(text);

    ASSERT_TEXT(actual, expected);
}

static inline void assert_file_refused(const char *text, const char *message)
{
    AUTO(spec) spec = spec_parse(sections, "t.yaml", text);
    g_autofree char *report = spec_report(spec);

    ASSERT_CONTAINS(report, message);
}

static inline void check_examples(void (*check)(const char *text, const char *expected),
                                  const struct example *examples, size_t count)
{
    for (size_t i = 0; i < count; i++)
        check(examples[i].text, examples[i].expected);
}

#define CHECK(check, examples) check_examples(check, examples, G_N_ELEMENTS(examples))
