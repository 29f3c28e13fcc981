/* The job's time limit, as a relay knows it. An admin, a suspension or a preemption can move the end, so a helper asks
 * Slurm every two minutes, and again before the relay acts. The relays of a step on one node share the answer. */
#ifndef RNGCKPT_PLUGIN_RELAY_LIMIT_H
#define RNGCKPT_PLUGIN_RELAY_LIMIT_H

#include "helper/arguments.h"

#include <stdatomic.h>
#include <sys/types.h>

typedef struct {
    _Atomic int64_t asked;    /* the clock, in milliseconds, at the last question */
    _Atomic int64_t answered; /* likewise, at the last one that has ended */
    job_times_t times;
} limit_shared_t;

typedef struct {
    limit_shared_t *shared;
    const char *helper;
    const char *const *environment;
    pid_t pid; /* of the helper, or 0; the relay reaps it */
    int answer;
    int64_t asked;
    double moved;     /* when the job last had SIGCONT, as after a suspension */
    double due_since; /* when the stop was first found due, or 0 */
} limit_t;

/* None of these calls waits. They are repeated until the answer has come. */

/* Whether the times are from a question that was asked after `since`, on the clock of clock_seconds. */
bool limit_knows(limit_t *limit, double since);

/* Whether the job's end is less than so many seconds away. */
bool limit_is_within(limit_t *limit, double seconds);

/* Whether a program whose slowest step and save take so many seconds must stop now, for the job to be requeued. */
bool limit_is_due(limit_t *limit, double step, double save);

/* Whether another program of the job, which may be slower, could be due. */
bool limit_is_near(limit_t *limit);

/* Call it when the helper has been reaped. */
void limit_take_answer(limit_t *limit);
void limit_close(limit_t *limit);

#endif
