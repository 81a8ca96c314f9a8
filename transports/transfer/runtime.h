/*
 * runtime.h - the engine from the inside.
 *
 *   engine.c    opening and closing            progress.c  the lock, the loop and waiting
 *   peer.c      peers, as callers see them     contact.c   dialling, accepting and greeting
 *   route.c     channels, rails and fences     schedule.c  placing slices on rails
 *   region.c    local memory and files         segment.c   peers' regions
 *   batch.c     requests                       stage.c     host buffers for staging
 *   notify.c    notifications and events       collect.c   taking slices off them
 *
 * 1. One lock guards everything. Every function here is called with it held.
 * 2. Callbacks only take note. Consequences follow in engine_advance(), so nothing is freed under
 *    a caller's feet.
 * 3. There are no timers. Each engine_advance() works out afresh when the next one is due.
 */
#pragma once

#include <pthread.h>

#include "base/json.h"
#include "transports/transfer/cable.h"

#define NEVER INT64_MAX
#define PRIORITY_COUNT 3
#define BURST_SLICES_MAX 1024
#define WHY_BYTES 320
/* A peer that has only just opened its engine may not have added this one yet. */
#define DENIALS_MAX 5

/* A thread's way to sleep until another needs it. */
struct sleeper {
    int fd;
    bool asleep;
    bool on_duty; /* it is watching the descriptors, and will wake at `until_us` */
    int64_t until_us;
};

struct progress {
    pthread_mutex_t turnstile, lock, news_lock;
    pthread_cond_t news_cond;
    int epoll_fd;
    GArray *watches; /* by descriptor */
    pthread_t thread;
    bool has_thread, stopping, interrupted;
    struct sleeper worker, driver;
    unsigned callers; /* threads in a wait; one drives and the others follow */
    bool driven;
    int64_t lease_us;  /* until then the worker expects a caller back */
    int64_t looked_us; /* when the descriptors were last looked at */
    int64_t active_us; /* when something last happened */
};

/* A transport that the settings name. */
struct slot {
    struct transport transport;
    char *absence;             /* why it is not installed, or NULL */
    char last_miss[WHY_BYTES]; /* why it last declined memory of a kind that it moves */
    struct gpt_metrics metrics;
};

struct gpt_engine {
    struct gpt_settings settings;
    const struct device_ops *device;
    uint64_t incarnation;
    int64_t timeout_us;

    struct progress progress;
    int64_t now_us, due_us;
    bool news;       /* something has happened that a caller may be waiting for */
    bool holds_back; /* answers stay queued for now: see gpt_progress() */
    bool in_flight;  /* some rail has slices */
    bool polling;    /* and its transport must be armed before sleeping */

    struct slot slots[TRANSPORTS_MAX]; /* in order of preference */
    unsigned slot_count;

    struct tls_context *tls;
    int listen_fd;
    int64_t listen_at_us; /* when to accept again, after running out of descriptors */
    uint64_t hellos;
    GPtrArray *cables, *peers;
    struct cable *hot_cable; /* the last that had something to read */
    unsigned next_peer;      /* to be asked for an event */

    GHashTable *regions, *region_names; /* by id, which owns them; by name */
    struct gpt_region *last_checked;
    uint32_t last_region_id;
    GHashTable *segments, *batches;
    GHashTable *inquiries;
    uint32_t last_inquiry_id;
    struct piece *spare_pieces;
};

/* Part of a task: queued, or on a rail as a slice. */
struct piece {
    struct slice slice; /* whose `next` also links the queues */
    struct task *task;
    uint64_t offset, length; /* within the task */
    unsigned switches;
    struct stage_chunk *chunk; /* while it is staged */
};

struct piece_queue {
    struct piece *first, *last;
};

enum path_state {
    PATH_DOWN,
    PATH_UP,
    PATH_BROKEN,  /* to be reset */
    PATH_FENCING, /* reset here, and waiting to hear that the peer's end is */
};

/* The runtime's side of a rail. */
struct path {
    enum path_state state;
    bool up_after_fence;
    char why[WHY_BYTES]; /* of its last failure; a path without one is not probed */
    struct slice *newest;
    uint32_t pending;
    uint64_t pending_bytes;
    struct piece_queue fenced;
    int64_t heard_us; /* when it last moved, or the fence was sent */
    uint64_t activity_seen;
    int64_t mark_us, sample_us;
    uint64_t sample_bytes;
    int64_t up_us, probe_us, backoff_us;
};

/* The runtime's side of a channel. */
struct route {
    struct channel channel;
    unsigned slot, twin_slot;
    struct path paths[RAILS_MAX];
    unsigned path_count; /* that the transport has ever spoken of */
    unsigned paths_up;
    unsigned picks;
    bool settled;
    char why[WHY_BYTES];
};

struct gpt_peer {
    struct gpt_engine *engine;
    char *name;
    uint8_t key[GPT_KEY_BYTES];
    struct sockaddr_storage address; /* AF_UNSPEC if it is not to be dialled */
    bool removed;

