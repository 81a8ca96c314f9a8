/*
 * egress_net.c - makes every address local to a box, and hands its TCP to the agent. It amounts to:
 *
 *   ip address add 198.18.0.1/32 dev lo
 *   ip route add local default dev lo src 198.18.0.1
 *   nft add rule ip gpuprov out meta l4proto tcp ip daddr != { 127.0.0.0/8, 198.18.0.1 } \
 *       tproxy to 127.0.0.53:53
 *
 * and the same for IPv6. No interface is added, so no packet leaves whatever becomes of the rule.
 * Only making a socket needs a process in the namespace: its owner can do the rest from outside.
 */
#include "providers/runtimes/egress_net.h"

#include <errno.h>
#include <linux/netfilter.h>
#include <linux/netfilter/nf_tables.h>
#include <linux/netfilter/nfnetlink.h>
#include <linux/nsfs.h>
#include <linux/rtnetlink.h>
#include <netinet/ip.h>
#include <netinet/ip6.h>
#include <netlink/attr.h>
#include <netlink/msg.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/wait.h>

#include "base/work.h"
#include "providers/runtimes/egress_rules.h"
#include "providers/runtimes/runtime.h"

#define TABLE "gpuprov"
#define CHAIN "out"
#define DOOR_PORT 53 /* for TCP too, so that the box loses no other */
#define LOOPBACK_INDEX 1
#define HELPER_STACK_BYTES 65536
#define REPLY_BYTES_MAX 8192
#define BUFFER_BYTES 262144

enum {
    SOCKET_ROUTES = DOOR_SOCKETS,
    SOCKET_FILTER,
    SOCKET_COUNT
};

static const struct {
    int domain, type, protocol;
    const char *address;
} sockets[SOCKET_COUNT] = {
    [DOOR_DNS] = { AF_INET, SOCK_DGRAM, 0, BOX_RESOLVER },
    [DOOR_TCP4] = { AF_INET, SOCK_STREAM, 0, BOX_RESOLVER },
    [DOOR_TCP6] = { AF_INET6, SOCK_STREAM, 0, "::1" },
    [SOCKET_ROUTES] = { AF_NETLINK, SOCK_RAW, NETLINK_ROUTE },
    [SOCKET_FILTER] = { AF_NETLINK, SOCK_RAW, NETLINK_NETFILTER },
};

struct family {
    enum door_socket door;
    uint8_t number; /* netfilter numbers them as sockets do */
    const char *own;
    uint32_t destination_offset;
};

static const struct family ipv4 = { DOOR_TCP4, AF_INET, NET_BOX_ADDRESS,
                                    offsetof(struct ip, ip_dst) };
static const struct family ipv6 = { DOOR_TCP6, AF_INET6, "::1", offsetof(struct ip6_hdr, ip6_dst) };

struct door {
    int net_fd, user_fd;
    int fds[SOCKET_COUNT];
    int failure; /* the helper's errno */
};

/* An address as the kernel takes it. */
struct octets {
    uint8_t data[sizeof(struct in6_addr)];
    int length;
};

typedef struct nl_msg nl_msg;
G_DEFINE_AUTOPTR_CLEANUP_FUNC(nl_msg, nlmsg_free)

static struct octets octets_of(const struct in6_addr *address)
{
    struct octets octets = { .length = IN6_IS_ADDR_V4MAPPED(address) ? 4 : 16 };

    memcpy(octets.data, address->s6_addr + sizeof *address - octets.length, octets.length);
    return octets;
}

static struct octets octets_parse(const char *text)
{
    struct in6_addr address;

    address_from_text(text, &address);
    return octets_of(&address);
}

static nl_msg *message_new(int type, int flags, void *header, size_t length)
{
    nl_msg *message = nlmsg_alloc_simple(type, NLM_F_REQUEST | flags);

    if (!message || nlmsg_append(message, header, length, NLMSG_ALIGNTO) < 0)
        g_error("out of memory");
    return message;
}

