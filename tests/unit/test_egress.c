/*
 * A box's way out, through real namespaces. Every address here is the lab's own.
 */
#include <errno.h>
#include <event2/event.h>
#include <poll.h>
#include <stdio.h>

#include "providers/runtimes/egress_net.h"
#include "providers/runtimes/egress_relay.h"
#include "tests/support/lab.h"
#include "tests/support/unit.h"

#define LAB(lab)                                                                                   \
    AUTO(lab) lab = lab_new();                                                                     \
    if (!lab)                                                                                      \
    return

#define FAR "93.184.216.10"
#define NAMES "boxes/0123456789abcdef/names"
#define QUIET_MS 30

struct pair {
    int box, far;
};

static void say(int fd, const char *text)
{
    ASSERT_INT(send(fd, text, strlen(text), MSG_NOSIGNAL), strlen(text));
}

static int dial(struct lab *lab, const char *host, int port)
{
    return lab_dial(lab, g_hostname_is_ip_address(host) ? host : lab_resolve(lab, host), port);
}

static struct pair pair_open(struct lab *lab, int listener, const char *host, int port)
{
    int box = dial(lab, host, port);

    return (struct pair){ box, lab_accept(lab, listener) };
}

/* The server speaks first. */
static bool talks(struct lab *lab, struct pair pair)
{
    say(pair.far, "220 ready\r\n");
    if (!str_equal(lab_read(lab, pair.box), "220 ready\r\n"))
        return false;
    say(pair.box, "hello");
    return str_equal(lab_read(lab, pair.far), "hello");
}

static bool passes(struct lab *lab, int listener, const char *host, int port)
{
    return talks(lab, pair_open(lab, listener, host, port));
}

static bool is_reset(struct lab *lab, int listener, const char *host, int port)
{
    return str_equal(lab_read(lab, dial(lab, host, port)), "(reset)") &&
           poll(&(struct pollfd){ listener, POLLIN }, 1, 0) == 0;
}

static int udp_open(struct lab *lab, const char *host)
{
    int fd = lab_socket(lab, SIDE_BOX, host, SOCK_DGRAM);
    struct in6_addr address;
    union endpoint server;

    address_from_text(host, &address);
    server = endpoint_of(&address, 53);
    ASSERT_INT(connect(fd, &server.any, sizeof server), 0);
    return fd;
}

static int descriptor_count(void)
{
    g_autoptr(GDir) dir = g_dir_open("/proc/self/fd", 0, NULL);
    int count = 0;

    while (g_dir_read_name(dir))
        count++;
    return count;
}

static void test_none_has_no_way_out_and_costs_nothing(void)
{
    LAB(lab);
    int before = descriptor_count();

    lab_policy(lab, "'none'");
    ASSERT_INT(descriptor_count(), before);
    ASSERT_INT(lab_dial(lab, FAR, 8080), -1);
    ASSERT_INT(errno, ENETUNREACH);
}

static void test_a_range_passes_raw_tcp_on_its_ports_alone(void)
{
    LAB(lab);
    int database = lab_listen(lab, SIDE_FAR, 5432), other = lab_listen(lab, SIDE_FAR, 5433);

    lab_policy(lab, "{'allow': ['10.0.0.5/32:5432', '[fd00::/64]:5432']}");
    CU_ASSERT(passes(lab, database, "10.0.0.5", 5432));
    CU_ASSERT(passes(lab, database, "fd00::5", 5432));
    CU_ASSERT(is_reset(lab, other, "10.0.0.5", 5433));
    CU_ASSERT(is_reset(lab, database, FAR, 5432));
    CU_ASSERT(is_reset(lab, database, "2606:2800::10", 5432));
    lab_close(lab, database);
    CU_ASSERT(is_reset(lab, other, "10.0.0.5", 5432));
}

