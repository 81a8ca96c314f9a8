/*
 * sandbox_types.c - commands, limits, mounts and images.
 *
 * A call's settings are read with no spec, so no schema's check runs for them. Every rule is
 * therefore in a type.
 */
#include "spec/sandbox_types.h"

#define REFERENCE_LENGTH_MAX 512

/* Commands */

static void command_read(struct reader *reader, const struct field *field, struct value *value,
                         void *member)
{
    g_autoptr(GPtrArray) words = g_ptr_array_new_with_free_func(g_free);
    char *script = NULL;

    if (value->kind == VALUE_LIST) {
        EACH(struct value, word, value->items)
            if ((word->kind == VALUE_NULL && word->plain && *word->text) ||
                reader_expect(reader, word, VALUE_TEXT, "a word"))
                g_ptr_array_add(words, g_strdup(word->text));
    } else if (reader_expect(reader, value, VALUE_TEXT, "a list of words, or a script")) {
        type_script.read(reader, field, value, &script);
    }
    if (script) {
        g_ptr_array_add(words, g_strdup("sh"));
        g_ptr_array_add(words, g_strdup("-c"));
        g_ptr_array_add(words, script);
    }
    if (str_equal(array_at(words, 0), ""))
        reader_problem(reader, value, "the first word names the program, and cannot be empty");
    if (words->len)
        *(GPtrArray **)member = g_steal_pointer(&words);
}

static json_object *command_write(const struct field *field, const void *member)
{
    return json_from_strings(*(GPtrArray *const *)member);
}

const struct type type_command = {
    .name = "list of words, or script",
    .json_schema = SCHEMA_EITHER(SCHEMA_SCALAR, "{\"type\": \"array\"}"),
    .read = command_read,
    .write = command_write,
    .free = list_free,
};

/* Limits */

static bool limit_lifted(const char *text, void *member)
{
    static const char *const words[] = { "0", "0B", "none", "unlimited", NULL };

    if (word_index(text, words) < 0)
        return false;
    *(int64_t *)member = 0;
    return true;
}

#define SCHEMA_LIMIT(pattern) SCHEMA_EITHER(SCHEMA_NUMBER, SCHEMA_TEXT("^[A-Za-z]+$|^" pattern "$"))

static bool cpus_parse(const struct field *field, const char *text, void *member, struct error *err)
{
    const char *unit = text + strspn(text, G_CSET_DIGITS ".");
    char *end = NULL;
    double thousandths = g_ascii_strtod(text, &end) * (*unit ? 1 : 1000);

    if (limit_lifted(text, member))
        return true;
    if (end != unit || (*unit && !str_equal(unit, "m")) || thousandths < (double)field->min ||
        thousandths > (double)field->max)
        return false;
    *(int64_t *)member = (int64_t)(thousandths * 2 + 1) / 2;
    return true;
}

static json_object *cpus_write(const struct field *field, const void *member)
{
    int64_t thousandths = *(const int64_t *)member;

    if (thousandths % 1000 == 0)
        return json_object_new_int64(thousandths / 1000);
    return string_take(g_strdup_printf("%" G_GINT64_FORMAT "m", thousandths));
}

const struct type type_cpus = {
    .name = "processors",
    .expected = "a number of processors such as 2, 0.5 or 500m",
    .json_schema = SCHEMA_LIMIT("[0-9.]+m?"),
    .parse = cpus_parse,
    .write = cpus_write,
};

static bool size_limit_parse(const struct field *field, const char *text, void *member,
                             struct error *err)
{
    if (limit_lifted(text, member))
        return true;
    /* A cluster's disk reads a bare number as GB, and container tools read it as bytes. */
    if (text_consists_of(text, G_CSET_DIGITS "."))
        return error_set(err, ERR_INVALID, "a limit needs a unit, as in 512MiB or 2GiB");
    return type_size.parse(field, text, member, err);
}

