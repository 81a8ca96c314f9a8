#include "tests/support/lab.h"

#include <arpa/inet.h>
#include <errno.h>
#include <event2/dns.h>
#include <event2/dns_struct.h>
#include <event2/event.h>
#include <fcntl.h>
#include <linux/capability.h>
#include <net/if.h>
#include <poll.h>
#include <sched.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include "base/file.h"
#include "providers/runtimes/egress_rules.h"
#include "tests/support/unit.h"

#define WAIT_MS SECONDS(10)
#define MUST(condition) must(condition, #condition)

/* A name that is not here has the first address, and `silent` gets no answer. */
static const struct {
    const char *name, *address;
} zone[] = {
    { "", "93.184.216.10" },
    { "private.example.com", "10.0.0.5" },
    { "node.example.com", "93.184.216.1" },
    { "loopback.example.com", "127.0.0.1" },
    { "zero.example.com", "0.0.0.0" },
    { "mapped.example.com", "::ffff:10.0.0.5" },
    { "six.example.com", "2606:2800::10" },
    { "mixed.example.com", "93.184.216.1" },
    { "mixed.example.com", "93.184.216.10" },
};

static int nets[] = { [SIDE_NODE] = -1, -1, -1 };
static bool required;

__attribute__((constructor)) static void environment_read(void)
{
    required = g_getenv("GPUPROV_REQUIRE_RIGS") != NULL;
}

static void must(bool done, const char *what)
{
    if (!done)
        g_error("%s: %s", what, g_strerror(errno));
}

static bool text_write(const char *path, const char *text)
{
    AUTO_FD fd = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0644);

    return write(fd, text, strlen(text)) > 0;
}

static void capabilities_use(bool use)
{
    struct __user_cap_header_struct header = { _LINUX_CAPABILITY_VERSION_3 };
    struct __user_cap_data_struct data[2];

    MUST(syscall(SYS_capget, &header, data) == 0);
    for (int i = 0; i < 2; i++)
        data[i].effective = use ? data[i].permitted : 0;
    MUST(syscall(SYS_capset, &header, data) == 0);
}

static void side_enter(enum side side)
{
    capabilities_use(true);
    MUST(setns(nets[side], CLONE_NEWNET) == 0);
    capabilities_use(side != SIDE_NODE);
}

static void shell(const char *script)
{
    g_autofree char *whole = g_strconcat("PATH=$PATH:/usr/sbin:/sbin\n", script, NULL);
    const char *argv[] = { "/bin/sh", "-ec", whole, NULL };
    int status;

    MUST(g_spawn_sync(NULL, (char **)argv, NULL, G_SPAWN_LEAVE_DESCRIPTORS_OPEN, NULL, NULL, NULL,
                      NULL, &status, NULL) &&
         status == 0);
}

static bool networks_make(void)
{
    g_autofree char *uids = g_strdup_printf("0 %u 1", geteuid());
    g_autofree char *gids = g_strdup_printf("0 %u 1", getegid());
    g_autofree char *pair = NULL;
    struct rlimit limit;

    if (unshare(CLONE_NEWUSER | CLONE_NEWNET | CLONE_NEWNS) != 0 ||
        !text_write("/proc/self/setgroups", "deny") || !text_write("/proc/self/uid_map", uids) ||
        !text_write("/proc/self/gid_map", gids))
        return false;
    nets[SIDE_FAR] = open("/proc/self/ns/net", O_RDONLY);
    MUST(unshare(CLONE_NEWNET) == 0);
    nets[SIDE_NODE] = open("/proc/self/ns/net", O_RDONLY);
    pair = g_strdup_printf(
        "ip link add near type veth peer name far netns /proc/self/fd/%d\n"
        "for a in 93.184.216.1/24 10.0.0.1/24 100.64.0.1/24; do ip addr add $a dev near; done\n"
        "for a in 2606:2800::1/64 fd00::1/64; do ip addr add $a dev near nodad; done\n"
        "ip link set lo up; ip link set near up",
        nets[SIDE_FAR]);
    shell(pair);
    side_enter(SIDE_FAR);
    shell("for a in 93.184.216.10/24 10.0.0.5/24 100.64.0.5/24; do ip addr add $a dev far; done\n"
          "for a in 2606:2800::10/64 fd00::5/64; do ip addr add $a dev far nodad; done\n"
          "ip link set lo up; ip link set far up");
    MUST(mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) == 0);
    MUST(mount("etc", "/etc", "tmpfs", 0, NULL) == 0);
    MUST(text_write("/etc/resolv.conf", "search corp.example\nnameserver 10.0.0.5\n"));
    MUST(text_write("/etc/hosts", "93.184.216.10 hosts.example.com\n"));
    side_enter(SIDE_NODE);
    MUST(getrlimit(RLIMIT_NOFILE, &limit) == 0);
    MUST(setrlimit(RLIMIT_NOFILE, &(struct rlimit){ limit.rlim_max, limit.rlim_max }) == 0);
    return true;
}

