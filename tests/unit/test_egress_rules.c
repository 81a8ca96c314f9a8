/*
 * What a policy allows and what a greeting names, as pure functions. Nothing is dialled.
 */
#include <openssl/ssl.h>

#include "providers/runtimes/egress_greeting.h"
#include "providers/runtimes/egress_rules.h"
#include "tests/support/unit.h"

/* A rule is a range, a domain, or NULL for `internet`. It has ports 443 and 444. */
static enum permit permit(const char *text, const char *address, struct target target)
{
    bool is_range = text && strchr(text, '/');
    struct network_rule rule = { is_range ? NULL : (char *)text, (char *)text, 443, 444 };
    g_autoptr(GPtrArray) allow = g_ptr_array_new();
    struct error err = { 0 };
    struct rules *rules;
    enum permit result;

    if (text)
        g_ptr_array_add(allow, &rule);
    rules =
        rules_new(&(struct network_spec){ text ? NETWORK_ALLOW : NETWORK_INTERNET, allow }, &err);
    CU_ASSERT_FATAL(rules && address_from_text(address, &target.address));
    target.port = target.port ? target.port : 443;
    result = rules_permit(rules, &target);
    rules_free(rules);
    return result;
}

static void assert_public(const char *addresses, bool expected)
{
    const struct target named = { "example.com" };
    g_auto(GStrv) each = g_strsplit(addresses, " ", -1);

    for (char **address = each; *address; address++) {
        int count = !!permit(NULL, *address, named) + !!permit("example.com", *address, named) +
                    !!permit("0.0.0.0/0", *address, named) + !!permit("::/0", *address, named);

        unit_assert_int(count, expected ? 3 : 0, *address, __FILE__, __LINE__);
    }
}

static void test_broad_rules_reach_public_addresses_alone(void)
{
    assert_public("1.0.0.0 9.255.255.255 11.0.0.0 100.63.255.255 100.128.0.0 126.255.255.255 "
                  "169.253.255.255 169.255.0.0 172.15.255.255 172.32.0.0 192.169.0.0 198.20.0.0 "
                  "223.255.255.255 ::ffff:11.0.0.0 2000:: 2001:200:: 2606:2800::1",
                  true);
    assert_public("0.0.0.0 0.1.2.3 10.0.0.0 10.255.255.255 100.64.0.0 100.127.255.255 127.9.9.9 "
                  "169.254.0.0 169.254.255.255 172.16.0.0 172.31.255.255 192.0.0.9 192.0.2.1 "
                  "192.168.1.1 198.19.0.1 198.51.100.1 203.0.113.1 224.0.0.1 239.1.1.1 240.0.0.1 "
                  "255.255.255.255 :: ::1 ::10.0.0.1 ::ffff:127.0.0.1 ::ffff:169.254.7.7 "
                  "::ffff:0:10.0.0.1 64:ff9b::10.0.0.1 100::1 2001::1 2001:db8::1 2002:a00:1:: "
                  "3fff::1 4000::1 fc00::1 fd00::1 fe80::1 fec0::1 ff02::1",
                  false);
}

static void test_a_range_reaches_a_special_block_from_inside_it(void)
{
    const struct target bare = { 0 }, node = { .node = true };

    ASSERT_INT(permit("10.0.0.0/8", "10.1.2.3", bare), PERMIT_ADDRESS);
    ASSERT_INT(permit("10.0.0.0/7", "10.1.2.3", bare), PERMIT_NONE);
    ASSERT_INT(permit("10.0.0.0/13", "10.7.255.255", bare), PERMIT_ADDRESS);
    ASSERT_INT(permit("10.0.0.0/13", "10.8.0.0", bare), PERMIT_NONE);
    ASSERT_INT(permit("169.254.7.0/24", "169.254.7.7", bare), PERMIT_ADDRESS);
    ASSERT_INT(permit("fd00::/8", "fd12::1", bare), PERMIT_ADDRESS);
    ASSERT_INT(permit("127.0.0.1/32", "127.0.0.1", node), PERMIT_NONE);
    ASSERT_INT(permit("::1/128", "::1", node), PERMIT_NONE);
    ASSERT_INT(permit("11.0.0.0/8", "11.0.0.1", node), PERMIT_NONE);
    ASSERT_INT(permit("11.0.0.1/32", "11.0.0.1", node), PERMIT_ADDRESS);
    ASSERT_INT(permit(NULL, "11.0.0.1", node), PERMIT_NONE);
}

static void test_a_domain_has_its_names_and_ports(void)
{
    static const struct {
        const char *rule, *name;
        int port;
        enum permit expected;
    } cases[] = {
        { "a.com", "a.com", 444, PERMIT_NAME },
        { "a.com", "a.com", 445 },
        { "*.a.com", "c.b.a.com", 443, PERMIT_NAME },
        { "a.com", "a.com", 442 },
        { "a.com", "b.a.com" },
        { "*.a.com", "a.com" },
        { "*.a.com", "ba.com" },
        { "a.com", NULL },
    };

    for (size_t i = 0; i < G_N_ELEMENTS(cases); i++)
        ASSERT_INT(permit(cases[i].rule, "11.0.0.1",
                          (struct target){ cases[i].name, .port = cases[i].port }),
                   cases[i].expected);
}

