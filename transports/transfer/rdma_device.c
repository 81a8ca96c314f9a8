#include "transports/transfer/rdma_device.h"

#include <errno.h>
#include <fcntl.h>
#include <ifaddrs.h>
#include <netinet/in.h>
#include <stdlib.h>
#include <string.h>

#define DEVICES_VARIABLE "GPUPROV_RDMA_DEVICES"
#define NOT_RELIABLE "it has no reliable connections"
#define READS_MAX 16

int rdma_numa_node(const char *folder)
{
    g_autofree char *path = g_build_filename(folder, "numa_node", NULL);
    g_autofree char *text = NULL;

    return g_file_get_contents(path, &text, NULL, NULL) ? (int)strtol(text, NULL, 10) : -1;
}

/* An IPv4 address goes to the end, behind bytes that are left as they were. */
static void copy_address(uint8_t bytes[RDMA_GID_BYTES], const struct sockaddr *address)
{
    if (address->sa_family == AF_INET)
        memcpy(bytes + 12, &((const struct sockaddr_in *)address)->sin_addr, 4);
    else if (address->sa_family == AF_INET6)
        memcpy(bytes, &((const struct sockaddr_in6 *)address)->sin6_addr, RDMA_GID_BYTES);
}

/* The GID table has addresses but no masks. */
static uint8_t subnet_bits(const struct ifaddrs *interfaces, const uint8_t gid[RDMA_GID_BYTES])
{
    for (const struct ifaddrs *each = interfaces; each; each = each->ifa_next) {
        uint8_t address[RDMA_GID_BYTES] = { [10] = 0xff, [11] = 0xff }, mask[RDMA_GID_BYTES];
        uint8_t bits = 0;

        if (!each->ifa_addr || !each->ifa_netmask)
            continue;
        copy_address(address, each->ifa_addr);
        if (memcmp(address, gid, sizeof address) != 0)
            continue;
        memset(mask, 0xff, sizeof mask);
        copy_address(mask, each->ifa_netmask);
        for (size_t i = 0; i < sizeof mask; i++)
            bits += __builtin_popcount(mask[i]);
        return bits;
    }
    return 128;
}

static void read_gids(struct ibv_context *context, int table_length, struct rdma_port *port)
{
    struct ifaddrs *interfaces = NULL;

    getifaddrs(&interfaces);
    /* A queue pair takes the index as one byte. */
    for (int index = 0; index < MIN(table_length, UINT8_MAX + 1); index++) {
        struct rdma_gid gid = { .index = index };
        struct ibv_gid_entry entry;

        if (ibv_query_gid_ex(context, port->number, index, &entry, 0) != 0)
            continue;
        memcpy(gid.bytes, entry.gid.raw, sizeof gid.bytes);
        gid.type = entry.gid_type;
        gid.subnet_bits = subnet_bits(interfaces, gid.bytes);
        rdma_port_add_gid(port, &gid);
    }
    freeifaddrs(interfaces);
}

/* Both fields have one bit set. */
static uint32_t megabits_per_second(const struct ibv_port_attr *state)
{
    static const uint32_t lanes[8] = { 1, 4, 8, 12, 2, 1, 1, 1 };
    static const uint32_t lane[8] = { 2500, 5000, 10000, 10000, 14000, 25000, 50000, 100000 };

    return lanes[g_bit_storage(state->active_width) - 1] *
           lane[g_bit_storage(state->active_speed) - 1];
}

const struct rdma_port *rdma_host_refresh(struct rdma_host *host, unsigned place)
{
    struct rdma_port *port = &host->ports.each[place];
    struct ibv_context *context = host->devices[port->device].context;
    struct ibv_port_attr state;

    port->active = false;
    port->gid_count = 0;
    if (ibv_query_port(context, port->number, &state) != 0)
        return port;
    port->active = state.state == IBV_PORT_ACTIVE;
    port->lid = state.lid;
    port->mtu = state.active_mtu;
    port->message_bytes_max = state.max_msg_sz;
    port->megabits_per_second = megabits_per_second(&state);
    read_gids(context, state.gid_tbl_len, port);
    return port;
}

static bool is_wanted(const char *name)
{
    const char *names = getenv(DEVICES_VARIABLE);
    g_auto(GStrv) wanted = g_strsplit(names ? names : "", ",", -1);

    return !wanted[0] || g_strv_contains((const char *const *)wanted, name);
}

