/*
 * batch.c - requests: checking them, merging neighbours, and telling how they ended.
 *
 * A task that is under way holds its region and its segment, and its batch is not freed before it
 * ends. Deadlines bound how long that takes.
 */
#include <inttypes.h>

#include "transports/transfer/runtime.h"

#define CAPACITY_MAX (1U << 24)

struct gpt_batch {
    struct gpt_engine *engine;
    size_t capacity, count;
    size_t running;
    bool troubled; /* some task has a `why` */
    struct task tasks[];
};

void task_fail(struct task *task, int status, const char *format, ...)
{
    g_autofree char *text = NULL;
    g_autofree char *causes = NULL;
    va_list arguments;

    if (task->status != GPT_OK)
        return;
    va_start(arguments, format);
    text = g_strdup_vprintf(format, arguments);
    va_end(arguments);
    causes = task->why;
    task->status = status;
    task->why =
        g_strdup_printf("segment %s of %s: %s%s%s", task->remote->name, task->remote->peer->name,
                        text, causes ? "; it failed on " : "", causes ? causes : "");
    task->batch->troubled = true;
}

void task_finish(struct task *task)
{
    struct gpt_peer *peer = task->remote->peer;

    peer->unfinished -= task->members;
    if (peer->unfinished == 0)
        peer->stranded_us = 0;
    task->batch->troubled |= task->why != NULL;
    buffer_release(&task->local->buffer);
    if (--task->remote->uses == 0)
        peer->engine->news = true;
    if (--task->batch->running == 0)
        peer->engine->news = true;
}

static void purge_all(struct gpt_engine *engine)
{
    EACH(struct gpt_peer, peer, engine->peers)
        schedule_purge(peer, GPT_OK, NULL);
}

static void batch_stop(struct gpt_batch *batch, const void *used)
{
    for (size_t i = 0; batch->running > 0 && i < batch->count; i++) {
        struct task *task = &batch->tasks[i];

        task->stopped |= !used || used == task->local || used == task->remote;
    }
}

void tasks_stop(struct gpt_engine *engine, const void *used)
{
    GHashTableIter batches;
    void *batch;

    g_hash_table_iter_init(&batches, engine->batches);
    while (g_hash_table_iter_next(&batches, &batch, NULL))
        batch_stop(batch, used);
    purge_all(engine);
}

struct gpt_batch *gpt_batch_new(struct gpt_engine *engine, size_t capacity)
{
    LOCKED(engine);
    struct gpt_batch *batch;

    if (capacity > CAPACITY_MAX) {
        refuse(GPT_INVALID, "a batch holds at most %u requests", CAPACITY_MAX);
        return NULL;
    }
    batch = g_malloc(sizeof *batch + capacity * sizeof(struct task));
    *batch = (struct gpt_batch){ .engine = engine, .capacity = capacity };
    g_hash_table_add(engine->batches, batch);
    return batch;
}

static int check_request(const struct gpt_engine *engine, const struct gpt_request *request)
{
    if (!request->local || !request->remote || request->local->engine != engine ||
        request->remote->peer->engine != engine)
        return refuse(GPT_INVALID, "a request needs a region and a segment of the batch's engine");
    if (request->op > GPT_READ || request->priority > GPT_BULK)
        return refuse(GPT_INVALID, "a request has an unknown operation or priority");
    if (request->transport && slot_named(engine, request->transport) < 0)
        return refuse(GPT_INVALID, "the engine has no transport named %s", request->transport);
    return GPT_OK;
}

/* Counts the requests against their peers' queues, all or none. */
static int admit(const struct gpt_engine *engine, const struct gpt_request *requests, size_t count)
{
    uint32_t limit = engine->settings.queue_max;
    int status = GPT_OK;
    size_t i;

    if (count > limit)
        return refuse(GPT_INVALID, "%zu requests are more than queue_max, %u", count, limit);
    for (i = 0; i < count; i++) {
        status = check_request(engine, &requests[i]);
        if (status == GPT_OK && requests[i].remote->peer->unfinished >= limit)
            status = refuse(GPT_BUSY, "peer %s: more than %u requests would be unfinished",
                            requests[i].remote->peer->name, limit);
        if (status != GPT_OK)
            break;
        requests[i].remote->peer->unfinished++;
    }
    while (status != GPT_OK && i-- > 0)
        requests[i].remote->peer->unfinished--;
    return status;
}

static void check_range(struct task *task, const char *what, const struct buffer *buffer,
                        uint64_t offset)
{
    if (!buffer_contains(buffer, offset, task->length))
        task_fail(task, GPT_BOUNDS,
                  "%" PRIu64 " bytes at offset %" PRIu64 " are outside the %s's %" PRIu64,
                  task->length, offset, what, buffer->size);
}

static void task_init(struct task *task, struct gpt_batch *batch, const struct gpt_request *request,
                      int64_t now_us)
{
    static const uint8_t queues[] = { [GPT_URGENT] = 0, [GPT_NORMAL] = 1, [GPT_BULK] = 2 };

    *task = (struct task){
        .batch = batch,
        .leader = task,
        .local = request->local,
        .remote = request->remote,
        .local_offset = request->local_offset,
        .remote_offset = request->remote_offset,
        .length = request->length,
        .members = 1,
        .op = request->op,
        .queue = queues[request->priority],
        .hint = (int8_t)(request->transport ? slot_named(batch->engine, request->transport) : -1),
        .stopped = request->local->closing,
        .submitted_us = now_us,
    };
    check_range(task, "local region", &task->local->buffer, task->local_offset);
    check_range(task, "segment", &task->remote->buffer, task->remote_offset);
    if (!buffer_allows(&task->remote->buffer, task->op))
        task_fail(task, GPT_DENIED, "it is not registered for peers to %s",
                  task->op == GPT_READ ? "read" : "write");
}

