/*
 * tls.c - OpenSSL reads and writes one record at a time. It is given buffers here instead of the
 * socket, so that a system call moves many, and small pieces are packed into full records.
 */
#include "transports/transfer/tls.h"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <string.h>

#include "transports/transfer/runtime.h"

#define RECORD_BYTES 16384
/* Small enough that the peer decrypts one lot while this end encrypts the next. */
#define SEAL_BYTES (7 * RECORD_BYTES)
/* RFC 8446, section 5.5, allows AES-GCM about 2^24.5 records under one key. Far fewer cost nothing.
 */
#define RECORDS_PER_KEY 65536
#define READ_AHEAD_BYTES (128 << 10)

struct tls_context {
    SSL_CTX *ssl;
    BIO_METHOD *method;
};

struct tls {
    struct cable *cable;
    SSL *ssl;
    GByteArray *sealed;
    size_t sent;
    uint64_t records;
    char *ahead;
    size_t ahead_start, ahead_end;
};

static int bio_write(BIO *bio, const char *data, size_t size, size_t *written)
{
    struct tls *tls = BIO_get_data(bio);

    g_byte_array_append(tls->sealed, (const guint8 *)data, size);
    *written = size;
    return 1;
}

static size_t read_ahead(struct tls *tls, char *data, size_t size)
{
    if (tls->ahead_start == tls->ahead_end) {
        if (!tls->ahead)
            tls->ahead = g_malloc(READ_AHEAD_BYTES);
        tls->ahead_start = 0;
        tls->ahead_end =
            cable_socket_read(tls->cable, &(struct iovec){ tls->ahead, READ_AHEAD_BYTES }, 1);
    }
    size = MIN(size, tls->ahead_end - tls->ahead_start);
    memcpy(data, tls->ahead + tls->ahead_start, size);
    tls->ahead_start += size;
    return size;
}

static int bio_read(BIO *bio, char *data, size_t size, size_t *got)
{
    struct tls *tls = BIO_get_data(bio);

    *got = tls->cable->state == CABLE_OPEN
               ? read_ahead(tls, data, size)
               : cable_socket_read(tls->cable, &(struct iovec){ data, size }, 1);
    BIO_clear_retry_flags(bio);
    if (*got == 0)
        BIO_set_retry_read(bio);
    return *got > 0;
}

static long bio_control(BIO *bio, int command, long number, void *pointer)
{
    return command == BIO_CTRL_FLUSH;
}

static SSL_SESSION *session_from_key(SSL *ssl, const uint8_t *key)
{
    static const unsigned char aes_128_gcm_sha256[] = { 0x13, 0x01 };
    SSL_SESSION *session = SSL_SESSION_new();

    if (session && SSL_SESSION_set1_master_key(session, key, GPT_KEY_BYTES) &&
        SSL_SESSION_set_cipher(session, SSL_CIPHER_find(ssl, aes_128_gcm_sha256)) &&
        SSL_SESSION_set_protocol_version(session, TLS1_3_VERSION))
        return session;
    SSL_SESSION_free(session);
    return NULL;
}

static int offer_key(SSL *ssl, const EVP_MD *digest, const unsigned char **identity, size_t *size,
                     SSL_SESSION **session)
{
    const struct cable *cable = SSL_get_app_data(ssl);

    *identity = (const unsigned char *)cable->engine->settings.name;
    *size = strlen(cable->engine->settings.name);
    *session = session_from_key(ssl, cable->peer->key);
    return *session != NULL;
}

static int find_key(SSL *ssl, const unsigned char *identity, size_t size, SSL_SESSION **session)
{
    struct cable *cable = SSL_get_app_data(ssl);
    g_autofree char *name = g_strndup((const char *)identity, size);
    struct gpt_peer *peer = peer_named(cable->engine, name);

    /* Of several identities, only one may be a candidate, or the wrong one could be believed. */
    *session = NULL;
    if (!peer || peer->removed || (cable->peer && cable->peer != peer))
        return 1;
    cable->peer = peer;
    *session = session_from_key(ssl, peer->key);
    return *session != NULL;
}

static const char *last_reason(void)
{
    const char *reason = ERR_reason_error_string(ERR_peek_last_error());

    ERR_clear_error();
    return reason ? reason : "closed";
}

struct tls_context *tls_context_new(struct error *err)
{
    struct tls_context *context = g_new0(struct tls_context, 1);

    context->ssl = SSL_CTX_new(TLS_method());
    context->method = BIO_meth_new(BIO_TYPE_SOURCE_SINK, "gpuprov cable");
    if (!context->ssl || !context->method ||
        !SSL_CTX_set_min_proto_version(context->ssl, TLS1_3_VERSION) ||
        !SSL_CTX_set_ciphersuites(context->ssl, "TLS_AES_128_GCM_SHA256")) {
        error_set(err, ERR_FAILED, "cannot set up TLS: %s", last_reason());
        tls_context_free(context);
        return NULL;
    }
    SSL_CTX_set_num_tickets(context->ssl, 0);
    SSL_CTX_set_session_cache_mode(context->ssl, SSL_SESS_CACHE_OFF);
    SSL_CTX_set_options(context->ssl, SSL_OP_NO_TICKET);
    SSL_CTX_set_psk_use_session_callback(context->ssl, offer_key);
    SSL_CTX_set_psk_find_session_callback(context->ssl, find_key);
    BIO_meth_set_write_ex(context->method, bio_write);
    BIO_meth_set_read_ex(context->method, bio_read);
    BIO_meth_set_ctrl(context->method, bio_control);
    return context;
}