static void test_internet_and_domains_reach_neither_the_node_nor_private_addresses(void)
{
    static const char *const policies[] = { "'internet'", "{'allow': ['*.example.com:8080']}" };
    LAB(lab);
    int far = lab_listen(lab, SIDE_FAR, 8080), node = lab_listen(lab, SIDE_NODE, 8080);

    for (size_t i = 0; i < G_N_ELEMENTS(policies); i++) {
        lab_policy(lab, policies[i]);
        CU_ASSERT(passes(lab, far, "www.example.com", 8080));
        CU_ASSERT(passes(lab, far, "six.example.com", 8080));
        CU_ASSERT(passes(lab, far, "mixed.example.com", 8080));
        CU_ASSERT(passes(lab, far, "hosts.example.com", 8080));
        CU_ASSERT((i ? is_reset : passes)(lab, far, FAR, 8080));
        CU_ASSERT((i ? is_reset : passes)(lab, far, "2606:2800::10", 8080));
        CU_ASSERT(is_reset(lab, far, "10.0.0.5", 8080));
        CU_ASSERT(is_reset(lab, far, "100.64.0.5", 8080));
        CU_ASSERT(is_reset(lab, far, "fd00::5", 8080));
        CU_ASSERT(is_reset(lab, far, "private.example.com", 8080));
        CU_ASSERT(is_reset(lab, far, "mapped.example.com", 8080));
        CU_ASSERT(is_reset(lab, far, "missing.example.com", 8080));
        CU_ASSERT(is_reset(lab, node, "93.184.216.1", 8080));
        CU_ASSERT(is_reset(lab, node, "2606:2800::1", 8080));
        CU_ASSERT(is_reset(lab, node, "node.example.com", 8080));
        CU_ASSERT(is_reset(lab, node, "loopback.example.com", 8080));
        CU_ASSERT(is_reset(lab, node, "zero.example.com", 8080));
    }
    CU_ASSERT_PTR_NULL(strstr(lab->asked->str, "hosts."));
    CU_ASSERT_PTR_NULL(strstr(lab->asked->str, "corp."));
    lab_policy(lab, "{'allow': ['private.example.com', '10.0.0.0/8:8080']}");
    CU_ASSERT(passes(lab, far, "private.example.com", 8080));
    CU_ASSERT(passes(lab, node, "10.0.0.1", 8080));
}

static void test_the_boxs_own_servers_stay_its_own(void)
{
    LAB(lab);
    int far = lab_listen(lab, SIDE_FAR, 8080), own = lab_listen(lab, SIDE_BOX, 8080);

    lab_policy(lab, "'internet'");
    CU_ASSERT(passes(lab, own, "127.0.0.1", 8080));
    CU_ASSERT(passes(lab, own, "::1", 8080));
    CU_ASSERT(passes(lab, own, NET_BOX_ADDRESS, 8080));
    CU_ASSERT(passes(lab, far, FAR, 8080));
    CU_ASSERT(is_reset(lab, far, BOX_RESOLVER, 53));
}

static void test_no_query_is_sent_on(void)
{
    LAB(lab);
    int far = lab_listen(lab, SIDE_FAR, 8080);
    int udp;

    lab_policy(lab, "{'allow': ['example.com:8080', '*.example.org:8080', '10.0.0.5/32:53']}");
    ASSERT_TEXT(lab_resolve(lab, "secret.example.com"), "name does not exist");
    ASSERT_TEXT(lab_resolve(lab, "badexample.org"), "name does not exist");
    ASSERT_TEXT(lab_resolve(lab, "a\nb.example.org"), "name does not exist");
    ASSERT_TEXT(lab_resolve(lab, "Example.COM"), "198.19.0.1");
    ASSERT_TEXT(lab_resolve(lab, "a.b.example.org"), "198.19.0.2");
    CU_ASSERT(is_reset(lab, far, "198.19.0.3", 8080));
    udp = udp_open(lab, "10.0.0.5");
    say(udp, "anything");
    ASSERT_TEXT(lab_read(lab, udp), "(reset)");
    ASSERT_TEXT(lab->asked->str, "");
    CU_ASSERT(passes(lab, far, "example.com", 8080));
    CU_ASSERT(passes(lab, far, "example.com", 8080));
    ASSERT_TEXT(lab->asked->str, "example.com example.com ");
}

