/* Which entries of DIR/periodic are ours to remove. DIR may be the user's working directory, with a folder of that
 * name. */
#ifndef RNGCKPT_STORE_PERIODIC_H
#define RNGCKPT_STORE_PERIODIC_H

#include "base/bytes.h"

#include <stdbool.h>

/* Add the names of the periodic checkpoints in all records of `dir`. What cannot be read is left out. */
void periodic_list(const char *dir, bytes_t *names);

/* Whether `name` is one of these, one of these with a further suffix as a sidecar has, or a temporary file of ours. */
bool periodic_owns(const bytes_t *names, const char *name);

#endif
