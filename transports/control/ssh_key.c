/*
 * ssh_key.c - libssh2 reads private keys to sign with them, but will not tell their public half.
 *
 * OpenSSH's own format (PROTOCOL.key) opens with that half in the clear. OpenSSL reads the PEM
 * formats, where a passphrase hides it too and the .pub file has to be asked.
 */
#include "transports/control/ssh_key.h"

#include <libssh2.h>
#include <openssl/core_names.h>
#include <openssl/err.h>
#include <openssl/pem.h>
#include <string.h>

#include "base/file.h"

#define KEY_FILE_BYTES_MAX MIB(1)
#define OPENSSH_MAGIC "openssh-key-v1"

G_DEFINE_AUTOPTR_CLEANUP_FUNC(BIO, BIO_free)
G_DEFINE_AUTOPTR_CLEANUP_FUNC(EVP_PKEY, EVP_PKEY_free)

struct span {
    const unsigned char *data;
    size_t length;
};

void ssh_put_number(GByteArray *out, uint32_t number)
{
    uint32_t big_endian = GUINT32_TO_BE(number);

    g_byte_array_append(out, (const guint8 *)&big_endian, sizeof big_endian);
}

void ssh_put_string(GByteArray *out, const void *data, size_t length)
{
    ssh_put_number(out, length);
    g_byte_array_append(out, data, length);
}

void ssh_put_text(GByteArray *out, const char *text)
{
    ssh_put_string(out, text, strlen(text));
}

static bool span_take(struct span *from, size_t length, struct span *taken)
{
    if (from->length < length)
        return false;
    *taken = (struct span){ from->data, length };
    *from = (struct span){ from->data + length, from->length - length };
    return true;
}

static bool span_take_string(struct span *from, struct span *string)
{
    uint32_t length;

    if (!span_take(from, sizeof length, string))
        return false;
    memcpy(&length, string->data, sizeof length);
    return span_take(from, GUINT32_FROM_BE(length), string);
}

static bool span_is(struct span span, const void *data, size_t length)
{
    return span.length == length && memcmp(span.data, data, length) == 0;
}

char *ssh_key_from_blob(const void *blob, size_t length)
{
    g_autofree char *base64 = g_base64_encode(blob, length);
    struct span rest = { blob, length }, type;

    if (!span_take_string(&rest, &type) || !type.length)
        return NULL;
    for (size_t i = 0; i < type.length; i++)
        if (!g_ascii_isgraph(type.data[i]))
            return NULL;
    return g_strdup_printf("%.*s %s", (int)type.length, type.data, base64);
}

/* The second word of a line such as a .pub file holds, decoded. */
static GBytes *blob_of_line(const char *line)
{
    g_auto(GStrv) words = g_strsplit_set(line, " \t\r\n", 3);
    gsize length = 0;
    guchar *blob = g_base64_decode(words[0] && words[1] ? words[1] : "", &length);

    return g_bytes_new_take(blob, length);
}

char *ssh_key_fingerprint(const char *public_key)
{
    g_autoptr(GBytes) blob = blob_of_line(public_key);
    g_autofree char *base64 = NULL;
    unsigned char digest[SHA256_DIGEST_LENGTH];

    SHA256(g_bytes_get_data(blob, NULL), g_bytes_get_size(blob), digest);
    base64 = g_base64_encode(digest, sizeof digest);
    return g_strdup_printf("SHA256:%.*s", (int)strcspn(base64, "="), base64);
}

bool ssh_key_rsa_works(void)
{
    return libssh2_version(0x010b00) != NULL;
}

bool ssh_key_usable(const char *public_key, struct error *err)
{
    if (g_str_has_prefix(public_key, "ssh-ed25519") || g_str_has_prefix(public_key, "ecdsa-sha2-"))
        return true;
    if (!g_str_has_prefix(public_key, "ssh-rsa"))
        return error_set(err, ERR_CREDENTIALS,
                         "libssh2 cannot log in with a key of type %.*s; use an Ed25519 key "
                         "(" SSH_KEY_ADVICE ")",
                         (int)strcspn(public_key, " "), public_key);
    return ssh_key_rsa_works() ||
           error_set(err, ERR_CREDENTIALS,
                     "libssh2 %s signs with an RSA key only by SHA-1, which OpenSSH refuses; use "
                     "an Ed25519 key (" SSH_KEY_ADVICE ")",
                     libssh2_version(0));
}

static char *public_of_openssh(struct span rest, bool *locked)
{
    struct span magic, cipher, kdf, kdf_options, count, public_blob, private_part;

    if (!span_take(&rest, sizeof OPENSSH_MAGIC, &magic) ||
        !span_is(magic, OPENSSH_MAGIC, sizeof OPENSSH_MAGIC) || !span_take_string(&rest, &cipher) ||
        !span_take_string(&rest, &kdf) || !span_take_string(&rest, &kdf_options) ||
        !span_take(&rest, sizeof(uint32_t), &count) || !span_take_string(&rest, &public_blob) ||
        !span_take_string(&rest, &private_part))
        return NULL;
    *locked = !span_is(cipher, "none", strlen("none"));
    return ssh_key_from_blob(public_blob.data, public_blob.length);
}