static void test_a_malformed_query_is_told_so(void)
{
    static const char looping[] = "id\1\0\0\1\0\0\0\0\0\0\xc0\x0c\0\1\0\1";
    LAB(lab);
    int udp;

    lab_policy(lab, "'internet'");
    udp = udp_open(lab, BOX_RESOLVER);
    for (size_t length = 0; length < sizeof looping; length++) {
        send(udp, looping, length, 0);
        if (length >= 12)
            ASSERT_TEXT(lab_read(lab, udp), "id\x81\x81");
    }
    ASSERT_TEXT(lab_resolve(lab, "example.com"), "198.19.0.1");
}

static void test_a_name_that_cannot_be_recorded_gets_no_address(void)
{
    static const char query[] = "id\1\0\0\1\0\0\0\0\0\0\1z\0\0\1\0\1";
    g_autofree char *lines = g_strnfill(NAMES_MAX - 1, '\n');
    LAB(lab);
    int udp;

    g_file_set_contents(NAMES, lines, -1, NULL);
    lab_policy(lab, "'internet'");
    udp = udp_open(lab, BOX_RESOLVER);
    ASSERT_INT(rename("boxes", "away"), 0);
    send(udp, query, sizeof query - 1, 0);
    ASSERT_TEXT(lab_read(lab, udp), "id\x81\x82");
    ASSERT_INT(rename("away", "boxes"), 0);
    ASSERT_TEXT(lab_resolve(lab, "last.example.com"), "198.19.253.232");
    send(udp, query, sizeof query - 1, 0);
    ASSERT_TEXT(lab_read(lab, udp), "id\x81\x82");
}

static void test_an_address_keeps_its_meaning_across_agents(void)
{
    LAB(lab);
    int far = lab_listen(lab, SIDE_FAR, 8080);
    struct pair pair;
    FILE *file;

    lab_policy(lab, "'internet'");
    pair = pair_open(lab, far, "first.example.com", 8080);
    lab_restart_agent(lab);
    ASSERT_TEXT(lab_read(lab, pair.box), "(reset)");
    ASSERT_TEXT(lab_read(lab, pair.far), "(reset)");
    lab_close(lab, far);
    ASSERT_INT(lab_dial(lab, FAR, 8080), -1);

    file = fopen(NAMES, "ae");
    fputs("a-long-line-that-was-never-finished", file);
    fclose(file);
    far = lab_listen(lab, SIDE_FAR, 8080);
    for (int i = 0; i < 2; i++) {
        lab_restart_agent(lab);
        lab_policy(lab, "'internet'");
        ASSERT_TEXT(lab_resolve(lab, "second.example.com"), "198.19.0.2");
        g_string_truncate(lab->asked, 0);
        CU_ASSERT(passes(lab, far, "198.19.0.1", 8080));
        ASSERT_TEXT(lab->asked->str, "first.example.com first.example.com ");
        lab_restart_box(lab);
    }
}

static void test_a_request_for_another_host_never_arrives(void)
{
    LAB(lab);
    int far = lab_listen(lab, SIDE_FAR, 8080);
    struct pair pair;

    lab_policy(lab, "{'allow': ['example.com:8080']}");
    for (int wrong = 0; wrong < 2; wrong++) {
        pair = pair_open(lab, far, "example.com", 8080);
        say(pair.box, "GET / HTTP/1.1\r\nHo");
        CU_ASSERT_FALSE(lab_wait(lab, pair.far, POLLIN, QUIET_MS));
        say(pair.box, wrong ? "st: example.net\r\n\r\n" : "st: example.com\r\n\r\n");
        ASSERT_TEXT(lab_read(lab, pair.far),
                    wrong ? "(reset)" : "GET / HTTP/1.1\r\nHost: example.com\r\n\r\n");
        CU_ASSERT(wrong || talks(lab, pair));
    }
    ASSERT_TEXT(lab_read(lab, pair.box), "(reset)");
    pair = pair_open(lab, far, "example.com", 8080);
    say(pair.box, "GET / HTTP/1.1\r\nHost: example.net\r\n");
    shutdown(pair.box, SHUT_WR);
    ASSERT_TEXT(lab_read(lab, pair.far), "(reset)");
}

