/*
 * lab.h - a node, a box and a far network, in namespaces that have no route out.
 *
 * The test's process is the node, with no capability. It holds the sockets of all three.
 *
 *   node: 93.184.216.1, 10.0.0.1, 2606:2800::1
 *   far:  93.184.216.10, 10.0.0.5, 100.64.0.5, 2606:2800::10, fd00::5, and a name server
 */
#pragma once

#include "providers/runtimes/egress.h"

enum side {
    SIDE_NODE,
    SIDE_FAR,
    SIDE_BOX
};

struct lab {
    struct site site;
    struct egress *egress;
    struct box box;
    GString *asked; /* the names that the far name server heard */
    struct evdns_server_port *server;
    int server_fd;
    GArray *fds; /* closed with the lab */
};

/* NULL, having said so, where the host forbids user namespaces. */
struct lab *lab_new(void);
void lab_free(struct lab *lab);
DEFINE_AUTO(lab)
/* The same box in a new namespace. */
void lab_restart_box(struct lab *lab);
void lab_restart_agent(struct lab *lab);

/* The JSON of a `network` setting. The first returns a future, which the second waits for. */
struct future *lab_policy_start(struct lab *lab, const char *network);
void lab_policy(struct lab *lab, const char *network);

/* Turns the loop until poll() would report that, or the time is up. */
bool lab_wait(struct lab *lab, int fd, short events, int64_t timeout_ms);
int lab_socket(struct lab *lab, enum side side, const char *address, int type);
/* On every address of the side. */
int lab_listen(struct lab *lab, enum side side, int port);
/* From the box. -1 if the kernel refuses. */
int lab_dial(struct lab *lab, const char *address, int port);
int lab_accept(struct lab *lab, int listener);
void lab_close(struct lab *lab, int fd);
/* What comes next, or "(end)", "(reset)" or "(nothing)". It lasts until the next call. */
const char *lab_read(struct lab *lab, int fd);
/* What the box is told: an address, or evdns's words. It lasts until the next call. */
const char *lab_resolve(struct lab *lab, const char *name);
