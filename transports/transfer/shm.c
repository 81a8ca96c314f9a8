/*
 * shm.c - slices between processes on one host, with one copy.
 *
 * Memory that the peer's engine allocated is mapped, through /proc. Other memory is reached by
 * cross-memory attach, and then only ever read: a write is sent to the twin as a list of ranges,
 * which it checks and fetches.
 *
 * 1. No process writes to another's own memory, so nothing can land in what has been freed.
 * 2. Each buffer has a random token, which its owner wipes on removing it. A copy counts only if
 *    the token is still there afterwards.
 */
#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "base/file.h"
#include "transports/transfer/runtime.h"

#define DEPTH 1024
#define PULLS_MAX 512
#define SLICE_BYTES_MAX MIB(16)
#define STREAM_BYTES_MIN MIB(8)

/* Process ids mean the same to those who agree on this. */
struct host {
    char boot_id[40];
    uint64_t pid_namespace;
};

struct tag {
    uint64_t token, token_address, address;
    int64_t fd;
};

enum message_type {
    MESSAGE_HELLO,
    MESSAGE_VERDICT, /* errno from trying to read the receiver's memory, or 0 */
    MESSAGE_PULL,
    MESSAGE_PULLED, /* a status for each */
    MESSAGE_REVIVE,
};

struct hello {
    struct host host;
    int64_t pid;
    uint64_t host_address; /* where the sender keeps `host`, for trying to read it */
};

struct pull {
    uint32_t region, length;
    uint64_t offset, source;
};

struct shm {
    pid_t pid;
    int cannot_read, cannot_be_read; /* errno */
    bool was_reset;
    struct slice *unanswered[DEPTH]; /* a ring */
    size_t answered, asked;
};

struct attachment {
    struct tag tag;
    char *memory; /* if it is mapped */
    size_t mapped_bytes;
};

static _Atomic uint64_t *trailer_of(char *memory, size_t mapped_bytes)
{
    return (_Atomic uint64_t *)(memory + mapped_bytes - SHARED_TRAILER_BYTES);
}

/* Returns 0 or errno. */
static int read_process(pid_t pid, void *to, uint64_t from, size_t size)
{
    ssize_t got = process_vm_readv(pid, &(struct iovec){ to, size }, 1,
                                   &(struct iovec){ (void *)(uintptr_t)from, size }, 1, 0);

    return got == (ssize_t)size ? 0 : got < 0 ? errno : EFAULT;
}

static void send_message(struct channel *channel, enum message_type type, const void *data,
                         size_t size)
{
    char message[1 + PULLS_MAX * sizeof(struct pull)];

    message[0] = (char)type;
    memcpy(message + 1, data, size);
    channel_send(channel, message, 1 + size);
}

/* Buffers */

static bool shm_add_buffer(struct transport *transport, struct buffer *buffer, void **handle,
                           GByteArray *bytes, struct error *err)
{
    struct tag tag = { .address = (uintptr_t)buffer->address, .fd = buffer->fd };
    _Atomic uint64_t *token;

    if (getentropy(&tag.token, sizeof tag.token) < 0)
        return error_errno(err, "cannot get random bytes");
    token = buffer->fd >= 0 ? trailer_of(buffer->address, shared_bytes(buffer->size))
                            : g_malloc(sizeof *token);
    *token = tag.token |= 1;
    tag.token_address = (uintptr_t)token;
    g_byte_array_append(bytes, (const guint8 *)&tag, sizeof tag);
    *handle = (void *)token;
    return true;
}

static void shm_remove_buffer(struct transport *transport, struct buffer *buffer, void *handle)
{
    explicit_bzero(handle, sizeof(uint64_t));
    if (buffer->fd < 0)
        g_free(handle);
}

