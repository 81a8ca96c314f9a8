#include "transports/control/keys.h"

#include <openssl/pem.h>

#include "transports/control/ssh_key.h"
#include "transports/control/ssh_login.h"

#define ED25519_PUBLIC_BYTES 32
#define CIPHER_BLOCK_BYTES 8

static void put_public(GByteArray *out, const unsigned char point[ED25519_PUBLIC_BYTES])
{
    ssh_put_text(out, "ssh-ed25519");
    ssh_put_string(out, point, ED25519_PUBLIC_BYTES);
}

/* The private part of a key file, as PROTOCOL.key in OpenSSH's source lays it out. */
static void put_private(GByteArray *out, const unsigned char seed[KEY_SEED_BYTES],
                        const unsigned char point[ED25519_PUBLIC_BYTES])
{
    g_autoptr(GByteArray) part = g_byte_array_new();

    /* Two equal numbers show that a passphrase was right, and there is none. */
    ssh_put_number(part, 0);
    ssh_put_number(part, 0);
    put_public(part, point);
    ssh_put_number(part, KEY_SEED_BYTES + ED25519_PUBLIC_BYTES);
    g_byte_array_append(part, seed, KEY_SEED_BYTES);
    g_byte_array_append(part, point, ED25519_PUBLIC_BYTES);
    ssh_put_text(part, "gpuprov");
    for (guint8 padding = 1; part->len % CIPHER_BLOCK_BYTES; padding++)
        g_byte_array_append(part, &padding, 1);
    ssh_put_string(out, part->data, part->len);
}

static char *pem_text(const char *name, const GByteArray *content)
{
    BIO *out = BIO_new(BIO_s_mem());
    char *data, *text;
    long length;

    PEM_write_bio(out, name, "", content->data, content->len);
    length = BIO_get_mem_data(out, &data);
    text = g_strndup(data, length);
    BIO_free(out);
    return text;
}

void key_generate(const unsigned char seed[KEY_SEED_BYTES], char **private_key, char **public_key)
{
    static const guint8 magic[] = "openssh-key-v1";
    EVP_PKEY *key = EVP_PKEY_new_raw_private_key(EVP_PKEY_ED25519, NULL, seed, KEY_SEED_BYTES);
    g_autoptr(GByteArray) blob = g_byte_array_new();
    g_autoptr(GByteArray) file = g_byte_array_new();
    unsigned char point[ED25519_PUBLIC_BYTES];
    size_t length = sizeof point;

    if (!key || !EVP_PKEY_get_raw_public_key(key, point, &length))
        g_error("OpenSSL cannot make an Ed25519 key");
    EVP_PKEY_free(key);
    put_public(blob, point);

    g_byte_array_append(file, magic, sizeof magic);
    ssh_put_text(file, "none"); /* the cipher */
    ssh_put_text(file, "none"); /* how its key is derived, */
    ssh_put_text(file, "");     /* and with what options */
    ssh_put_number(file, 1);
    ssh_put_string(file, blob->data, blob->len);
    put_private(file, seed, point);

    *private_key = pem_text("OPENSSH PRIVATE KEY", file);
    *public_key = ssh_key_from_blob(blob->data, blob->len);
}

char *key_file_public(const char *path, struct error *err)
{
    AUTO(ssh_key) key = ssh_key_load(path, err);

    if (!key || (!key->text && !ssh_login_check_agent(path, key->public_key, err)))
        return NULL;
    return g_steal_pointer(&key->public_key);
}
