/* The DIR of --rng-ckpt: a path with %j, %A, %a, %x, %u and %%. Uses nothing of Slurm, and never runs as root unless
 * the job is root's. */
#ifndef RNGCKPT_PLUGIN_PATTERN_H
#define RNGCKPT_PLUGIN_PATTERN_H

#include "base/path.h"

/* Gives a variable of the job's environment, or NULL. */
typedef const char *lookup_f(void *arg, const char *name);

/* Check the codes of `text`, and put the working directory before it if it is relative. */
int pattern_make(path_t *pattern, const char *text, rngckpt_error_t *err);

/* Check that the caller could make and write the directory, as far as that shows before the job has an id. */
int pattern_check_access(const path_t *pattern, rngckpt_error_t *err);

int pattern_expand(path_t *dir, const char *pattern, lookup_f *lookup, void *arg, rngckpt_error_t *err);

/* Whether the pattern has one of these codes, such as "jA". */
bool pattern_has(const char *pattern, const char *codes);

/* Check that the caller could make and write a directory with this absolute path. */
int directory_check_access(const path_t *wanted, rngckpt_error_t *err);

#endif