void tls_context_free(struct tls_context *context)
{
    if (!context)
        return;
    SSL_CTX_free(context->ssl);
    BIO_meth_free(context->method);
    g_free(context);
}

struct tls *tls_new(struct tls_context *context, struct cable *cable)
{
    struct tls *tls = g_new0(struct tls, 1);
    BIO *bio = BIO_new(context->method);

    tls->cable = cable;
    tls->sealed = g_byte_array_new();
    tls->ssl = SSL_new(context->ssl);
    if (!bio || !tls->ssl)
        g_error("out of memory");
    BIO_set_data(bio, tls);
    BIO_set_init(bio, 1);
    SSL_set_bio(tls->ssl, bio, bio);
    SSL_set_app_data(tls->ssl, cable);
    (cable->dials ? SSL_set_connect_state : SSL_set_accept_state)(tls->ssl);
    return tls;
}

void tls_free(struct tls *tls)
{
    SSL_free(tls->ssl);
    g_byte_array_unref(tls->sealed);
    g_free(tls->ahead);
    g_free(tls);
}

bool tls_handshake(struct tls *tls)
{
    int result;

    ERR_clear_error();
    result = SSL_do_handshake(tls->ssl);
    tls_drain(tls);
    /* A server with a certificate completes a handshake too, but without using the key. */
    if (result == 1 && SSL_session_reused(tls->ssl))
        return tls->cable->state != CABLE_BROKEN;
    if (result == 1 || SSL_get_error(tls->ssl, result) != SSL_ERROR_WANT_READ)
        cable_break(tls->cable, GPT_DENIED,
                    "authentication failed (%s): each end must know the other's name, and both "
                    "must have the same key",
                    result == 1 ? "the key was not used" : last_reason());
    return false;
}

size_t tls_read(struct tls *tls, const struct iovec *parts, size_t count)
{
    size_t total = 0, filled = 0, got;

    ERR_clear_error();
    while (count > 0) {
        if (!SSL_read_ex(tls->ssl, (char *)parts->iov_base + filled, parts->iov_len - filled,
                         &got)) {
            if (SSL_get_error(tls->ssl, 0) != SSL_ERROR_WANT_READ)
                cable_break(tls->cable, GPT_UNREACHABLE, "TLS: %s", last_reason());
            break;
        }
        total += got;
        filled += got;
        if (tls->cable->state != CABLE_OPEN)
            break;
        if (filled == parts->iov_len) {
            filled = 0;
            parts++;
            count--;
        }
    }
    return tls->cable->state == CABLE_BROKEN ? 0 : total;
}

static void seal_record(struct tls *tls, const char *data, size_t size)
{
    size_t written;

    if (size > 0 && ++tls->records % RECORDS_PER_KEY == 0)
        SSL_key_update(tls->ssl, SSL_KEY_UPDATE_NOT_REQUESTED);
    if (size > 0 && !SSL_write_ex(tls->ssl, data, size, &written))
        cable_break(tls->cable, GPT_UNREACHABLE, "TLS: %s", last_reason());
}

size_t tls_seal(struct tls *tls, const struct iovec *parts, size_t count)
{
    char record[RECORD_BYTES];
    size_t total = 0, packed = 0;

    for (size_t i = 0; i < count && total < SEAL_BYTES; i++) {
        const char *data = parts[i].iov_base;
        size_t left = MIN(parts[i].iov_len, SEAL_BYTES - total), size;

        for (total += left; left > 0; data += size, left -= size) {
            size = MIN(left, RECORD_BYTES - packed);
            if (size < RECORD_BYTES)
                memcpy(record + packed, data, size);
            packed = (packed + size) % RECORD_BYTES;
            if (packed == 0)
                seal_record(tls, size < RECORD_BYTES ? record : data, RECORD_BYTES);
            if (tls->cable->state == CABLE_BROKEN)
                return 0;
        }
    }
    seal_record(tls, record, packed);
    return tls->cable->state == CABLE_BROKEN ? 0 : total;
}

bool tls_drain(struct tls *tls)
{
    if (tls->sent < tls->sealed->len)
        tls->sent += cable_socket_write(
            tls->cable,
            &(struct iovec){ tls->sealed->data + tls->sent, tls->sealed->len - tls->sent }, 1);
    if (tls->sent < tls->sealed->len)
        return false;
    g_byte_array_set_size(tls->sealed, 0);
    tls->sent = 0;
    return true;
}
