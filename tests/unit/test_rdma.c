/*
 * What the rdma transport decides without a device. tests/integration/test_rdma.py moves the bytes.
 */
#include "tests/support/unit.h"

#include <arpa/inet.h>
#include <stdlib.h>
#include <string.h>

#include "transports/transfer/rdma_memory.h"

/* From words such as "v2=10.0.0.1/24", "v1=fe80::1/64", "ib=fe80::1/64" and "down". */
static struct rdma_port port_of(const char *text)
{
    struct rdma_port port = { "nic",           .lid = 5,
                              .active = true,  .mtu = IBV_MTU_4096,
                              .reads_max = 16, .message_bytes_max = 1 << 30 };
    g_auto(GStrv) words = g_strsplit(text, " ", -1);

    for (unsigned i = 0; words[i]; i++) {
        g_auto(GStrv) parts = g_strsplit_set(words[i], "=/", 3);
        struct rdma_gid gid = { .bytes = { [10] = 0xff, [11] = 0xff }, .index = i };

        if (str_equal(parts[0], "down")) {
            port.active = false;
            continue;
        }
        gid.type = str_equal(parts[0], "ib")   ? IBV_GID_TYPE_IB
                   : str_equal(parts[0], "v1") ? IBV_GID_TYPE_ROCE_V1
                                               : IBV_GID_TYPE_ROCE_V2;
        gid.subnet_bits = strtol(parts[2], NULL, 10);
        if (inet_pton(AF_INET, parts[1], gid.bytes + 12) == 1)
            gid.subnet_bits += 96;
        else
            ASSERT_INT(inet_pton(AF_INET6, parts[1], gid.bytes), 1);
        rdma_port_add_gid(&port, &gid);
    }
    return port;
}

/* The other end must come to the same two addresses. */
static void expect_route(const char *here, const char *there, const char *expected)
{
    struct rdma_port local = port_of(here), remote = port_of(there);
    struct rdma_route route, back;
    struct error err = { 0 };
    g_autofree char *text = NULL;

    if (!rdma_route_find(&local, &remote, true, &route, &err)) {
        ASSERT_CONTAINS(err.text, expected);
        return;
    }
    text = rdma_route_text(&local, &route);
    ASSERT_TEXT(text, expected);
    CU_ASSERT_FATAL(rdma_route_find(&remote, &local, false, &back, &err));
    ASSERT_INT(memcmp(&route.local, &back.remote, sizeof route.local), 0);
    ASSERT_INT(memcmp(&route.remote, &back.local, sizeof route.local), 0);
}

static void test_routable_roce_v2_is_preferred(void)
{
    expect_route("v1=fe80::1/64 v2=fe80::1/64 v1=10.0.0.1/24 v2=10.0.0.1/24",
                 "v1=fe80::2/64 v2=fe80::2/64 v1=10.0.0.2/24 v2=10.0.0.2/24",
                 "RoCE v2, GID 3, 10.0.0.1, MTU 4096");
    expect_route("v2=fe80::1/64 v2=169.254.0.1/16 v2=10.0.1.1/31",
                 "v2=fe80::2/64 v2=169.254.0.2/16 v2=10.0.2.1/31",
                 "RoCE v2, GID 2, 10.0.1.1, MTU 4096");
    expect_route("v2=fe80::1/64 v2=fd00:1::1/64", "v2=fe80::2/64 v2=10.0.0.2/8 v2=fd00:2::2/64",
                 "RoCE v2, GID 1, fd00:1::1, MTU 4096");
    expect_route("v2=fd00::1/64 v2=10.0.0.1/24", "v2=fd00::2/64 v2=10.0.0.2/24",
                 "RoCE v2, GID 1, 10.0.0.1, MTU 4096");
    expect_route("v1=fe80::1/64 v2=fe80::1/64", "v1=fe80::2/64 v2=fe80::2/64 v2=10.0.0.2/8",
                 "RoCE v2, GID 1, fe80::1, MTU 4096");
    expect_route("v1=10.0.0.1/24 v2=10.0.0.1/24", "v1=10.0.0.2/24",
                 "RoCE v1, GID 0, 10.0.0.1, MTU 4096");
}

static void test_the_gid_is_matched_to_the_peers_subnet(void)
{
    expect_route("v2=10.0.0.1/30 v2=10.0.0.5/30", "v2=10.0.0.6/30",
                 "RoCE v2, GID 1, 10.0.0.5, MTU 4096");
    expect_route("v2=10.0.1.1/24 v2=10.0.2.1/24", "v2=10.0.2.2/24 v2=10.0.1.2/24",
                 "RoCE v2, GID 0, 10.0.1.1, MTU 4096");
}

