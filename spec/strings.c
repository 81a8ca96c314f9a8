/*
 * strings.c - names, lines, paths, scripts, and the lists and maps made of them.
 */
#include <string.h>

#include "spec/type.h"

#define LINE_BYTES_MAX 4096
#define LABELS_MAX 40
#define LABEL_KEY_MAX 127
#define LABEL_VALUE_MAX 255

bool text_consists_of(const char *text, const char *characters)
{
    return *text && !text[strspn(text, characters)];
}

bool text_is_name(const char *text)
{
    return g_ascii_isalnum(*text) && text_consists_of(text, ALPHANUMERIC "-_") &&
           strlen(text) <= NAME_LENGTH_MAX;
}

static bool text_has_control(const char *text)
{
    for (; *text; text++)
        if (g_unichar_iscntrl(g_utf8_get_char_validated(text, -1)))
            return true;
    return false;
}

static bool text_is_line(const char *text)
{
    return strlen(text) <= LINE_BYTES_MAX && !text_has_control(text);
}

json_object *string_write(const struct field *field, const void *member)
{
    return json_object_new_string(*(char *const *)member);
}

json_object *string_take(char *text)
{
    json_object *json = json_object_new_string(text);

    g_free(text);
    return json;
}

#define STRING_OF(parser) .parse = parser, .write = string_write, .free = g_free

static bool store_if(bool good, char *text, void *member)
{
    if (good)
        *(char **)member = text;
    else
        g_free(text);
    return good;
}

static bool string_parse(const struct field *field, const char *text, void *member,
                         struct error *err)
{
    return store_if(text_is_line(text), g_strdup(text), member);
}

const struct type type_string = {
    .name = "text",
    .expected = "one line of text, of at most " G_STRINGIFY(LINE_BYTES_MAX) " bytes",
    .json_schema = SCHEMA_SCALAR,
    STRING_OF(string_parse),
};

const struct type type_strings = { .name = "list of text", LIST_OF(type_string) };

#define SCHEMA_NAME                                                                                \
    SCHEMA_EITHER("{\"type\": [\"number\", \"boolean\"]}", SCHEMA_TEXT(NAME_PATTERN))

static bool name_parse(const struct field *field, const char *text, void *member, struct error *err)
{
    return store_if(text_is_name(text), g_strdup(text), member);
}

const struct type type_name = {
    .name = "name",
    .expected = NAME_EXPECTED,
    .json_schema = SCHEMA_NAME,
    STRING_OF(name_parse),
};

static bool word_parse(const struct field *field, const char *text, void *member, struct error *err)
{
    return store_if(text_is_name(text), g_ascii_strdown(text, -1), member);
}

const struct type type_word = {
    .name = "name",
    .expected = NAME_EXPECTED,
    .json_schema = SCHEMA_NAME,
    STRING_OF(word_parse),
};

static bool place_parse(const struct field *field, const char *text, void *member,
                        struct error *err)
{
    if (strpbrk(text, ", "))
        return error_set(err, ERR_INVALID, "expected one name; write several as [a, b]");
    return store_if(g_ascii_isalnum(*text) && text_consists_of(text, ALPHANUMERIC "-_.") &&
                        strlen(text) <= 63,
                    g_ascii_strdown(text, -1), member);
}

static const struct type type_place = {
    .expected = "a name of up to 63 letters, digits, -, _ and ., such as us-east-1",
    .json_schema = SCHEMA_SCALAR,
    STRING_OF(place_parse),
};

const struct type type_places = {
    .name = "list of names",
    LIST_OF(type_place),
    .repeats = REPEATS_DROPPED,
};

char *path_resolve(const char *text, const struct place *place)
{
    const char *home = g_getenv("HOME");

    if (*text != '~')
        return g_canonicalize_filename(text, place->source ? place->source->directory : NULL);
    return g_canonicalize_filename(text + 1 + strspn(text + 1, "/"),
                                   home && g_path_is_absolute(home) ? home : g_get_home_dir());
}

char *node_path_settle(const char *text)
{
    g_auto(GStrv) parts = g_strsplit(text, "/", -1);
    g_autoptr(GString) path = g_string_new(*text == '/' ? "/" : "");

    for (char **part = parts; *part; part++) {
        if (str_equal(*part, "..") || (!path->len && **part == '~' && part != parts))
            return NULL;
        if (**part && !str_equal(*part, "."))
            g_string_append_printf(path, "%s%s", path->len && !str_equal(path->str, "/") ? "/" : "",
                                   *part);
    }
    return g_strdup(path->len ? path->str : ".");
}

static void path_read(struct reader *reader, const struct field *field, struct value *value,
                      void *member)
{
    g_autofree char *text = reader_text(reader, value, field->type->expected);
    char *path;

    if (!text)
        return;
    if (*text == '~' && text[1] && text[1] != '/') {
        reader_problem(reader, value, "~ stands only for your own home, as in ~/.ssh/key");
        return;
    }
    path = path_resolve(text, &value->place);
    if (!store_if(*text && text_is_line(path), path, member))
        reader_problem(reader, value, "expected %s", field->type->expected);
}

const struct type type_path = {
    .name = "path",
    .expected = "a path on one line",
    .json_schema = SCHEMA_SCALAR,
    .read = path_read,
    .write = string_write,
    .free = g_free,
};

/* Neither the kind of line break nor those at the end may make a script run again. */
static void script_append(struct reader *reader, const struct value *value, GString *script)
{
    if (!reader_expect(reader, value, VALUE_TEXT, "a script, or a list of its lines"))
        return;
    for (const char *at = value->text;; at++) {
        bool ends_line = *at == '\n' || !*at;

        while (ends_line && script->len && script->str[script->len - 1] == '\r')
            g_string_truncate(script, script->len - 1);
        g_string_append_c(script, ends_line ? '\n' : *at);
        if (!*at || (*at == '\n' && !at[1]))
            return;
    }
}

