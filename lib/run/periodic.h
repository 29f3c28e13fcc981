/* The checkpoints in <dir>/periodic. The directory may be the user's working directory, or be shared by jobs, so each
 * file is named after its run: runs/GROUP/N/M has GROUP.N.M.ckpt, and the outer run runs/GROUP/N has GROUP.N.0.ckpt. */
#ifndef RNGCKPT_RUN_PERIODIC_H
#define RNGCKPT_RUN_PERIODIC_H

#include "base/path.h"

int periodic_path(path_t *path, const char *dir, const char *run, rngckpt_error_t *err);

/* What the paths of all runs in `group` begin with, before their numbers. */
int periodic_start(path_t *path, const char *dir, const char *group, rngckpt_error_t *err);

/* Whether `rest`, which follows a run's number in a name, is so many more numbers and the suffix. */
bool periodic_ends(const char *rest, int numbers);

/* Whether the file `name` belongs to a run on record, and unless `job` is NULL, to one that this job has last had. */
bool periodic_belongs(const char *dir, const char *name, const char *job);

/* Whether it is what a writer of a checkpoint that was killed has left. */
bool periodic_is_temporary(const char *name);

#endif
