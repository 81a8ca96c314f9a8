/*
 * wire.h - what the agent, the spawner and a box's init say to each other, in sequenced packets.
 * An init outlives upgrades of the agent, so the numbers of messages and the keys of a command
 * stay.
 */
#pragma once

#include "providers/runtimes/cgroup.h"
#include "providers/runtimes/storage.h"

/* In the box's directory. Init listens on the first from when it is ready. */
#define CONTROL_SOCKET "control"
/* Locked from before a start until nothing of it is left. If not empty, the files may be lost. */
#define LOCK_FILE "lock"
/* Why a saver, which holds the lock, has not yet saved the files. */
#define UNSAVED_FILE "unsaved"

enum message_kind {
    MESSAGE_END,    /* never sent: the other side has gone */
    MESSAGE_FAILED, /* an error's kind and text */

    MESSAGE_START, /* to the spawner: START_* flags, and descriptors as below */
    MESSAGE_BORN,  /* from init, with its pidfd */
    MESSAGE_MAP,   /* from init, which waits for its ids, and back */
    MESSAGE_READY,

    MESSAGE_RUN,      /* to init: whether detached; the command, and its three unless a terminal */
    MESSAGE_SIGNAL,   /* to init: the number */
    MESSAGE_TERMINAL, /* with the master */
    MESSAGE_STATUS,
    MESSAGE_RESIZE, /* only within an OCI runtime's box: rows and columns, 16 bits each */
};

enum {
    START_PRIVILEGED = 1, /* the agent is root */
    START_SAVED = 2,      /* storage_in_memory() */
    START_UNIFIED = 4,    /* the first descriptor of the door is its directory */
};

enum {
    START_FD_LINK,
    START_FD_PLAN,
    START_FD_LOCK,
    START_FD_DOOR
};

#define MESSAGE_FDS_MAX (START_FD_DOOR + 1 + CGROUP_FILES_MAX)

struct message {
    int kind, value;
    int fds[MESSAGE_FDS_MAX];
    int fd_count;
    pid_t sender; /* if the receiver asked for credentials */
};

/* Never waits, and sets errno. */
bool message_send(int socket, const struct message *message);
void message_send_error(int socket, const struct error *err);
/* False if there is none yet. For MESSAGE_FAILED it sets err. */
bool message_receive(int socket, struct message *message, struct error *err);
/* Closes the descriptors of one that was received. */
void message_done(struct message *message);
#define AUTO_MESSAGE __attribute__((cleanup(message_done))) struct message

/* All that init is told. It is read in init, so that no other box's memory ever held it. */
struct plan {
    const char *directory; /* the box's */
    const char *program;
    const char *agent_directory; /* which no mount may show */
    struct layer layer;
    uid_t login_uid;
    gid_t login_gid;
    int64_t shm_bytes, pids;
    bool gpus;
    GArray *binds; /* of struct bind */
};

/*
 * Plans and commands travel as files in memory, since they may be larger than a packet. A writer
 * returns the descriptor, or -1. What a reader makes is kept for as long as its process.
 */
int plan_write(const struct box *box, const struct box_config *config, struct error *err);
bool plan_read(int fd, struct plan *plan, struct error *err);
int command_write(const struct box_command *command, struct error *err);
bool command_read(int fd, struct box_command *command, struct error *err);
