/*
 * receive.c - serve one push: admit it, and hand each record to its step.
 *
 * A record is acted on only where the table allows it. The top of the tree is named by this end
 * and is never a link, and every other name is that of one entry. So all work is within dest.
 */
#include "transports/sync/receive.h"

#include <errno.h>
#include <string.h>

bool receive_failed(struct receiver *receiver, const struct dir *dir, const char *name)
{
    struct failures full = { 0 };

    if (errno != ENOSPC && errno != EDQUOT) {
        failures_add_errno(&receiver->failures, dir, name);
        return true;
    }
    failures_add_errno(&full, dir, name);
    *receiver->session->err = full.first;
    return false;
}

static bool receive_descend(struct receiver *receiver, const struct record *record)
{
    if (receiver->position->depth == DEPTH_MAX)
        return session_malformed(receiver->session, "a directory is over the limits");
    dir_descend(&receiver->position, record->name);
    receiver->plain_mode = 0;
    return true;
}

static bool receive_ascend(struct receiver *receiver, const struct record *record)
{
    AUTO(dir) dir = dir_ref(receiver->position);
    const char *marker = receiver->dest->marker.text;

    dir_ascend(&receiver->position);
    receiver->plain_mode = 0;
    if (dir->depth == 1 && *marker && record->head.flags & RECORD_FAULTLESS) {
        commit_wait(receiver->commit);
        if (receiver->failures.count == 0)
            unlinkat(dir_fd(dir), marker, 0);
    }
    if (!(record->head.flags & RECORD_WANTED))
        return true;
    if (dir_fd(dir) < 0)
        return receive_failed(receiver, dir, NULL);
    commit_directory(receiver->commit, dir, record->head.mode, record->mtime);
    return true;
}

static bool receive_pass(struct receiver *receiver, const struct record *record)
{
    commit_wait(receiver->commit);
    answer(receiver->answers,
           receiver->would_delete && receiver->failures.count == 0 ? VERDICT_WANTED : VERDICT_NONE);
    return true;
}

enum step_flags {
    LISTING = 1,
    CONTENT = 2,
    NAMED = 4,
    IN_FILE = 8,
    TOP_OF_TREE = 16, /* allowed at the top, if the source is a directory */
    TOP_FILE = 32,    /* or if it is a file */
    BETWEEN_PASSES = 64,
};

static const struct {
    bool (*run)(struct receiver *receiver, const struct record *record);
    unsigned flags;
} steps[RECORD_TYPE_COUNT] = {
    [RECORD_ENTER] = { receive_enter, LISTING | NAMED | TOP_OF_TREE },
    [RECORD_FILE] = { receive_file, LISTING | NAMED | TOP_FILE },
    [RECORD_LINK] = { receive_link, LISTING | NAMED },
    [RECORD_SPARE] = { receive_spare, LISTING | NAMED },
    [RECORD_LEAVE] = { receive_leave, LISTING },
    [RECORD_DESCEND] = { receive_descend, CONTENT | NAMED | TOP_OF_TREE },
    [RECORD_ASCEND] = { receive_ascend, CONTENT },
    [RECORD_BEGIN] = { receive_begin, CONTENT | NAMED | TOP_FILE },
    [RECORD_DATA] = { receive_piece, IN_FILE },
    [RECORD_KEEP] = { receive_piece, IN_FILE },
    [RECORD_HOLE] = { receive_piece, IN_FILE },
    [RECORD_END] = { receive_end, IN_FILE },
    [RECORD_ABANDON] = { receive_abandon, IN_FILE },
    [RECORD_PASS] = { receive_pass, BETWEEN_PASSES },
    [RECORD_FINISH] = { receive_pass, BETWEEN_PASSES },
};

/* Gives the top of the tree its name. */
static bool record_is_in_place(const struct receiver *receiver, struct record *record)
{
    unsigned flags = steps[record->head.type].flags;
    const struct dir *dir = flags & LISTING ? receiver->level->dir : receiver->position;
    bool named = *record->name;

    if (receiver->file.open || flags & IN_FILE)
        return receiver->file.open && flags & IN_FILE;
    if (flags & BETWEEN_PASSES)
        return !receiver->level->above && !receiver->position->parent;
    if (flags & CONTENT && receiver->request.dry_run)
        return false;
    if (dir->parent)
        return named == !!(flags & NAMED);
    g_strlcpy(record->name, receiver->dest->name, sizeof record->name);
    return !named && flags & (receiver->is_directory ? TOP_OF_TREE : TOP_FILE);
}

static bool receive_records(struct receiver *receiver, struct record *record)
{
    do {
        if (!inflow_next(receiver->in, record))
            return false;
        if (!record_is_in_place(receiver, record))
            return session_malformed(receiver->session, "a record is out of place");
        if (!steps[record->head.type].run(receiver, record))
            return false;
    } while (record->head.type != RECORD_FINISH);
    return true;
}

struct opening {
    struct wire_open head;
    const char *dest, *source_name, *tag, *excludes;
};