/* The kernel has answered by the time the call returns. No answer is success; else errno is set. */
static bool messages_send(int fd, nl_msg *const *messages, size_t count, struct rtmsg *route)
{
    g_autoptr(GByteArray) bytes = g_byte_array_new();
    union {
        struct nlmsghdr header;
        char bytes[REPLY_BYTES_MAX];
    } reply;

    for (size_t i = 0; i < count; i++)
        g_byte_array_append(bytes, (void *)nlmsg_hdr(messages[i]),
                            nlmsg_hdr(messages[i])->nlmsg_len);
    if (send(fd, bytes->data, bytes->len, 0) < 0)
        return false;
    if (recv(fd, &reply, sizeof reply, MSG_DONTWAIT) < 0)
        return errno == EAGAIN;
    if (reply.header.nlmsg_type == NLMSG_ERROR) {
        errno = -((struct nlmsgerr *)nlmsg_data(&reply.header))->error;
        return false;
    }
    if (route)
        *route = *(struct rtmsg *)nlmsg_data(&reply.header);
    return true;
}

bool net_is_elsewhere(const struct in6_addr *address)
{
    AUTO_FD fd = socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_ROUTE);
    struct octets octets = octets_of(address);
    struct rtmsg route = { octets.length == 4 ? AF_INET : AF_INET6, octets.length * 8 };
    g_autoptr(nl_msg) message = message_new(RTM_GETROUTE, 0, &route, sizeof route);

    nla_put(message, RTA_DST, octets.length, octets.data);
    return messages_send(fd, &message, 1, &route) && route.rtm_type == RTN_UNICAST;
}

static bool address_add(const struct door *door)
{
    struct octets own = octets_parse(NET_BOX_ADDRESS);
    struct ifaddrmsg header = { AF_INET, 32, .ifa_index = LOOPBACK_INDEX };
    g_autoptr(nl_msg) message =
        message_new(RTM_NEWADDR, NLM_F_CREATE | NLM_F_REPLACE, &header, sizeof header);

    nla_put(message, IFA_LOCAL, own.length, own.data);
    return messages_send(door->fds[SOCKET_ROUTES], &message, 1, NULL);
}

static bool route_add(const struct door *door, const struct family *family)
{
    struct octets own = octets_parse(family->own);
    struct rtmsg header = { family->number, .rtm_table = RT_TABLE_MAIN, RTPROT_STATIC,
                            RT_SCOPE_HOST, RTN_LOCAL };
    g_autoptr(nl_msg) message =
        message_new(RTM_NEWROUTE, NLM_F_CREATE | NLM_F_REPLACE, &header, sizeof header);

    nla_put_u32(message, RTA_OIF, LOOPBACK_INDEX);
    nla_put(message, RTA_PREFSRC, own.length, own.data);
    return messages_send(door->fds[SOCKET_ROUTES], &message, 1, NULL);
}

/* One step of a rule: its numbers, which end in a zero key, and at most one run of bytes. */
struct expression {
    const char *name;
    struct {
        int key;
        uint32_t value;
    } numbers[5];
    int data_key;
    struct octets data;
};

static void expression_put(nl_msg *message, const struct expression *expression)
{
    struct nlattr *element = nla_nest_start(message, NFTA_LIST_ELEM), *body;

    nla_put_string(message, NFTA_EXPR_NAME, expression->name);
    body = nla_nest_start(message, NFTA_EXPR_DATA);
    for (size_t i = 0; expression->numbers[i].key; i++)
        nla_put_u32(message, expression->numbers[i].key, htonl(expression->numbers[i].value));
    if (expression->data_key) {
        struct nlattr *data = nla_nest_start(message, expression->data_key);

        nla_put(message, NFTA_DATA_VALUE, expression->data.length, expression->data.data);
        nla_nest_end(message, data);
    }
    nla_nest_end(message, body);
    nla_nest_end(message, element);
}

static struct expression compare(enum nft_cmp_ops how, struct octets with)
{
    return (struct expression){
        "cmp", { { NFTA_CMP_SREG, NFT_REG_1 }, { NFTA_CMP_OP, how } }, NFTA_CMP_DATA, with
    };
}

static struct expression load(enum nft_registers into, struct octets value)
{
    return (struct expression){
        "immediate", { { NFTA_IMMEDIATE_DREG, into } }, NFTA_IMMEDIATE_DATA, value
    };
}

