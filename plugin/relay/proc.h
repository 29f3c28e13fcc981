/* What /proc says of a process. */
#ifndef RNGCKPT_PLUGIN_RELAY_PROC_H
#define RNGCKPT_PLUGIN_RELAY_PROC_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

typedef struct {
    bool known;
    bool alive;
    /* Sets of signals. */
    uint64_t caught;
    uint64_t ignored;
    uint64_t blocked;
} proc_status_t;

proc_status_t proc_status(pid_t pid);

/* The number of the system call that a thread is waiting in, or -1. */
long proc_system_call(pid_t thread);

/* Whether the process would live on after this signal, because it has a handler or waits for signals. */
bool proc_handles(pid_t pid, const proc_status_t *status, int number);

/* Whether its first thread only waits for a child to end. */
bool proc_waits_for_child(pid_t pid);

/* Whether a launcher between the two has given `descendant` a rank. */
bool proc_was_given_rank(pid_t descendant, pid_t ancestor);

/* Kill the children of this process, which has one thread. False if it has none, or they cannot be listed. */
bool proc_kill_children(void);

bool proc_is_shell(pid_t pid);

#endif
