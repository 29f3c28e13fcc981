/* The library's contexts in a task, as its relay knows them. */
#ifndef RNGCKPT_PLUGIN_RELAY_CLIENTS_H
#define RNGCKPT_PLUGIN_RELAY_CLIENTS_H

#include "helper/arguments.h"

#include <poll.h>
#include <stddef.h>
#include <sys/types.h>

enum {
    CLIENTS_MAX = 512
};

typedef struct {
    int fd; /* -1 once it has closed; it is then kept only if it has stopped */
    pid_t pid;
    bool asking;   /* it calls rngckpt_should_stop */
    bool leader;   /* it is rank 0 of its group */
    bool working;  /* it was told to go on at least once */
    bool stopping; /* it was told to stop, and has not gone on */
    bool saved;
    bool closing; /* it waits for RELAY_LEAVE */
} client_t;

typedef struct {
    int listener;
    bool stop;           /* the task has had the stop signal */
    bool unhandled;      /* and its top program had no handler for it */
    bool used;           /* a context has connected */
    bool same_dir;       /* one has said RELAY_SAME_DIR */
    bool stray;          /* one has said RELAY_STRAY */
    bool resumed;        /* one has restored a save */
    bool saved;          /* one has saved for a stop */
    bool led;            /* a leader has asked whether to stop */
    double saved_at;     /* when one last told of a save of any kind, or 0 */
    double continued;    /* when the task last had SIGCONT; a time that began before may hold a suspension */
    double slowest_step; /* seconds */
    double slowest_save;
    task_end_t end; /* END_SAVED if a leader has */
    size_t count;
    client_t items[CLIENTS_MAX];
} clients_t;

/* Add the descriptors to wait for, at most CLIENTS_MAX + 1, and give their number. */
size_t clients_list(const clients_t *clients, struct pollfd *fds);

/* Take new connections and all messages. Does not wait. */
void clients_serve(clients_t *clients);

/* Tell every context to stop, and each that connects later. */
void clients_stop(clients_t *clients);

/* Likewise, tell them that the task's top program has no handler for the signal. */
void clients_unhandled(clients_t *clients);

/* Whether this process asks whether to stop. */
bool clients_is_asking(const clients_t *clients, pid_t pid);

/* Whether a leader has done some work, and will ask again. */
bool clients_leader_working(const clients_t *clients);

/* Answer each context that closes after its save. */
void clients_let_leave(clients_t *clients);

/* Whether a process has stopped and not yet ended. With `expected`, one that has yet to stop counts too. */
bool clients_at_work(const clients_t *clients, bool expected);

/* The same of leaders, for whom a requeue must wait. One that has saved counts until the task ends. */
bool clients_leader_saving(const clients_t *clients, bool expected);

/* Whether a leader was told to stop, and has neither saved nor gone on. */
bool clients_leader_unsaved(const clients_t *clients);

/* Send a signal to each process that asks whether to stop. */
void clients_signal(const clients_t *clients, int number);

#endif
