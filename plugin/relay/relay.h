/* The relay: the top process of a task, with the user's program as its child.
 *
 * Under proctrack/cgroup Slurm signals only a task's top process, which is often torchrun or a shell that would die of
 * the stop signal, or a program that is not ready for it. The relay passes every signal on, with one exception: it
 * holds a stop signal for as long as its child has no handler for it. And it tells every context of the library in the
 * task that the signal has come, or that the job's time is nearly up. When a program has stopped, the relay has the job
 * requeued, and keeps the task alive until then. Otherwise it ends as its child did.
 *
 * It is a fork of the task's process, with the user's ids, and runs no other program in its place. */
#ifndef RNGCKPT_PLUGIN_RELAY_RELAY_H
#define RNGCKPT_PLUGIN_RELAY_RELAY_H

#include "base/error.h"
#include "base/relay_protocol.h"
#include "relay/limit.h"

#include <stdatomic.h>
#include <stdbool.h>
#include <sys/types.h>

/* For task_exit, which finishes the work of a relay that was killed. */
typedef struct {
    bool used;     /* a context has connected */
    bool same_dir; /* and means the directory that the helper knows */
    bool resumed;  /* and has restored a save */
    bool judged;   /* the relay has done all that the task's end calls for */
    bool saving;   /* a requeue waits for this task */
    bool requeue;  /* one is due */
    bool saved;    /* after a save */
} relay_report_t;

typedef struct {
    const char *helper;
    const char *const *environment; /* the helper's */
    const char *step;
    bool script;
    bool own_group;   /* the child leads a process group, as it would without a relay */
    bool steered;     /* the stop signal may be one that the script has sent to this step for ends of its own */
    bool watches;     /* programs stop before the time limit */
    uint32_t warning; /* the seconds of the job's --signal, or 0 */
    double patience;  /* the most seconds for which scripts may put off a requeue */
    uint32_t rank;
    uint64_t stop_signals;
    relay_report_t *report;       /* in shared memory */
    limit_shared_t *limit;        /* likewise */
    atomic_flag *requeue_claimed; /* likewise: of a node's tasks that the stop signal kills, only one acts */
} relay_options_t;

/* Fork. The parent becomes the relay and never returns. The child gets the name of the relay's socket. After a failure
 * the caller goes on without a relay. */
int relay_start(const relay_options_t *options, char name[RELAY_NAME_SIZE], rngckpt_error_t *err);

/* The relay's life, with all signals blocked and these descriptors open. */
enum {
    RELAY_LISTENER_FD = 3,
    RELAY_SIGNALS_FD
};
__attribute__((noreturn)) void relay_run(const relay_options_t *options, pid_t child);

#endif