    struct cable *cable; /* the control connection, once it is open */
    struct cable *attempt;
    int64_t dial_us, backoff_us, connected_us;
    uint64_t incarnation, last_hello, connections;
    uint64_t contact_id; /* the dialler's hello, by which further streams join */
    int status;          /* while it is not connected, with `why` */
    char why[WHY_BYTES];

    unsigned denials; /* of its key, in a row */

    struct route *routes[TRANSPORTS_MAX];
    char *absences[TRANSPORTS_MAX]; /* why there is no route */
    char last_miss[WHY_BYTES];      /* of the last segment that a route could not reach */

    struct piece_queue queues[PRIORITY_COUNT];
    size_t unfinished;   /* requests */
    int64_t stranded_us; /* since when it has had work and no path, or 0 */
    double allowance_bytes;
    int64_t allowance_us;
    struct stage *stage;
    uint64_t bytes_sent;

    GQueue events;
    unsigned status_events;
    size_t credit_used;              /* by notifications that the peer has not received */
    size_t credit_owed, credit_held; /* by the peer's: received here, and not yet given back */
};

struct gpt_region {
    struct buffer buffer; /* first, so that one leads to the other */
    struct gpt_engine *engine;
    char *name;
    size_t mapped_bytes; /* if the engine allocated it */
    unsigned reach;      /* the slots that have added it, as a mask */
    void *handles[TRANSPORTS_MAX];
    GByteArray *tags[TRANSPORTS_MAX];
    char *declined[TRANSPORTS_MAX];
    size_t uses;
    bool closing;
};

struct gpt_segment {
    struct buffer buffer;
    struct gpt_peer *peer;
    char *name;
    uint64_t incarnation;
    unsigned attached;
    void *handles[TRANSPORTS_MAX];
    GBytes *tags[TRANSPORTS_MAX];
    char *declined[TRANSPORTS_MAX];
    size_t uses;
};

/* A request. Of adjacent ones, the first does the work of all. */
struct task {
    struct gpt_batch *batch;
    struct task *leader;
    struct gpt_region *local;
    struct gpt_segment *remote;
    uint64_t local_offset, remote_offset, length, done;
    uint32_t members, pieces;
    int status; /* what it will end with, once no piece is left */
    uint8_t op, queue, switches;
    int8_t hint; /* a slot, or -1 */
    bool stopped;
    int64_t submitted_us;
    char *why;
};

/* status.c. Sets this thread's last error and returns the status. */
int refuse(int status, const char *format, ...) G_GNUC_PRINTF(2, 3);
/* What a peer means by refusing with this status. */
const char *refusal_text(int status);
/* Whether a peer may answer a request with it. */
bool refusal_is_valid(int status);

/* engine.c */
int slot_named(const struct gpt_engine *engine, const char *name); /* or -1 */
bool name_check(const char *what, const char *name);

/* progress.c */
bool progress_init(struct gpt_engine *engine);
bool progress_start(struct gpt_engine *engine); /* without the lock, like the next two */
void progress_stop(struct gpt_engine *engine);
void progress_done(struct gpt_engine *engine);
struct gpt_engine *engine_lock(struct gpt_engine *engine);
void engine_unlock(struct gpt_engine **engine);
/* Holds the lock until the end of the scope. */
#define LOCKED(engine)                                                                             \
    __attribute__((cleanup(engine_unlock), unused)) struct gpt_engine *locked = engine_lock(engine)
void engine_advance(struct gpt_engine *engine);
/* The same for a caller who may never need to wait, and so never see that a peer has gone. */
void progress_keep_up(struct gpt_engine *engine, int64_t now_us);
/* Both let the lock go meanwhile. The first returns GPT_OK, GPT_TIMEOUT or GPT_CANCELLED. The
 * second cannot be interrupted, and is for what deadlines will bring about anyway. */
int progress_wait(struct gpt_engine *engine, bool (*done)(void *), void *data, int64_t deadline_us);
bool progress_outwait(struct gpt_engine *engine, bool (*done)(void *), void *data,
                      int64_t deadline_us);
int64_t deadline_after(int timeout_ms);

static inline void engine_due(struct gpt_engine *engine, int64_t at_us)
{
    engine->due_us = MIN(engine->due_us, at_us);
}

/* Whether the time has come. If not, the engine will advance when it does. */
static inline bool engine_reached(struct gpt_engine *engine, int64_t at_us)
{
    if (engine->now_us < at_us)
        engine_due(engine, at_us);
    return engine->now_us >= at_us;
}

/* peer.c */
struct gpt_peer *peer_named(struct gpt_engine *engine, const char *name);
int peer_await(struct gpt_peer *peer, int64_t deadline_us);
void peer_free(struct gpt_peer *peer);

/* socket.c */
bool address_parse(const char *text, int64_t port, struct sockaddr_storage *address);
char *address_text(const struct sockaddr_storage *address);
bool address_is_loopback(const struct sockaddr_storage *address);
int socket_listen(const struct sockaddr_storage *address, uint32_t *port); /* or -1 and errno */
int socket_dial(const struct sockaddr_storage *address);
int socket_accept(int listen_fd);