static void test_a_new_policy_ends_only_what_it_forbids(void)
{
    LAB(lab);
    int far = lab_listen(lab, SIDE_FAR, 8080);
    struct pair kept, other, bare, fronted;

    lab_policy(lab, "'internet'");
    kept = pair_open(lab, far, "example.com", 8080);
    other = pair_open(lab, far, "example.org", 8080);
    bare = pair_open(lab, far, FAR, 8080);
    fronted = pair_open(lab, far, "example.com", 8080);
    say(fronted.box, "GET / HTTP/1.1\r\nHost: example.net\r\n\r\n");
    ASSERT_CONTAINS(lab_read(lab, fronted.far), "example.net");
    CU_ASSERT(talks(lab, kept));
    lab_policy(lab, "{'allow': ['example.com:8080']}");
    CU_ASSERT(talks(lab, kept));
    ASSERT_TEXT(lab_read(lab, other.box), "(reset)");
    ASSERT_TEXT(lab_read(lab, bare.box), "(reset)");
    ASSERT_TEXT(lab_read(lab, fronted.box), "(reset)");
    CU_ASSERT(is_reset(lab, far, "198.19.0.2", 8080));
    lab_policy(lab, "'none'");
    ASSERT_TEXT(lab_read(lab, kept.far), "(reset)");
    ASSERT_INT(lab_dial(lab, FAR, 8080), -1);
}

static void test_each_side_can_finish_first(void)
{
    LAB(lab);
    int far = lab_listen(lab, SIDE_FAR, 8080);

    lab_policy(lab, "'internet'");
    for (int i = 0; i < 2; i++) {
        struct pair pair = pair_open(lab, far, FAR, 8080);
        int first = i ? pair.far : pair.box, second = i ? pair.box : pair.far;

        say(first, "question");
        shutdown(first, SHUT_WR);
        ASSERT_TEXT(lab_read(lab, second), "question");
        ASSERT_TEXT(lab_read(lab, second), "(end)");
        say(second, "answer");
        lab_close(lab, second);
        ASSERT_TEXT(lab_read(lab, first), "answer");
        ASSERT_TEXT(lab_read(lab, first), "(end)");
        ASSERT_INT(lab->egress->relay_count, 0);
    }
}

/* Byte N of the stream is N modulo a prime. */
static void pour(struct lab *lab, int from, int to)
{
    static uint8_t pattern[65536 + 251], got[65536];
    int64_t sent = 0, received = 0;

    for (size_t i = 0; i < sizeof pattern; i++)
        pattern[i] = i % 251;
    while (sent < MIB(256) && lab_wait(lab, from, POLLOUT, QUIET_MS))
        sent += write(from, pattern + sent % 251, sizeof got);
    CU_ASSERT(sent > 0 && sent < MIB(256));
    shutdown(from, SHUT_WR);
    for (ssize_t length; lab_wait(lab, to, POLLIN, SECONDS(10)) &&
                         (length = read(to, got, sizeof got)) > 0 &&
                         memcmp(got, pattern + received % 251, length) == 0;)
        received += length;
    ASSERT_INT(received, sent);
}

static void test_a_slow_reader_holds_the_writer_back_and_loses_nothing(void)
{
    LAB(lab);
    int far = lab_listen(lab, SIDE_FAR, 8080);
    struct pair pair;

    lab_policy(lab, "{'allow': ['example.com:8080']}");
    pair = pair_open(lab, far, "example.com", 8080);
    pour(lab, pair.box, pair.far);
    pour(lab, pair.far, pair.box);
}

