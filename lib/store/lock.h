#ifndef RNGCKPT_STORE_LOCK_H
#define RNGCKPT_STORE_LOCK_H

#include "base/error.h"
#include "base/job.h"

/* Hold the lock file `path`, in a directory that is made if need be, until `*fd` is closed or the process ends.
 * Does nothing if `*fd` is already open. Returns RNGCKPT_ERR_BUSY if a live process holds it. */
int lock_take(const char *path, const job_t *job, int *fd, rngckpt_error_t *err);

#endif
