/*
 * The `templates` and `sandboxes` sections as they are read, and settings as a call spells them.
 */
#include "base/file.h"
#include "spec/sandbox.h"
#include "tests/support/unit.h"

struct example {
    const char *text, *expected;
};

static char *quoted(json_object *json)
{
    return g_strdelimit(g_strdup(json_text(json)), "\"", '\'');
}

/* The report, or else template t in its canonical form, once that is seen to read back. */
static char *meaning(const char *fields)
{
    static const struct section *const sections[] = { &template_section, &sandbox_section, NULL };
    g_autofree char *file =
        g_strdup_printf("project: p\ntemplates:\n  t: {cluster: c, %s%s}\n",
                        strstr(fields, "image:") ? "" : "image: host, ", fields);
    AUTO(spec) spec = spec_parse(sections, "t.yaml", file);
    g_autoptr(json_object) json = NULL, again = NULL;
    struct error err = { 0 };
    char *report = spec_report(spec);
    void *read_back;

    if (report)
        return report;
    json = spec_to_json(spec_find(spec, &template_section, "t"));
    read_back = spec_from_json(&template_schema, json, &err);
    ASSERT_TEXT(err.text, "");
    again = spec_to_json(read_back);
    ASSERT_TEXT(json_text(again), json_text(json));
    spec_object_free(read_back);
    return quoted(json);
}

static void check(const struct example *examples, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        g_autofree char *actual = meaning(examples[i].text);

        ASSERT_CONTAINS(actual, examples[i].expected);
    }
}

static void test_fields_are_read_by_meaning(void)
{
    static const struct example examples[] = {
        { "pool: 0, runtime: Native, setup_network: internet", "{'cluster':'c','image':'host'}" },
        { "setup_network: none", "'setup_network':'none'}" },
        { "cpus: 0.5", "'cpus':'500m'}" },
        { "cpus: 2000m", "'cpus':2}" },
        { "cpus: 0.29", "'cpus':'290m'}" },
        { "memory: 512MiB, pids: 64, disk: 1g", "'memory':'512MB','pids':64,'disk':'1GB'}" },
        { "memory: 0, gpus: none, network: none", "'memory':0,'gpus':0,'network':'none'}" },
        { "command: 'echo ${X} $$'", "'command':['sh','-c','echo ${X} $$']}" },
        { "command: [echo, '${X}', '', ' a', null, 010]", "['echo','${X}','',' a','null','010']" },
        { "workdir: /a//b/./", "'workdir':'/a/b'}" },
        { "restart: on_failure", "'restart':'on-failure'}" },
        { "mounts: ['./d:/z:rw', '/m:/a:ro', {source: 'x:y', dest: /b}]",
          "'mounts':[{'source':'/m','dest':'/a'},{'source':'x:y','dest':'/b'},"
          "{'source':'d','dest':'/z','writable':true}]}" },
        { "network: {allow: [PyPI.org., 'pypi.org:443']}", "['pypi.org:80','pypi.org:443']" },
        { "network: {allow: '*.example.com:443'}", "{'allow':['*.example.com:443']}" },
        { "network: {allow: ['10.1.2.3:8000-8100', 10.0.0.0/8]}",
          "['10.0.0.0/8','10.1.2.3/32:8000-8100']" },
        { "network: {allow: ['[2001:db8::1]:22', '2001:db8::/32:53', '2001:db8::2']}",
          "['2001:db8::/32:53','2001:db8::1/128:22','2001:db8::2/128']" },
        { "image: /srv/../img.tar", "'image':'/img.tar'" },
        { "image: ghcr.io/a/b:1", "'image':'ghcr.io/a/b:1'" },
    };

    check(examples, G_N_ELEMENTS(examples));
}