static json_object *size_limit_write(const struct field *field, const void *member)
{
    return *(const int64_t *)member ? type_size.write(field, member) : json_object_new_int(0);
}

const struct type type_size_limit = {
    .name = "size",
    .expected = "a size such as 512MiB or 2GiB",
    .json_schema = SCHEMA_LIMIT("0|^[0-9.]+ *[A-Za-z]+"),
    .parse = size_limit_parse,
    .write = size_limit_write,
};

static bool count_limit_parse(const struct field *field, const char *text, void *member,
                              struct error *err)
{
    return limit_lifted(text, member) || type_count.parse(field, text, member, err);
}

static json_object *count_limit_write(const struct field *field, const void *member)
{
    return type_count.write(field, member);
}

const struct type type_count_limit = {
    .name = "number",
    .expected = "a whole number in plain digits",
    .json_schema = SCHEMA_LIMIT("[0-9]+"),
    .parse = count_limit_parse,
    .write = count_limit_write,
};

/* Paths and mounts */

static bool node_path_parse(const struct field *field, const char *text, void *member,
                            struct error *err)
{
    g_autofree char *line = NULL;

    if (!type_string.parse(field, text, &line, err))
        return false;
    if (*line == '~')
        return error_set(err, ERR_INVALID, "~ is not expanded here; write the whole path");
    *(char **)member = node_path_settle(line);
    return *(char **)member || error_set(err, ERR_INVALID, "this path cannot hold .. or ./~");
}

static const struct type type_node_path = {
    .name = "path on the node",
    .expected = "a path on one line",
    .json_schema = SCHEMA_SCALAR,
    .parse = node_path_parse,
    .write = string_write,
    .free = g_free,
};

static bool inner_path_parse(const struct field *field, const char *text, void *member,
                             struct error *err)
{
    return *text == '/' && node_path_parse(field, text, member, err);
}

const struct type type_inner_path = {
    .name = "path in the sandbox",
    .expected = "an absolute path in the sandbox, such as /data",
    .json_schema = SCHEMA_TEXT("^/"),
    .parse = inner_path_parse,
    .write = string_write,
    .free = g_free,
};

#define F(member) .key = #member, .offset = offsetof(struct mount_spec, member)
static const struct field mount_fields[] = {
    { F(source), &type_node_path, .flags = FIELD_REQUIRED,
      .doc = "A file or folder on the node. A relative one starts at its work directory." },
    { F(dest), &type_inner_path, .flags = FIELD_REQUIRED, .doc = "Where the sandbox sees it." },
    { F(writable), &type_bool, .preset = "false", .doc = "Whether the sandbox may change it." },
    { 0 },
};

const struct schema mount_schema = {
    .name = "mount",
    .size = sizeof(struct mount_spec),
    .fields = mount_fields,
};

static bool short_mount_parse(const struct field *field, const char *text, void *member,
                              struct error *err)
{
    static const char *const modes[] = { "ro", "rw", NULL };
    g_auto(GStrv) parts = g_strsplit(text, ":", 3);
    int mode = parts[1] && parts[2] ? word_index(parts[2], modes) : 0;
    struct mount_spec *mount;

    if (!parts[1] || !*parts[0] || mode < 0)
        return false;
    mount = object_new(&mount_schema);
    mount->writable = mode == 1;
    if (!node_path_parse(field, parts[0], &mount->source, err) ||
        !inner_path_parse(field, parts[1], &mount->dest, err))
        g_clear_pointer(&mount, spec_object_free);
    *(void **)member = mount;
    return mount != NULL;
}

static const struct type type_short_mount = {
    .expected = "source:dest with an absolute dest, then :ro or :rw if you like, as in "
                "datasets:/data:rw",
    .parse = short_mount_parse,
};

