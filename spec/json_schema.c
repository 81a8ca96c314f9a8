/*
 * json_schema.c - the spec's shape for editors, as JSON Schema draft-07.
 *
 * It errs towards accepting: the reader has the last word. Nothing is required at the top level,
 * since a file may be one of several.
 */
#include "spec/type.h"

#define VARIABLE_PATTERN "[$][{]"

static json_object *literal(const char *text)
{
    struct error err = { 0 };
    json_object *json = json_parse(text, -1, &err);

    if (!json)
        g_error("a type's JSON Schema is %s", err.text);
    return json;
}

static json_object *any_of(json_object *first, json_object *second)
{
    json_object *out = literal("{\"anyOf\": []}");

    json_object_array_add(json_get(out, "anyOf"), first);
    json_object_array_add(json_get(out, "anyOf"), second);
    return out;
}

static json_object *or_null(json_object *schema)
{
    if (!json_get(schema, "anyOf"))
        return any_of(schema, literal("{\"type\": \"null\"}"));
    json_object_array_add(json_get(schema, "anyOf"), literal("{\"type\": \"null\"}"));
    return schema;
}

/* The words in any letter case, for which JSON Schema's patterns have no flag, or a variable. */
static char *words_pattern(const char *const *words)
{
    GString *out = g_string_new(VARIABLE_PATTERN);

    for (; *words; words++) {
        g_string_append(out, "|^");
        for (const char *c = *words; *c; c++) {
            if (*c == '-' || *c == '_')
                g_string_append(out, "[-_]");
            else
                g_string_append_printf(out, "[%c%c]", g_ascii_toupper(*c), g_ascii_tolower(*c));
        }
        g_string_append_c(out, '$');
    }
    return g_string_free(out, false);
}

static json_object *words_schema(const char *const *words)
{
    json_object *out = literal("{\"type\": \"string\"}");

    json_set(out, "pattern", string_take(words_pattern(words)));
    return out;
}

static json_object *choice_value(const char *word)
{
    if (str_equal(word, "true") || str_equal(word, "false"))
        return json_object_new_boolean(str_equal(word, "true"));
    return json_object_new_string(word);
}

/* The enumeration is what an editor offers, and the pattern what it lets pass. */
static json_object *choice_schema(const struct field *field)
{
    g_autoptr(GPtrArray) spellings = choice_spellings(field);
    json_object *offered = literal(field->choices ? "{\"enum\": []}" : "{\"type\": \"boolean\"}");

    for (const char *const *choice = field->choices; choice && *choice; choice++)
        json_object_array_add(json_get(offered, "enum"), choice_value(*choice));
    return any_of(offered, words_schema((const char **)spellings->pdata));
}

static json_object *count_schema(const struct field *field)
{
    json_object *number = literal("{\"type\": \"integer\"}");

    json_set_int(number, "minimum", field->min);
    if (field->max)
        json_set_int(number, "maximum", field->max);
    return any_of(number, literal(SCHEMA_TEXT("^[0-9]+$")));
}

static json_object *object_schema(const struct schema *schema, bool partial);

static json_object *type_schema(const struct type *type, const struct field *field)
{
    json_object *list;

    if (type->json_schema)
        return literal(type->json_schema);
    if (type == &type_count)
        return count_schema(field);
    if (type == &type_object)
        return object_schema(field->schema, field->flags & FIELD_PARTIAL);
    if (!type->item)
        return choice_schema(field);
    list = literal("{\"type\": \"array\"}");
    json_set(list, "items", type_schema(type->item, field));
    return any_of(list, type_schema(type->item, field));
}

static json_object *field_schema(const struct field *field)
{
    json_object *out = or_null(type_schema(field->type, field));

    json_set_string(out, "description", field->doc);
    if (field->preset)
        json_set(out, "default",
                 field->choices ? choice_value(field->preset) : field_preset(field));
    return out;
}

static void object_require(json_object *object, const char *key)
{
    if (!json_get(object, "required"))
        json_set(object, "required", json_object_new_array());
    json_object_array_add(json_get(object, "required"), json_object_new_string(key));
}

static json_object *object_schema(const struct schema *schema, bool partial)
{
    g_autoptr(GPtrArray) fields = schema_fields(schema);
    json_object *out =
        literal("{\"type\": \"object\", \"additionalProperties\": false, \"properties\": {}}");

    json_set_string(out, "description", schema->doc);
    EACH(const struct field, field, fields) {
        json_set(json_get(out, "properties"), field->key, field_schema(field));
        if (field->flags & FIELD_REQUIRED && !partial)
            object_require(out, field->key);
    }
    return out;
}

static json_object *variant_schema(const struct schema *variant)
{
    json_object *out = object_schema(variant, false);
    json_object *type = json_get(json_get(out, "properties"), "type");
    json_object *offered = json_object_new_object();
    g_autoptr(json_object) own = NULL;

    json_set_string(offered, "const", variant->name);
    own = or_null(any_of(offered, words_schema((const char *[]){ variant->name, NULL })));
    if (type)
        json_set(type, "anyOf", json_object_get(json_get(own, "anyOf")));
    return out;
}

/* Any entry may give its type, and one that is named after a type need not. */
static void section_add_variants(json_object *out, const struct schema *const *variants)
{
    json_object *typed = literal("{\"anyOf\": []}");
    json_object *named = json_object_new_object();

    for (; *variants; variants++) {
        g_autofree char *pattern = words_pattern((const char *[]){ (*variants)->name, NULL });
        json_object *variant = variant_schema(*variants);

        object_require(variant, "type");
        json_object_array_add(json_get(typed, "anyOf"), variant);
        json_set(named, pattern,
                 or_null(any_of(variant_schema(*variants), json_object_get(typed))));
    }
    json_set(out, "patternProperties", named);
    json_set(out, "additionalProperties", typed);
}

static json_object *section_schema(const struct section *section)
{
    json_object *out = literal("{\"type\": [\"object\", \"null\"], \"propertyNames\": "
                               "{\"pattern\": \"" NAME_PATTERN "\"}}");

    json_set_string(out, "description", section->doc);
    if (section->variants)
        section_add_variants(out, section->variants);
    else
        json_set(out, "additionalProperties", object_schema(section->schema, false));
    return out;
}

json_object *schema_to_json_schema(const struct section *const *sections)
{
    json_object *out = literal("{\"$schema\": \"http://json-schema.org/draft-07/schema#\", "
                               "\"title\": \"gpuprov spec\", "
                               "\"patternProperties\": {\"^x-\": {}, \"^[$]schema$\": {}}}");
    g_autoptr(json_object) top = object_schema(&project_schema, true);

    json_object_object_foreach(top, key, value)
        json_set(out, key, json_object_get(value));
    for (; *sections; sections++)
        json_set(json_get(out, "properties"), (*sections)->key, section_schema(*sections));
    return out;
}
