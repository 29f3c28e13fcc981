/* Where a recorded checkpoint is after the job's directory has been moved or copied. It keeps its place relative to the
 * directory. A directory that was moved may also have left its checkpoints behind; a copy must not use those, since
 * the original's job may overwrite them. */
#ifndef RNGCKPT_STORE_RELOCATION_H
#define RNGCKPT_STORE_RELOCATION_H

#include "store/record.h"

typedef enum {
    RELOCATION_NONE,    /* the path is as recorded */
    RELOCATION_CARRIED, /* it is now another */
    RELOCATION_FOREIGN  /* `dir` is a copy, and the path is the original's */
} relocation_t;

/* Correct the checkpoint of an item that was read from the record `name` in `dir`. */
relocation_t relocate(record_item_t *item, const char *dir, const char *name);

#endif