static void mount_read(struct reader *reader, const struct field *field, struct value *value,
                       void *member)
{
    const struct mount_spec *mount;

    reader_read(reader, value->kind == VALUE_MAP ? &type_object : &type_short_mount, field, value,
                member);
    mount = *(struct mount_spec **)member;
    if (mount && str_equal(mount->dest, "/"))
        reader_problem(reader, value, "a mount cannot cover /; the root is the template's image");
}

static json_object *mount_write(const struct field *field, const void *member)
{
    return type_object.write(field, member);
}

static const struct type type_mount = {
    .json_schema = SCHEMA_EITHER(
        SCHEMA_TEXT(":/"),
        "{\"type\": \"object\", \"required\": [\"source\", \"dest\"], \"additionalProperties\": "
        "false, \"properties\": {\"source\": " SCHEMA_SCALAR ", \"dest\": " SCHEMA_SCALAR
        ", \"writable\": {\"type\": [\"boolean\", \"string\", \"null\"]}}}"),
    .read = mount_read,
    .write = mount_write,
    .free = spec_object_free,
};

static int mount_compare(const void *a, const void *b)
{
    return g_strcmp0((*(struct mount_spec *const *)a)->dest,
                     (*(struct mount_spec *const *)b)->dest);
}

static void mounts_read(struct reader *reader, const struct field *field, struct value *value,
                        void *member)
{
    const char *previous = NULL;

    list_read(reader, field, value, member);
    EACH(struct mount_spec, mount, *(GPtrArray **)member) {
        if (previous && str_equal(mount->dest, previous))
            reader_problem(reader, value, "two mounts have the same dest");
        previous = mount->dest;
    }
}

const struct type type_mounts = {
    .name = "list of `source:dest[:ro or :rw]`, or of maps",
    .read = mounts_read,
    .write = list_write,
    .free = list_free,
    .item = &type_mount,
    .compare = mount_compare,
};

/* Images */

static bool names_archive(const char *text)
{
    static const char *const suffixes[] = { ".tar", ".tgz", ".gz", ".zst", ".oci", "/", NULL };

    for (const char *const *suffix = suffixes; *suffix; suffix++)
        if (g_str_has_suffix(text, *suffix))
            return true;
    return false;
}

/* What is wrong with an image that is not spelled as a path, or NULL. */
static const char *reference_fault(const char *text, const struct place *place)
{
    g_autofree char *path = path_resolve(text, place);

    if (strstr(text, "://"))
        return "a registry reference has no scheme; write it as in ghcr.io/team/image:tag";
    if (names_archive(text))
        return "this would be asked of a registry; start a file or folder with ./";
    if (place->source && g_file_test(path, G_FILE_TEST_EXISTS))
        return "a file or folder beside the spec has this name; start it with ./ if you mean "
               "that, or add a tag such as :latest if you mean a registry";
    if (!g_ascii_isalnum(*text) || !text_consists_of(text, ALPHANUMERIC "._-/:@") ||
        strlen(text) > REFERENCE_LENGTH_MAX)
        return "expected host, a path that starts with ./, / or ~/, or a registry reference such "
               "as python:3.12";
    return NULL;
}

static void image_read(struct reader *reader, const struct field *field, struct value *value,
                       void *member)
{
    g_autofree char *text = reader_text(reader, value, field->type->expected);
    const char *fault;

    if (!text)
        return;
    if (*text && strchr("./~", *text)) {
        type_path.read(reader, field, value, member);
        return;
    }
    fault = word_equal(text, IMAGE_HOST) ? NULL : reference_fault(text, &value->place);
    if (fault)
        reader_problem(reader, value, "%s", fault);
    else
        *(char **)member = g_strdup(word_equal(text, IMAGE_HOST) ? IMAGE_HOST : text);
}

const struct type type_image = {
    .name = "image",
    .expected = "host, a path or a registry reference",
    .json_schema = SCHEMA_SCALAR,
    .read = image_read,
    .write = string_write,
    .free = g_free,
};
