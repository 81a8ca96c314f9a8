#include "transports/sync/ignore.h"

#include <fnmatch.h>
#include <string.h>

struct rule {
    char **segments;
    guint base; /* how many names of a path lead to the rule's own directory */
    bool anchored, negated, directories_only;
};

struct ignore {
    GArray *excludes, *rules;
    GPtrArray *path; /* from the top's own name on */
};

static void rule_done(void *rule)
{
    g_strfreev(((struct rule *)rule)->segments);
}

static void line_trim(char *line)
{
    size_t length = strlen(line), kept = 0;

    if (length > 0 && line[length - 1] == '\r')
        line[length - 1] = '\0';
    for (size_t i = 0; line[i]; i++) {
        if (line[i] == '\\' && line[i + 1])
            kept = ++i + 1;
        else if (line[i] != ' ')
            kept = i + 1;
    }
    line[kept] = '\0';
}

static void rules_add_line(GArray *rules, guint base, char *line)
{
    struct rule rule = { .base = base, .negated = *line == '!' };

    if (*line == '#')
        return;
    line += rule.negated;
    line_trim(line);
    rule.directories_only = g_str_has_suffix(line, "/");
    if (rule.directories_only)
        line[strlen(line) - 1] = '\0';
    rule.anchored = strchr(line, '/') != NULL;
    line += *line == '/';
    if (!*line)
        return;
    rule.segments = g_strsplit(line, "/", -1);
    g_array_append_vals(rules, &rule, 1);
}

static void rules_add(GArray *rules, guint base, const char *patterns, size_t size)
{
    static const char byte_order_mark[] = "\xef\xbb\xbf";

    if (size == 0)
        return;
    g_autofree char *text = g_strndup(patterns, size);
    char *rest = text + (g_str_has_prefix(text, byte_order_mark) ? strlen(byte_order_mark) : 0);

    while (rest)
        rules_add_line(rules, base, strsep(&rest, "\n"));
}

static bool spans_directories(const char *segment)
{
    size_t stars = strspn(segment, "*");

    return stars >= 2 && !segment[stars];
}

/* Only the latest ** is ever given more names, so the time is segments times names at most. */
static bool segments_match(char *const *segments, char *const *names, guint count)
{
    char *const *retry_segments = NULL;
    guint retry_at = 0;

    for (guint at = 0; at < count;) {
        if (*segments && spans_directories(*segments)) {
            if (!*++segments)
                return true; /* At the end it stands for one name or more. */
            retry_segments = segments;
            retry_at = at;
        } else if (*segments && fnmatch(*segments, names[at], 0) == 0) {
            segments++;
            at++;
        } else if (retry_segments) {
            segments = retry_segments;
            at = ++retry_at;
        } else {
            return false;
        }
    }
    return !*segments;
}

static const struct rule *rules_find(const GArray *rules, const GPtrArray *path, bool is_directory)
{
    for (guint i = rules->len; i-- > 0;) {
        const struct rule *rule = &g_array_index(rules, struct rule, i);
        guint from = rule->anchored ? rule->base : path->len - 1;

        if ((is_directory || !rule->directories_only) &&
            segments_match(rule->segments, (char *const *)path->pdata + from, path->len - from))
            return rule;
    }
    return NULL;
}

static GArray *rules_new(void)
{
    GArray *rules = g_array_new(false, false, sizeof(struct rule));

    g_array_set_clear_func(rules, rule_done);
    return rules;
}

struct ignore *ignore_new(const char *excludes, size_t size)
{
    struct ignore *ignore = g_new(struct ignore, 1);

    *ignore = (struct ignore){ rules_new(), rules_new(), g_ptr_array_new_with_free_func(g_free) };
    rules_add(ignore->excludes, 1, excludes, size);
    return ignore;
}

void ignore_free(struct ignore *ignore)
{
    if (!ignore)
        return;
    g_array_unref(ignore->excludes);
    g_array_unref(ignore->rules);
    g_ptr_array_unref(ignore->path);
    g_free(ignore);
}

void ignore_enter(struct ignore *ignore, const char *name, const char *patterns, size_t size)
{
    g_ptr_array_add(ignore->path, g_strdup(name));
    rules_add(ignore->rules, ignore->path->len, patterns, size);
}

void ignore_leave(struct ignore *ignore)
{
    guint kept = ignore->rules->len;

    while (kept > 0 &&
           g_array_index(ignore->rules, struct rule, kept - 1).base == ignore->path->len)
        kept--;
    g_array_set_size(ignore->rules, kept);
    g_ptr_array_remove_index(ignore->path, ignore->path->len - 1);
}

bool ignore_matches(struct ignore *ignore, const char *name, bool is_directory)
{
    if (ignore->path->len == 0)
        return false;
    g_ptr_array_add(ignore->path, (char *)name);
    const struct rule *rule = rules_find(ignore->excludes, ignore->path, is_directory);

    if (!rule)
        rule = rules_find(ignore->rules, ignore->path, is_directory);
    g_ptr_array_steal_index(ignore->path, ignore->path->len - 1);
    return rule && !rule->negated;
}
