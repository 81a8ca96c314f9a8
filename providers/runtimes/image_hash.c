#include "providers/runtimes/image_hash.h"

#include <openssl/evp.h>

struct hash {
    EVP_MD_CTX *context;
    bool wide;
};

static bool digest_is(const char *digest, const char *prefix, size_t digits)
{
    return g_str_has_prefix(digest, prefix) && strlen(digest) == strlen(prefix) + digits &&
           strspn(digest + strlen(prefix), "0123456789abcdef") == digits;
}

bool digest_check(const char *digest, struct error *err)
{
    return (digest && (digest_is(digest, "sha256:", 64) || digest_is(digest, "sha512:", 128))) ||
           error_set(err, ERR_INVALID, "\"%.150s\" is not a sha256 or sha512 digest",
                     digest ? digest : "");
}

char *digest_of(const void *data, size_t length)
{
    AUTO(hash) hash = hash_new(NULL);

    hash_add(hash, data, length);
    return hash_finish(hash);
}

bool digest_verify(const char *digest, const void *data, size_t length, struct error *err)
{
    AUTO(hash) hash = hash_new(digest);

    hash_add(hash, data, length);
    return hash_verify(hash, digest, err);
}

struct hash *hash_new(const char *like)
{
    struct hash *hash = g_new(struct hash, 1);

    hash->wide = like && g_str_has_prefix(like, "sha512:");
    hash->context = EVP_MD_CTX_new();
    if (!hash->context ||
        !EVP_DigestInit_ex(hash->context, hash->wide ? EVP_sha512() : EVP_sha256(), NULL))
        g_error("OpenSSL has no SHA-2");
    return hash;
}

void hash_free(struct hash *hash)
{
    if (hash)
        EVP_MD_CTX_free(hash->context);
    g_free(hash);
}

void hash_add(struct hash *hash, const void *data, size_t length)
{
    EVP_DigestUpdate(hash->context, data, length);
}

void hash_add_text(struct hash *hash, const char *format, ...)
{
    g_autofree char *text = NULL;
    va_list args;

    va_start(args, format);
    text = g_strdup_vprintf(format, args);
    va_end(args);
    hash_add(hash, text, strlen(text) + 1);
}

bool hash_add_file(struct hash *hash, int fd, struct error *err)
{
    char block[65536];
    ssize_t count;

    while ((count = read(fd, block, sizeof block)) > 0)
        hash_add(hash, block, (size_t)count);
    return count == 0 || error_errno(err, "cannot read it");
}

char *hash_finish(struct hash *hash)
{
    GString *digest = g_string_new(hash->wide ? "sha512:" : "sha256:");
    unsigned char bytes[EVP_MAX_MD_SIZE];
    unsigned length = 0;

    EVP_DigestFinal_ex(hash->context, bytes, &length);
    for (unsigned i = 0; i < length; i++)
        g_string_append_printf(digest, "%02x", bytes[i]);
    return g_string_free(digest, false);
}

bool hash_verify(struct hash *hash, const char *digest, struct error *err)
{
    g_autofree char *found = hash_finish(hash);

    return str_equal(found, digest) ||
           error_set(err, ERR_INVALID, "it is damaged: its digest is %s, and should be %s", found,
                     digest);
}
