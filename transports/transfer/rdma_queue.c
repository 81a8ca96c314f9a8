/*
 * rdma_queue.c - post one-sided reads and writes, and collect their completions.
 *
 * 1. Work is numbered as it is posted and completes in that order, so one completion ends every
 *    slice before it, and few need to ask for one.
 * 2. A failure completes nothing. The slices before it are sent again elsewhere, which is harmless.
 */
#include "transports/transfer/rdma_queue.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#define DEPTH_MAX 512
#define CHAIN_MAX 64
#define SIGNAL_EVERY_SLICES 32
#define SIGNAL_EVERY_BYTES (256 << 10)

/* 4.096 us * 2^18 is about a second. With 7 retries, software RDMA never gives up. */
#define ACK_TIMEOUT 18
#define RETRIES 6
#define HOPS_MAX 64
#define SEQUENCE_MASK 0xffffff

#define PROBE_BYTES 8192

/* The probe goes from `sent` to the other end's `sent`, and from there back to `echoed`. */
struct probe {
    guint32 sent[PROBE_BYTES / sizeof(guint32)];
    guint32 echoed[PROBE_BYTES / sizeof(guint32)];
};

static const struct check {
    const char *name;
    enum ibv_wr_opcode opcode;
    uint32_t length;
    size_t offset;
} checks[] = {
    { "a small write (check the cable, the route, and UDP port 4791 on RoCE)", IBV_WR_RDMA_WRITE,
      8 },
    { "a write of full packets (check the MTU of the switches)", IBV_WR_RDMA_WRITE, PROBE_BYTES },
    { "a read (check the MTU of the way back)", IBV_WR_RDMA_READ, PROBE_BYTES,
      offsetof(struct probe, echoed) },
};

struct rdma_queue {
    struct ibv_comp_channel *wakeups;
    struct ibv_cq *completions;
    struct ibv_qp *pair;
    struct probe *probe;
    struct ibv_mr *probe_region;
    struct rdma_endpoint local, remote;
    struct rdma_route route;
    GThread *connector;
    int connect_fd;
    struct error connect_error;
    unsigned port, device, remote_device, depth;
    unsigned checks_left;
    bool armed;
    uint64_t posted, ended;
    struct slice *pending[DEPTH_MAX]; /* by number */
};

/* Most verbs return the error's number and leave errno alone. */
static bool succeeded(int code, const char *what, struct error *err)
{
    errno = code;
    return code == 0 || error_errno(err, "cannot %s", what);
}

static bool make_completions(struct rdma_queue *queue, struct ibv_context *context,
                             struct error *err)
{
    queue->wakeups = ibv_create_comp_channel(context);
    if (!queue->wakeups || fcntl(queue->wakeups->fd, F_SETFL, O_NONBLOCK) != 0)
        return error_errno(err, "cannot make a completion channel");
    queue->completions = ibv_create_cq(context, (int)queue->depth, NULL, queue->wakeups, 0);
    return queue->completions || error_errno(err, "cannot make a completion queue");
}

static bool make_pair(struct rdma_queue *queue, struct ibv_pd *domain, struct error *err)
{
    struct ibv_qp_init_attr shape = {
        .qp_type = IBV_QPT_RC,
        .send_cq = queue->completions,
        .recv_cq = queue->completions,
        .cap = { .max_send_wr = queue->depth,
                 .max_recv_wr = 1,
                 .max_send_sge = 1,
                 .max_recv_sge = 1 },
    };
    struct ibv_qp_attr start = {
        .qp_state = IBV_QPS_INIT,
        .port_num = queue->port,
        .qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE,
    };
    int fields = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;

    queue->pair = ibv_create_qp(domain, &shape);
    if (!queue->pair)
        return error_errno(err, "cannot make a reliable connection");
    return succeeded(ibv_modify_qp(queue->pair, &start, fields), "start a queue pair", err);
}

static bool make_probe(struct rdma_queue *queue, struct ibv_pd *domain, struct error *err)
{
    queue->probe = g_new0(struct probe, 1);
    queue->probe_region =
        ibv_reg_mr(domain, queue->probe, sizeof *queue->probe,
                   IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE);
    return queue->probe_region || error_errno(err, "cannot register the probe");
}

