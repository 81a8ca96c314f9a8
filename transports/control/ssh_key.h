/*
 * ssh_key.h - reading private keys, and naming public ones.
 *
 * A public key is text, as in known_hosts: "ssh-ed25519 AAAA...". Each string returned is the
 * caller's to free.
 */
#pragma once

#include "base/error.h"

#define SSH_KEY_ADVICE "make one with `ssh-keygen -t ed25519`"

struct ssh_key {
    char *public_key;
    char *text; /* NULL if a passphrase guards it, so that only ssh-agent can sign */
};

/* Any failure is ERR_CREDENTIALS, as is a key that libssh2 cannot log in with. */
struct ssh_key *ssh_key_parse(const char *text, struct error *err);
struct ssh_key *ssh_key_load(const char *path, struct error *err);
void ssh_key_free(struct ssh_key *key);
DEFINE_AUTO(ssh_key)

/* Whether the linked libssh2 has the RSA signatures that OpenSSH accepts. */
bool ssh_key_rsa_works(void);
bool ssh_key_usable(const char *public_key, struct error *err);

/* From the form that travels. NULL if it is malformed. */
char *ssh_key_from_blob(const void *blob, size_t length);
/* As ssh-keygen -l prints it: "SHA256:...". */
char *ssh_key_fingerprint(const char *public_key);

/* The encodings of RFC 4251. */
void ssh_put_number(GByteArray *out, uint32_t number);
void ssh_put_string(GByteArray *out, const void *data, size_t length);
void ssh_put_text(GByteArray *out, const char *text);