static void box_end(struct box *box)
{
    if (box->pid) {
        kill(box->pid, SIGKILL);
        waitpid(box->pid, NULL, 0);
    }
    fd_close(&nets[SIDE_BOX]);
}

void lab_restart_box(struct lab *lab)
{
    struct ifreq up = { .ifr_name = "lo", .ifr_flags = IFF_UP };
    g_autofree char *path = NULL;
    int status;

    box_end(&lab->box);
    lab->box.pid = fork();
    if (lab->box.pid == 0) {
        close_range(STDERR_FILENO + 1, ~0U, 0);
        if (unshare(CLONE_NEWUSER | CLONE_NEWNET) == 0 && prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 &&
            ioctl(socket(AF_INET, SOCK_DGRAM, 0), SIOCSIFFLAGS, &up) == 0)
            raise(SIGSTOP);
        _exit(1);
    }
    MUST(waitpid(lab->box.pid, &status, WUNTRACED) > 0 && WIFSTOPPED(status));
    path = g_strdup_printf("/proc/%d/ns/net", lab->box.pid);
    nets[SIDE_BOX] = open(path, O_RDONLY | O_CLOEXEC);
}

void lab_restart_agent(struct lab *lab)
{
    egress_free(lab->egress);
    lab->egress = egress_new(&lab->site);
}

static void zone_add(struct evdns_server_request *request, const char *text)
{
    const struct evdns_server_question *question = request->questions[0];
    struct in6_addr address;

    if (question->type == EVDNS_TYPE_A && inet_pton(AF_INET, text, &address) == 1)
        evdns_server_request_add_a_reply(request, question->name, 1, &address, 60);
    if (question->type == EVDNS_TYPE_AAAA && inet_pton(AF_INET6, text, &address) == 1)
        evdns_server_request_add_aaaa_reply(request, question->name, 1, &address, 60);
}

static void zone_serve(struct evdns_server_request *request, void *arg)
{
    struct lab *lab = arg;
    const char *name = request->questions[0]->name;
    bool known = false, missing = g_str_has_prefix(name, "missing.");

    g_string_append_printf(lab->asked, "%s ", name);
    for (size_t i = 0; i < G_N_ELEMENTS(zone); i++) {
        if (str_equal(zone[i].name, name)) {
            zone_add(request, zone[i].address);
            known = true;
        }
    }
    if (!known && !missing)
        zone_add(request, zone[0].address);
    if (g_str_has_prefix(name, "silent."))
        evdns_server_request_drop(request);
    else
        evdns_server_request_respond(request, missing ? DNS_ERR_NOTEXIST : DNS_ERR_NONE);
}

static union endpoint endpoint_parse(const char *text, int port)
{
    struct in6_addr address;

    MUST(address_from_text(text, &address));
    return endpoint_of(&address, port);
}

