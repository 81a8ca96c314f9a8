/*
 * The test plays one end, and sends what no sender or receiver of ours would.
 */
#include "tests/support/sync_rig.h"

#include "transports/sync/wire.h"

#define WAIT_MS 20000
#define TEXTS "dst\0src\0\0"

struct line {
    struct wire_record head;
    const char *name, *data;
};

#define LINE(type, name, ...)                                                                      \
    {                                                                                              \
        { RECORD_##type, .mode = 0700, __VA_ARGS__ }, name                                         \
    }
#define LINE_WITH(type, name, data)                                                                \
    {                                                                                              \
        { RECORD_##type }, name, data                                                              \
    }

static void say(const struct pair_end *end, struct wire_header header, const void *body,
                size_t size)
{
    g_autoptr(GByteArray) bytes = g_byte_array_new();

    g_byte_array_append(bytes, (const uint8_t *)&header, sizeof header);
    g_byte_array_append(bytes, body, size);
    ASSERT_INT(gpt_notify(end->peer, bytes->data, bytes->len, WAIT_MS), GPT_OK);
}

/* The body of the next message of a type, as text, which lasts until the next call. */
static const char *hear(const struct pair_end *end, enum message_type type, uint64_t *session)
{
    static char text[1024];

    for (struct gpt_event *event; (event = gpt_receive(end->engine, NULL, WAIT_MS));) {
        const struct wire_header *header = event->data;
        bool wanted = event->kind == GPT_NOTIFICATION && header->type == type;

        if (wanted)
            g_strlcpy(text, (const char *)(header + 1), sizeof text);
        if (wanted && session)
            *session = header->session;
        gpt_event_free(event);
        if (wanted)
            return text;
    }
    return NULL;
}

static uint64_t say_open(const struct pair *pair, uint64_t flags, const char *texts, size_t size)
{
    static uint64_t session;
    struct wire_open open = { g_get_real_time(), OPEN_DIRECTORY | flags };
    g_autoptr(GByteArray) body = g_byte_array_new();

    g_byte_array_append(body, (const uint8_t *)&open, sizeof open);
    g_byte_array_append(body, (const uint8_t *)texts, size);
    say(&pair->sender, (struct wire_header){ WIRE_VERSION, MESSAGE_OPEN, ++session }, body->data,
        body->len);
    return session;
}

static GByteArray *frame_of(const struct line *lines)
{
    GByteArray *bytes = g_byte_array_set_size(g_byte_array_new(), sizeof(struct wire_frame));

    for (; lines->name; lines++) {
        struct wire_record head = lines->head;
        size_t size = lines->data ? strlen(lines->data) : 0;

        head.name_size = strlen(lines->name);
        head.data_size += size;
        g_byte_array_append(bytes, (const uint8_t *)&head, sizeof head);
        g_byte_array_append(bytes, (const uint8_t *)lines->name, head.name_size);
        g_byte_array_append(bytes, (const uint8_t *)lines->data, size);
    }
    struct wire_frame *frame = (void *)bytes->data;
    size_t size = bytes->len - sizeof *frame;

    *frame = (struct wire_frame){ sum_of(frame + 1, size), size };
    return bytes;
}

static void say_frame(const struct pair *pair, uint64_t flags, const GByteArray *frame)
{
    uint64_t session = say_open(pair, flags, TEXTS, sizeof TEXTS);

    say(&pair->sender, (struct wire_header){ WIRE_VERSION, MESSAGE_FRAME, session }, frame->data,
        frame->len);
}

static struct pair *pair_with_bare_sender(int64_t timeout_ms)
{
    struct pair *pair =
        pair_new(&(struct pair_options){ .timeout_ms = timeout_ms, .bare_sender = true });

    script("mkdir dst outside; echo safe >dst/f; echo safe >outside/f");
    return pair;
}

#define ASSERT_UNHARMED()                                                                          \
    ASSERT_TEXT(script("find . -mindepth 1 | sort | xargs; cat dst/f outside/f"),                  \
                "./dst ./dst/f ./outside ./outside/f\nsafe\nsafe")

static void test_malformed_records_are_refused(void)
{
    static const struct {
        const char *refusal;
        struct line lines[5];
        uint64_t flags;
    } cases[] = {
        { "could leave dest", { LINE(ENTER, ""), LINE(ENTER, "..") } },
        { "could leave dest", { LINE(DESCEND, ""), LINE(BEGIN, "../outside/f"), LINE(END, "") } },
        { "could leave dest", { LINE(ENTER, ""), LINE_WITH(LINK, "../outside/l", "x") } },
        { "out of place", { LINE(ENTER, "outside") } },
        { "out of place", { LINE_WITH(LINK, "", "outside") } },
        { "out of place", { LINE(BEGIN, ""), LINE(END, "") } },
        { "out of place", { LINE(LEAVE, "") } },
        { "out of place", { LINE(ASCEND, "") } },
        { "out of place", { LINE(ENTER, ""), LINE(FILE, "") } },
        { "out of place", { LINE(ENTER, ""), LINE(FINISH, "") } },
        { "out of place", { LINE_WITH(DATA, "", "x") } },
        { "out of place", { LINE(DESCEND, ""), LINE(BEGIN, "f"), LINE(END, "") }, OPEN_DRY_RUN },
        { "more content", { LINE(DESCEND, ""), LINE(BEGIN, "f"), LINE_WITH(DATA, "", "x") } },
        { "less content",
          { LINE(DESCEND, ""), LINE(BEGIN, "f", .size = 2), LINE_WITH(DATA, "", "x"),
            LINE(END, "") } },
        { "not here",
          { LINE(DESCEND, ""), LINE(BEGIN, "f", .size = 2), LINE(KEEP, "", .size = 2) } },
        { "not a path", { LINE(ENTER, ""), LINE(LINK, "l") } },
        { "out of range", { LINE(TYPE_COUNT, "") } },
        { "out of range", { LINE(DESCEND, ""), LINE(BEGIN, "f", .size = -1) } },
        { "cut short", { LINE(ENTER, "", .data_size = UINT32_MAX) } },
    };
    AUTO(pair) pair = pair_with_bare_sender(0);

    for (size_t i = 0; i < G_N_ELEMENTS(cases); i++) {
        g_autoptr(GByteArray) frame = frame_of(cases[i].lines);

        say_frame(pair, cases[i].flags, frame);
        const char *refusal = hear(&pair->sender, MESSAGE_ABORT, NULL);

        ASSERT_CONTAINS(refusal, "invalid malformed message from sender");
        ASSERT_CONTAINS(refusal, cases[i].refusal);
        ASSERT_UNHARMED();
    }
}

static void test_a_link_that_was_just_sent_is_not_followed(void)
{
    AUTO(pair) pair = pair_with_bare_sender(0);
    g_autoptr(GByteArray) frame =
        frame_of((const struct line[]){ LINE(ENTER, ""),
                                        LINE_WITH(LINK, "l", "../outside"),
                                        LINE(LEAVE, ""),
                                        LINE(DESCEND, ""),
                                        LINE(DESCEND, "l"),
                                        LINE(BEGIN, "f"),
                                        LINE(END, ""),
                                        LINE(ASCEND, "", .flags = RECORD_WANTED),
                                        LINE(ASCEND, ""),
                                        LINE(FINISH, ""),
                                        { { 0 } } });
    g_autofree char *before = tree_describe("outside");

    say_frame(pair, 0, frame);
    ASSERT_CONTAINS(pair_heard(pair), "dst/l/f: Not a directory");
    ASSERT_TREE("outside", before);
}

static void test_a_sender_is_held_to_the_options_that_were_admitted(void)
{
    AUTO(pair) pair = pair_with_bare_sender(0);
    g_autoptr(GByteArray) deletes = frame_of(
        (const struct line[]){ LINE(ENTER, ""),
                               LINE(LEAVE, "", .flags = RECORD_MAY_DELETE | RECORD_FAULTLESS),
                               LINE(FINISH, "", .flags = RECORD_FAULTLESS),
                               { { 0 } } });
    g_autoptr(GByteArray) overwrites = frame_of((const struct line[]){ LINE(DESCEND, ""),
                                                                       LINE(BEGIN, "f"),
                                                                       LINE(END, ""),
                                                                       LINE(ASCEND, ""),
                                                                       LINE(FINISH, ""),
                                                                       { { 0 } } });

    say_frame(pair, 0, deletes);
    ASSERT_CONTAINS(pair_heard(pair), "ok");
    say_frame(pair, OPEN_DELETE | OPEN_ADD_ONLY, deletes);
    ASSERT_CONTAINS(pair_heard(pair), "ok");
    say_frame(pair, OPEN_ADD_ONLY, overwrites);
    ASSERT_CONTAINS(pair_heard(pair), "dst/f: File exists");
    ASSERT_UNHARMED();
    say_frame(pair, OPEN_DELETE, deletes);
    ASSERT_CONTAINS(pair_heard(pair), "ok");
    ASSERT_TEXT(tree_names("dst"), "");
}

static void test_damaged_frames_are_refused(void)
{
    AUTO(pair) pair = pair_with_bare_sender(0);
    g_autoptr(GByteArray) frame = frame_of((const struct line[]){ LINE(DESCEND, ""),
                                                                  LINE(BEGIN, "f", .size = 1),
                                                                  LINE_WITH(DATA, "", "x"),
                                                                  LINE(END, ""),
                                                                  { { 0 } } });

    frame->data[frame->len - sizeof(struct wire_record) - 1] ^= 1;
    say_frame(pair, 0, frame);
    ASSERT_CONTAINS(hear(&pair->sender, MESSAGE_ABORT, NULL), "its checksum is wrong");
    say_frame(pair, 0, g_byte_array_set_size(frame, frame->len - 1));
    ASSERT_CONTAINS(hear(&pair->sender, MESSAGE_ABORT, NULL), "a frame has the wrong size");
    say_frame(pair, 0, g_byte_array_set_size(frame, 3));
    ASSERT_CONTAINS(hear(&pair->sender, MESSAGE_ABORT, NULL), "a frame was expected");
    ASSERT_UNHARMED();
}

static void test_malformed_openings_are_refused(void)
{
    static const char climbs[] = "dst\0../outside\0\0";
    AUTO(pair) pair = pair_with_bare_sender(0);

    say_open(pair, OPEN_LIKE_CP, climbs, sizeof climbs);
    ASSERT_CONTAINS(hear(&pair->sender, MESSAGE_ABORT, NULL), "could leave dest");
    say_open(pair, 0, "dst", 3);
    ASSERT_CONTAINS(hear(&pair->sender, MESSAGE_ABORT, NULL), "the opening is cut short");
    say(&pair->sender, (struct wire_header){ WIRE_VERSION + 1, MESSAGE_OPEN, 1 }, NULL, 0);
    ASSERT_CONTAINS(hear(&pair->sender, MESSAGE_ABORT, NULL), "speaks version 1 of sync, not 2");
    gpt_notify(pair->sender.peer, "hi", 2, WAIT_MS);
    ASSERT_CONTAINS(hear(&pair->sender, MESSAGE_ABORT, NULL), "shorter than a header");
    ASSERT_UNHARMED();
}

static void test_a_silent_sender_is_given_up(void)
{
    AUTO(pair) pair = pair_with_bare_sender(200);
    g_autoptr(GByteArray) frame = frame_of((const struct line[]){
        LINE(DESCEND, ""), LINE(BEGIN, "f", .size = 2), LINE_WITH(DATA, "", "x"), { { 0 } } });

    say_frame(pair, 0, frame);
    ASSERT_CONTAINS(pair_heard(pair), "sender has been silent for 200ms");
    ASSERT_UNHARMED();
}

static void *push_file(void *pair)
{
    pair_push(pair, (struct sync_options){ 0 });
    return NULL;
}

static void test_malformed_replies_are_refused(void)
{
    static const struct {
        enum message_type type;
        const char *body;
        size_t size;
        const char *refusal;
    } cases[] = {
        { MESSAGE_REPLY, "\x63\0\0\0", 4, "it answers more than was sent" },
        { MESSAGE_REPLY, "\0\0\0\0\x63", 5, "an unknown verdict" },
        { MESSAGE_REPLY, "", 0, "a reply was expected" },
        { MESSAGE_RESULT, "", 0, "the result came before the end" },
        { MESSAGE_ABORT, "invalid \033[2J", 12, "receiver: \\x1b[2J" },
    };
    AUTO(pair) pair = pair_new(&(struct pair_options){ .bare_receiver = true });
    const struct wire_accept accept = { 0 };

    script("echo f >src");
    for (size_t i = 0; i < G_N_ELEMENTS(cases); i++) {
        GThread *thread = g_thread_new("push", push_file, pair);
        struct wire_header header = { WIRE_VERSION, MESSAGE_ACCEPT };

        hear(&pair->receiver, MESSAGE_OPEN, &header.session);
        say(&pair->receiver, header, &accept, sizeof accept);
        header.type = cases[i].type;
        say(&pair->receiver, header, cases[i].body, cases[i].size);
        g_thread_join(thread);
        ASSERT_INT(pair->err.kind, ERR_INVALID);
        ASSERT_CONTAINS(pair->err.text, cases[i].refusal);
    }
}

const struct test tests[] = {
    { TEST(test_malformed_records_are_refused) },
    { TEST(test_a_link_that_was_just_sent_is_not_followed) },
    { TEST(test_a_sender_is_held_to_the_options_that_were_admitted) },
    { TEST(test_damaged_frames_are_refused) },
    { TEST(test_malformed_openings_are_refused) },
    { TEST(test_a_silent_sender_is_given_up) },
    { TEST(test_malformed_replies_are_refused) },
    { 0 },
};