static void test_connections_are_bounded_and_all_go_with_the_box(void)
{
    LAB(lab);
    int far = lab_listen(lab, SIDE_FAR, 8080), before = descriptor_count();
    guint held = lab->fds->len;
    struct pair pair;

    lab_policy(lab, "'internet'");
    for (int i = 0; i < RELAYS_MAX; i++)
        pair = pair_open(lab, far, FAR, 8080);
    CU_ASSERT(is_reset(lab, far, FAR, 8080));
    CU_ASSERT(talks(lab, pair));
    egress_drop(lab->egress, lab->box.uid);
    ASSERT_INT(descriptor_count(), before + lab->fds->len - held);
}

static int timeout_find(const struct event_base *events, const struct event *event, void *arg)
{
    return event_pending(event, EV_TIMEOUT, NULL);
}

static void test_an_idle_connection_has_no_timer(void)
{
    LAB(lab);
    int far = lab_listen(lab, SIDE_FAR, 8080);

    lab_policy(lab, "'internet'");
    CU_ASSERT(passes(lab, far, "example.com", 8080));
    ASSERT_INT(event_base_foreach_event(loop_events(lab->site.loop), timeout_find, NULL), 0);
}

static void test_work_under_way_can_be_abandoned(void)
{
    LAB(lab);
    AUTO(future) first = lab_policy_start(lab, "'internet'");
    int far = lab_listen(lab, SIDE_FAR, 8080), waiting;
    struct error err = { 0 };

    egress_drop(lab->egress, lab->box.uid);
    lab_policy(lab, "'internet'");
    CU_ASSERT_FALSE(future_wait(first, &err));
    ASSERT_INT(err.kind, ERR_CANCELLED);
    CU_ASSERT(passes(lab, far, FAR, 8080));
    waiting = dial(lab, "silent.example.com", 8080);
    CU_ASSERT_FALSE(lab_wait(lab, waiting, POLLIN, QUIET_MS));
    egress_drop(lab->egress, lab->box.uid);
    ASSERT_TEXT(lab_read(lab, waiting), "(reset)");
}

static void test_the_nodes_own_namespace_is_never_taken_for_a_box(void)
{
    LAB(lab);
    struct box node = { .uid = "0", .pid = getpid() };
    AUTO(future) set = egress_set(lab->egress, &node, &(struct network_spec){ NETWORK_INTERNET });
    struct error err = { 0 };

    CU_ASSERT_FALSE(future_wait(set, &err));
    ASSERT_TEXT(err.text, "the sandbox has no network namespace of its own");
}

const struct test tests[] = {
    { TEST(test_none_has_no_way_out_and_costs_nothing) },
    { TEST(test_a_range_passes_raw_tcp_on_its_ports_alone) },
    { TEST(test_internet_and_domains_reach_neither_the_node_nor_private_addresses) },
    { TEST(test_the_boxs_own_servers_stay_its_own) },
    { TEST(test_no_query_is_sent_on) },
    { TEST(test_a_malformed_query_is_told_so) },
    { TEST(test_a_name_that_cannot_be_recorded_gets_no_address) },
    { TEST(test_an_address_keeps_its_meaning_across_agents) },
    { TEST(test_a_request_for_another_host_never_arrives) },
    { TEST(test_a_new_policy_ends_only_what_it_forbids) },
    { TEST(test_each_side_can_finish_first) },
    { TEST(test_a_slow_reader_holds_the_writer_back_and_loses_nothing) },
    { TEST(test_connections_are_bounded_and_all_go_with_the_box) },
    { TEST(test_an_idle_connection_has_no_timer) },
    { TEST(test_work_under_way_can_be_abandoned) },
    { TEST(test_the_nodes_own_namespace_is_never_taken_for_a_box) },
    { 0 },
};
