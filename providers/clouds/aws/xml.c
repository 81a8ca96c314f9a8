#include "providers/clouds/aws/xml.h"

#include <expat.h>
#include <string.h>

struct document {
    struct xml root; /* first, so that the caller's pointer leads here */
    GPtrArray *elements;
    GStringChunk *strings;
};

struct reader {
    struct document *document;
    GPtrArray *open;
    struct xml *closed; /* the elder sibling of the next element, if it has one */
    GString *text;
};

static void element_begin(void *arg, const char *name, const char **attributes)
{
    struct reader *reader = arg;
    struct xml *parent = array_at(reader->open, reader->open->len - 1);
    struct xml *element = parent ? g_new0(struct xml, 1) : &reader->document->root;

    element->name = g_string_chunk_insert_const(reader->document->strings, name);
    if (parent) {
        g_ptr_array_add(reader->document->elements, element);
        *(reader->closed ? &reader->closed->next : &parent->child) = element;
    }
    g_ptr_array_add(reader->open, element);
    reader->closed = NULL;
    g_string_truncate(reader->text, 0);
}

static void element_end(void *arg, const char *name)
{
    struct reader *reader = arg;
    struct xml *element = g_ptr_array_remove_index(reader->open, reader->open->len - 1);

    if (!element->child && reader->text->len)
        element->text = g_string_chunk_insert(reader->document->strings, reader->text->str);
    reader->closed = element;
}

static void element_text(void *arg, const char *text, int length)
{
    g_string_append_len(((struct reader *)arg)->text, text, length);
}

struct xml *xml_parse(const GString *text)
{
    struct document *document = g_new0(struct document, 1);
    g_autoptr(GPtrArray) open = g_ptr_array_new();
    g_autoptr(GString) characters = g_string_new(NULL);
    struct reader reader = { document, open, NULL, characters };
    XML_Parser parser = XML_ParserCreate(NULL);
    struct xml *root = &document->root;

    document->elements = g_ptr_array_new_with_free_func(g_free);
    document->strings = g_string_chunk_new(4096);
    XML_SetUserData(parser, &reader);
    XML_SetElementHandler(parser, element_begin, element_end);
    XML_SetCharacterDataHandler(parser, element_text);
    if (text->len > G_MAXINT || XML_Parse(parser, text->str, (int)text->len, true) != XML_STATUS_OK)
        g_clear_pointer(&root, xml_free);
    XML_ParserFree(parser);
    return root;
}

void xml_free(struct xml *root)
{
    struct document *document = (struct document *)root;

    if (!document)
        return;
    g_ptr_array_unref(document->elements);
    g_string_chunk_free(document->strings);
    g_free(document);
}

const struct xml *xml_find(const struct xml *parent, const char *path)
{
    size_t length = strcspn(path, "/");

    for (const struct xml *child = parent ? parent->child : NULL; child; child = child->next)
        if (strncmp(child->name, path, length) == 0 && !child->name[length])
            return path[length] ? xml_find(child, path + length + 1) : child;
    return NULL;
}

const struct xml *xml_first(const struct xml *parent, const char *path)
{
    const struct xml *list = xml_find(parent, path);

    return list ? list->child : NULL;
}

const char *xml_text(const struct xml *parent, const char *path)
{
    const struct xml *element = xml_find(parent, path);

    return element ? element->text : NULL;
}

int64_t xml_int(const struct xml *parent, const char *path)
{
    const char *text = xml_text(parent, path);

    return text ? g_ascii_strtoll(text, NULL, 10) : 0;
}