static char *map_peer_file(pid_t pid, int64_t peer_fd, const struct buffer *remote)
{
    g_autofree char *path = g_strdup_printf("/proc/%d/fd/%" G_GINT64_FORMAT, pid, peer_fd);
    g_autofree char *target = g_file_read_link(path, NULL);
    bool writes = remote->rights & GPT_REMOTE_WRITE;
    size_t bytes = shared_bytes(remote->size);
    char *memory = MAP_FAILED;
    struct stat status;
    int fd;

    if (!target || !g_str_has_prefix(target, "/memfd:" SHARED_FILE_NAME " "))
        return NULL;
    fd = open(path, (writes ? O_RDWR : O_RDONLY) | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    if (fd < 0)
        return NULL;
    if (fstat(fd, &status) == 0 && (size_t)status.st_size == bytes &&
        (MAX(fcntl(fd, F_GET_SEALS), 0) & F_SEAL_SHRINK))
        memory = mmap(NULL, bytes, PROT_READ | (writes ? PROT_WRITE : 0), MAP_SHARED, fd, 0);
    close(fd);
    return memory == MAP_FAILED ? NULL : memory;
}

static bool shm_attach(struct channel *channel, const struct buffer *remote, const void *tag,
                       size_t tag_size, void **handle, struct error *err)
{
    const struct shm *shm = channel->state;
    struct attachment attachment = { .mapped_bytes = shared_bytes(remote->size) };
    int obstacle = shm->cannot_read ? shm->cannot_read : shm->cannot_be_read;

    if (tag_size != sizeof attachment.tag)
        return error_set(err, ERR_INVALID, "the peer's description of it is malformed");
    memcpy(&attachment.tag, tag, tag_size);
    if (attachment.tag.fd >= 0)
        attachment.memory = map_peer_file(shm->pid, attachment.tag.fd, remote);
    /* The descriptor's number may have gone to a later region. */
    if (attachment.memory &&
        *trailer_of(attachment.memory, attachment.mapped_bytes) != attachment.tag.token) {
        munmap(attachment.memory, attachment.mapped_bytes);
        return error_set(err, ERR_GONE, "it has been unregistered");
    }
    if (!attachment.memory && obstacle)
        return error_set(err, ERR_UNAVAILABLE,
                         "the kernel refuses cross-memory attach (%s), and only memory from "
                         "gpt_allocate() can be mapped",
                         g_strerror(obstacle));
    *handle = g_memdup2(&attachment, sizeof attachment);
    return true;
}

static void shm_detach(struct transport *transport, void *handle)
{
    struct attachment *attachment = handle;

    if (attachment->memory)
        munmap(attachment->memory, attachment->mapped_bytes);
    g_free(attachment);
}

/* Moving */

static void slice_end(struct slice *slice, int status)
{
    slice->status = status == GPT_OK ? SLICE_COMPLETED : SLICE_REFUSED;
    slice->refusal = status;
}

/* What is too large to stay in the cache is not fetched into it only to be overwritten. */
static void copy(char *to, const char *from, size_t size)
{
#ifdef __SSE2__
    if (size >= STREAM_BYTES_MIN) {
        size_t done = -(uintptr_t)to % 64;

        memcpy(to, from, done);
        for (; done + 64 <= size; done += 64) {
            for (size_t i = done; i < done + 64; i += sizeof(__m128i))
                _mm_stream_si128((__m128i *)(to + i), _mm_loadu_si128((const __m128i *)(from + i)));
        }
        _mm_sfence();
        memcpy(to + done, from + done, size - done);
        return;
    }
#endif
    memcpy(to, from, size);
}

static void copy_mapped(struct slice *slice, const struct attachment *attachment)
{
    _Atomic uint64_t *token = trailer_of(attachment->memory, attachment->mapped_bytes);
    char *remote = attachment->memory + slice->remote_offset;

    if (*token == attachment->tag.token && slice->op == GPT_WRITE)
        copy(remote, slice->local, slice->length);
    else if (*token == attachment->tag.token)
        copy(slice->local, remote, slice->length);
    slice_end(slice, *token == attachment->tag.token ? GPT_OK : GPT_STALE);
}

static void read_across(struct channel *channel, struct slice *slice, const struct tag *tag)
{
    uint64_t before = 0, after = 0;
    pid_t pid = ((const struct shm *)channel->state)->pid;
    struct iovec to[] = { { slice->local, slice->length }, { &after, sizeof after } };
    struct iovec from[] = {
        { (void *)(uintptr_t)(tag->address + slice->remote_offset), slice->length },
        { (void *)(uintptr_t)tag->token_address, sizeof after },
    };
    int failure = read_process(pid, &before, tag->token_address, sizeof before);

    if (before == tag->token && process_vm_readv(pid, to, 2, from, 2, 0) < 0)
        failure = errno;
    if (failure && failure != EFAULT)
        slice_fail(channel, 0, slice, g_strerror(failure));
    else
        slice_end(slice, after == tag->token ? GPT_OK : GPT_STALE);
}

static void shm_submit(struct channel *channel, unsigned rail, struct slice *const *slices,
                       size_t count)
{
    struct shm *shm = channel->state;
    struct pull pulls[PULLS_MAX];
    size_t pull_count = 0;

    for (size_t i = 0; i < count; i++) {
        struct slice *slice = slices[i];
        const struct attachment *attachment = slice->remote_handle;

        if (attachment->memory) {
            copy_mapped(slice, attachment);
        } else if (slice->op == GPT_READ) {
            read_across(channel, slice, &attachment->tag);
        } else {
            pulls[pull_count++] = (struct pull){ slice->remote_buffer->id, slice->length,
                                                 slice->remote_offset, (uintptr_t)slice->local };
            shm->unanswered[shm->asked++ % DEPTH] = slice;
        }
        if (pull_count == PULLS_MAX || (pull_count > 0 && i + 1 == count)) {
            send_message(channel, MESSAGE_PULL, pulls, pull_count * sizeof *pulls);
            pull_count = 0;
        }
    }
}

static bool on_pull(struct channel *channel, const char *body, size_t size)
{
    const struct shm *shm = channel->state;
    size_t count = size / sizeof(struct pull);
    int8_t statuses[PULLS_MAX];

    if (count == 0 || count > PULLS_MAX || size % sizeof(struct pull) || !shm->pid ||
        shm->cannot_read)
        return false;
    if (shm->was_reset)
        return true;
    for (size_t i = 0; i < count; i++) {
        const struct buffer *buffer;
        struct pull pull;
        int status = GPT_OK;

        memcpy(&pull, body + i * sizeof pull, sizeof pull);
        buffer = buffer_check(channel->transport->engine, pull.region, GPT_WRITE, pull.offset,
                              pull.length, &status);
        if (buffer &&
            (buffer->kind != MEMORY_HOST ||
             read_process(shm->pid, buffer->address + pull.offset, pull.source, pull.length) != 0))
            status = GPT_FAILED;
        statuses[i] = (int8_t)status;
    }
    send_message(channel, MESSAGE_PULLED, statuses, count);
    return true;
}

static bool on_pulled(struct channel *channel, const char *body, size_t size)
{
    struct shm *shm = channel->state;

    if (shm->was_reset)
        return true;
    if (size > shm->asked - shm->answered)
        return false;
    for (size_t i = 0; i < size; i++) {
        if (!refusal_is_valid((int8_t)body[i]))
            return false;
        slice_end(shm->unanswered[shm->answered++ % DEPTH], (int8_t)body[i]);
    }
    return true;
}

/* Setting up */

/* Of one user only: a privileged engine would otherwise read any process that a peer named. */
static const char *peer_obstacle(const struct host *here, const struct hello *hello)
{
    g_autofree char *path = g_strdup_printf("/proc/%" G_GINT64_FORMAT "/fd", hello->pid);
    struct stat status;

    if (memcmp(here->boot_id, hello->host.boot_id, sizeof here->boot_id) != 0)
        return "the peer is on another host";
    if (here->pid_namespace != hello->host.pid_namespace)
        return "the peer is in another container";
    if (stat(path, &status) < 0 || status.st_uid != geteuid())
        return "the peer runs as another user";
    return NULL;
}

static bool on_hello(struct channel *channel, const char *body, size_t size)
{
    struct shm *shm = channel->state;
    const char *obstacle;
    struct hello hello;
    struct host seen;

    if (size != sizeof hello || shm->pid)
        return false;
    memcpy(&hello, body, size);
    obstacle = peer_obstacle(channel->transport->state, &hello);
    if (obstacle) {
        channel_settle(channel, obstacle);
        send_message(channel, MESSAGE_VERDICT, &(int){ -1 }, sizeof(int));
        return true;
    }
    shm->pid = (pid_t)hello.pid;
    shm->cannot_read = read_process(shm->pid, &seen, hello.host_address, sizeof seen);
    send_message(channel, MESSAGE_VERDICT, &shm->cannot_read, sizeof shm->cannot_read);
    return true;
}

static bool on_verdict(struct channel *channel, const char *body, size_t size)
{
    struct shm *shm = channel->state;

    if (size != sizeof shm->cannot_be_read)
        return false;
    memcpy(&shm->cannot_be_read, body, size);
    if (!shm->pid)
        return true;
    if (shm->cannot_be_read >= 0)
        rail_up(channel, 0);
    channel_settle(channel, shm->cannot_be_read < 0 ? "the peer cannot see this process" : NULL);
    return true;
}

static void shm_revive(struct channel *channel, unsigned rail)
{
    struct shm *shm = channel->state;

    shm->was_reset = false;
    if (channel->leads)
        send_message(channel, MESSAGE_REVIVE, "", 0);
    if (shm->pid)
        rail_up(channel, 0);
}

static bool shm_message(struct channel *channel, const void *data, size_t size)
{
    const char *body = (const char *)data + 1;

    switch (size > 0 ? body[-1] : -1) {
    case MESSAGE_HELLO:
        return on_hello(channel, body, size - 1);
    case MESSAGE_VERDICT:
        return on_verdict(channel, body, size - 1);
    case MESSAGE_PULL:
        return on_pull(channel, body, size - 1);
    case MESSAGE_PULLED:
        return on_pulled(channel, body, size - 1);
    case MESSAGE_REVIVE:
        if (!channel->leads)
            shm_revive(channel, 0);
        return !channel->leads;
    default:
        return false;
    }
}

static void shm_reset(struct channel *channel, unsigned rail)
{
    struct shm *shm = channel->state;

    shm->was_reset = true;
    shm->answered = shm->asked;
}

static void shm_connect(struct channel *channel)
{
    const struct host *here = channel->transport->state;
    struct hello hello = { *here, getpid(), (uintptr_t)here };

    channel->state = g_new0(struct shm, 1);
    channel->rails[0].depth = DEPTH;
    channel->rails[0].slice_bytes_max = SLICE_BYTES_MAX;
    channel->rails[0].window_bytes = 2 * SLICE_BYTES_MAX;
    send_message(channel, MESSAGE_HELLO, &hello, sizeof hello);
}

static void shm_disconnect(struct channel *channel)
{
    g_free(channel->state);
}

static bool shm_install(struct transport *transport, struct error *err)
{
    g_autoptr(GString) boot_id = g_string_new(NULL);
    struct host here = { 0 };
    struct stat status;

    if (!file_read("/proc/sys/kernel/random/boot_id", sizeof here.boot_id, boot_id, err))
        return false;
    if (stat("/proc/self/ns/pid", &status) < 0)
        return error_errno(err, "/proc/self/ns/pid");
    g_strlcpy(here.boot_id, boot_id->str, sizeof here.boot_id);
    here.pid_namespace = status.st_ino;
    transport->state = g_memdup2(&here, sizeof here);
    transport->local_kinds = transport->remote_kinds = MEMORY_HOST;
    return true;
}

static void shm_uninstall(struct transport *transport)
{
    g_free(transport->state);
}

const struct transport_ops shm_transport = {
    .name = "shm",
    .install = shm_install,
    .uninstall = shm_uninstall,
    .add_buffer = shm_add_buffer,
    .remove_buffer = shm_remove_buffer,
    .attach = shm_attach,
    .detach = shm_detach,
    .connect = shm_connect,
    .disconnect = shm_disconnect,
    .message = shm_message,
    .submit = shm_submit,
    .reset = shm_reset,
    .revive = shm_revive,
};