static void script_read(struct reader *reader, const struct field *field, struct value *value,
                        void *member)
{
    GString *script = g_string_new(NULL);
    bool written;

    if (value->kind == VALUE_LIST) {
        EACH(struct value, line, value->items)
            script_append(reader, line, script);
    } else {
        script_append(reader, value, script);
    }
    while (script->len && script->str[script->len - 1] == '\n')
        g_string_truncate(script, script->len - 1);
    written = script->len > 0;
    store_if(written, g_string_free(script, false), member);
}

const struct type type_script = {
    .name = "script",
    .json_schema =
        SCHEMA_EITHER(SCHEMA_SCALAR, "{\"type\": \"array\", \"items\": " SCHEMA_SCALAR "}"),
    .read = script_read,
    .write = string_write,
    .free = g_free,
};

#define VARIABLE_EXPECTED "a variable's name: letters, digits and _, not starting with a digit"

/* Each of these three gives what is wrong, or NULL. */

static const char *variable_fault(const char *name)
{
    if (!*name || name[variable_name_length(name)])
        return "expected " VARIABLE_EXPECTED;
    return g_str_has_prefix(name, "GPUPROV_") ? "names that start with GPUPROV_ are gpuprov's own"
                                              : NULL;
}

static const char *label_key_fault(const char *key)
{
    if (!*key || text_has_control(key) || g_utf8_strlen(key, -1) > LABEL_KEY_MAX)
        return "a key has 1 to " G_STRINGIFY(LABEL_KEY_MAX) " characters, and no control character";
    if (g_ascii_strncasecmp(key, "gpuprov:", 8) == 0 || g_ascii_strncasecmp(key, "aws:", 4) == 0)
        return "keys that start with gpuprov: or aws: are reserved";
    return NULL;
}

static const char *label_value_fault(const char *text)
{
    if (text_has_control(text) || g_utf8_strlen(text, -1) > LABEL_VALUE_MAX)
        return "a value has up to " G_STRINGIFY(LABEL_VALUE_MAX) " characters, and no control "
                                                                 "character";
    return NULL;
}

static bool variable_parse(const struct field *field, const char *text, void *member,
                           struct error *err)
{
    const char *fault = variable_fault(text);

    return store_if(!fault, g_strdup(text), member) || error_set(err, ERR_INVALID, "%s", fault);
}

static const struct type type_variable = {
    .expected = VARIABLE_EXPECTED,
    .json_schema = SCHEMA_TEXT("^[A-Za-z_][A-Za-z0-9_]*$"),
    STRING_OF(variable_parse),
};

const struct type type_variables = {
    .name = "list of variable names",
    LIST_OF(type_variable),
    .repeats = REPEATS_DROPPED,
    .compare = string_compare,
};

static int pair_compare(const void *a, const void *b)
{
    return strcmp(((const struct pair *)a)->key->text, ((const struct pair *)b)->key->text);
}

static void map_read_pair(struct reader *reader, bool env, const struct pair *pair,
                          json_object *map)
{
    const char *fault = env ? variable_fault(pair->key->text) : label_key_fault(pair->key->text);
    g_autofree char *text = NULL;

    if (fault)
        reader_problem(reader, pair->key, "%s", fault);
    if (pair->value->kind != VALUE_NULL)
        text = reader_text(reader, pair->value, "text");
    else if (env && !*pair->value->text)
        text = g_strdup("");
    fault = text && !env ? label_value_fault(text) : NULL;
    if (fault)
        reader_problem(reader, pair->value, "%s", fault);
    json_set_string(map, pair->key->text, text);
}

static void map_read(struct reader *reader, const struct field *field, struct value *value,
                     void *member)
{
    bool env = field->type == &type_env;
    g_autoptr(json_object) map = json_object_new_object();
    g_autoptr(GArray) pairs = NULL;

    if (!reader_expect(reader, value, VALUE_MAP, field->type->expected))
        return;
    pairs = reader_pairs(reader, value, false);
    g_array_sort(pairs, pair_compare);
    for (guint i = 0; i < pairs->len; i++)
        map_read_pair(reader, env, &g_array_index(pairs, struct pair, i), map);
    if (!env && json_object_object_length(map) > LABELS_MAX)
        reader_problem(reader, value, "more than the limit of %d labels", LABELS_MAX);
    if (json_object_object_length(map))
        *(json_object **)member = g_steal_pointer(&map);
}

/* A copy, since the caller may change what it is given. */
static json_object *map_write(const struct field *field, const void *member)
{
    json_object *copy = NULL;

    json_object_deep_copy(*(json_object *const *)member, &copy, NULL);
    return copy;
}

#define SCHEMA_MAP(keys)                                                                           \
    "{\"type\": \"object\", \"propertyNames\": " keys ", \"additionalProperties\": "               \
    "{\"type\": [\"string\", \"number\", \"boolean\", \"null\"]}}"

const struct type type_labels = {
    .name = "map of text",
    .expected = "a map such as {team: research}",
    .json_schema = SCHEMA_MAP("{\"minLength\": 1, \"maxLength\": " G_STRINGIFY(LABEL_KEY_MAX) "}"),
    .read = map_read,
    .write = map_write,
    .free = json_release,
};

const struct type type_env = {
    .name = "map of variables",
    .expected = "a map such as {NAME: value}",
    .json_schema = SCHEMA_MAP("{\"pattern\": \"^[A-Za-z_][A-Za-z0-9_]*$\"}"),
    .read = map_read,
    .write = map_write,
    .free = json_release,
};
