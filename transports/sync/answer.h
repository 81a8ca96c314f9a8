/*
 * answer.h - the receiver's verdicts, which reach the sender in the order they are given.
 *
 * A large file is summed on another thread, so its copy is put together while the rest of it is
 * still being compared. Verdicts given meanwhile queue behind it.
 */
#pragma once

#include "transports/sync/basis.h"
#include "transports/sync/session.h"

struct answers;

struct answers *answers_new(struct sync_session *session);
/* Drops what has not been sent. */
void answers_free(struct answers *answers);
void answer(struct answers *answers, enum verdict verdict);
/* VERDICT_COMPARE, for a source of `size` bytes. Takes the basis. */
bool answer_compare(struct answers *answers, struct basis *basis, int64_t size, bool exists);
/* Sends them, with a count of frames that are done with. */
bool answers_send(struct answers *answers, uint32_t frames);