static void rule_put(nl_msg *message, const struct family *family)
{
    struct octets own = octets_parse(family->own);
    const struct expression expressions[] = {
        { "meta", { { NFTA_META_DREG, NFT_REG_1 }, { NFTA_META_KEY, NFT_META_L4PROTO } } },
        compare(NFT_CMP_EQ, (struct octets){ { IPPROTO_TCP }, 1 }),
        { "payload",
          { { NFTA_PAYLOAD_DREG, NFT_REG_1 },
            { NFTA_PAYLOAD_BASE, NFT_PAYLOAD_NETWORK_HEADER },
            { NFTA_PAYLOAD_OFFSET, family->destination_offset },
            { NFTA_PAYLOAD_LEN, own.length } } },
        compare(NFT_CMP_NEQ, own),
        compare(NFT_CMP_NEQ, family == &ipv4 ? (struct octets){ { IN_LOOPBACKNET }, 1 } : own),
        load(NFT_REG_1, octets_parse(sockets[family->door].address)),
        load(NFT_REG_2, (struct octets){ { 0, DOOR_PORT }, 2 }),
        { "tproxy",
          { { NFTA_TPROXY_FAMILY, family->number },
            { NFTA_TPROXY_REG_ADDR, NFT_REG_1 },
            { NFTA_TPROXY_REG_PORT, NFT_REG_2 } } },
    };
    struct nlattr *list = nla_nest_start(message, NFTA_RULE_EXPRESSIONS);

    for (size_t i = 0; i < G_N_ELEMENTS(expressions); i++)
        expression_put(message, &expressions[i]);
    nla_nest_end(message, list);
}

static nl_msg *batch_mark(int type)
{
    struct nfgenmsg header = { .res_id = htons(NFNL_SUBSYS_NFTABLES) };

    return message_new(type, 0, &header, sizeof header);
}

static nl_msg *filter_message(const struct family *family, int type, int flags, int table_key)
{
    struct nfgenmsg header = { family->number };
    nl_msg *message = message_new(NFNL_SUBSYS_NFTABLES << 8 | type, flags, &header, sizeof header);

    nla_put_string(message, table_key, TABLE);
    return message;
}

/* One transaction, which replaces the rule of an earlier agent. */
static bool filter_add(const struct door *door, const struct family *family)
{
    g_autoptr(nl_msg) begin = batch_mark(NFNL_MSG_BATCH_BEGIN);
    g_autoptr(nl_msg) table =
        filter_message(family, NFT_MSG_NEWTABLE, NLM_F_CREATE, NFTA_TABLE_NAME);
    g_autoptr(nl_msg) chain =
        filter_message(family, NFT_MSG_NEWCHAIN, NLM_F_CREATE, NFTA_CHAIN_TABLE);
    g_autoptr(nl_msg) flush = filter_message(family, NFT_MSG_DELRULE, 0, NFTA_RULE_TABLE);
    g_autoptr(nl_msg) rule = filter_message(family, NFT_MSG_NEWRULE, NLM_F_CREATE, NFTA_RULE_TABLE);
    g_autoptr(nl_msg) end = batch_mark(NFNL_MSG_BATCH_END);
    nl_msg *const batch[] = { begin, table, chain, flush, rule, end };
    struct nlattr *hook;

    nla_put_string(chain, NFTA_CHAIN_NAME, CHAIN);
    nla_put_string(chain, NFTA_CHAIN_TYPE, "filter");
    hook = nla_nest_start(chain, NFTA_CHAIN_HOOK);
    nla_put_u32(chain, NFTA_HOOK_HOOKNUM, htonl(NF_INET_PRE_ROUTING));
    nla_put_u32(chain, NFTA_HOOK_PRIORITY, 0);
    nla_nest_end(chain, hook);
    nla_put_string(rule, NFTA_RULE_CHAIN, CHAIN);
    rule_put(rule, family);
    return messages_send(door->fds[SOCKET_FILTER], batch, G_N_ELEMENTS(batch), NULL);
}

/* It shares this process's memory and descriptors, and its caller sleeps meanwhile. */
__attribute__((no_sanitize("address"))) static int helper_main(void *arg)
{
    struct door *door = arg;

    if (setns(door->net_fd, CLONE_NEWNET) != 0 &&
        (setns(door->user_fd, CLONE_NEWUSER) != 0 || setns(door->net_fd, CLONE_NEWNET) != 0)) {
        door->failure = errno;
        return 0;
    }
    for (int i = 0; i < SOCKET_COUNT; i++) {
        door->fds[i] = socket(sockets[i].domain, sockets[i].type | SOCK_CLOEXEC | SOCK_NONBLOCK,
                              sockets[i].protocol);
        if (door->fds[i] < 0 && errno != EAFNOSUPPORT && errno != EPROTONOSUPPORT)
            door->failure = errno;
    }
    return 0;
}

