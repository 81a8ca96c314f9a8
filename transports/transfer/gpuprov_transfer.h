/*
 * gpuprov_transfer.h - move bytes between this process's memory and a peer's.
 *
 *   open an engine -> register memory -> open a peer's segment -> submit a batch -> wait -> notify
 *
 * 1. A call returns GPT_OK or a negative gpt_status, or else a handle or NULL. After a failure,
 *    gpt_last_error() says why.
 * 2. Any thread may make any call, but a handle is not used during or after the call that frees
 *    it. gpt_close() frees every handle of its engine.
 * 3. A timeout is in milliseconds. 0 looks once and -1 waits for ever.
 * 4. Requests have no order among themselves or with notifications. Wait, then notify.
 * 5. Once a request has completed, nothing more of it lands. The target of one that failed or was
 *    cancelled may hold any part of it.
 * 6. In every struct that the caller fills in, zero is the default.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define GPT_KEY_BYTES 32
#define GPT_NAME_BYTES_MAX 255
#define GPT_NOTIFICATION_BYTES_MAX (1 << 20)

struct gpt_engine;
struct gpt_peer;
struct gpt_region;  /* memory or a file of this process */
struct gpt_segment; /* a peer's region */
struct gpt_batch;

enum gpt_status {
    GPT_PENDING = 1,
    GPT_OK = 0,
    GPT_FAILED = -1,      /* a system call failed, or every path did */
    GPT_INVALID = -2,     /* a wrong argument or setting */
    GPT_TIMEOUT = -3,     /* the caller's timeout ran out; the work goes on */
    GPT_UNREACHABLE = -4, /* the peer is not connected */
    GPT_DENIED = -5,      /* the wrong key, or against a region's rights */
    GPT_BOUNDS = -6,      /* outside a region */
    GPT_NOT_FOUND = -7,   /* no such link, peer or segment */
    GPT_STALE = -8,       /* the peer has restarted or unregistered it: open the segment again */
    GPT_BUSY = -9,        /* the peer's queue is full: wait for a batch, then try again */
    GPT_CANCELLED = -10,
};

/* Of this thread's last call that failed. */
const char *gpt_last_error(void);
int gpt_last_status(void);

/* Engines */

struct gpt_settings {
    const char *name;       /* what peers call this engine */
    const char *listen;     /* a numeric address; NULL opens no port */
    const char *transports; /* in order of preference. NULL is "shm,tcp": rdma must be named */
    uint64_t max_bandwidth; /* bytes a second of requests and notifications, to each peer */
    uint32_t port;          /* 0 lets the kernel pick: see gpt_port() */
    uint32_t plaintext;     /* no encryption after the handshake, if the peer says so too */
    uint32_t no_worker;     /* no thread: the engine works, and serves peers, only during calls */
    uint32_t timeout_ms;    /* how long a path or a peer may be silent under work; 10,000 */
    uint32_t streams;       /* TCP connections to a peer that this end dials; 4, on loopback 1 */
    uint32_t queue_max;     /* unfinished requests to each peer; 65,536 */
};

struct gpt_engine *gpt_open(const struct gpt_settings *settings);
/* With the settings and peers in $GPUPROV_LINKS/NAME.json. */
struct gpt_engine *gpt_open_link(const char *name);
/* Makes every wait, now and later, return GPT_CANCELLED, so that threads can be joined. */
void gpt_interrupt(struct gpt_engine *engine);
/* Safe in mid-transfer. Gives notifications up to a second to leave. Accepts NULL. */
void gpt_close(struct gpt_engine *engine);
/* The port it listens on, or 0. */
int gpt_port(struct gpt_engine *engine);
/* Without a worker: does the work that is ready, waiting up to the timeout for some. */
int gpt_progress(struct gpt_engine *engine, int timeout_ms);

/* Peers */

/*
 * Both ends add each other, with the same key. With a numeric address this end dials, now and
 * whenever the connection is lost; with NULL it waits to be dialled. Both may dial. Adding a name
 * again gives the same handle, and reconnects if the address or the key has changed.
 */
struct gpt_peer *gpt_peer_add(struct gpt_engine *engine, const char *name,
                              const uint8_t key[GPT_KEY_BYTES], const char *address, int port);
struct gpt_peer *gpt_peer_find(struct gpt_engine *engine, const char *name);
/* Disconnects, forgets the key and fails the peer's requests. The handle stays valid. */
void gpt_peer_remove(struct gpt_peer *peer);
/* Takes a connected stream socket as the peer's connection. Exactly one end passes `dials`. */
int gpt_peer_adopt(struct gpt_peer *peer, int fd, int dials);
/* Until it is connected and transports are agreed. Else GPT_DENIED, or GPT_UNREACHABLE and why. */
int gpt_peer_wait(struct gpt_peer *peer, int timeout_ms);
const char *gpt_peer_name(const struct gpt_peer *peer);

struct gpt_peer_info {
    uint64_t incarnation; /* differs each time the peer's engine is opened; 0 before it is met */
    uint64_t connections; /* how many times it has connected */
    uint64_t bytes_sent;  /* by this end's completed writes and its notifications */
    uint32_t connected;
    uint32_t encrypted; /* whether the TCP connection is */
    uint32_t rails;     /* of `transport`, in service */
    char transport[20]; /* the most preferred one in service, or "" */
    char detail[1024];  /* why it is not connected, or why transports were passed over */
};

void gpt_peer_info(struct gpt_peer *peer, struct gpt_peer_info *info);

struct gpt_rail_info {
    uint64_t bytes_per_second; /* as measured, or a first guess */
    uint64_t up;
    char transport[24];
    char name[64];
    char detail[320]; /* what it runs on, as in "RoCE v2, GID 3, 10.0.0.1, MTU 4096", or why not */
};

