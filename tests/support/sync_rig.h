/*
 * sync_rig.h - two sync services in one process, over TLS on loopback.
 *
 * While a rig exists, root runs as another user, so that modes mean the same to everyone.
 */
#pragma once

#include "tests/support/unit.h"
#include "transports/sync/monitor.h"
#include "transports/sync/sync.h"

struct pair_options {
    uint64_t max_bandwidth;
    int64_t timeout_ms;
    bool bare_sender, bare_receiver; /* that end has no service, and the test plays its part */
};

struct pair_end {
    struct gpt_engine *engine;
    struct gpt_peer *peer;
    struct sync_service *service;
};

/* The receiver admits every dest but "forbidden". */
struct pair {
    struct pair_end sender, receiver;
    struct sync_stats stats; /* of the last push */
    struct error err;
    struct monitor monitor;
    GQueue heard; /* a line from each of the receiver's `finished` and `message` hooks */
    bool was_root;
};

struct pair *pair_new(const struct pair_options *given);
void pair_free(struct pair *pair);
DEFINE_AUTO(pair)

/* The source is "src" and the dest "dst", unless they are given. */
bool pair_push(struct pair *pair, struct sync_options options);
/* The next line of `heard`, which lasts until the next call. */
const char *pair_heard(struct pair *pair);

#define ASSERT_PUSHED(pair, ...)                                                                   \
    ASSERT_TEXT(pair_push(pair, (struct sync_options){ __VA_ARGS__ }) ? "" : (pair)->err.text, "")

#define ASSERT_PUSH_FAILS(pair, error_kind, part, ...)                                             \
    do {                                                                                           \
        CU_ASSERT_FALSE(pair_push(pair, (struct sync_options){ __VA_ARGS__ }));                    \
        ASSERT_INT((pair)->err.kind, error_kind);                                                  \
        ASSERT_CONTAINS((pair)->err.text, part);                                                   \
    } while (0)

/* Runs a script that must succeed. Its output, less the last newline, lasts until the next call. */
const char *script(const char *text);
/* The names under a directory, sorted, with a space after each. Lasts as script()'s output does. */
const char *tree_names(const char *path);
/* Every name, type, mode, time, target and content. The caller frees it. */
char *tree_describe(const char *path);

#define ASSERT_TREE(path, description)                                                             \
    do {                                                                                           \
        g_autofree char *found = tree_describe(path);                                              \
        ASSERT_TEXT(found, description);                                                           \
    } while (0)

#define ASSERT_SAME_TREES(source, dest)                                                            \
    do {                                                                                           \
        g_autofree char *wanted = tree_describe(source);                                           \
        ASSERT_TREE(dest, wanted);                                                                 \
    } while (0)
