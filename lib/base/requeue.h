/* Asking Slurm about a job, and ending its run. These run squeue, scontrol and scancel from PATH. */
#ifndef RNGCKPT_BASE_REQUEUE_H
#define RNGCKPT_BASE_REQUEUE_H

#include "base/error.h"
#include "base/job.h"

#include <stdbool.h>
#include <time.h>

typedef enum {
    RUN_GOING,
    RUN_REQUEUED,
    RUN_TIMED_OUT,
    RUN_ENDED /* in any other way, as by scancel */
} run_state_t;

typedef struct {
    run_state_t state;
    bool batch;
    bool heterogeneous;
    bool requeueable;
    bool preempted; /* while it is going: it is in its GraceTime */
    time_t start;
    time_t end;    /* when its time is up, or 0 */
    char name[64]; /* names this job, and no other task of its array */
} run_t;

/* What has become of this run of the job. */
int run_look_up(const job_t *job, run_t *run, rngckpt_error_t *err);

/* Slurm 26.05 takes a signal to one step of a heterogeneous job for a signal to the job. So the SIGKILL that srun sends
 * to its step at a requeue cancels the job. */
bool run_must_end_steps_first(const run_t *run);
bool run_has_steps(const run_t *run);

/* Send SIGTERM to the batch script. */
int run_end_script(const run_t *run, rngckpt_error_t *err);

/* Neither affects a job that has ended since it was looked up. */
int run_requeue(const run_t *run, rngckpt_error_t *err);
int run_cancel(const run_t *run, rngckpt_error_t *err);

#endif
