/*
 * image_layers.c - a layer goes: store -> digest -> decompressor -> digest -> tar -> tree.
 *
 * One that arrives before its turn, or has several turns, is staged: its files are written aside
 * and its entries kept in memory. Its turn then only links them in, so nothing is written twice.
 */
#include "providers/runtimes/image_layers.h"

#include <errno.h>
#include <fcntl.h>

#include "base/file.h"
#include "providers/runtimes/image_hash.h"

struct stack {
    const struct layer *layers;
    size_t count, next;
    struct tree *tree;
    GHashTable *staged; /* a GArray of struct tree_entry for each struct stored */
    GStringChunk *strings;
    char *aside;
    uint64_t aside_count;
    GArray *staging; /* of the layer being read, or NULL if its turn has come */
};

/* An input that is hashed as it is read. */
struct tap {
    struct input input;
    const char *digest; /* NULL if there is nothing to check */
    struct hash *hash;
    struct error err;
    size_t length;
};

static la_ssize_t tap_read(tar_reader *unused, void *arg, const void **data)
{
    struct tap *tap = arg;
    ssize_t count = tap->err.kind ? -1 : tap->input.read(tap->input.self, data, &tap->err);

    if (count > 0 && tap->digest)
        hash_add(tap->hash, *data, (size_t)count);
    return count;
}

/* Some tools end a layer without filling its last block. The digest shows that nothing is lost. */
static la_ssize_t tap_read_padded(tar_reader *reader, void *arg, const void **data)
{
    static const char zeros[512];
    struct tap *tap = arg;
    la_ssize_t count = tap_read(reader, tap, data);

    if (count == 0) {
        *data = zeros;
        count = (la_ssize_t)(-tap->length % sizeof zeros);
    }
    tap->length += (size_t)MAX(count, 0);
    return count;
}

/* Reads what its reader left, such as padding. */
static bool tap_verify(struct tap *tap, struct error *err)
{
    const void *data;

    while (tap_read(NULL, tap, &data) > 0)
        continue;
    return !tap->err.kind && (!tap->digest || hash_verify(tap->hash, tap->digest, err));
}

static bool tap_open(struct tap *tap, tar_reader *reader, archive_read_callback *read,
                     struct error *err)
{
    return archive_read_open(reader, tap, NULL, read, NULL) == ARCHIVE_OK || tar_error(reader, err);
}

static ssize_t nothing_read(void *self, const void **data, struct error *err)
{
    return 0;
}

static bool decompressor_open(struct tap *packed, tar_reader *reader, struct input *plain,
                              struct error *err)
{
    struct archive_entry *header;
    int status;

    if (!tap_open(packed, reader, tap_read, err))
        return false;
    status = archive_read_next_header(reader, &header);
    *plain = (struct input){ status == ARCHIVE_EOF ? nothing_read : tar_read, reader };
    return status == ARCHIVE_OK || status == ARCHIVE_EOF || tar_error(reader, err);
}

static bool entry_take(void *arg, const struct tree_entry *entry, struct error *err)
{
    struct stack *stack = arg;
    struct tree_entry kept = *entry;
    g_autofree char *aside = NULL;
    AUTO_FD fd = -1;

    if (!stack->staging)
        return tree_add(stack->tree, entry, err);
    kept.path = g_string_chunk_insert(stack->strings, entry->path);
    kept.target = entry->target ? g_string_chunk_insert(stack->strings, entry->target) : NULL;
    if (S_ISREG(entry->mode)) {
        aside = g_strdup_printf("%s/%" G_GUINT64_FORMAT, stack->aside, stack->aside_count++);
        kept.staged = g_string_chunk_insert(stack->strings, aside);
        if ((fd = open(aside, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600)) < 0)
            return error_errno(err, "cannot make %s", aside);
    }
    g_array_append_val(stack->staging, kept);
    return fd < 0 || entry->fill(entry->arg, fd, err);
}

static bool layer_read(struct stack *stack, const struct layer *layer, const struct input *input,
                       struct error *err)
{
    AUTO(hash) outer = hash_new(layer->digest);
    AUTO(hash) inner = hash_new(layer->diff_id);
    struct tap packed = { *input, layer->digest, outer };
    struct tap plain = { .digest = layer->diff_id, .hash = inner };
    g_autoptr(tar_reader) decompressor = tar_reader_new(true), reader = tar_reader_new(false);
    bool read;

    if (str_equal(layer->digest, layer->diff_id))
        plain.digest = NULL;
    read = decompressor_open(&packed, decompressor, &plain.input, err) &&
           tap_open(&plain, reader, tap_read_padded, err) &&
           tar_each(reader, entry_take, stack, err) && tap_verify(&plain, err) &&
           tap_verify(&packed, err);
    /* The first failure is the cause of those that follow it. */
    if (packed.err.kind || plain.err.kind)
        *err = packed.err.kind ? packed.err : plain.err;
    return read;
}

static bool stack_catch_up(struct stack *stack, struct error *err)
{
    for (; stack->next < stack->count; stack->next++) {
        const GArray *entries = g_hash_table_lookup(stack->staged, stack->layers[stack->next].file);

        if (!entries)
            break;
        tree_set_layer(stack->tree, true);
        for (guint i = 0; i < entries->len; i++)
            if (!tree_add(stack->tree, &g_array_index(entries, struct tree_entry, i), err))
                return error_prefix(err, "layer %zu", stack->next + 1);
    }
    return true;
}

static bool file_arrived(void *arg, const struct stored *file, const struct input *input,
                         struct error *err)
{
    struct stack *stack = arg;
    const struct layer *layers = stack->layers;
    size_t first = stack->next;
    bool repeats = false;

    while (layers[first].file != file)
        first++;
    for (size_t i = first + 1; i < stack->count; i++) {
        if (layers[i].file != file)
            continue;
        if (!str_equal(layers[i].digest, layers[first].digest) ||
            !str_equal(layers[i].diff_id, layers[first].diff_id))
            return error_set(err, ERR_INVALID, "layers %zu and %zu are one file with two digests",
                             first + 1, i + 1);
        repeats = true;
    }
    if (repeats || first != stack->next) {
        stack->staging = g_array_new(false, false, sizeof(struct tree_entry));
        g_hash_table_insert(stack->staged, (void *)file, stack->staging);
    } else {
        stack->staging = NULL;
        stack->next++;
        tree_set_layer(stack->tree, true);
    }
    if (!layer_read(stack, &layers[first], input, err))
        return error_prefix(err, "layer %zu", first + 1);
    return stack_catch_up(stack, err);
}

bool layers_unpack(struct store *store, const struct layer *layers, size_t count, struct tree *tree,
                   const char *scratch, struct error *err)
{
    g_autoptr(GHashTable) staged =
        g_hash_table_new_full(NULL, NULL, NULL, (GDestroyNotify)g_array_unref);
    g_autoptr(GStringChunk) strings = g_string_chunk_new(65536);
    g_autofree char *aside = g_build_filename(scratch, "staged", NULL);
    g_autoptr(GPtrArray) files = g_ptr_array_new();
    struct stack stack = { layers, count, 0, tree, staged, strings, aside };

    for (size_t i = 0; i < count; i++)
        g_ptr_array_add(files, (void *)layers[i].file);
    return file_make_directory(aside, err) && store_each(store, files, file_arrived, &stack, err) &&
           file_remove_tree(aside, err);
}
