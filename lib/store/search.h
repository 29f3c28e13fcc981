/* Finding the newest whole checkpoint from a job's record of saves. */
#ifndef RNGCKPT_STORE_SEARCH_H
#define RNGCKPT_STORE_SEARCH_H

#include "base/path.h"
#include "manifest/head.h"

typedef struct {
    path_t checkpoint; /* "" for a manifest in the directory */
    path_t manifest;
    head_t head;
} found_t;

/* What the user would resume from: the checkpoint, or the manifest if that is all there is. */
static inline const char *found_path(const found_t *found)
{
    return found->checkpoint.text[0] ? found->checkpoint.text : found->manifest.text;
}

/* Warns of each newer checkpoint that it passes over. Returns RNGCKPT_NONE if no checkpoint was ever written or is
 * left, and an error if there are some but none is whole. */
int search_name(const char *dir, const char *name, const warner_t *warner, found_t *found, rngckpt_error_t *err);

/* The newest of all the programs that share `dir`. */
int search_dir(const char *dir, const warner_t *warner, found_t *found, rngckpt_error_t *err);

#endif
