/* The helper that runs beside a task during a stop. It does all that can hang on a file system or on Slurm, so that the
 * relay always passes signals on. */
#ifndef RNGCKPT_PLUGIN_RELAY_COMPANION_H
#define RNGCKPT_PLUGIN_RELAY_COMPANION_H

#include "helper/arguments.h"
#include "relay/relay.h"

#include <sys/types.h>

typedef struct {
    pid_t pid; /* 0 if none runs; the relay reaps it */
    int input; /* -1 once it has been told all */
} companion_t;

/* Start it, unless one runs. From then on a requeue waits for this task. */
void companion_start(companion_t *companion, const relay_options_t *options);

/* Tell it how the task has ended, or with NULL only that a requeue need not wait. */
void companion_tell(companion_t *companion, const task_end_t *end);

#endif
