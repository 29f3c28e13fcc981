/* What the library and the plugin's relay say to each other.
 *
 * The relay is the top process of a task. Each context connects to its abstract Unix socket, which needs neither an
 * inherited descriptor nor a shared file, so it is reached from behind torchrun and from inside a container. The
 * site's plugin meets older and newer libraries: both ends ignore a kind that they do not know.
 *
 * A context in a step also connects to the batch script's relay, if that is on its node, and only listens there. */
#ifndef RNGCKPT_BASE_RELAY_PROTOCOL_H
#define RNGCKPT_BASE_RELAY_PROTOCOL_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/socket.h>
#include <sys/un.h>

#define RELAY_PROCESS_NAME "rng-ckpt-relay"
#define RELAY_SOCKET_START "rng-ckpt." /* then its pid, a dot and a random number */
#define RELAY_NAME_SIZE 48

typedef enum {
    /* From the relay. */
    RELAY_STOP = 1, /* the task has had the stop signal, or the job's time is nearly up */
    RELAY_LEAVE,    /* the answer to RELAY_CLOSING */
    /* From a context. */
    RELAY_ASKING,  /* it calls rngckpt_should_stop; the value is its rank */
    RELAY_WORKING, /* it was told to go on, or has gone on although it was told to stop */
    RELAY_AGREED,  /* it was told to stop */
    RELAY_SAVED,   /* and has saved; the value is the step, or -1 for marks */
    RELAY_CLOSING, /* and closes */
    /* From the relay. */
    RELAY_UNHANDLED, /* the task has had the stop signal, and its top program has no handler for it */
    /* From a context. */
    RELAY_SAME_DIR,  /* its RNGCKPT_DIR has the path that the plugin's helper knows */
    RELAY_STRAY,     /* it has none of the job's variables */
    RELAY_RESUMED,   /* the value is 1 if it has restored a save, and 0 if it began from nothing */
    RELAY_STEP_TOOK, /* the value is the milliseconds between two queries; short times are not told */
    RELAY_SAVE_TOOK  /* likewise, with a save between them */
} relay_kind_t;

typedef struct {
    int64_t kind;
    int64_t value;
} relay_message_t;

/* Returns the address's size. */
socklen_t relay_address(const char *name, struct sockaddr_un *address);

/* The pid at the other end, or -1 if that is another user's process. It is 0 for one outside our pid namespace. */
pid_t relay_peer(int fd);

/* Neither waits. relay_receive gives 1 for a message, 0 if none has come, and -1 once the other end is gone. */
bool relay_send(int fd, relay_kind_t kind, int64_t value);
int relay_receive(int fd, relay_message_t *message);

#endif
