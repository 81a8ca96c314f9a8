/*
 * egress_names.c - a box's DNS.
 *
 * Line N of the file is the name of address N, and is written before the box learns that address.
 * Queries are not read by evdns, whose server keeps the loop for as long as a box keeps sending.
 */
#include "providers/runtimes/egress_names.h"

#include <event2/dns.h>
#include <event2/event.h>
#include <fcntl.h>
#include <resolv.h>

#include "base/file.h"
#include "base/log.h"

#define ADDRESS_FIRST 0xc6130001 /* 198.19.0.1, in the range set aside for benchmarks */
#define NAME_BYTES_MAX 253
#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyz0123456789-_."
#define TTL_SECONDS 60
#define LOOKUP_TIMEOUT_MS SECONDS(20)

struct names {
    char *path;
    off_t file_bytes;
    GPtrArray *each;
    GHashTable *numbers; /* from a name to its line, from 1 */
};

static void names_keep(struct names *names, char *name)
{
    names->file_bytes += (off_t)strlen(name) + 1;
    g_ptr_array_add(names->each, name);
    g_hash_table_insert(names->numbers, name, GUINT_TO_POINTER(names->each->len));
}

struct names *names_load(const char *path, struct error *err)
{
    g_autoptr(GString) text = g_string_new(NULL);
    struct error failure = { 0 };
    struct names *names;

    if (!file_read(path, NAMES_MAX * (NAME_BYTES_MAX + 1), text, &failure) &&
        failure.kind != ERR_GONE) {
        *err = failure;
        return NULL;
    }
    names = g_new(struct names, 1);
    *names = (struct names){ g_strdup(path), 0, g_ptr_array_new_with_free_func(g_free),
                             g_hash_table_new(g_str_hash, g_str_equal) };
    /* An unfinished line was never answered, and is written over. */
    for (const char *line = text->str, *end; (end = strchr(line, '\n')); line = end + 1)
        names_keep(names, g_strndup(line, end - line));
    return names;
}

void names_free(struct names *names)
{
    if (!names)
        return;
    g_hash_table_unref(names->numbers);
    g_ptr_array_unref(names->each);
    g_free(names->path);
    g_free(names);
}

const char *names_find(const struct names *names, const struct in6_addr *address)
{
    return IN6_IS_ADDR_V4MAPPED(address)
               ? array_at(names->each, ntohl(address->s6_addr32[3]) - ADDRESS_FIRST)
               : NULL;
}

static bool names_add(struct names *names, const char *name)
{
    g_autofree char *line = g_strconcat(name, "\n", NULL);
    AUTO_FD fd = -1;

    if (names->each->len >= NAMES_MAX)
        return false;
    fd = open(names->path, O_WRONLY | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);
    if (fd < 0 || pwrite(fd, line, strlen(line), names->file_bytes) != (ssize_t)strlen(line)) {
        log_debug("cannot write %s", names->path);
        return false;
    }
    names_keep(names, g_strdup(name));
    return true;
}

/* 0 if it cannot have one. */
static uint32_t names_address(struct names *names, const char *name)
{
    if (!g_hash_table_contains(names->numbers, name) && !names_add(names, name))
        return 0;
    return ADDRESS_FIRST - 1 + GPOINTER_TO_UINT(g_hash_table_lookup(names->numbers, name));
}

/* Leaves the address 0 where the name has none of the type. */
static ns_rcode question_answer(struct names *names, const struct rules *rules, const char *asked,
                                const uint8_t *kind, uint32_t *address)
{
    g_autofree char *name = g_ascii_strdown(asked, -1);
    unsigned type, class;

    NS_GET16(type, kind);
    NS_GET16(class, kind);
    if (!*name || strlen(name) > NAME_BYTES_MAX || name[strspn(name, NAME_CHARACTERS)] ||
        g_str_has_suffix(name, ".arpa") || !rules_allow_name(rules, name, 0))
        return ns_r_nxdomain;
    if (type != ns_t_a || class != ns_c_in)
        return ns_r_noerror;
    *address = names_address(names, name);
    return *address ? ns_r_noerror : ns_r_servfail;
}

static uint8_t *record_put(uint8_t *end, uint32_t address)
{
    NS_PUT16(NS_CMPRSFLGS << 8 | NS_HFIXEDSZ, end); /* the question's name */
    NS_PUT16(ns_t_a, end);
    NS_PUT16(ns_c_in, end);
    NS_PUT32(TTL_SECONDS, end);
    NS_PUT16(NS_INADDRSZ, end);
    NS_PUT32(address, end);
    return end;
}