static void device_close(struct rdma_device *device)
{
    if (device->domain)
        ibv_dealloc_pd(device->domain);
    ibv_close_device(device->context);
}

/* Some devices speak InfiniBand's verbs but make only other kinds of queue pair. A failure for any
 * other reason is left to the rails, which explain it. */
static bool refuses_reliable_connections(const struct rdma_device *device)
{
    struct ibv_cq *completions = ibv_create_cq(device->context, 1, NULL, NULL, 0);
    struct ibv_qp_init_attr shape = {
        .qp_type = IBV_QPT_RC, .send_cq = completions, .recv_cq = completions, .cap = { 1, 1, 1, 1 }
    };
    struct ibv_qp *pair = completions ? ibv_create_qp(device->domain, &shape) : NULL;
    bool refuses = !pair && (errno == EOPNOTSUPP || errno == EINVAL);

    g_clear_pointer(&pair, ibv_destroy_qp);
    g_clear_pointer(&completions, ibv_destroy_cq);
    return refuses;
}

static bool device_set_up(struct rdma_device *device, struct error *err)
{
    device->domain = ibv_alloc_pd(device->context);
    if (!device->domain || (errno = ibv_query_device(device->context, &device->limits)) != 0 ||
        fcntl(device->context->async_fd, F_SETFL, O_NONBLOCK) != 0)
        return error_errno(err, "cannot set it up");
    return !refuses_reliable_connections(device) || error_set(err, ERR_UNAVAILABLE, NOT_RELIABLE);
}

static bool device_open(struct rdma_device *device, struct ibv_device *found, struct error *err)
{
    g_autofree char *folder = g_build_filename(found->ibdev_path, "device", NULL);

    if (!is_wanted(found->name))
        return error_set(err, ERR_UNAVAILABLE, "not in " DEVICES_VARIABLE);
    if (found->transport_type == IBV_TRANSPORT_IWARP)
        return error_set(err, ERR_UNAVAILABLE, "iWARP is not supported");
    if (found->transport_type != IBV_TRANSPORT_IB)
        return error_set(err, ERR_UNAVAILABLE, NOT_RELIABLE);
    *device = (struct rdma_device){ ibv_open_device(found), .numa_node = rdma_numa_node(folder) };
    if (!device->context)
        return error_errno(err, "cannot open /dev/infiniband/%s", found->dev_name);
    if (device_set_up(device, err))
        return true;
    device_close(device);
    return false;
}

static void add_ports(struct rdma_host *host, unsigned place)
{
    const struct rdma_device *device = &host->devices[place];
    const struct ibv_device_attr *limits = &device->limits;

    for (int number = 1; number <= limits->phys_port_cnt && host->ports.count < RDMA_PORTS_MAX;
         number++) {
        struct rdma_port *port = &host->ports.each[host->ports.count++];
        const char *name = device->context->device->name;

        port->device = place;
        port->number = number;
        port->reads_max = MIN(READS_MAX, MIN(limits->max_qp_rd_atom, limits->max_qp_init_rd_atom));
        if (limits->phys_port_cnt > 1)
            g_snprintf(port->name, sizeof port->name, "%s:%d", name, number);
        else
            g_strlcpy(port->name, name, sizeof port->name);
    }
}

static int compare_names(const void *a, const void *b)
{
    return strverscmp((*(struct ibv_device *const *)a)->name,
                      (*(struct ibv_device *const *)b)->name);
}

struct rdma_host *rdma_host_new(struct error *err)
{
    g_autofree struct rdma_host *host = g_new0(struct rdma_host, 1);
    g_autoptr(GString) reasons = g_string_new(NULL);
    int count = 0;
    struct ibv_device **found = ibv_get_device_list(&count);

    if (found) {
        qsort(found, count, sizeof *found, compare_names);
        for (int i = 0; i < count && host->count < RDMA_PORTS_MAX; i++) {
            struct error why = { 0 };

            if (device_open(&host->devices[host->count], found[i], &why))
                add_ports(host, host->count++);
            else
                g_string_append_printf(reasons, "; %s: %s", found[i]->name, why.text);
        }
        ibv_free_device_list(found);
    }
    if (host->count > 0)
        return g_steal_pointer(&host);
    error_set(err, ERR_UNAVAILABLE, "this host has no %sRDMA device%s", count ? "usable " : "",
              reasons->str);
    return NULL;
}

void rdma_host_free(struct rdma_host *host)
{
    for (unsigned i = 0; host && i < host->count; i++)
        device_close(&host->devices[i]);
    g_free(host);
}
