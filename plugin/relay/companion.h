/* The helper that runs beside a task during a stop. It does all that can hang on a file system or on Slurm, so that the
 * relay always passes signals on. */
#ifndef RNGCKPT_PLUGIN_RELAY_COMPANION_H
#define RNGCKPT_PLUGIN_RELAY_COMPANION_H

#include "helper/arguments.h"
#include "relay/relay.h"

#include <sys/types.h>

typedef struct {
    pid_t pid;  /* 0 if none runs; the relay reaps it */
    int input;  /* -1 once it has been told all */
    int status; /* of the last one: a BESIDE_ value, or another if it has failed */
} companion_t;

/* Start it, unless one runs. From then on a requeue waits for this task. */
void companion_start(companion_t *companion, const relay_options_t *options);

/* Start the one that makes the steps leave the requeue to the script's relay, unless it runs. */
void companion_start_for_script(companion_t *companion, const relay_options_t *options);

/* Call it for each child that has been reaped. */
void companion_reaped(companion_t *companion, pid_t pid, int status);

/* Tell it how the task has ended, or with NULL only that a requeue need not wait. */
void companion_tell(companion_t *companion, const task_end_t *end);

#endif
