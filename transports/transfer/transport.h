/*
 * transport.h - what the runtime asks of a way to move bytes, and what it offers in return.
 *
 * A transport has one channel to each connected peer, and a channel has rails: paths that fail
 * independently. The runtime cuts requests into slices, picks their rails, and owns every retry
 * and deadline. It allocates the structs below; a transport keeps its own things in `state`.
 *
 *   rail:  DOWN --rail_up()--> UP --a slice fails, rail_down() or silence--> reset() at both ends
 *           ^                                                                       |
 *           +---------- revive(), with back-off, while there is work <--------------+
 *
 * 1. Every call, either way, is made with the engine's lock held, and none waits for the peer.
 * 2. The runtime's functions here only take note. None calls back into the transport.
 * 3. Both ends give a channel's rails the same numbers.
 * 4. A failed rail's slices are tried elsewhere only after reset() has returned at both ends.
 *    That is the fence which keeps a late write from landing.
 * 5. Bounds and rights are checked before submit(). A transport makes the owner of the memory
 *    check them too, and refuses once the buffer has been removed.
 */
#pragma once

#include <sys/socket.h>

#include "base/error.h"
#include "transports/transfer/gpuprov_transfer.h"

#define TRANSPORTS_MAX 6
#define RAILS_MAX 16
#define TWIN_MESSAGE_BYTES_MAX 65536

enum memory_kind {
    MEMORY_HOST = 1,
    MEMORY_GPU = 2,
    MEMORY_FILE = 4,
};

/* A region, as transports see it. Of a peer's, `address` and `fd` are not known. */
struct buffer {
    uint32_t id; /* never used twice by one engine */
    enum memory_kind kind;
    unsigned rights; /* GPT_REMOTE_READ and GPT_REMOTE_WRITE; none for a local-only buffer */
    uint64_t size;
    char *address;
    int fd;                          /* of a file, or of memory from gpt_allocate(); else -1 */
    const struct device_ops *device; /* of GPU memory, with the handle from its claim() */
    void *device_handle;
};

enum slice_status {
    SLICE_PENDING,
    SLICE_COMPLETED, /* the bytes are in place at their destination */
    SLICE_FAILED,    /* the rail is at fault: see slice_fail() */
    SLICE_REFUSED,   /* no other path would do better: `refusal` is the gpt_status */
};

/* Part of a request. It is the transport's from submit() until its status is set or reset(). */
struct slice {
    struct slice *next; /* the next one submitted to the rail; read-only */
    enum slice_status status;
    int refusal;
    enum gpt_op op;
    uint32_t length; /* never 0 */
    char *local;     /* an address inside local_buffer */
    struct buffer *local_buffer;
    void *local_handle; /* from add_buffer() */
    const struct buffer *remote_buffer;
    void *remote_handle; /* from attach() */
    uint64_t remote_offset;
};

struct rail {
    /* The transport may set these before rail_up(). They start with the values shown. */
    char name[64];             /* for messages, as in "mlx5_0"; its number */
    char about[96];            /* what it runs on; empty */
    uint32_t depth;            /* the most slices that it is given at once; 1024 */
    uint32_t slice_bytes_max;  /* 1 MiB */
    uint64_t window_bytes;     /* no more is submitted while so much is pending; 8 MiB */
    uint64_t bytes_per_second; /* a first guess, which the runtime then measures; 1e9 */
    /* A transport that can see part of a slice move changes this, which puts off the deadline. */
    uint64_t activity;
    /* Read-only: submitted and not yet collected, oldest first. They are collected in order. */
    struct slice *oldest;
};

struct transport {
    const struct transport_ops *ops;
    struct gpt_engine *engine;
    const struct gpt_settings *settings; /* with the defaults filled in */
    /* Its capabilities, as masks of memory_kind, which install() sets. The runtime stages local
     * memory through host buffers when it is of another kind, or add_buffer() declined it. */
    unsigned local_kinds, remote_kinds;
    void *state;
};

struct channel {
    struct transport *transport;
    struct gpt_peer *peer;
    bool leads; /* true at exactly one end */
    /* Of the control connection. AF_UNIX or AF_UNSPEC when it is relayed. */
    struct sockaddr_storage local_address, peer_address;
    struct rail rails[RAILS_MAX];
    void *state;
};

/* Those marked optional may be NULL. */
struct transport_ops {
    const char *name;
    void *context; /* for a transport of which there can be several */

    /* A failure leaves the other transports in service, and its text is shown as the reason. */
    bool (*install)(struct transport *transport, struct error *err);
    /* Optional. After every channel, buffer and attachment has gone. */
    void (*uninstall)(struct transport *transport);

    /* Optional. Called for buffers of the kinds in either mask. What it appends to `tag` (at most
     * TWIN_MESSAGE_BYTES_MAX) goes to the peers that open the segment. Declining is no error. */
    bool (*add_buffer)(struct transport *transport, struct buffer *buffer, void **handle,
                       GByteArray *tag, struct error *err);
    /* Optional. No slice uses it. On return no peer can reach the memory any more. */
    void (*remove_buffer)(struct transport *transport, struct buffer *buffer, void *handle);

