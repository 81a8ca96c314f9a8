/*
 * keys.h - SSH keys in OpenSSH's formats.
 */
#pragma once

#include "base/error.h"

#define KEY_SEED_BYTES 32

/* An Ed25519 pair: the text of a private key file, and "ssh-ed25519 AAAA...". The caller frees. */
void key_generate(const unsigned char seed[KEY_SEED_BYTES], char **private_key, char **public_key);

/*
 * The public half of a private key file, which the caller frees. A key that the linked libssh2
 * cannot log in with is ERR_CREDENTIALS, and the text names the fix.
 */
char *key_file_public(const char *path, struct error *err);
