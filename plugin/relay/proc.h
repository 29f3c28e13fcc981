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

/* Kill the children of this process, which has one thread. False if it has none, or they cannot be listed. */
bool proc_kill_children(void);

bool proc_is_shell(pid_t pid);

#endif