static void test_a_full_table_keeps_the_routable_gids(void)
{
    g_autoptr(GString) many = g_string_new(NULL);

    for (int i = 1; i <= 2 * RDMA_GIDS_MAX; i++)
        g_string_append_printf(many, "v2=fe80::%d/64 ", i);
    g_string_append(many, "v2=10.0.0.1/24");
    expect_route(many->str, "v2=fe80::99/64 v2=10.0.0.2/24", "RoCE v2, GID 32, 10.0.0.1, MTU 4096");
}

static void test_infiniband_goes_by_lid(void)
{
    expect_route("ib=fe80::1/128", "ib=fe80::2/128", "InfiniBand, LID 5, MTU 4096");
}

static void test_ports_that_cannot_talk_say_why(void)
{
    expect_route("ib=fe80::1/128", "v2=fe80::2/64", "no kind of address in common");
    expect_route("ib=fe80::1/128", "ib=fec0::2/128", "no kind of address in common");
    expect_route("v2=10.0.0.1/24", "v2=fd00::2/64", "no kind of address in common");
    expect_route("v2=10.0.0.1/24", "v2=10.0.0.2/24 down", "port nic is down");
}

static void test_a_route_takes_the_smaller_of_each_limit(void)
{
    struct rdma_port large = port_of("v2=10.0.0.1/24"), small = port_of("v2=10.0.0.2/24");
    struct rdma_route route;
    struct error err = { 0 };

    small.mtu = IBV_MTU_1024;
    small.reads_max = 4;
    small.message_bytes_max = 65536;
    for (int leads = 0; leads <= 1; leads++) {
        CU_ASSERT_FATAL(
            rdma_route_find(leads ? &large : &small, leads ? &small : &large, leads, &route, &err));
        ASSERT_INT(route.mtu, IBV_MTU_1024);
        ASSERT_INT(route.reads_max, 4);
        ASSERT_INT(route.message_bytes_max, 65536);
    }
}

static struct rdma_ports ports_of(const char *text)
{
    g_auto(GStrv) each = g_strsplit(text, ",", -1);
    struct rdma_ports ports = { 0 };

    for (; each[ports.count]; ports.count++)
        ports.each[ports.count] = port_of(each[ports.count]);
    return ports;
}

static void expect_pairs(const char *here, const char *there, const char *expected)
{
    struct rdma_ports local = ports_of(here), remote = ports_of(there);
    struct rdma_pair pairs[RDMA_PORTS_MAX];
    g_autoptr(GString) text = g_string_new(NULL);
    unsigned count = rdma_pair_ports(&local, &remote, pairs);

    for (unsigned i = 0; i < count; i++)
        g_string_append_printf(text, "%s%u-%u", i ? " " : "", pairs[i].local, pairs[i].remote);
    ASSERT_TEXT(text->str, expected);
}

static void test_ports_are_paired_by_subnet_then_by_position(void)
{
    expect_pairs("v2=10.0.1.1/24,v2=10.0.2.1/24", "v2=10.0.2.2/24,v2=10.0.1.2/24", "0-1 1-0");
    expect_pairs("v2=10.1.0.1/31,v2=10.2.0.1/31", "v2=10.3.0.1/31,v2=10.4.0.1/31", "0-0 1-1");
    expect_pairs("ib=fe80::1/64,ib=fe80::2/64", "ib=fe80::3/64,ib=fe80::4/64", "0-0 1-1");
    expect_pairs("v2=10.0.0.1/24,ib=fe80::1/64", "ib=fe80::2/64", "1-0");
    expect_pairs("v2=10.0.0.1/24", "ib=fe80::2/64", "");
}

static void test_a_port_is_shared_only_within_its_subnet(void)
{
    expect_pairs("v2=10.0.0.1/24,v2=10.0.0.2/24", "v2=10.0.0.3/24", "0-0 1-0");
    expect_pairs("v2=10.0.1.1/24,v2=10.0.2.1/24", "v2=10.0.2.2/24", "1-0");
}

static void test_a_port_that_is_down_keeps_a_rail_but_takes_none_away(void)
{
    expect_pairs("v2=10.0.1.1/24 down,v2=10.0.2.1/24", "v2=10.0.1.2/24,v2=10.0.2.2/24", "1-1 0-0");
    expect_pairs("down,v2=10.1.0.1/31", "v2=10.2.0.1/31,down", "1-0 0-1");
}