    /* Optional. Makes a handle for a peer's buffer from its tag, which is not to be trusted to be
     * well formed, or says why it cannot be reached. Called once a rail is up. The handle may
     * outlive the channel, and is then used with the next one to the same incarnation. */
    bool (*attach)(struct channel *channel, const struct buffer *remote, const void *tag,
                   size_t tag_size, void **handle, struct error *err);
    void (*detach)(struct transport *transport, void *handle);

    /* A peer that has this transport too has connected; called at both ends. Now or after some
     * messages, it calls rail_up() for each rail that works and then channel_settle(). */
    void (*connect)(struct channel *channel);
    /* Optional. The control connection has gone. Like reset() on every rail; frees `state`. */
    void (*disconnect)(struct channel *channel);
    /* Optional. What the twin gave channel_send(), in order. The data may be unaligned. False
     * means that it is malformed, which ends the connection. */
    bool (*message)(struct channel *channel, const void *data, size_t size);

    /* Optional. How many times longer than it measures a rail should be taken to need for a local
     * buffer, because the two are far apart. 1 if they are not. */
    unsigned (*distance)(struct channel *channel, unsigned rail, const void *local_handle);
    /* Starts slices on a rail that is up. Each is left pending or given its status here. */
    void (*submit)(struct channel *channel, unsigned rail, struct slice *const *slices,
                   size_t count);
    /* Optional. Sets the status of slices that have ended; a watch or a message may do so too.
     * Called again and again while the rail has slices and the engine is awake. */
    void (*poll)(struct channel *channel, unsigned rail);
    /* Optional. The engine is about to sleep with slices on this rail: makes sure that a watched
     * descriptor will wake it, or returns false to be polled again. A last poll() follows. */
    bool (*arm)(struct channel *channel, unsigned rail);

    /* Tears down this end of any rail, even one never built. On return its slices are forgotten,
     * and nothing that either end started on it touches this end's memory. */
    void (*reset)(struct channel *channel, unsigned rail);
    /* At the leading end, for a rail that was reset or reported down: builds it afresh, even if an
     * earlier try is half done. Each end calls rail_up() once it has seen the rail work. */
    void (*revive)(struct channel *channel, unsigned rail);
};

void rail_up(struct channel *channel, unsigned rail);
/* For a failure that no slice shows. For a rail that is not up, it says why and asks for probes. */
void rail_down(struct channel *channel, unsigned rail, const char *why);
/* Fails the slice and so its rail, whose other slices the transport need not bother with. */
void slice_fail(struct channel *channel, unsigned rail, struct slice *slice, const char *why);
/* The set-up is over. `why` says why no rail is up, or is NULL. */
void channel_settle(struct channel *channel, const char *why);
/* To the twin on the peer, over the authenticated connection. The data is copied. */
void channel_send(struct channel *channel, const void *data, size_t size);

/* Calls `ready` while the descriptor has any of the epoll events, and now and then when it has
 * none, so it must not block. Calling again changes the watch. Unwatch before closing. */
void engine_watch(struct gpt_engine *engine, int fd, uint32_t events,
                  void (*ready)(void *data, uint32_t events), void *data);
void engine_unwatch(struct gpt_engine *engine, int fd);

/* For serving a peer: the buffer if the request may go ahead, else NULL with a gpt_status. */
struct buffer *buffer_check(struct gpt_engine *engine, uint32_t id, enum gpt_op op, uint64_t offset,
                            uint64_t length, int *refusal);

/* GPU memory, as far as staging needs it. Calls come from any thread, one at a time. */
struct device_ops {
    /* Before a region is registered: loads the driver if need be, and checks that the range is
     * device memory. The handle is passed to the other calls. */
    bool (*claim)(void *address, uint64_t size, void **handle, struct error *err);
    void (*release)(void *handle);
    /* Both return once the bytes are in place. */
    bool (*to_host)(void *handle, void *host, const void *device, size_t size, struct error *err);
    bool (*from_host)(void *handle, void *device, const void *host, size_t size, struct error *err);
    /* Optional. Makes the staging buffers quicker to copy, for as long as the handle lasts. */
    void (*pin)(void *handle, void *host, size_t size);
    void (*unpin)(void *handle, void *host);
    /* For RDMA: a dma-buf that holds the range at `offset`, which the caller closes, or -1. */
    int (*share)(void *handle, void *device, size_t size, uint64_t *offset);
    /* For RDMA: the GPU's folder in sysfs, which the caller frees, or NULL. */
    char *(*sysfs_folder)(void *handle);
};

/* What an engine is made of. gpt_open() passes the shipped parts, from registry.c. */
struct engine_parts {
    const struct transport_ops *transports[TRANSPORTS_MAX + 1]; /* ends in NULL */
    const struct device_ops *device;                            /* NULL refuses GPU memory */
};

struct gpt_engine *engine_open(const struct gpt_settings *settings,
                               const struct engine_parts *parts);

extern const struct transport_ops tcp_transport, shm_transport;
