/*
 * egress_greeting.c - many sites share a CDN's address, so an address alone does not tell which one
 * a box talks to. Bytes are called unfinished only while they look like TLS or HTTP: the client of
 * another protocol may be waiting for an answer to them.
 */
#include "providers/runtimes/egress_greeting.h"

#include <openssl/err.h>
#include <openssl/ssl.h>

static const char *const methods[] = { "GET ",     "HEAD ",  "POST ",  "PUT ",    "DELETE ",
                                       "OPTIONS ", "PATCH ", "TRACE ", "CONNECT " };

static struct {
    SSL_CTX *tls;
    GRegex *request, *head_end, *host;
} parsers;

struct hearing {
    const char *name;
    enum greeting verdict;
};

static bool host_agrees(const char *host, const char *name)
{
    size_t length = strlen(name);

    return g_ascii_strncasecmp(host, name, length) == 0 &&
           (!host[length] || str_equal(host + length, "."));
}

static int hello_heard(SSL *ssl, int *alert, void *unused)
{
    struct hearing *hearing = SSL_get_app_data(ssl);
    const char *host = SSL_get_servername(ssl, TLSEXT_NAMETYPE_host_name);

    if (!host || host_agrees(host, hearing->name))
        hearing->verdict = GREETING_AGREES;
    return SSL_TLSEXT_ERR_ALERT_FATAL;
}

static GRegex *regex_new(const char *pattern)
{
    return g_regex_new(pattern, G_REGEX_RAW | G_REGEX_CASELESS, 0, NULL);
}

static void parsers_make(void)
{
    /* A node's OpenSSL configuration may load modules, which a static program cannot. */
    OPENSSL_init_ssl(OPENSSL_INIT_NO_LOAD_CONFIG, NULL);
    parsers.tls = SSL_CTX_new(TLS_server_method());
    if (!parsers.tls)
        g_error("out of memory");
    SSL_CTX_set_security_level(parsers.tls, 0);
    SSL_CTX_set_tlsext_servername_callback(parsers.tls, hello_heard);
    parsers.request = regex_new("\\A\\s*+\\S++[ \\t]++\\S++[ \\t]++HTTP/1\\.");
    parsers.head_end = regex_new("\\S[^\\S\\n]*+\\n\\r?\\n");
    /* The authority of an absolute target, or a Host header, without the port. */
    parsers.host =
        regex_new("(?|\\A\\s*+\\S++[ \\t]++[a-z]++://([^/?#\\s]*?)(?::\\d*+)?[/?#\\s]"
                  "|\\nHost[ \\t]*+:[ \\t]*+(?|(\\S*?)(?::\\d*+)?[ \\t\\r]*+(?=\\n)|()))");
}

static enum greeting tls_judge(const char *data, size_t length, const char *name)
{
    struct hearing hearing = { name, GREETING_DIFFERS };
    SSL *ssl = SSL_new(parsers.tls);
    BIO *in = BIO_new_mem_buf(data, (int)length);

    if (!ssl || !in)
        g_error("out of memory");
    BIO_set_mem_eof_return(in, -1);
    SSL_set_bio(ssl, in, BIO_new(BIO_s_null()));
    SSL_set_app_data(ssl, &hearing);
    ERR_clear_error();
    if (SSL_get_error(ssl, SSL_accept(ssl)) == SSL_ERROR_WANT_READ)
        hearing.verdict = GREETING_UNFINISHED;
    ERR_clear_error();
    SSL_free(ssl);
    return hearing.verdict;
}

static enum greeting http_judge(const char *data, size_t length, const char *name)
{
    g_autoptr(GMatchInfo) end = NULL;
    g_autoptr(GMatchInfo) hosts = NULL;
    int head_length;

    if (!g_regex_match_full(parsers.head_end, data, (gssize)length, 0, 0, &end, NULL))
        return GREETING_UNFINISHED;
    g_match_info_fetch_pos(end, 0, NULL, &head_length);
    g_regex_match_full(parsers.host, data, head_length, 0, 0, &hosts, NULL);
    for (; g_match_info_matches(hosts); g_match_info_next(hosts, NULL)) {
        g_autofree char *host = g_match_info_fetch(hosts, 1);

        if (!host || !host_agrees(host, name))
            return GREETING_DIFFERS;
    }
    return GREETING_AGREES;
}

static bool may_become_request(const char *data, size_t length)
{
    if (memchr(data, '\n', length))
        return false;
    for (size_t i = 0; i < G_N_ELEMENTS(methods); i++)
        if (memcmp(data, methods[i], MIN(length, strlen(methods[i]))) == 0)
            return true;
    return false;
}

enum greeting greeting_judge(const char *data, size_t length, const char *name)
{
    if (!parsers.tls)
        parsers_make();
    if ((data[0] == SSL3_RT_HANDSHAKE || data[0] == SSL3_RT_ALERT) &&
        (length == 1 || data[1] == SSL3_VERSION_MAJOR))
        return tls_judge(data, length, name);
    if (g_regex_match_full(parsers.request, data, (gssize)length, 0, 0, NULL, NULL))
        return http_judge(data, length, name);
    return may_become_request(data, length) ? GREETING_UNFINISHED : GREETING_AGREES;
}