struct rdma_queue *rdma_queue_new(const struct rdma_host *host, const struct rdma_port *port,
                                  struct rdma_endpoint *endpoint, struct error *err)
{
    const struct rdma_device *device = &host->devices[port->device];
    AUTO(rdma_queue) queue = g_new0(struct rdma_queue, 1);

    queue->port = port->number;
    queue->device = port->device;
    queue->depth = MIN(DEPTH_MAX, MIN(device->limits.max_qp_wr, device->limits.max_cqe));
    queue->connect_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (queue->connect_fd < 0) {
        error_errno(err, "cannot make an eventfd");
        return NULL;
    }
    if (!rdma_may_lock(RDMA_QUEUE_LOCKED_BYTES, err) ||
        !make_completions(queue, device->context, err) || !make_pair(queue, device->domain, err) ||
        !make_probe(queue, device->domain, err))
        return NULL;
    /* Devices reuse numbers. A random start keeps an old pair's late packets out of sequence. */
    *endpoint = queue->local = (struct rdma_endpoint){
        .probe_address = (uintptr_t)queue->probe,
        .probe_key = queue->probe_region->rkey,
        .number = queue->pair->qp_num,
        .first_sequence = g_random_int() & SEQUENCE_MASK,
    };
    return g_steal_pointer(&queue);
}

static struct ibv_ah_attr path_of(const struct rdma_queue *queue, const struct rdma_route *route)
{
    struct ibv_ah_attr path = {
        .port_num = queue->port,
        .dlid = route->remote_lid,
        .grh = { .sgid_index = route->local.index, .hop_limit = HOPS_MAX },
    };
    struct ibv_port_attr port = { 0 };

    /* InfiniBand goes by LID alone, except on some virtual functions. */
    ibv_query_port(queue->pair->context, queue->port, &port);
    path.is_global = route->local.type != IBV_GID_TYPE_IB || port.flags & IBV_QPF_GRH_REQUIRED;
    memcpy(path.grh.dgid.raw, route->remote.bytes, sizeof path.grh.dgid.raw);
    return path;
}

static bool connect_pair(struct rdma_queue *queue, struct error *err)
{
    const struct rdma_route *route = &queue->route;
    struct ibv_qp_attr receive = {
        .qp_state = IBV_QPS_RTR,
        .ah_attr = path_of(queue, route),
        .path_mtu = route->mtu,
        .dest_qp_num = queue->remote.number,
        .rq_psn = queue->remote.first_sequence,
        .max_dest_rd_atomic = route->reads_max,
    };
    struct ibv_qp_attr send = {
        .qp_state = IBV_QPS_RTS,
        .sq_psn = queue->local.first_sequence,
        .timeout = ACK_TIMEOUT,
        .retry_cnt = RETRIES,
        .max_rd_atomic = route->reads_max,
    };
    int receive_fields = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                         IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    int send_fields = IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
                      IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;

    return succeeded(ibv_modify_qp(queue->pair, &receive, receive_fields),
                     "resolve the other end's address (check the cable and the route)", err) &&
           succeeded(ibv_modify_qp(queue->pair, &send, send_fields), "start sending", err);
}

static void *run_connector(void *data)
{
    struct rdma_queue *queue = data;

    connect_pair(queue, &queue->connect_error);
    eventfd_write(queue->connect_fd, 1);
    return NULL;
}

bool rdma_queue_connect(struct rdma_queue *queue, const struct rdma_route *route,
                        const struct rdma_endpoint *remote, unsigned remote_device,
                        struct error *err)
{
    queue->route = *route;
    queue->remote = *remote;
    queue->remote_device = remote_device;
    queue->connector = g_thread_try_new("gpt-rdma", run_connector, queue, NULL);
    return queue->connector || error_set(err, ERR_FAILED, "cannot start a thread");
}

int rdma_queue_connect_fd(const struct rdma_queue *queue)
{
    return queue->connect_fd;
}