void names_serve(struct names *names, const struct rules *rules, int fd)
{
    union {
        HEADER header;
        uint8_t bytes[NS_PACKETSZ + NS_INT16SZ + NS_RRFIXEDSZ + NS_INADDRSZ];
    } packet;
    union endpoint from;
    socklen_t from_length = sizeof from;
    ssize_t length = recvfrom(fd, &packet, NS_PACKETSZ, 0, &from.any, &from_length);
    uint8_t *end = packet.bytes + NS_HFIXEDSZ;
    char name[NS_MAXDNAME];
    uint32_t address = 0;
    ns_rcode code = ns_r_formerr;
    int used;

    if (length < NS_HFIXEDSZ || packet.header.qr)
        return;
    used = dn_expand(packet.bytes, packet.bytes + length, end, name, sizeof name);
    if (packet.header.opcode == ns_o_query && ntohs(packet.header.qdcount) == 1 && used > 0 &&
        NS_HFIXEDSZ + used + NS_QFIXEDSZ <= length) {
        code = question_answer(names, rules, name, end + used, &address);
        end += used + NS_QFIXEDSZ;
    }
    if (address)
        end = record_put(end, address);
    packet.header = (HEADER){ .id = packet.header.id,
                              .qr = true,
                              .rd = packet.header.rd,
                              .ra = true,
                              .rcode = code,
                              .qdcount = code == ns_r_formerr ? 0 : htons(1),
                              .ancount = address ? htons(1) : 0 };
    sendto(fd, &packet, end - packet.bytes, 0, &from.any, from_length);
}

/* It has a resolver of its own, which sees today's files and leaves no timer or socket behind. */
struct lookup {
    struct loop *loop;
    struct future *future;
    struct evdns_base *resolver;
    struct evdns_getaddrinfo_request *request;
    struct timer *timer;
};

/* evdns hears of a cancelled request from the event loop, which a closing loop turns no more. */
static void lookup_flush(const struct lookup *lookup)
{
    if (loop_closing(lookup->loop))
        event_base_loop(loop_events(lookup->loop), EVLOOP_ONCE | EVLOOP_NONBLOCK);
}

static void lookup_free(void *arg)
{
    struct lookup *lookup = arg;

    evdns_base_free(lookup->resolver, false);
    g_free(lookup);
}

static void lookup_answered(int result, struct evutil_addrinfo *found, void *arg)
{
    struct lookup *lookup = arg;
    GArray *addresses = g_array_new(false, false, sizeof(struct in6_addr));
    guint ipv4_count = 0;

    for (const struct evutil_addrinfo *each = found; each; each = each->ai_next) {
        union endpoint endpoint = { 0 };
        struct in6_addr address;

        memcpy(&endpoint, each->ai_addr, MIN(each->ai_addrlen, sizeof endpoint));
        address = address_of_endpoint(&endpoint);
        g_array_insert_val(addresses, each->ai_family == AF_INET ? ipv4_count++ : addresses->len,
                           address);
    }
    if (found)
        evutil_freeaddrinfo(found);
    future_resolve(lookup->future, addresses, (GDestroyNotify)g_array_unref);
    timer_cancel(&lookup->timer);
    loop_after(lookup->loop, 0, lookup_free, lookup);
}

static void lookup_expire(void *arg)
{
    struct lookup *lookup = arg;

    lookup->timer = NULL;
    evdns_getaddrinfo_cancel(lookup->request);
    lookup_flush(lookup);
}

static void evdns_said(int is_warning, const char *message)
{
    log_debug("evdns: %s", message);
}

struct future *name_resolve(struct loop *loop, const char *name)
{
    static const struct evutil_addrinfo hints = { .ai_socktype = SOCK_STREAM };
    struct lookup *lookup = g_new(struct lookup, 1);
    struct future *future = future_new(loop);

    *lookup = (struct lookup){ loop, future_ref(future), evdns_base_new(loop_events(loop), 0) };
    if (!lookup->resolver)
        g_error("out of memory");
    evdns_set_log_fn(evdns_said);
    /* Some servers answer in lower case, which evdns would take for a forgery. */
    evdns_base_set_option(lookup->resolver, "randomize-case", "0");
    /* It probes a failed server with a name of its own choice, so that is put off for good. */
    evdns_base_set_option(lookup->resolver, "initial-probe-timeout", "3600");
    /* With no search list, under which an allowed name could mean another. */
    evdns_base_resolv_conf_parse(lookup->resolver,
                                 DNS_OPTION_NAMESERVERS | DNS_OPTION_MISC | DNS_OPTION_HOSTSFILE,
                                 _PATH_RESCONF);
    lookup->timer = loop_after(loop, LOOKUP_TIMEOUT_MS, lookup_expire, lookup);
    lookup->request =
        evdns_getaddrinfo(lookup->resolver, name, NULL, &hints, lookup_answered, lookup);
    return future;
}