static bool task_continues(const struct task *first, const struct task *next)
{
    return first->local_offset + first->length == next->local_offset &&
           first->remote_offset + first->length == next->remote_offset &&
           first->local == next->local && first->remote == next->remote && first->op == next->op &&
           first->queue == next->queue && first->hint == next->hint;
}

static void task_start(struct task *task)
{
    if (!task)
        return;
    buffer_hold(&task->local->buffer);
    task->remote->uses++;
    task->batch->running++;
    schedule_task(task);
}

int gpt_submit(struct gpt_batch *batch, const struct gpt_request *requests, size_t count)
{
    struct gpt_engine *engine = batch->engine;
    LOCKED(engine);
    int64_t now_us = g_get_monotonic_time();
    struct task *leader = NULL;
    int status;

    if (count > batch->capacity - batch->count)
        return refuse(GPT_INVALID, "the batch has room for %zu more requests, not %zu",
                      batch->capacity - batch->count, count);
    if ((status = admit(engine, requests, count)) != GPT_OK)
        return status;
    for (size_t i = 0; i < count; i++) {
        struct task *task = &batch->tasks[batch->count++];

        task_init(task, batch, &requests[i], now_us);
        if (task->status != GPT_OK || task->length == 0) {
            task->remote->peer->unfinished--;
        } else if (leader && task_continues(leader, task)) {
            task->leader = leader;
            leader->length += task->length;
            leader->members++;
        } else {
            task_start(leader);
            leader = task;
        }
    }
    task_start(leader);
    progress_keep_up(engine, now_us);
    return GPT_OK;
}

static bool batch_has_ended(void *data)
{
    return ((const struct gpt_batch *)data)->running == 0;
}

static int task_status(const struct gpt_batch *batch, size_t index)
{
    const struct task *leader = batch->tasks[index].leader;

    if (leader->pieces > 0)
        return GPT_PENDING;
    if (leader->status == GPT_OK)
        return GPT_OK;
    return refuse(leader->status, "request %zu: %s", index, leader->why);
}

/* GPT_PENDING if the time runs out. */
static int batch_await(struct gpt_batch *batch, int timeout_ms)
{
    int status = GPT_OK;

    if (batch->running > 0)
        status = progress_wait(batch->engine, batch_has_ended, batch, deadline_after(timeout_ms));
    for (size_t i = 0; status == GPT_OK && batch->troubled && i < batch->count; i++)
        status = task_status(batch, i);
    return status == GPT_TIMEOUT ? GPT_PENDING : status;
}

int gpt_wait(struct gpt_batch *batch, int timeout_ms)
{
    LOCKED(batch->engine);
    int status = batch_await(batch, timeout_ms);

    if (status == GPT_PENDING)
        return refuse(GPT_TIMEOUT, "the batch has not ended after %d ms", timeout_ms);
    return status;
}

int gpt_poll(struct gpt_batch *batch)
{
    LOCKED(batch->engine);

    return batch_await(batch, 0);
}

/* A merged task's progress is shared out among its members in order. */
static uint64_t task_bytes_done(const struct task *task)
{
    const struct task *leader = task->leader;
    uint64_t start = task->local_offset - leader->local_offset, length = task->length;

    for (const struct task *next = task + 1; task == leader && task->members > 1; next++) {
        if (next->leader == leader)
            return MIN(leader->done, next->local_offset - task->local_offset);
    }
    return leader->done > start ? MIN(leader->done - start, length) : 0;
}

int gpt_request_status(struct gpt_batch *batch, size_t index, uint64_t *bytes_done)
{
    LOCKED(batch->engine);

    if (index >= batch->count)
        return refuse(GPT_INVALID, "the batch has %zu requests, and no number %zu", batch->count,
                      index);
    if (bytes_done)
        *bytes_done = task_bytes_done(&batch->tasks[index]);
    return task_status(batch, index);
}

static void batch_cancel(struct gpt_batch *batch)
{
    if (batch->running == 0)
        return;
    batch_stop(batch, NULL);
    purge_all(batch->engine);
}

void gpt_cancel(struct gpt_batch *batch)
{
    LOCKED(batch->engine);

    batch_cancel(batch);
}

static void batch_empty(struct gpt_batch *batch)
{
    if (batch->running > 0) {
        batch_cancel(batch);
        progress_outwait(batch->engine, batch_has_ended, batch, NEVER);
    }
    for (size_t i = 0; batch->troubled && i < batch->count; i++)
        g_free(batch->tasks[i].why);
    batch->count = 0;
    batch->troubled = false;
}

void gpt_batch_reset(struct gpt_batch *batch)
{
    LOCKED(batch->engine);

    batch_empty(batch);
}

void batch_destroy(void *batch)
{
    batch_empty(batch);
    g_free(batch);
}

void gpt_batch_free(struct gpt_batch *batch)
{
    if (batch) {
        LOCKED(batch->engine);

        batch_empty(batch);
        g_hash_table_remove(batch->engine->batches, batch);
    }
}
