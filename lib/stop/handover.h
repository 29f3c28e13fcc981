/* Handing a stopped job back to Slurm. The plugin's helper does it, or the library where there is no plugin. */
#ifndef RNGCKPT_STOP_HANDOVER_H
#define RNGCKPT_STOP_HANDOVER_H

#include "base/requeue.h"

#define HANDOVER_IDLE_LIMIT 5
#define HANDOVER_SECONDS 10 /* before the job's end, no wait goes on */

typedef struct {
    const char *dir;        /* where the job's flag files are, or NULL */
    const char *dir_option; /* how the user gives a new job that directory */
    job_t job;
    double patience;     /* the most seconds to wait for programs that are still saving */
    uint32_t idle_limit; /* the most requeues in a row without progress */
    const warner_t *warner;
} handover_t;

typedef struct {
    bool saved;
    bool worked;  /* it had been at work before the stop */
    bool afresh;  /* it is known to have begun from nothing */
    int64_t step; /* of the save, or -1 */
} stopped_t;

/* Record that a program has stopped. It made progress if it worked, and saved another step than at the last run's stop,
 * unless that stop's save was never restored. */
void handover_record(const handover_t *handover, const stopped_t *stopped);

/* Wait until no program of the job is saving, or for `patience`, but no later than shortly before `end` (0 for none).
 */
void handover_await_savers(const handover_t *handover, time_t end);

/* Wait for the programs that are saving, and requeue the job. A batch job that cannot be requeued is cancelled, so that
 * its script does not go on; the cause goes to the warner. RUN_GOING means that neither could be done. */
run_state_t handover_requeue(const handover_t *handover);

/* Tell the user what has become of the job, and how to go on if it is not requeued. */
void handover_report(const handover_t *handover, run_state_t state, bool saved);

#endif
