/*
 * facts.c - the facts call: what this machine is.
 */
#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <sys/statvfs.h>
#include <sys/sysinfo.h>
#include <sys/utsname.h>

#include "reconcile/agent/gpus.h"

/* NULL unless it is of the family, and another machine could use it. */
static const void *address_of(const struct ifaddrs *interface, int family)
{
    const struct sockaddr_in6 *six = (const struct sockaddr_in6 *)interface->ifa_addr;

    if (!interface->ifa_addr || interface->ifa_addr->sa_family != family ||
        (interface->ifa_flags & (IFF_UP | IFF_LOOPBACK)) != IFF_UP)
        return NULL;
    if (family == AF_INET)
        return &((const struct sockaddr_in *)interface->ifa_addr)->sin_addr;
    return IN6_IS_ADDR_LINKLOCAL(&six->sin6_addr) ? NULL : &six->sin6_addr;
}

static json_object *addresses_list(void)
{
    static const int families[] = { AF_INET, AF_INET6 };
    json_object *addresses = json_object_new_array();
    struct ifaddrs *interfaces;

    if (getifaddrs(&interfaces) != 0)
        return addresses;
    for (size_t i = 0; i < G_N_ELEMENTS(families); i++) {
        for (const struct ifaddrs *each = interfaces; each; each = each->ifa_next) {
            const void *address = address_of(each, families[i]);
            char text[INET6_ADDRSTRLEN];

            if (address && inet_ntop(families[i], address, text, sizeof text))
                json_object_array_add(addresses, json_object_new_string(text));
        }
    }
    freeifaddrs(interfaces);
    return addresses;
}

static void facts_reply(struct agent *agent, struct rpc_request *request, json_object *params,
                        json_object *gpus, const char *fault)
{
    json_object *facts = json_object_new_object();
    struct utsname system = { 0 };
    struct sysinfo memory = { 0 };
    struct statvfs disk = { 0 };

    uname(&system);
    sysinfo(&memory);
    statvfs(agent->work, &disk);
    json_set_string(facts, "hostname", system.nodename);
    json_set_string(facts, "machine", system.machine);
    json_set_int(facts, "cpus", g_get_num_processors());
    json_set_int(facts, "memory_bytes", (int64_t)memory.totalram * memory.mem_unit);
    json_set_int(facts, "disk_free_bytes", (int64_t)(disk.f_bavail * disk.f_frsize));
    json_set(facts, "addresses", addresses_list());
    json_set(facts, "gpus", json_object_get(gpus));
    json_set_string(facts, "gpu_error", fault);
    rpc_request_reply(request, facts);
}

bool agent_facts(struct agent *agent, struct rpc_request *request, json_object *params,
                 struct error *err)
{
    gpus_find(agent, request, params, facts_reply);
    return true;
}
