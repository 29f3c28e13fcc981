/* Which directory a job uses. Tasks of an array, and jobs that have the same id, get different ones. Uses nothing of
 * Slurm, and never runs as root unless the job is root's. */
#ifndef RNGCKPT_PLUGIN_JOB_DIR_H
#define RNGCKPT_PLUGIN_JOB_DIR_H

#include "pattern.h"

/* The variables that these functions may look up, ending with NULL. */
extern const char *const job_dir_variables[];

/* The directory that the plugin gives a step: that of its batch script if it has one, else its pattern expanded. */
int job_dir_given(path_t *dir, lookup_f *lookup, void *arg, rngckpt_error_t *err);

/* The user's own RNGCKPT_DIR, or NULL. It counts if a batch script has set it, or if the user did not give the flag. */
const char *job_dir_own(lookup_f *lookup, void *arg);

/* The directory that the step's programs use, as far as the plugin can tell. */
int job_dir_used(path_t *dir, lookup_f *lookup, void *arg, rngckpt_error_t *err);

/* Call it once, before the first task of a job's first run. If a directory that is named by the job's id holds saves
 * already, they are another job's, and this job gets a new directory beside it. */
void job_dir_claim(lookup_f *lookup, void *arg, const warner_t *warner);

#endif
