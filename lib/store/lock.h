#ifndef RNGCKPT_STORE_LOCK_H
#define RNGCKPT_STORE_LOCK_H

#include "base/error.h"
#include "base/job.h"

#include <stdbool.h>

#define LOCK_SUFFIX ".lock"

/* Hold the lock file `path`, in a directory that is made if need be, until `*fd` is closed or the process ends.
 * Does nothing if `*fd` is already open. Returns RNGCKPT_ERR_BUSY if a live process holds it, even this one. */
int lock_take(const char *path, const job_t *job, int *fd, rngckpt_error_t *err);

/* For a process that takes no locks: whether another holds this one, and which job last did. */
bool lock_inspect(const char *path, job_t *holder);

#endif
