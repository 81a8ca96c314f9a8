/*
 * document.c - libyaml's events to bounded trees.
 *
 * 1. An anchor is known only once its value is complete, so a tree has no cycle.
 * 2. An alias is charged the weight of what it names, so an explosion is refused before it is made.
 * 3. A value joins its parent before it is filled, so a damaged tree holds all that was parsed.
 */
#include "spec/document.h"

#include <string.h>

#include "spec/spec.h"

struct builder {
    struct documents *documents;
    struct source *source;
    struct problems *problems;
    yaml_parser_t parser;
    yaml_event_t event;
    GHashTable *anchors;
    struct place start, end; /* of the event */
    guint previous_end;
    guint failed_at;
    bool guarded; /* it failed under a key that guards secrets */
    /* libyaml counts characters. The last one looked up makes the next cheap to find. */
    size_t cursor_index;
    guint cursor_offset;
};

static struct value *value_new(enum value_kind kind)
{
    struct value *value = g_rc_box_new0(struct value);

    value->kind = kind;
    if (kind == VALUE_LIST || kind == VALUE_MAP)
        value->items = g_ptr_array_new_with_free_func(value_free);
    return value;
}

static void value_clear(void *pointer)
{
    struct value *value = pointer;

    g_free(value->text);
    g_clear_pointer(&value->items, g_ptr_array_unref);
}

void value_free(void *value)
{
    if (value)
        g_rc_box_release_full(value, value_clear);
}

static struct value *value_of_text(enum value_kind kind, const char *text)
{
    struct value *value = value_new(kind);

    value->text = g_strdup(text);
    return value;
}

struct value *value_from_json(json_object *json)
{
    struct value *value;

    switch (json_object_get_type(json)) {
    case json_type_null:
        return value_of_text(VALUE_NULL, "null");
    case json_type_array:
        value = value_new(VALUE_LIST);
        for (size_t i = 0; i < json_length(json); i++)
            g_ptr_array_add(value->items, value_from_json(json_object_array_get_idx(json, i)));
        return value;
    case json_type_object:
        value = value_new(VALUE_MAP);
        json_object_object_foreach(json, key, member) {
            g_ptr_array_add(value->items, value_of_text(VALUE_TEXT, key));
            g_ptr_array_add(value->items, value_from_json(member));
        }
        return value;
    default:
        return value_of_text(VALUE_TEXT, json_object_get_string(json));
    }
}

static struct place builder_place(struct builder *builder, yaml_mark_t mark)
{
    const char *text = builder->source->text->str;
    const char *at = text + builder->cursor_offset;

    for (; builder->cursor_index < mark.index && *at; builder->cursor_index++)
        at = g_utf8_next_char(at);
    for (; builder->cursor_index > mark.index; builder->cursor_index--)
        at = g_utf8_prev_char(at);
    builder->cursor_offset = at - text;
    return (struct place){ builder->source, at - text, mark.line + 1, mark.column + 1 };
}

static bool builder_next(struct builder *builder)
{
    const yaml_parser_t *parser = &builder->parser;

    builder->previous_end = builder->end.offset;
    yaml_event_delete(&builder->event);
    if (!yaml_parser_parse(&builder->parser, &builder->event)) {
        struct place at = builder_place(builder, parser->problem_mark);
        struct place context = parser->context ? builder_place(builder, parser->context_mark) : at;

        syntax_report(parser, &at, &context, &builder->end, builder->problems);
        builder->failed_at = MAX(at.offset, builder->end.offset);
        return false;
    }
    builder->start = builder_place(builder, builder->event.start_mark);
    builder->end = builder_place(builder, builder->event.end_mark);
    return true;
}