/* contact.c */
bool contacts_listen(struct gpt_engine *engine);
void contacts_advance(struct gpt_engine *engine);
void contact_authenticated(struct cable *cable);
bool contact_frame(struct cable *cable, uint32_t type, const char *body, size_t size);
/* A further connection to a peer that this end dialled, or NULL with errno. */
struct cable *contact_dial_stream(struct gpt_peer *peer, unsigned stream);
void contact_drop(struct gpt_peer *peer, int status, const char *why);

/* route.c */
json_object *routes_offer(const struct gpt_engine *engine);
void routes_connect(struct gpt_peer *peer, const json_object *offer);
void routes_disconnect(struct gpt_peer *peer);
void routes_advance(struct gpt_peer *peer);
void routes_probe(struct gpt_peer *peer);
bool routes_arm(struct gpt_peer *peer);
bool routes_settled(const struct gpt_peer *peer);
/* Why the slot's transport is not in service, or NULL if it is. */
const char *route_absence(const struct gpt_peer *peer, unsigned slot);
bool route_may_return(const struct route *route);
bool route_on_twin(struct gpt_peer *peer, const char *body, size_t size);
bool route_on_fence(struct gpt_peer *peer, const char *body, size_t size);
bool route_on_fenced(struct gpt_peer *peer, const char *body, size_t size);
bool route_on_probe(struct gpt_peer *peer, const char *body, size_t size);

/* schedule.c */
void schedule_task(struct task *task);
void schedule_advance(struct gpt_peer *peer);
/* Ends the queued pieces of stopped and stale tasks. With a status, ends them all. */
void schedule_purge(struct gpt_peer *peer, int status, const char *why);
/* When max_bandwidth, which is set, next lets something go. */
int64_t schedule_next_turn(struct gpt_peer *peer);
void schedule_done(struct gpt_engine *engine);

/* collect.c */
/* Whether any slice had ended. */
bool collect_ended(struct gpt_peer *peer);
/* Takes a rail's slices off it, into its `fenced` queue. */
void collect_withdraw(struct route *route, unsigned rail);
/* Queues those again, or fails the ones whose budget is spent. */
void collect_retry(struct route *route, unsigned rail);

/* batch.c */
void task_fail(struct task *task, int status, const char *format, ...) G_GNUC_PRINTF(3, 4);
void task_finish(struct task *task);
/* Stops the tasks that use a region or a segment. */
void tasks_stop(struct gpt_engine *engine, const void *used);
void batch_destroy(void *batch);

/* region.c */
#define SHARED_FILE_NAME "gpuprov-transfer"
#define SHARED_TRAILER_BYTES 64

/* Memory that the engine allocates is a file of this size, whose trailer is the shm transport's. */
static inline size_t shared_bytes(uint64_t size)
{
    return (size + 2 * SHARED_TRAILER_BYTES - 1) / SHARED_TRAILER_BYTES * SHARED_TRAILER_BYTES;
}

struct gpt_region *region_allocate(struct gpt_engine *engine, const char *name, uint64_t size,
                                   unsigned flags);
void region_destroy(void *data);
bool buffer_copy_out(struct buffer *buffer, uint64_t offset, void *to, size_t size,
                     struct error *err);
bool buffer_copy_in(struct buffer *buffer, uint64_t offset, const void *from, size_t size,
                    struct error *err);

static inline void buffer_hold(struct buffer *buffer)
{
    ((struct gpt_region *)buffer)->uses++;
}

static inline void buffer_release(struct buffer *buffer)
{
    struct gpt_region *region = (struct gpt_region *)buffer;

    if (--region->uses == 0 && region->closing)
        region->engine->news = true;
}

static inline bool buffer_contains(const struct buffer *buffer, uint64_t offset, uint64_t length)
{
    return offset <= buffer->size && length <= buffer->size - offset;
}

static inline bool buffer_allows(const struct buffer *buffer, enum gpt_op op)
{
    return buffer->rights & (op == GPT_READ ? GPT_REMOTE_READ : GPT_REMOTE_WRITE);
}

/* segment.c */
bool segment_on_open(struct gpt_peer *peer, const char *body, size_t size);
bool segment_on_opened(struct gpt_peer *peer, const char *body, size_t size);
/* Whether the route's transport reaches it. */
bool segment_attach(struct gpt_segment *segment, struct route *route);
void segment_destroy(void *data);

/* stage.c */
#define STAGE_CHUNK_BYTES ((uint64_t)1 << 20)
/* The peer's staging memory, or NULL if there is none to be had. */
struct gpt_region *stage_region(struct gpt_peer *peer);
/* Room for bytes of `source`, or NULL until some is given back. */
char *stage_take(struct gpt_peer *peer, struct gpt_region *source, size_t size,
                 struct stage_chunk **chunk);
void stage_give_back(struct stage_chunk *chunk);
void stage_forget(struct gpt_peer *peer, const struct gpt_region *source);

/* notify.c */
void notify_connection(struct gpt_peer *peer, enum gpt_event_kind kind, const char *why);
bool notify_on_notification(struct gpt_peer *peer, const char *body, size_t size);
bool notify_on_credit(struct gpt_peer *peer, const char *body, size_t size);
