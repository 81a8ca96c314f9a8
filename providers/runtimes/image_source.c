#include "providers/runtimes/image_source.h"

#include "providers/runtimes/image_directory.h"

json_object *source_unpack(const char *source, struct tree *tree, const char *scratch,
                           struct error *err)
{
    g_autofree char *top = g_strconcat(source, "/.", NULL);

    return directory_copy(top, "/", false, tree, err) ? json_object_new_object() : NULL;
}

bool source_image_digest(const char *source, char **digest, struct error *err)
{
    *digest = NULL;
    return true;
}