static void put_key_number(GByteArray *out, const EVP_PKEY *key, const char *name)
{
    BIGNUM *number = NULL;
    guint start = out->len;

    if (!EVP_PKEY_get_bn_param(key, name, &number))
        return;
    /* OpenSSL's MPI is SSH's mpint. */
    g_byte_array_set_size(out, start + BN_bn2mpi(number, NULL));
    BN_bn2mpi(number, out->data + start);
    BN_free(number);
}

static void put_key_point(GByteArray *out, const EVP_PKEY *key)
{
    unsigned char point[256];
    size_t length = 0;

    if (EVP_PKEY_get_octet_string_param(key, OSSL_PKEY_PARAM_PUB_KEY, point, sizeof point, &length))
        ssh_put_string(out, point, length);
}

static const char *key_curve(const EVP_PKEY *key)
{
    static const char *const curves[][2] = {
        { "prime256v1", "nistp256" },
        { "secp384r1", "nistp384" },
        { "secp521r1", "nistp521" },
    };
    char group[64] = "";

    EVP_PKEY_get_group_name(key, group, sizeof group, NULL);
    for (size_t i = 0; i < G_N_ELEMENTS(curves); i++)
        if (str_equal(group, curves[i][0]))
            return curves[i][1];
    return NULL;
}

static int refuse_passphrase(char *buffer, int size, int writing, void *locked)
{
    *(bool *)locked = true;
    return -1;
}

static char *public_of_pem(const char *text, bool *locked)
{
    g_autoptr(BIO) input = BIO_new_mem_buf(text, -1);
    g_autoptr(EVP_PKEY) key = PEM_read_bio_PrivateKey(input, NULL, refuse_passphrase, locked);
    g_autoptr(GByteArray) blob = g_byte_array_new();

    if (!key)
        return NULL;
    if (EVP_PKEY_is_a(key, "ED25519")) {
        ssh_put_text(blob, "ssh-ed25519");
        put_key_point(blob, key);
    } else if (EVP_PKEY_is_a(key, "RSA")) {
        ssh_put_text(blob, "ssh-rsa");
        put_key_number(blob, key, OSSL_PKEY_PARAM_RSA_E);
        put_key_number(blob, key, OSSL_PKEY_PARAM_RSA_N);
    } else if (key_curve(key)) {
        g_autofree char *type = g_strconcat("ecdsa-sha2-", key_curve(key), NULL);

        ssh_put_text(blob, type);
        ssh_put_text(blob, key_curve(key));
        put_key_point(blob, key);
    } else {
        ssh_put_text(blob, EVP_PKEY_get0_type_name(key));
    }
    return ssh_key_from_blob(blob->data, blob->len);
}

static char *public_of_private(const char *text, bool *locked)
{
    g_autoptr(BIO) input = BIO_new_mem_buf(text, -1);
    unsigned char *data = NULL;
    long length = 0;
    char *public_key;

    if (PEM_bytes_read_bio(&data, &length, NULL, "OPENSSH PRIVATE KEY", input, refuse_passphrase,
                           locked))
        public_key = public_of_openssh((struct span){ data, length }, locked);
    else
        public_key = public_of_pem(text, locked);
    OPENSSL_clear_free(data, length);
    /* libcurl would take what is left in OpenSSL's queue for its own errors. */
    ERR_clear_error();
    return public_key;
}

static char *public_of_line(const char *line)
{
    g_autoptr(GBytes) blob = blob_of_line(line);

    return ssh_key_from_blob(g_bytes_get_data(blob, NULL), g_bytes_get_size(blob));
}

static struct ssh_key *key_parse(const char *text, const char *public_line, struct error *err)
{
    AUTO(ssh_key) key = g_new0(struct ssh_key, 1);
    g_autofree char *mistaken = public_of_line(text);
    bool locked = false;

    key->public_key = public_of_private(text, &locked);
    if (!key->public_key && locked)
        key->public_key = public_of_line(public_line);
    if (!key->public_key) {
        error_set(err, ERR_CREDENTIALS, "%s",
                  locked     ? "it has a passphrase, and there is no .pub file beside it"
                  : mistaken ? "this is a public key; name the private one"
                             : "not a private key in OpenSSH's format or PEM");
        return NULL;
    }
    key->text = locked ? NULL : g_strdup(text);
    return ssh_key_usable(key->public_key, err) ? g_steal_pointer(&key) : NULL;
}

struct ssh_key *ssh_key_parse(const char *text, struct error *err)
{
    return key_parse(text, "", err);
}

struct ssh_key *ssh_key_load(const char *path, struct error *err)
{
    g_autofree char *public_path = g_strconcat(path, ".pub", NULL);
    g_autoptr(GString) public_line = g_string_new(NULL);
    g_autoptr(GString) text = g_string_new(NULL);
    struct error optional = { 0 };
    struct ssh_key *key;

    if (!file_read(path, KEY_FILE_BYTES_MAX, text, err)) {
        err->kind = ERR_CREDENTIALS;
        return NULL;
    }
    file_read(public_path, KEY_FILE_BYTES_MAX, public_line, &optional);
    key = key_parse(text->str, public_line->str, err);
    if (!key)
        error_prefix(err, "%s", path);
    return key;
}

void ssh_key_free(struct ssh_key *key)
{
    if (!key)
        return;
    g_free(key->public_key);
    g_free(key->text);
    g_free(key);
}