bool rdma_queue_connect_ended(struct rdma_queue *queue, struct error *err)
{
    eventfd_t count;

    if (eventfd_read(queue->connect_fd, &count) != 0)
        return false;
    g_thread_join(g_steal_pointer(&queue->connector));
    *err = queue->connect_error;
    return true;
}

void rdma_queue_fence(struct rdma_queue *queue)
{
    struct ibv_qp_attr reset = { .qp_state = IBV_QPS_RESET };

    /* Neither end starts anything until it has heard that the other is connected. */
    if (queue->connector)
        return;
    /* A pair that will not stop is destroyed now, however long that takes. */
    if (ibv_modify_qp(queue->pair, &reset, IBV_QP_STATE) != 0)
        ibv_destroy_qp(g_steal_pointer(&queue->pair));
}

void rdma_queue_free(struct rdma_queue *queue)
{
    if (!queue)
        return;
    g_clear_pointer(&queue->connector, g_thread_join);
    if (queue->connect_fd >= 0)
        close(queue->connect_fd);
    g_clear_pointer(&queue->pair, ibv_destroy_qp);
    g_clear_pointer(&queue->completions, ibv_destroy_cq);
    g_clear_pointer(&queue->wakeups, ibv_destroy_comp_channel);
    g_clear_pointer(&queue->probe_region, ibv_dereg_mr);
    g_free(queue->probe);
    g_free(queue);
}

unsigned rdma_queue_depth(const struct rdma_queue *queue)
{
    return queue->depth;
}

/* Work that is posted with one call, and so with one ring of the device's doorbell. */
struct chain {
    struct ibv_send_wr work[CHAIN_MAX];
    struct ibv_sge local[CHAIN_MAX];
    unsigned count;
    uint64_t unsignalled_bytes;
};

static struct ibv_send_wr *chain_add(struct chain *chain, enum ibv_wr_opcode opcode,
                                     struct ibv_sge local, uint64_t address, uint32_t key)
{
    struct ibv_send_wr *work = &chain->work[chain->count];

    chain->local[chain->count] = local;
    *work = (struct ibv_send_wr){
        .next = work + 1,
        .sg_list = &chain->local[chain->count++],
        .num_sge = 1,
        .opcode = opcode,
        .wr.rdma = { address, key },
    };
    return work;
}

static bool chain_post(struct chain *chain, struct rdma_queue *queue, struct error *err)
{
    struct ibv_send_wr *last, *refused;

    if (chain->count == 0)
        return true;
    last = &chain->work[chain->count - 1];
    last->next = NULL;
    last->send_flags = IBV_SEND_SIGNALED;
    chain->count = 0;
    chain->unsignalled_bytes = 0;
    return succeeded(ibv_post_send(queue->pair, chain->work, &refused), "post work", err);
}

bool rdma_queue_probe(struct rdma_queue *queue, struct error *err)
{
    struct chain chain = { 0 };

    for (size_t i = 0; i < G_N_ELEMENTS(queue->probe->sent); i++)
        queue->probe->sent[i] = queue->local.first_sequence + i;
    for (const struct check *check = checks; check < checks + G_N_ELEMENTS(checks); check++) {
        struct ibv_sge local = { queue->local.probe_address + check->offset, check->length,
                                 queue->probe_region->lkey };
        struct ibv_send_wr *work = chain_add(&chain, check->opcode, local,
                                             queue->remote.probe_address, queue->remote.probe_key);

        work->send_flags = IBV_SEND_SIGNALED;
    }
    queue->checks_left = G_N_ELEMENTS(checks);
    return chain_post(&chain, queue, err);
}

const char *rdma_queue_checking(const struct rdma_queue *queue)
{
    return queue->checks_left ? checks[G_N_ELEMENTS(checks) - queue->checks_left].name : NULL;
}

static void refuse(struct slice *slice, int refusal)
{
    slice->status = SLICE_REFUSED;
    slice->refusal = refusal;
}