static void test_a_malformed_port_is_refused(void)
{
    struct rdma_port good = port_of("v2=10.0.0.1/24"),
                     bad[] = { good, good, good, good, good, good };

    memset(bad[0].name, 'x', sizeof bad[0].name);
    bad[1].gid_count = RDMA_GIDS_MAX + 1;
    bad[2].gids[0].subnet_bits = 129;
    bad[3].mtu = IBV_MTU_4096 + 1;
    bad[4].message_bytes_max = 0;
    bad[5].device = RDMA_PORTS_MAX;
    CU_ASSERT(rdma_port_is_valid(&good));
    for (size_t i = 0; i < G_N_ELEMENTS(bad); i++)
        CU_ASSERT_FALSE(rdma_port_is_valid(&bad[i]));
}

static void test_keys_must_cover_the_segment(void)
{
    const struct {
        uint64_t address, stride;
        uint32_t pieces, devices, each[4];
    } tag = { 4096, 1000, 2, 2, { 10, 11, 20, 21 } };
    struct error err = { 0 };
    g_autofree struct rdma_keys *keys = rdma_keys_parse(&tag, sizeof tag, 2000, &err);

    g_assert(keys);
    ASSERT_INT(rdma_key(keys, 1, 999), 11);
    ASSERT_INT(rdma_key(keys, 0, 1000), 20);
    CU_ASSERT_PTR_NULL(rdma_keys_parse(&tag, sizeof tag, 2001, &err));
    for (size_t size = 0; size < sizeof tag; size++)
        CU_ASSERT_PTR_NULL(rdma_keys_parse(&tag, size, 2000, &err));
    ASSERT_INT(err.kind, ERR_INVALID);
    ASSERT_CONTAINS(err.text, "malformed");
}

/* These two take the place of the library's, whatever devices this machine has. */
static struct ibv_device **devices;

struct ibv_device **ibv_get_device_list(int *num_devices)
{
    for (*num_devices = 0; devices && devices[*num_devices];)
        ++*num_devices;
    return devices;
}

void ibv_free_device_list(struct ibv_device **list)
{
}

static void expect_tcp(const char *detail)
{
    static const uint8_t key[GPT_KEY_BYTES] = { 7 };
    struct gpt_engine *near = gpt_open(&(struct gpt_settings){ "near", NULL, "rdma,tcp" });
    struct gpt_engine *far = gpt_open(&(struct gpt_settings){ "far", "127.0.0.1", "rdma,tcp" });
    struct gpt_peer_info info;
    struct gpt_peer *peer;

    CU_ASSERT_FATAL(near && far);
    gpt_peer_add(far, "near", key, NULL, 0);
    peer = gpt_peer_add(near, "far", key, "127.0.0.1", gpt_port(far));
    ASSERT_INT(gpt_peer_wait(peer, 60000), GPT_OK);
    gpt_peer_info(peer, &info);
    ASSERT_TEXT(info.transport, "tcp");
    ASSERT_TEXT(info.detail, detail);
    gpt_close(near);
    gpt_close(far);
}

static void test_a_host_without_a_usable_device_uses_tcp_and_says_why(void)
{
    struct ibv_device efa = { .name = "efa_0", .transport_type = IBV_TRANSPORT_UNSPECIFIED };
    struct ibv_device iwarp = { .name = "siw0", .transport_type = IBV_TRANSPORT_IWARP };

    g_unsetenv("GPUPROV_RDMA_DEVICES");
    expect_tcp("rdma: this host has no RDMA device");
    devices = (struct ibv_device *[]){ &iwarp, &efa, NULL };
    expect_tcp("rdma: this host has no usable RDMA device; efa_0: it has no reliable connections; "
               "siw0: iWARP is not supported");
    devices = NULL;
}

const struct test tests[] = {
    { TEST(test_routable_roce_v2_is_preferred) },
    { TEST(test_the_gid_is_matched_to_the_peers_subnet) },
    { TEST(test_a_full_table_keeps_the_routable_gids) },
    { TEST(test_infiniband_goes_by_lid) },
    { TEST(test_ports_that_cannot_talk_say_why) },
    { TEST(test_a_route_takes_the_smaller_of_each_limit) },
    { TEST(test_ports_are_paired_by_subnet_then_by_position) },
    { TEST(test_a_port_is_shared_only_within_its_subnet) },
    { TEST(test_a_port_that_is_down_keeps_a_rail_but_takes_none_away) },
    { TEST(test_a_malformed_port_is_refused) },
    { TEST(test_keys_must_cover_the_segment) },
    { TEST(test_a_host_without_a_usable_device_uses_tcp_and_says_why) },
    { 0 },
};
