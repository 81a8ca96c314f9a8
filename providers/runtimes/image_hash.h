/*
 * image_hash.h - digests as images write them: "sha256:" or "sha512:", and lowercase hex.
 */
#pragma once

#include "base/error.h"

struct hash;

/* Only one that passes may become part of a path or a URL. It accepts NULL. */
bool digest_check(const char *digest, struct error *err);
/* SHA-256. The caller frees it. */
char *digest_of(const void *data, size_t length);
/* ERR_INVALID unless the data has that digest. */
bool digest_verify(const char *digest, const void *data, size_t length, struct error *err);

/* By the algorithm of a digest, or SHA-256 for NULL. */
struct hash *hash_new(const char *like);
void hash_free(struct hash *hash);
DEFINE_AUTO(hash)

void hash_add(struct hash *hash, const void *data, size_t length);
/* With its end, so that no two lists of texts run together alike. */
void hash_add_text(struct hash *hash, const char *format, ...) G_GNUC_PRINTF(2, 3);
bool hash_add_file(struct hash *hash, int fd, struct error *err);
/* Either one ends it. The caller frees the digest. */
char *hash_finish(struct hash *hash);
bool hash_verify(struct hash *hash, const char *digest, struct error *err);
