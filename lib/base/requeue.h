#ifndef RNGCKPT_BASE_REQUEUE_H
#define RNGCKPT_BASE_REQUEUE_H

#include "base/error.h"

/* Requeue the job with this id, and no other task of its array. It runs squeue and scontrol from PATH.
 * Returns RNGCKPT_NONE if the job is already ending. */
int requeue_job(const char *id, rngckpt_error_t *err);

#endif