int lab_socket(struct lab *lab, enum side side, const char *address, int type)
{
    int fd;

    side_enter(side);
    fd = socket(strchr(address, ':') ? AF_INET6 : AF_INET, type | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    side_enter(SIDE_NODE);
    MUST(fd >= 0);
    g_array_append_val(lab->fds, fd);
    return fd;
}

struct lab *lab_new(void)
{
    union endpoint server = endpoint_parse("10.0.0.5", 53);
    struct error err = { 0 };
    struct lab *lab;

    if (nets[SIDE_NODE] < 0 && !networks_make()) {
        printf("skipped because this host forbids user namespaces\n");
        CU_ASSERT_FALSE(required);
        return NULL;
    }
    lab = g_new(struct lab, 1);
    *lab = (struct lab){ { loop_new(), unit_directory() },
                         .box.uid = "0123456789abcdef",
                         .asked = g_string_new(NULL),
                         .fds = g_array_new(false, false, sizeof(int)) };
    MUST(file_make_directory("boxes/0123456789abcdef", &err));
    lab_restart_box(lab);
    lab_restart_agent(lab);
    side_enter(SIDE_FAR);
    lab->server_fd = socket(AF_INET, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    MUST(bind(lab->server_fd, &server.any, sizeof server) == 0);
    side_enter(SIDE_NODE);
    lab->server = evdns_add_server_port_with_base(loop_events(lab->site.loop), lab->server_fd, 0,
                                                  zone_serve, lab);
    return lab;
}

void lab_free(struct lab *lab)
{
    if (!lab)
        return;
    egress_free(lab->egress);
    evdns_close_server_port(lab->server);
    loop_free(lab->site.loop);
    box_end(&lab->box);
    for (guint i = 0; i < lab->fds->len; i++)
        fd_close(&g_array_index(lab->fds, int, i));
    g_array_unref(lab->fds);
    g_string_free(lab->asked, true);
    g_free(lab);
}

struct future *lab_policy_start(struct lab *lab, const char *network)
{
    g_autofree char *text = g_strdelimit(g_strdup_printf("{'network': %s}", network), "'", '"');
    struct error err = { 0 };
    g_autoptr(json_object) json = json_parse(text, -1, &err);
    struct sandbox_settings *settings = json ? settings_read(json, &err) : NULL;
    struct future *future;

    if (!settings)
        g_error("%s", err.text);
    future = egress_set(lab->egress, &lab->box, settings->network);
    spec_object_free(settings);
    return future;
}

void lab_policy(struct lab *lab, const char *network)
{
    AUTO(future) future = lab_policy_start(lab, network);
    struct error err = { 0 };

    future_wait(future, &err);
    ASSERT_TEXT(err.text, "");
}

static void heard(evutil_socket_t fd, short what, void *arg)
{
    *(short *)arg = what;
}

bool lab_wait(struct lab *lab, int fd, short events, int64_t timeout_ms)
{
    short what = 0;

    event_base_once(loop_events(lab->site.loop), fd, events & POLLOUT ? EV_WRITE : EV_READ, heard,
                    &what, &(struct timeval){ timeout_ms / 1000, timeout_ms % 1000 * 1000 });
    while (!what)
        loop_turn(lab->site.loop);
    return what != EV_TIMEOUT;
}

int lab_listen(struct lab *lab, enum side side, int port)
{
    union endpoint endpoint = endpoint_parse("::", port);
    int fd = lab_socket(lab, side, "::", SOCK_STREAM);

    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){ true }, sizeof(int));
    MUST(bind(fd, &endpoint.any, sizeof endpoint) == 0 && listen(fd, SOMAXCONN) == 0);
    return fd;
}

int lab_dial(struct lab *lab, const char *address, int port)
{
    union endpoint endpoint = endpoint_parse(address, port);
    int fd = lab_socket(lab, SIDE_BOX, address, SOCK_STREAM);
    struct pollfd done = { fd, POLLOUT };

    if (connect(fd, &endpoint.any, sizeof endpoint) != 0 && errno != EINPROGRESS)
        return -1;
    return poll(&done, 1, WAIT_MS) == 1 && done.revents == POLLOUT ? fd : -1;
}

int lab_accept(struct lab *lab, int listener)
{
    int fd;

    lab_wait(lab, listener, POLLIN, WAIT_MS);
    fd = accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    CU_ASSERT_FATAL(fd >= 0);
    g_array_append_val(lab->fds, fd);
    return fd;
}

void lab_close(struct lab *lab, int fd)
{
    for (guint i = 0; i < lab->fds->len; i++)
        if (g_array_index(lab->fds, int, i) == fd)
            fd_close(&g_array_index(lab->fds, int, i));
}

const char *lab_read(struct lab *lab, int fd)
{
    static char text[4096];
    ssize_t length;

    if (fd < 0)
        return "(refused)";
    if (!lab_wait(lab, fd, POLLIN, WAIT_MS))
        return "(nothing)";
    length = read(fd, text, sizeof text - 1);
    text[MAX(length, 0)] = '\0';
    return length < 0 ? "(reset)" : length == 0 ? "(end)" : text;
}

static void resolved(int result, char type, int count, int ttl, void *addresses, void *text)
{
    if (result == DNS_ERR_NONE)
        inet_ntop(AF_INET, addresses, text, INET6_ADDRSTRLEN);
    else
        g_strlcpy(text, evdns_err_to_string(result), INET6_ADDRSTRLEN);
}

const char *lab_resolve(struct lab *lab, const char *name)
{
    static char text[INET6_ADDRSTRLEN];
    struct evdns_base *resolver = evdns_base_new(loop_events(lab->site.loop), 0);

    side_enter(SIDE_BOX);
    evdns_base_nameserver_ip_add(resolver, BOX_RESOLVER);
    side_enter(SIDE_NODE);
    *text = '\0';
    evdns_base_resolve_ipv4(resolver, name, DNS_QUERY_NO_SEARCH, resolved, text);
    while (!*text)
        loop_turn(lab->site.loop);
    evdns_base_free(resolver, false);
    return text;
}
