#include "transports/sync/flow.h"

#include <string.h>
#include <sys/stat.h>

#define BUFFERS_MAX 16

/* Frames are numbered as they are announced: done <= started <= announced. */
struct inflow {
    struct sync_session *session;
    struct message *frames[FRAMES_MAX];
    uint64_t announced, started, done;

    /* Made for the first frame that is not attached. Frame n is read into buffer n % buffers. */
    struct gpt_segment *segment;
    struct gpt_region *region;
    uint8_t *memory;
    struct gpt_batch *reads[BUFFERS_MAX];
    unsigned buffers;

    const uint8_t *at, *end; /* in frame `done`, or NULL between frames */
    struct answers *answers;
};

struct inflow *inflow_new(struct sync_session *session, struct answers *answers)
{
    struct inflow *in = g_new0(struct inflow, 1);

    in->session = session;
    in->buffers = session_share(session, BUFFERS_MAX);
    in->answers = answers;
    return in;
}

void inflow_free(struct inflow *in)
{
    if (!in)
        return;
    gpt_unregister(in->region);
    gpt_segment_close(in->segment);
    for (unsigned i = 0; i < BUFFERS_MAX && in->reads[i]; i++)
        gpt_batch_free(in->reads[i]);
    for (unsigned i = 0; i < FRAMES_MAX; i++)
        message_free(in->frames[i]);
    g_aligned_free(in->memory);
    g_free(in);
}

static const struct wire_frame *frame_head(const struct message *message)
{
    return (const void *)message->body;
}

static bool frame_is_attached(const struct message *message)
{
    return message->size > sizeof(struct wire_frame);
}

/* Takes the message, which is NULL if waiting for one has failed. */
static bool inflow_accept(struct inflow *in, struct message *taken)
{
    AUTO(message) message = taken;

    if (!message)
        return false;
    if (message->type != MESSAGE_FRAME || message->size < sizeof(struct wire_frame))
        return session_malformed(in->session, "a frame was expected");
    size_t size = frame_head(message)->size;

    if (size == 0 || size > FRAME_BYTES ||
        (frame_is_attached(message) && message->size != sizeof(struct wire_frame) + size))
        return session_malformed(in->session, "a frame has the wrong size");
    if (in->announced - in->done == FRAMES_MAX)
        return session_malformed(in->session, "too many frames at once");
    in->frames[in->announced++ % FRAMES_MAX] = g_steal_pointer(&message);
    return true;
}

static bool inflow_prepare_reads(struct inflow *in)
{
    struct sync_session *session = in->session;
    g_autofree char *name = flow_segment_name(session);

    in->segment = gpt_segment_open(session->peer, name, (int)session->hooks->timeout_ms);
    if (!in->segment)
        return session_engine_failed(session);
    in->memory = g_aligned_alloc(in->buffers, FRAME_BYTES, 4096);
    in->region =
        gpt_register(session->engine, NULL, in->memory, (uint64_t)in->buffers * FRAME_BYTES, 0);
    if (!in->region)
        return session_engine_failed(session);
    for (unsigned i = 0; i < in->buffers; i++)
        if (!(in->reads[i] = gpt_batch_new(session->engine, 1)))
            return session_engine_failed(session);
    return true;
}

static bool inflow_start_reads(struct inflow *in)
{
    for (; in->started < MIN(in->announced, in->done + in->buffers); in->started++) {
        const struct message *message = in->frames[in->started % FRAMES_MAX];
        uint64_t buffer = in->started % in->buffers;

        if (frame_is_attached(message))
            continue;
        if (!in->segment && !inflow_prepare_reads(in))
            return false;
        struct gpt_request request = {
            .op = GPT_READ,
            .local = in->region,
            .local_offset = buffer * FRAME_BYTES,
            .remote = in->segment,
            .remote_offset = (uint64_t)frame_head(message)->slot * FRAME_BYTES,
            .length = frame_head(message)->size,
        };

        gpt_batch_reset(in->reads[buffer]);
        if (gpt_submit(in->reads[buffer], &request, 1) != GPT_OK)
            return session_engine_failed(in->session);
    }
    return true;
}

/* The bytes of frame `done`, once they are here. */
static const uint8_t *inflow_wait_for_bytes(struct inflow *in)
{
    const struct message *message = in->frames[in->done % FRAMES_MAX];
    uint64_t buffer = in->done % in->buffers;
    int status;

    if (frame_is_attached(message))
        return message->body + sizeof(struct wire_frame);
    while ((status = gpt_wait(in->reads[buffer], SESSION_TICK_MS)) == GPT_TIMEOUT)
        if (!session_check(in->session))
            return NULL;
    if (status == GPT_OK)
        return in->memory + buffer * FRAME_BYTES;
    session_engine_failed(in->session);
    return NULL;
}

static bool inflow_open_frame(struct inflow *in)
{
    if (in->announced == in->done && !inflow_accept(in, session_take(in->session)))
        return false;
    for (struct message *message; (message = session_poll(in->session));)
        if (!inflow_accept(in, message))
            return false;
    if (!inflow_start_reads(in) || !(in->at = inflow_wait_for_bytes(in)))
        return false;
    const struct wire_frame *frame = frame_head(in->frames[in->done % FRAMES_MAX]);

    in->end = in->at + frame->size;
    if (sum_equal(sum_of(in->at, frame->size), frame->sum))
        return true;
    return error_set(in->session->err, ERR_TRANSIENT,
                     "data from %s was damaged on the way: its checksum is wrong",
                     gpt_peer_name(in->session->peer));
}

static bool inflow_close_frame(struct inflow *in)
{
    message_free(g_steal_pointer(&in->frames[in->done % FRAMES_MAX]));
    in->done++;
    in->at = in->end = NULL;
    return answers_send(in->answers, 1);
}

static bool inflow_parse(struct inflow *in, struct record *record)
{
    struct wire_record *head = &record->head;
    size_t left = in->end - in->at;

    if (left >= sizeof *head)
        memcpy(head, in->at, sizeof *head);
    if (left < sizeof *head || left - sizeof *head < (size_t)head->name_size + head->data_size)
        return session_malformed(in->session, "a record is cut short");
    if (head->type >= RECORD_TYPE_COUNT || head->mode > ALLPERMS || head->mtime_ns >= 1000000000 ||
        head->size < 0 || head->size > FILE_BYTES_MAX)
        return session_malformed(in->session, "a record has a field out of range");
    memcpy(record->name, in->at + sizeof *head, head->name_size);
    record->name[head->name_size] = '\0';
    if (strcspn(record->name, "/") != head->name_size || str_equal(record->name, ".") ||
        str_equal(record->name, ".."))
        return session_malformed(in->session, "a name is a path, which could leave dest");
    record->mtime = (struct timespec){ head->mtime_s, head->mtime_ns };
    record->data = in->at + sizeof *head + head->name_size;
    in->at = record->data + head->data_size;
    return true;
}

bool inflow_next(struct inflow *in, struct record *record)
{
    if (in->at && in->at == in->end && !inflow_close_frame(in))
        return false;
    return (in->at || inflow_open_frame(in)) && inflow_parse(in, record);
}