static bool builder_charge(struct builder *builder, struct weight weight, guint depth)
{
    struct weight *total = &builder->documents->weight;

    total->values += weight.values;
    total->bytes += weight.bytes;
    if (depth > SPEC_DEPTH_MAX)
        problems_add(builder->problems, &builder->start, "nested deeper than the limit of %d",
                     SPEC_DEPTH_MAX);
    else if (total->values > SPEC_VALUES_MAX)
        problems_add(builder->problems, &builder->start,
                     "more than the limit of %d values, with aliases expanded", SPEC_VALUES_MAX);
    else if (total->bytes > SPEC_TEXT_MAX)
        problems_add(builder->problems, &builder->start,
                     "more than the limit of %d MiB of text, with aliases expanded",
                     (int)(SPEC_TEXT_MAX / MIB(1)));
    else
        return true;
    builder->documents->exhausted = true;
    builder->failed_at = builder->end.offset;
    builder->end = builder->start;
    return false;
}

static struct value *builder_add(struct builder *builder, GPtrArray *parent, enum value_kind kind)
{
    struct value *value = value_new(kind);

    value->place = builder->start;
    value->end = builder->end.offset;
    g_ptr_array_add(parent, value);
    return value;
}

static void builder_break(struct builder *builder, struct value *value, const char *problem)
{
    problems_add(builder->problems, &value->place, "%s", problem);
    value->kind = VALUE_BROKEN;
}

/* The standard tags say nothing that a field's type does not. Any other would be lost. */
static void builder_finish(struct builder *builder, struct value *value, const char *anchor,
                           const char *tag)
{
    static const char *const standard[] = {
        YAML_STR_TAG,
        YAML_INT_TAG,
        YAML_FLOAT_TAG,
        YAML_BOOL_TAG,
        YAML_NULL_TAG,
        YAML_SEQ_TAG,
        YAML_MAP_TAG,
        "tag:yaml.org,2002:set",
        "tag:yaml.org,2002:merge",
        NULL,
    };

    if (tag && !g_strv_contains(standard, tag))
        builder_break(builder, value, "tags are not supported; quote a value that starts with !");
    if (anchor)
        g_hash_table_insert(builder->anchors, g_strdup(anchor), g_rc_box_acquire(value));
}

static bool build_alias(struct builder *builder, GPtrArray *parent, guint depth)
{
    struct value *value = g_hash_table_lookup(builder->anchors, builder->event.data.alias.anchor);

    if (!value) {
        builder_break(builder, builder_add(builder, parent, VALUE_NULL),
                      "no anchor of this name ends before here in this document; quote a value "
                      "that starts with *");
        return builder_charge(builder, (struct weight){ .values = 1 }, depth);
    }
    if (!builder_charge(builder,
                        (struct weight){ MAX(value->weight.values, 1), value->weight.bytes },
                        depth + value->height))
        return false;
    g_ptr_array_add(parent, g_rc_box_acquire(value));
    return true;
}

static bool build_scalar(struct builder *builder, GPtrArray *parent, guint depth, bool key)
{
    static const char *const nulls[] = { "", "~", "null", "Null", "NULL", NULL };
    const yaml_event_t *event = &builder->event;
    const char *text = (const char *)event->data.scalar.value;
    const char *tag = (const char *)event->data.scalar.tag;
    struct value *value = builder_add(builder, parent, VALUE_TEXT);

    value->text = g_strdup(text);
    value->plain = event->data.scalar.style == YAML_PLAIN_SCALAR_STYLE;
    value->weight = (struct weight){ !key, (int64_t)event->data.scalar.length };
    if (tag ? str_equal(tag, YAML_NULL_TAG) : value->plain && g_strv_contains(nulls, text))
        value->kind = VALUE_NULL;
    if (strlen(text) != event->data.scalar.length)
        builder_break(builder, value, "text cannot hold a NUL character");
    builder_finish(builder, value, (const char *)event->data.scalar.anchor, tag);
    return builder_charge(builder, value->weight, depth);
}

static bool build_value(struct builder *builder, GPtrArray *parent, guint depth, bool key);

/* Parsing failed in the last pair of a map. What the anchors under x- are for is not known yet. */
static void builder_guard(struct builder *builder, const struct value *map, const char *key,
                          guint depth)
{
    if (!key || !(key_guards_secrets(key) || (depth == 1 && g_str_has_prefix(key, "x-"))))
        return;
    builder->guarded = true;
    if (map->items->len % 2 == 0)
        ((struct value *)map->items->pdata[map->items->len - 1])->secret = true;
}