static void chain_add_slice(struct chain *chain, struct rdma_queue *queue, struct slice *slice)
{
    const struct rdma_memory *memory = slice->local_handle;
    const struct rdma_keys *keys = slice->remote_handle;
    uint64_t address = (uintptr_t)slice->local;
    struct ibv_sge local = { address, slice->length,
                             rdma_key(memory->keys, queue->device,
                                      address - memory->keys->address) };
    struct ibv_send_wr *work =
        chain_add(chain, slice->op == GPT_READ ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE, local,
                  keys->address + slice->remote_offset,
                  rdma_key(keys, queue->remote_device, slice->remote_offset));

    work->wr_id = queue->posted++;
    queue->pending[work->wr_id % DEPTH_MAX] = slice;
    chain->unsignalled_bytes += slice->length;
    if (chain->unsignalled_bytes >= SIGNAL_EVERY_BYTES || chain->count % SIGNAL_EVERY_SLICES == 0) {
        work->send_flags = IBV_SEND_SIGNALED;
        chain->unsignalled_bytes = 0;
    }
}

bool rdma_queue_post(struct rdma_queue *queue, struct slice *const *slices, size_t count,
                     struct error *err)
{
    struct chain chain; /* too large to clear for every call */

    chain.count = 0;
    chain.unsignalled_bytes = 0;
    for (size_t i = 0; i < count; i++) {
        const struct rdma_memory *memory = slices[i]->local_handle;
        const struct rdma_keys *keys = slices[i]->remote_handle;

        if (queue->remote_device >= keys->devices)
            return error_set(err, ERR_INVALID, "the segment has no key for the peer's device");
        if (slices[i]->op == GPT_READ && !memory->writable)
            refuse(slices[i], GPT_DENIED);
        else
            chain_add_slice(&chain, queue, slices[i]);
        if (chain.count == CHAIN_MAX && !chain_post(&chain, queue, err))
            return false;
    }
    return chain_post(&chain, queue, err);
}

static bool end_check(struct rdma_queue *queue, const struct ibv_wc *completion, struct error *err)
{
    if (completion->status != IBV_WC_SUCCESS)
        return error_set(err, ERR_UNREACHABLE, "the probe failed at %s: %s",
                         rdma_queue_checking(queue), ibv_wc_status_str(completion->status));
    if (--queue->checks_left == 0 &&
        memcmp(queue->probe->sent, queue->probe->echoed, PROBE_BYTES) != 0)
        return error_set(err, ERR_FAILED, "the probe read back other bytes than it wrote");
    return true;
}

static bool end_slices(struct rdma_queue *queue, const struct ibv_wc *completion, struct error *err)
{
    /* Bounds and rights were checked before posting, so the peer has unregistered the region. */
    if (completion->status == IBV_WC_REM_ACCESS_ERR)
        refuse(queue->pending[completion->wr_id % DEPTH_MAX], GPT_STALE);
    if (completion->status != IBV_WC_SUCCESS)
        return error_set(err, ERR_TRANSIENT, "%s", ibv_wc_status_str(completion->status));
    while (queue->ended <= completion->wr_id)
        queue->pending[queue->ended++ % DEPTH_MAX]->status = SLICE_COMPLETED;
    return true;
}

bool rdma_queue_poll(struct rdma_queue *queue, struct error *err)
{
    struct ibv_wc completions[CHAIN_MAX];
    int count;

    do {
        count = ibv_poll_cq(queue->completions, CHAIN_MAX, completions);
        for (int i = 0; i < count; i++) {
            if (!(queue->checks_left ? end_check : end_slices)(queue, &completions[i], err))
                return false;
        }
    } while (count == CHAIN_MAX);
    return count >= 0 || error_set(err, ERR_FAILED, "cannot poll the completion queue");
}

int rdma_queue_fd(const struct rdma_queue *queue)
{
    return queue->wakeups->fd;
}

bool rdma_queue_arm(struct rdma_queue *queue)
{
    if (!queue->armed)
        queue->armed = ibv_req_notify_cq(queue->completions, 0) == 0;
    return queue->armed;
}

void rdma_queue_drain(struct rdma_queue *queue)
{
    struct ibv_cq *completions;
    void *unused;

    if (ibv_get_cq_event(queue->wakeups, &completions, &unused) != 0)
        return;
    ibv_ack_cq_events(completions, 1);
    queue->armed = false;
}