/* Fills in one for each path to the peer, up to `capacity`, and returns how many. */
size_t gpt_peer_rails(struct gpt_peer *peer, struct gpt_rail_info *rails, size_t capacity);

/* Regions and segments */

enum gpt_flags {
    GPT_REMOTE_READ = 1,  /* peers may read it */
    GPT_REMOTE_WRITE = 2, /* peers may write it */
    GPT_GPU = 4,          /* for gpt_register(): the address is a CUDA device pointer */
};

/* Peers open a region by its name. One with a NULL name is only for this end's requests. */
struct gpt_region *gpt_register(struct gpt_engine *engine, const char *name, void *address,
                                uint64_t size, unsigned flags);
/* Zeroed memory that a peer on the same host can map, which is the fastest way there. */
struct gpt_region *gpt_allocate(struct gpt_engine *engine, const char *name, uint64_t size,
                                unsigned flags);
/* The first `size` bytes of a file. The descriptor is duplicated. */
struct gpt_region *gpt_register_file(struct gpt_engine *engine, const char *name, int fd,
                                     uint64_t size, unsigned flags);
void *gpt_region_address(const struct gpt_region *region);
/* Cancels the requests that use it, and returns once nothing touches it. Accepts NULL. */
void gpt_unregister(struct gpt_region *region);

/* Waits for the peer, but not for the name: GPT_NOT_FOUND. A segment outlives a reconnection. */
struct gpt_segment *gpt_segment_open(struct gpt_peer *peer, const char *name, int timeout_ms);
uint64_t gpt_segment_size(const struct gpt_segment *segment);
/* Cancels the requests that use it. Accepts NULL. */
void gpt_segment_close(struct gpt_segment *segment);

/* Batches */

enum gpt_op {
    GPT_WRITE, /* local to remote */
    GPT_READ,
};

enum gpt_priority {
    GPT_NORMAL,
    GPT_URGENT, /* ahead of everything that is queued */
    GPT_BULK,   /* when nothing else is */
};

struct gpt_request {
    uint32_t op;
    uint32_t priority;
    struct gpt_region *local;
    uint64_t local_offset;
    struct gpt_segment *remote;
    uint64_t remote_offset;
    uint64_t length;
    const char *transport; /* a hint: the one to try first */
};

struct gpt_batch *gpt_batch_new(struct gpt_engine *engine, size_t capacity);
/*
 * Adds requests to the batch, all or none, and starts them. A request that is out of bounds,
 * against rights or stale is added as failed, and the others go ahead. A batch whose requests
 * have all ended is emptied by gpt_batch_reset().
 */
int gpt_submit(struct gpt_batch *batch, const struct gpt_request *requests, size_t count);
/* Once all have ended, GPT_OK or the status of the first that failed. Until then GPT_TIMEOUT. */
int gpt_wait(struct gpt_batch *batch, int timeout_ms);
/* Like gpt_wait() with no time, but GPT_PENDING until all have ended. */
int gpt_poll(struct gpt_batch *batch);
/* Of one request, by its place in the batch. bytes_done may be NULL. */
int gpt_request_status(struct gpt_batch *batch, size_t index, uint64_t *bytes_done);
/* Stops what has not been sent. The rest ends as usual, so wait for the batch. */
void gpt_cancel(struct gpt_batch *batch);
/* Both cancel what is pending, and return once it no longer touches local memory. */
void gpt_batch_reset(struct gpt_batch *batch);
void gpt_batch_free(struct gpt_batch *batch);

/* Notifications */

/*
 * Sends a payload, which is copied. Notifications arrive in order, and none is lost unless a
 * GPT_DISCONNECTED event follows. It waits only while the peer has 8 MiB of them unreceived, or
 * for max_bandwidth. GPT_UNREACHABLE at once if the peer is not connected.
 */
int gpt_notify(struct gpt_peer *peer, const void *data, size_t size, int timeout_ms);

enum gpt_event_kind {
    GPT_NOTIFICATION,
    GPT_CONNECTED,
    GPT_DISCONNECTED, /* the data is a text that says why */
};

struct gpt_event {
    struct gpt_peer *peer;
    uint64_t incarnation; /* the peer's: if it has changed, the peer has restarted */
    void *data;           /* aligned for any type, and followed by a zero byte */
    size_t size;
    uint32_t kind;
};

/* The next event of one peer, or with NULL of any. NULL with GPT_TIMEOUT if there is none. */
struct gpt_event *gpt_receive(struct gpt_engine *engine, struct gpt_peer *peer, int timeout_ms);
/* May be called after gpt_close(). Accepts NULL. */
void gpt_event_free(struct gpt_event *event);

/* Metrics */

#define GPT_LATENCY_BUCKETS 24

/* Of the requests that this end made, since the engine was opened. */
struct gpt_metrics {
    char transport[24];
    uint64_t bytes;
    uint64_t staged_bytes; /* of those, the ones that went through a host buffer */
    uint64_t requests;     /* that completed with their last bytes on this transport */
    uint64_t failures;     /* slices that failed, were refused or ran out of time */
    uint64_t failovers;    /* slices that were moved to another path after failing here */
    uint64_t latency_sum_us;
    uint64_t latency[GPT_LATENCY_BUCKETS]; /* [i] counts requests of under 2^i microseconds */
};

/* Fills in one for each transport of the settings, up to `capacity`, and returns how many. */
size_t gpt_metrics(struct gpt_engine *engine, struct gpt_metrics *metrics, size_t capacity);

#ifdef __cplusplus
}
#endif