static bool build_pair(struct builder *builder, struct value *map, guint depth)
{
    const struct value *key;
    struct value *value;

    if (!build_value(builder, map->items, depth, true))
        return false;
    key = map->items->pdata[map->items->len - 1];
    if (!builder_next(builder) || !build_value(builder, map->items, depth, false)) {
        builder_guard(builder, map, key->text, depth);
        return false;
    }
    value = map->items->pdata[map->items->len - 1];
    if (builder->event.type == YAML_SCALAR_EVENT && builder->start.offset == builder->end.offset)
        value->missing = !memchr(builder->source->text->str + builder->previous_end, ':',
                                 MAX(value->end, builder->previous_end) - builder->previous_end);
    return true;
}

static bool build_collection(struct builder *builder, GPtrArray *parent, guint depth)
{
    const yaml_event_t *event = &builder->event;
    bool map = event->type == YAML_MAPPING_START_EVENT;
    g_autofree char *anchor = g_strdup(
        (const char *)(map ? event->data.mapping_start.anchor : event->data.sequence_start.anchor));
    g_autofree char *tag = g_strdup(
        (const char *)(map ? event->data.mapping_start.tag : event->data.sequence_start.tag));
    struct value *value = builder_add(builder, parent, map ? VALUE_MAP : VALUE_LIST);
    const struct weight *total = &builder->documents->weight, before = *total;

    if (!builder_charge(builder, (struct weight){ .values = 1 }, depth + 1))
        return false;
    for (;;) {
        if (!builder_next(builder))
            return false;
        if (event->type == YAML_MAPPING_END_EVENT || event->type == YAML_SEQUENCE_END_EVENT)
            break;
        if (map ? !build_pair(builder, value, depth + 1)
                : !build_value(builder, value->items, depth + 1, false))
            return false;
    }
    EACH(struct value, item, value->items)
        value->height = MAX(value->height, item->height);
    value->height++;
    value->weight = (struct weight){ total->values - before.values, total->bytes - before.bytes };
    builder_finish(builder, value, anchor, tag);
    return true;
}

/* Adds the value that begins with the current event, inside `depth` maps and lists. */
static bool build_value(struct builder *builder, GPtrArray *parent, guint depth, bool key)
{
    if (builder->event.type == YAML_ALIAS_EVENT)
        return build_alias(builder, parent, depth);
    if (builder->event.type == YAML_SCALAR_EVENT)
        return build_scalar(builder, parent, depth, key);
    return build_collection(builder, parent, depth);
}

static bool build_stream(struct builder *builder, GPtrArray *finished)
{
    GPtrArray *damaged = builder->documents->damaged;

    while (builder_next(builder)) {
        if (builder->event.type == YAML_STREAM_END_EVENT)
            return true;
        if (builder->event.type != YAML_DOCUMENT_START_EVENT)
            continue;
        g_hash_table_remove_all(builder->anchors);
        if (!builder_next(builder) || !build_value(builder, damaged, 0, false))
            return false;
        g_ptr_array_add(finished, g_ptr_array_steal_index(damaged, damaged->len - 1));
    }
    return false;
}

bool documents_parse(struct documents *documents, struct source *source, struct problems *problems)
{
    bool text = source_decode(source, problems), parsed;
    struct problems consequences = { 0 };
    struct builder builder = {
        .documents = documents,
        .source = source,
        .problems = text ? problems : &consequences,
        .anchors = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, value_free),
    };

    if (!yaml_parser_initialize(&builder.parser))
        g_error("out of memory");
    yaml_parser_set_encoding(&builder.parser, YAML_UTF8_ENCODING);
    yaml_parser_set_input_string(&builder.parser, (const unsigned char *)source->text->str,
                                 source->text->len);
    parsed = build_stream(&builder, text ? documents->whole : documents->damaged);
    if (!parsed)
        conceal_unparsed(source, builder.end.offset,
                         text ? source_line_end(source, builder.failed_at) : source->text->len,
                         builder.guarded);
    yaml_event_delete(&builder.event);
    yaml_parser_delete(&builder.parser);
    g_hash_table_unref(builder.anchors);
    problems_done(&consequences);
    return text && parsed;
}