static void test_http_names_its_host_in_every_place(void)
{
    static const struct {
        const char *text;
        enum greeting expected;
    } cases[] = {
        { "GET / HTTP/1.1\r\nhOsT:  A.com.:80 \r\n\r\n", GREETING_AGREES },
        { "GET http://a.com:80/x HTTP/1.1\nHost: a.com\n\n", GREETING_AGREES },
        { "GET /?u=http://b.com/ HTTP/1.0\r\nX-Host: b.com\r\n\r\n", GREETING_AGREES },
        { "POST / HTTP/1.1\r\nHost: a.com\r\n\r\n\nHost: b.com\n\xff", GREETING_AGREES },
        { "GET key\r\n", GREETING_AGREES },
        { "SSH-2.0-OpenSSH\r\n", GREETING_AGREES },
        { "PING", GREETING_AGREES },
        { "GE", GREETING_UNFINISHED },
        { "GET / HTTP/1.1\r\nHost: a.com\r\n", GREETING_UNFINISHED },
        { "GET / HTTP/1.1\r\nHost: b.com\r\n\r\n", GREETING_DIFFERS },
        { "\r\n\r\nPROPFIND / HTTP/1.1\r\nHost: a.com.b.com\r\n\r\n", GREETING_DIFFERS },
        { "GET / HTTP/1.1\r\nHost: a.com\r\nHost: b.com\r\n\r\n", GREETING_DIFFERS },
        { "GET / HTTP/1.1\r\nHost: a.com b.com\r\n\r\n", GREETING_DIFFERS },
        { "GET / HTTP/1.1\r\nHost:\r\n b.com\r\n\r\n", GREETING_DIFFERS },
        { "GET http://b.com/ HTTP/1.1\r\nHost: a.com\r\n\r\n", GREETING_DIFFERS },
        { "GET http://a.com:80@b.com/ HTTP/1.1\r\nHost: a.com\r\n\r\n", GREETING_DIFFERS },
        { "\x16\x03\x01\x01\x01", GREETING_UNFINISHED },
        { "\x16\x03\x01\xff\xff", GREETING_DIFFERS },
    };

    for (size_t i = 0; i < G_N_ELEMENTS(cases); i++)
        unit_assert_int(greeting_judge(cases[i].text, strlen(cases[i].text), "a.com"),
                        cases[i].expected, cases[i].text, __FILE__, __LINE__);
}

/* A real client's hello, in several records, which is unfinished until its last byte. */
static enum greeting hello_judge(int version, const char *host)
{
    SSL_CTX *context = SSL_CTX_new(TLS_client_method());
    SSL *ssl = SSL_new(context);
    BIO *out = BIO_new(BIO_s_mem());
    g_autoptr(GByteArray) protocols = g_byte_array_new();
    enum greeting verdict;
    char *data;
    long length;

    SSL_set_bio(ssl, BIO_new(BIO_s_mem()), out);
    SSL_set_max_proto_version(ssl, version);
    SSL_set_max_send_fragment(ssl, 512);
    SSL_set_tlsext_host_name(ssl, host);
    while (protocols->len < 900)
        g_byte_array_append(protocols, (const guint8 *)"\2h2", 3);
    SSL_set_alpn_protos(ssl, protocols->data, protocols->len);
    SSL_connect(ssl);
    length = BIO_get_mem_data(out, &data);
    for (long part = 1; part < length; part += part < 10 ? 1 : 97)
        ASSERT_INT(greeting_judge(data, part, "a.com"), GREETING_UNFINISHED);
    verdict = greeting_judge(data, length, "a.com");
    SSL_free(ssl);
    SSL_CTX_free(context);
    return verdict;
}

static void test_tls_names_its_host_in_the_hello(void)
{
    for (int version = TLS1_2_VERSION; version <= TLS1_3_VERSION; version++) {
        ASSERT_INT(hello_judge(version, "A.com"), GREETING_AGREES);
        ASSERT_INT(hello_judge(version, NULL), GREETING_AGREES);
        ASSERT_INT(hello_judge(version, "b.com"), GREETING_DIFFERS);
    }
}

const struct test tests[] = {
    { TEST(test_broad_rules_reach_public_addresses_alone) },
    { TEST(test_a_range_reaches_a_special_block_from_inside_it) },
    { TEST(test_a_domain_has_its_names_and_ports) },
    { TEST(test_http_names_its_host_in_every_place) },
    { TEST(test_tls_names_its_host_in_the_hello) },
    { 0 },
};
