/* The DIR of --rng-ckpt: a path with %j, %A, %a, %x, %u and %%. Uses nothing of Slurm, and never runs as root unless
 * the job is root's. */
#ifndef RNGCKPT_PLUGIN_PATTERN_H
#define RNGCKPT_PLUGIN_PATTERN_H

#include "base/path.h"

/* Gives a variable of the job's environment, or NULL. The result need only last until the next call. */
typedef const char *lookup_f(void *arg, const char *name);

/* The variables that pattern_job_dir may look up, ending with NULL. */
extern const char *const pattern_variables[];

/* Check the codes of `text`, and put the working directory before it if it is relative. */
int pattern_make(path_t *pattern, const char *text, rngckpt_error_t *err);

/* Check that the caller could make and write the directory, as far as that shows before the job has an id. */
int pattern_check_access(const path_t *pattern, rngckpt_error_t *err);

int pattern_expand(path_t *dir, const char *pattern, lookup_f *lookup, void *arg, rngckpt_error_t *err);

/* A step's directory: that of its batch script if it has one, else its pattern expanded. */
int pattern_job_dir(path_t *dir, lookup_f *lookup, void *arg, rngckpt_error_t *err);

#endif
