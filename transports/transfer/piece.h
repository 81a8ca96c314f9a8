/*
 * piece.h - pieces of tasks and their queues, for schedule.c and collect.c.
 *
 * Pieces that have ended are kept for use again, so a request costs no allocation.
 */
#pragma once

#include "transports/transfer/runtime.h"

static inline struct piece *piece_of(struct slice *slice)
{
    return (struct piece *)slice;
}

static inline void queue_push(struct piece_queue *queue, struct piece *piece)
{
    piece->slice.next = NULL;
    if (queue->first)
        queue->last->slice.next = &piece->slice;
    else
        queue->first = piece;
    queue->last = piece;
}

static inline void queue_push_front(struct piece_queue *queue, struct piece *piece)
{
    piece->slice.next = (struct slice *)queue->first;
    if (!queue->first)
        queue->last = piece;
    queue->first = piece;
}

static inline struct piece *queue_pop(struct piece_queue *queue)
{
    struct piece *piece = queue->first;

    if (piece)
        queue->first = piece_of(piece->slice.next);
    return piece;
}

static inline struct piece *piece_new(struct task *task, uint64_t offset, uint64_t length)
{
    struct gpt_engine *engine = task->local->engine;
    struct piece *piece = engine->spare_pieces;

    if (piece)
        engine->spare_pieces = piece_of(piece->slice.next);
    else
        piece = g_new(struct piece, 1);
    piece->task = task;
    piece->offset = offset;
    piece->length = length;
    piece->switches = 0;
    piece->chunk = NULL;
    task->pieces++;
    return piece;
}

static inline void piece_end(struct piece *piece)
{
    struct task *task = piece->task;
    struct gpt_engine *engine = task->local->engine;

    g_clear_pointer(&piece->chunk, stage_give_back);
    piece->slice.next = (struct slice *)engine->spare_pieces;
    engine->spare_pieces = piece;
    if (--task->pieces == 0)
        task_finish(task);
}

/* Whether no more of it should be sent, in which case it has been given its status. */
static inline bool task_is_doomed(struct task *task)
{
    if (task->stopped)
        task_fail(task, GPT_CANCELLED, "the request was cancelled");
    else if (task->remote->incarnation != task->remote->peer->incarnation)
        task_fail(task, GPT_STALE, "the peer has restarted: open the segment again");
    return task->status != GPT_OK;
}
