/*
 * pipe.c - send standard input to a peer's standard output, over a link.
 *
 *   cc pipe.c $(pkg-config --cflags --libs gpuprov-transfer) -o pipe
 *   ./pipe LINK PEER receive >file      on one node
 *   ./pipe LINK PEER send <file         on the other
 *
 * The receiver offers a buffer and says when it is free. The sender writes into it and says how
 * many bytes there are. Either end may be pipe.py instead.
 */
#include <gpuprov_transfer.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define BUFFER_BYTES (4 << 20)
#define WAIT_MS 60000

static void check(int good)
{
    if (good)
        return;
    fprintf(stderr, "pipe: %s\n", gpt_last_error());
    exit(1);
}

static void tell(struct gpt_peer *peer, uint64_t number)
{
    check(gpt_notify(peer, &number, sizeof number, WAIT_MS) == GPT_OK);
}

static uint64_t hear(struct gpt_engine *engine, struct gpt_peer *peer)
{
    struct gpt_event *event;
    uint64_t number;

    while ((event = gpt_receive(engine, peer, -1)) && event->kind == GPT_CONNECTED)
        gpt_event_free(event);
    check(event != NULL);
    if (event->kind != GPT_NOTIFICATION || event->size != sizeof number) {
        fprintf(stderr, "pipe: lost %s: %s\n", gpt_peer_name(peer), (char *)event->data);
        exit(1);
    }
    memcpy(&number, event->data, sizeof number);
    gpt_event_free(event);
    return number;
}

static void receive_output(struct gpt_engine *engine, struct gpt_peer *peer)
{
    struct gpt_region *inbox = gpt_allocate(engine, "inbox", BUFFER_BYTES, GPT_REMOTE_WRITE);
    uint64_t length;

    check(inbox != NULL);
    do {
        tell(peer, BUFFER_BYTES);
        length = hear(engine, peer);
        if (length > BUFFER_BYTES ||
            fwrite(gpt_region_address(inbox), 1, length, stdout) < length) {
            fprintf(stderr, "pipe: cannot write the output\n");
            exit(1);
        }
    } while (length > 0);
}

static void send_input(struct gpt_engine *engine, struct gpt_peer *peer)
{
    static char buffer[BUFFER_BYTES];
    struct gpt_batch *batch = gpt_batch_new(engine, 1);
    struct gpt_request request = {
        .op = GPT_WRITE,
        .local = gpt_register(engine, NULL, buffer, sizeof buffer, 0),
    };

    hear(engine, peer); /* the inbox is there */
    request.remote = gpt_segment_open(peer, "inbox", WAIT_MS);
    check(request.local && request.remote);
    while ((request.length = fread(buffer, 1, sizeof buffer, stdin)) > 0) {
        check(gpt_submit(batch, &request, 1) == GPT_OK && gpt_wait(batch, WAIT_MS) == GPT_OK);
        gpt_batch_reset(batch);
        tell(peer, request.length);
        hear(engine, peer);
    }
    tell(peer, 0);
}

int main(int argc, char **argv)
{
    struct gpt_engine *engine;
    struct gpt_peer *peer;

    if (argc != 4 || (strcmp(argv[3], "send") != 0 && strcmp(argv[3], "receive") != 0)) {
        fprintf(stderr, "usage: pipe LINK PEER send|receive\n");
        return 2;
    }
    engine = gpt_open_link(argv[1]);
    peer = engine ? gpt_peer_find(engine, argv[2]) : NULL;
    check(peer && gpt_peer_wait(peer, WAIT_MS) == GPT_OK);
    (strcmp(argv[3], "send") == 0 ? send_input : receive_output)(engine, peer);
    gpt_close(engine);
    return ferror(stdin) || fflush(stdout) != 0;
}