/* A process with threads cannot enter a user namespace. This one ends without a SIGCHLD. */
static bool helper_run(struct door *door, struct error *err)
{
    g_autofree char *stack = g_malloc(HELPER_STACK_BYTES);
    pid_t pid;

    door->user_fd = ioctl(door->net_fd, NS_GET_USERNS);
    pid =
        clone(helper_main, stack + HELPER_STACK_BYTES, CLONE_VM | CLONE_VFORK | CLONE_FILES, door);
    if (pid < 0)
        return error_errno(err, "cannot start a process");
    TEMP_FAILURE_RETRY(waitpid(pid, NULL, __WCLONE));
    errno = door->failure;
    return !door->failure || error_errno(err, "cannot enter the sandbox's network");
}

static bool door_build(void *arg, struct error *err)
{
    struct door *door = arg;

    if (!helper_run(door, err))
        return false;
    if (!address_add(door) || !route_add(door, &ipv4))
        return error_errno(err, "cannot give the sandbox a route");
    /* IPv6 may be left out of a kernel, or turned off. */
    if (!route_add(door, &ipv6))
        fd_close(&door->fds[DOOR_TCP6]);
    if (!filter_add(door, &ipv4) || (door->fds[DOOR_TCP6] >= 0 && !filter_add(door, &ipv6)))
        return error_set(err, ERR_UNAVAILABLE,
                         "the kernel would not redirect the sandbox's connections (%s); run "
                         "`modprobe nft_tproxy` on the node, use a kernel with CONFIG_NFT_TPROXY, "
                         "or set `network: none`",
                         g_strerror(errno));
    /* Closing it may wait for the kernel, which the loop must not. */
    fd_close(&door->fds[SOCKET_FILTER]);
    return true;
}

static void door_free(void *pointer)
{
    struct door *door = pointer;

    for (int i = 0; i < SOCKET_COUNT; i++)
        fd_close(&door->fds[i]);
    fd_close(&door->net_fd);
    fd_close(&door->user_fd);
    g_free(door);
}

struct future *door_make(struct loop *loop, int net_fd)
{
    struct door *door = g_new(struct door, 1);

    *door = (struct door){ net_fd, -1 };
    for (int i = 0; i < SOCKET_COUNT; i++)
        door->fds[i] = -1;
    return work_start(loop, door_build, door, door_free);
}

static bool option_set(int fd, int level, int name, int value)
{
    return setsockopt(fd, level, name, &value, sizeof value) == 0;
}

static bool socket_open(int fd, enum door_socket which)
{
    struct in6_addr address;
    union endpoint endpoint;

    address_from_text(sockets[which].address, &address);
    endpoint = endpoint_of(&address, DOOR_PORT);
    if (which == DOOR_DNS)
        return bind(fd, &endpoint.any, sizeof endpoint) == 0;
    return option_set(fd, SOL_SOCKET, SO_REUSEADDR, true) &&
           option_set(fd, SOL_SOCKET, SO_RCVBUF, BUFFER_BYTES) &&
           option_set(fd, SOL_SOCKET, SO_SNDBUF, BUFFER_BYTES) &&
           option_set(fd, SOL_IP, IP_TRANSPARENT, true) &&
           bind(fd, &endpoint.any, sizeof endpoint) == 0 && listen(fd, SOMAXCONN) == 0;
}

bool door_open(struct door *door, int fds[DOOR_SOCKETS], struct error *err)
{
    for (int i = 0; i < DOOR_SOCKETS; i++)
        if (door->fds[i] >= 0 && !socket_open(door->fds[i], i))
            return error_errno(err, "cannot listen on port %d of %s in the sandbox", DOOR_PORT,
                               sockets[i].address);
    for (int i = 0; i < DOOR_SOCKETS; i++) {
        fds[i] = door->fds[i];
        door->fds[i] = -1;
    }
    return true;
}
