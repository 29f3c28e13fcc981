#ifndef RNGCKPT_MANIFEST_PICKLE_H
#define RNGCKPT_MANIFEST_PICKLE_H

#include "base/error.h"

/* Find the manifest among the strings of a pickle, by stepping over its instructions. None is carried out.
 * Returns RNGCKPT_NONE if it has none. */
int pickle_find_manifest(rngckpt_buffer_t pickle, rngckpt_buffer_t *manifest, rngckpt_error_t *err);

#endif
