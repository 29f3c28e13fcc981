/* The helper's command lines. STEP is the step's id, or HELPER_SCRIPT_STEP.
 *
 *   task-exit after-tasks STEP DUTIES MARKS SECONDS
 *       From task_exit. DUTIES is a sum of the DUTY_ values. MARKS lists tasks, each with a comma after it, whose parts
 *       of the mark memory are to be stored; that memory is standard input. It is killed after SECONDS.
 *   task-exit beside-task STEP RANK
 *       From a relay, once a stop has begun. A requeue waits for the task until standard input gives a task_end_t, or
 *       ends. The exit status is one of the BESIDE_ values.
 *   task-exit beside-script
 *       From the relay of a script that handles the stop signal. Steps leave the requeue to that relay. It ends with
 *       BESIDE_STOPPED once a step has stopped, and otherwise when standard input ends or no stop has begun in a
 * minute. task-exit job-times From a relay. It writes a job_times_t to standard output. task-exit submitting PID From
 * the sbatch with that pid, inside a batch job. It notes whether the job's own script is submitted. */
#ifndef RNGCKPT_PLUGIN_HELPER_ARGUMENTS_H
#define RNGCKPT_PLUGIN_HELPER_ARGUMENTS_H

#include "stop/handover.h"

#include <stdbool.h>
#include <stdint.h>

#define HELPER_AFTER_TASKS "after-tasks"
#define HELPER_BESIDE_TASK "beside-task"
#define HELPER_BESIDE_SCRIPT "beside-script"
#define HELPER_JOB_TIMES "job-times"
#define HELPER_SUBMITTING "submitting"
#define HELPER_SCRIPT_STEP "script"
#define HELPER_PATIENCE 600                       /* seconds, unless RNGCKPT_TIMEOUT is set */
#define HELPER_IDLE_LIMIT "RNGCKPT_IDLE_REQUEUES" /* a variable */

#define DUTY_FAILED 1U     /* the first task of this node has failed */
#define DUTY_FIRST 2U      /* task 0 of the step has ended */
#define DUTY_USED 4U       /* and its relay has heard from the library */
#define DUTY_NOT_SAVING 8U /* a relay was killed while a requeue had to wait for its task */
#define DUTY_REQUEUE 16U   /* a relay could not finish a requeue */
#define DUTY_SAVED 32U     /* for a program that had saved */
#define DUTY_SAME_DIR 64U  /* task 0 has used the directory by the path that the helper knows */
#define DUTY_RESUMED 128U  /* and has restored a save */
#define DUTY_SIGTERM 256U  /* SIGTERM has ended task 0, and no relay has looked for the cause */

typedef struct {
    enum {
        END_PLAIN,
        END_SAVED,   /* a program stopped and saved */
        END_KILLED,  /* the stop signal killed it */
        END_UNSAVED, /* it stopped, and ended without a save */
        END_SIGTERM, /* it has had SIGTERM, which may begin a preemption */
    } kind;
    bool warned; /* the task has had SIGTERM or the stop signal */
    stopped_t program;
} task_end_t;

typedef struct {
    time_t start;
    time_t end; /* 0 if it is unknown */
    bool requeueable;
    bool preempted;
} job_times_t;

enum {
    BESIDE_DONE = 0,
    BESIDE_JOB_ENDS = 10,   /* Slurm is ending this run of the job */
    BESIDE_UNFINISHED = 11, /* it is not, and the task must not look successful */
    BESIDE_STOPPED = 12,
};

#endif