static bool opening_parse(struct sync_session *session, const struct message *message,
                          struct opening *opening)
{
    const char **texts[] = { &opening->dest, &opening->source_name, &opening->tag,
                             &opening->excludes };
    size_t at = sizeof opening->head;

    for (size_t i = 0; i < G_N_ELEMENTS(texts); i++) {
        if (at >= message->size)
            return session_malformed(session, "the opening is cut short");
        *texts[i] = (const char *)message->body + at;
        at += strlen(*texts[i]) + 1;
    }
    memcpy(&opening->head, message->body, sizeof opening->head);
    if (at != message->size || !*opening->dest || opening->head.clock_us < 0 ||
        opening->head.clock_us > INT64_MAX / 2)
        return session_malformed(session, "the opening has a field out of range");
    if (strchr(opening->source_name, '/') || str_equal(opening->source_name, ".") ||
        str_equal(opening->source_name, ".."))
        return session_malformed(session, "a name is a path, which could leave dest");
    return true;
}

/* Returns the path that was admitted. */
static char *receive_admit(struct receiver *receiver, const struct opening *opening)
{
    struct sync_session *session = receiver->session;
    const struct sync_hooks *hooks = session->hooks;
    uint64_t flags = opening->head.flags;

    receiver->clock_lead_us = g_get_real_time() - opening->head.clock_us;
    receiver->is_directory = flags & OPEN_DIRECTORY;
    receiver->request = (struct sync_request){
        .peer = session->peer,
        .dest = opening->dest,
        .name = flags & OPEN_LIKE_CP ? opening->source_name : "",
        .tag = opening->tag,
        .delete_extra = flags & OPEN_DELETE,
        .dry_run = flags & OPEN_DRY_RUN,
        .add_only = flags & OPEN_ADD_ONLY,
    };
    error_set(session->err, ERR_INVALID, "this end does not take that copy");
    g_autofree char *path =
        hooks->admit ? hooks->admit(hooks->data, &receiver->request, session->err) : NULL;

    if (!path)
        return NULL;
    return g_strconcat(path, g_str_has_suffix(opening->dest, "/") ? "/" : "", NULL);
}

static bool receive_run(struct receiver *receiver, const struct opening *opening, const char *path,
                        struct record *last)
{
    struct sync_session *session = receiver->session;
    struct dest *dest = dest_open(session, path, opening->source_name, opening->head.flags);

    if (!dest)
        return false;
    receiver->dest = dest;
    receiver->answers = answers_new(session);
    receiver->in = inflow_new(session, receiver->answers);
    receiver->ignore = ignore_new(opening->excludes, strlen(opening->excludes));
    receiver->commit = commit_new(&receiver->failures, receiver->request.add_only);
    receiver->position = dir_ref(dest->parent);
    level_push(receiver, dest->parent, dest->parent->fd >= 0 ? LEVEL_EXISTING : LEVEL_NEW);
    bool ended_well =
        session_send(session, MESSAGE_ACCEPT, &dest->accept, sizeof dest->accept, NULL, 0) &&
        receive_records(receiver, last);

    answers_free(g_steal_pointer(&receiver->answers));
    receive_interrupt(receiver);
    commit_free(g_steal_pointer(&receiver->commit));
    dest_release(dest);
    return ended_well;
}

static void receive_report(struct receiver *receiver, bool ended_well, const struct record *last)
{
    struct sync_session *session = receiver->session;
    const struct sync_hooks *hooks = session->hooks;
    struct error outcome = ended_well ? receiver->failures.first : *session->err;
    g_autofree char *failure = error_encode(&receiver->failures.first);

    if (!outcome.kind && !(last->head.flags & RECORD_FAULTLESS))
        error_set(&outcome, ERR_FAILED, "%s could not read all of the source",
                  gpt_peer_name(session->peer));
    if (hooks->finished)
        hooks->finished(hooks->data, &receiver->request,
                        receiver->dest ? receiver->dest->path : NULL,
                        outcome.kind ? &outcome : NULL);
    receiver->result.failed = receiver->failures.count;
    if (!ended_well || !session_send(session, MESSAGE_RESULT, &receiver->result,
                                     sizeof receiver->result, failure, strlen(failure)))
        session_abort(session);
}

static void receiver_done(struct receiver *receiver)
{
    basis_done(&receiver->file.basis);
    while (receiver->level)
        level_pop(receiver);
    dir_free(receiver->position);
    ignore_free(receiver->ignore);
    inflow_free(receiver->in);
    dest_free(receiver->dest);
}

void receive_session(struct sync_session *session)
{
    __attribute__((cleanup(receiver_done))) struct receiver receiver = {
        .session = session,
        .file = { .basis = BASIS_NONE, .fd = -1 },
    };
    AUTO(message) message = session_take(session);
    g_autofree char *path = NULL;
    struct opening opening = { .dest = "", .source_name = "", .tag = "", .excludes = "" };
    struct record last = { 0 };

    if (message && opening_parse(session, message, &opening))
        path = receive_admit(&receiver, &opening);
    if (path)
        receive_report(&receiver, receive_run(&receiver, &opening, path, &last), &last);
    else
        session_abort(session);
}