static void test_mistakes_name_their_fix(void)
{
    static const struct example examples[] = {
        { "cpus: 1m",
          "cpus: expected a number of processors such as 2, 0.5 or 500m, at least 10m" },
        { "cpus: 1e3", "cpus: expected a number of processors" },
        { "cpus: -1", "cpus: expected a number of processors" },
        { "memory: 512", "a limit needs a unit" },
        { "memory: 1KB", "at least 4MB" },
        { "pids: 1", "at least 4" },
        { "gpus: 'H100:1'", "gpus: expected a whole number" },
        { "command: ['', a]", "the first word names the program" },
        { "command: [[a]]", "expected a word, but found a list" },
        { "workdir: work", "expected an absolute path in the sandbox" },
        { "mounts: data", "expected source:dest" },
        { "mounts: 'a:b'", "expected source:dest" },
        { "mounts: 'a:/b:z'", "expected source:dest" },
        { "mounts: 'a:/b/../c'", "cannot hold .." },
        { "mounts: '~/a:/b'", "~ is not expanded here" },
        { "mounts: 'a:/'", "a mount cannot cover /" },
        { "mounts: ['a:/b', 'c:/b/']", "two mounts have the same dest" },
        { "mounts: {source: a}", "\"dest\" is required" },
        { "network: all", "expected none, internet, or {allow:" },
        { "network: {}", "expected none, internet, or {allow:" },
        { "network: {alow: a.b}", "did you mean \"allow\"?" },
        { "network: {allow: []}", "the list is empty" },
        { "network: {allow: 'https://pypi.org/simple'}", "not a URL; write pypi.org:443" },
        { "network: {allow: '*'}", "write \"network: internet\"" },
        { "network: {allow: 'a.*.com'}", "expected a domain or an address range" },
        { "network: {allow: 10.1.2}", "expected a domain or an address range" },
        { "network: {allow: 'a.com:9-8'}", "expected a domain or an address range" },
        { "network: {allow: 10.1.2.3/8}", "write 10.0.0.0/8 for the network" },
        { "image: python.tar", "start a file or folder with ./" },
        { "image: rootfs", "a file or folder beside the spec has this name" },
        { "image: 'docker://python'", "a registry reference has no scheme" },
        { "image: 'a b'", "expected host, a path" },
    };

    CU_ASSERT(file_make_directory("rootfs", &(struct error){ 0 }));
    check(examples, G_N_ELEMENTS(examples));
}

static json_object *settings_of(const char *text, struct error *err)
{
    g_autofree char *doubled = g_strdelimit(g_strdup(text), "'", '"');
    g_autoptr(json_object) json = json_parse(doubled, -1, err);
    struct sandbox_settings *settings = settings_read(json, err);
    json_object *canonical = settings ? settings_to_json(settings) : NULL;

    spec_object_free(settings);
    return canonical;
}

static void test_what_is_written_overrides_a_default_even_as_nothing(void)
{
    struct error err = { 0 };
    g_autoptr(json_object) defaults =
        settings_of("{'command': 'x', 'env': {'A': '${A}', 'B': '1'}, 'cpus': 0.5, 'memory': '1G', "
                    "'mounts': 'a:/b', 'network': 'internet', 'restart': 'always', 'ttl': '1h'}",
                    &err);
    g_autoptr(json_object) given =
        settings_of("{'command': [], 'env': {'B': '2'}, 'memory': 0, 'mounts': [], 'pids': null, "
                    "'network': 'none', 'restart': 'never', 'ttl': 0}",
                    &err);
    g_autoptr(json_object) merged = settings_merge(defaults, given);
    g_autoptr(json_object) alone = settings_merge(NULL, given);
    g_autofree char *text = quoted(merged);

    ASSERT_TEXT(err.text, "");
    ASSERT_TEXT(text, "{'command':[],'env':{'A':'${A}','B':'2'},'restart':'never','cpus':'500m',"
                      "'memory':0,'mounts':[],'network':'none','ttl':'off'}");
    ASSERT_TEXT(json_text(alone), json_text(given));
    ASSERT_TEXT(json_get_string(json_get(defaults, "env"), "B"), "1");
}

static void test_a_call_is_checked_as_a_file_is(void)
{
    static const struct example examples[] = {
        { "{'memroy': '1G'}", "did you mean \"memory\"?" },
        { "{'memory': 536870912}", "memory: a limit needs a unit" },
        { "{'mounts': {'source': 'a', 'dest': '/'}}", "mounts: a mount cannot cover /" },
        { "{'command': ['a', null]}", "command: expected a word" },
        { "[]", "expected a map of fields" },
    };
    struct sandbox_settings *none = settings_read(NULL, &(struct error){ 0 });

    for (size_t i = 0; i < G_N_ELEMENTS(examples); i++) {
        struct error err = { 0 };

        CU_ASSERT_PTR_NULL(settings_of(examples[i].text, &err));
        ASSERT_INT(err.kind, ERR_INVALID);
        ASSERT_CONTAINS(err.text, examples[i].expected);
    }
    CU_ASSERT(!none->network && !none->memory && !spec_given(none, "memory"));
    spec_object_free(none);
}

const struct test tests[] = {
    { TEST(test_fields_are_read_by_meaning) },
    { TEST(test_mistakes_name_their_fix) },
    { TEST(test_what_is_written_overrides_a_default_even_as_nothing) },
    { TEST(test_a_call_is_checked_as_a_file_is) },
    { 0 },
};
