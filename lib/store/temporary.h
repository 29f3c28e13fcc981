/* The files that a write goes to before its rename: .rng-ckpt.<hash of the final name>.<token>.tmp. No two writers
 * share one, which no lock could promise: on many file systems a lock holds only on its own node. */
#ifndef RNGCKPT_STORE_TEMPORARY_H
#define RNGCKPT_STORE_TEMPORARY_H

#include "base/path.h"

/* A new name beside `path`. */
int temporary_name(path_t *temporary, const char *path, rngckpt_error_t *err);

/* Whether a file's name has that form. */
bool temporary_is(const char *name);

/* Remove what killed writers left beside `path`: its own temporary files, and any that are an hour old. A live writer
 * that loses its file writes again. This lists the directory, so it is for a run's first write only. */
void temporary_sweep(const char *path);

#endif
