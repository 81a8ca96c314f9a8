#include "transports/sync/answer.h"

#define ASIDE_BYTES_MIN MIB(8) /* a smaller file is summed on the spot */
#define JOBS_MAX 64

/* Verdicts, and then the sums that the last of them announces, if it does. */
struct job {
    GByteArray *verdicts;
    struct basis basis;
    int64_t size;
};

struct answers {
    struct sync_session *session;
    GByteArray *verdicts; /* that no job has taken */
    GThread *thread;
    struct monitor monitor;
    GQueue jobs; /* The first stays until it has been sent whole. */
    atomic_bool closing;
};

static void job_free(void *data)
{
    struct job *job = data;

    g_byte_array_unref(job->verdicts);
    basis_done(&job->basis);
    g_free(job);
}

static void append_sums(GByteArray *out, const struct basis *basis, int64_t size, int64_t offset,
                        int64_t end)
{
    for (int64_t chunk = chunk_bytes(size); offset < end; offset += chunk) {
        struct sum sum = basis_sum(basis, offset, MIN(chunk, size - offset));

        g_byte_array_append(out, (const uint8_t *)&sum, sizeof sum);
    }
}

static int64_t covered_bytes(const struct basis *basis, int64_t size)
{
    return basis_chunks(basis, size) * chunk_bytes(size);
}

static bool job_run(struct answers *answers, const struct job *job)
{
    int64_t end = covered_bytes(&job->basis, job->size), offset = 0;
    int64_t step = MAX(ASIDE_BYTES_MIN, chunk_bytes(job->size));
    const uint32_t frames = 0;

    do {
        append_sums(job->verdicts, &job->basis, job->size, offset, MIN(offset + step, end));
        if (!session_send_aside(answers->session, &answers->closing, MESSAGE_REPLY, &frames,
                                sizeof frames, job->verdicts->data, job->verdicts->len))
            return false;
        g_byte_array_set_size(job->verdicts, 0);
    } while ((offset += step) < end);
    return true;
}

static void *answers_run(void *data)
{
    struct answers *answers = data;
    HOLD(&answers->monitor);

    while (!answers->closing) {
        const struct job *job = g_queue_peek_head(&answers->jobs);

        if (!job) {
            monitor_wait(&answers->monitor);
            continue;
        }
        monitor_leave(&answers->monitor);
        bool sent = job_run(answers, job);

        monitor_enter(&answers->monitor);
        if (!sent)
            break;
        job_free(g_queue_pop_head(&answers->jobs));
    }
    return NULL;
}

static unsigned answers_count_jobs(struct answers *answers)
{
    HOLD(&answers->monitor);

    return answers->jobs.length;
}

static bool answers_queue(struct answers *answers, struct basis *basis, int64_t size)
{
    for (; answers_count_jobs(answers) >= JOBS_MAX; g_usleep(G_TIME_SPAN_MILLISECOND))
        if (!session_check(answers->session))
            return false;
    struct job *job = g_new(struct job, 1);
    HOLD(&answers->monitor);

    *job = (struct job){ answers->verdicts, *basis, size };
    *basis = BASIS_NONE;
    answers->verdicts = g_byte_array_new();
    if (!answers->thread)
        answers->thread = g_thread_new("sync-sum", answers_run, answers);
    g_queue_push_tail(&answers->jobs, job);
    monitor_wake(&answers->monitor);
    return true;
}

void answer(struct answers *answers, enum verdict verdict)
{
    uint8_t byte = verdict;

    g_byte_array_append(answers->verdicts, &byte, 1);
}

bool answer_compare(struct answers *answers, struct basis *basis, int64_t size, bool exists)
{
    int64_t covered = covered_bytes(basis, size);
    struct wire_basis head = {
        .stamp = basis_stamp(basis),
        .same_size = basis->old >= 0 && basis->part < 0 ? basis->old_status.st_size : -1,
        .sums = basis_chunks(basis, size),
        .exists = exists,
    };

    answer(answers, VERDICT_COMPARE);
    g_byte_array_append(answers->verdicts, (const uint8_t *)&head, sizeof head);
    if (covered >= ASIDE_BYTES_MIN)
        return answers_queue(answers, basis, size);
    append_sums(answers->verdicts, basis, size, 0, covered);
    basis_done(basis);
    return answers->verdicts->len < FRAME_BYTES || answers_send(answers, 0);
}

bool answers_send(struct answers *answers, uint32_t frames)
{
    if (answers->verdicts->len > 0 && answers_count_jobs(answers) > 0 &&
        !answers_queue(answers, &BASIS_NONE, 0))
        return false;
    bool sent = session_send(answers->session, MESSAGE_REPLY, &frames, sizeof frames,
                             answers->verdicts->data, answers->verdicts->len);

    g_byte_array_set_size(answers->verdicts, 0);
    return sent;
}

struct answers *answers_new(struct sync_session *session)
{
    struct answers *answers = g_new0(struct answers, 1);

    answers->session = session;
    answers->verdicts = g_byte_array_new();
    answers->monitor = (struct monitor)MONITOR_INIT;
    return answers;
}

void answers_free(struct answers *answers)
{
    if (!answers)
        return;
    monitor_enter(&answers->monitor);
    answers->closing = true;
    monitor_wake(&answers->monitor);
    monitor_leave(&answers->monitor);
    if (answers->thread)
        g_thread_join(answers->thread);
    g_queue_clear_full(&answers->jobs, job_free);
    g_byte_array_unref(answers->verdicts);
    g_free(answers);
}
