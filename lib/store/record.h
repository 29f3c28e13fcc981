/* <dir>/<name>.saves: the checkpoints that a job has saved for, oldest first, one JSON object on a line. */
#ifndef RNGCKPT_STORE_RECORD_H
#define RNGCKPT_STORE_RECORD_H

#include "base/path.h"
#include "manifest/json.h"

#define RECORD_SUFFIX ".saves"

typedef struct {
    path_t checkpoint; /* "" for a manifest in the directory */
    char save_id[128]; /* the first of a run of saves to this checkpoint */
} record_item_t;

/* Add an item, durably. The oldest are dropped when the file has grown. The caller holds the name's lock. */
int record_add(const char *dir, const char *name, const char *checkpoint, const char *save_id, rngckpt_error_t *err);

/* The items as a JSON array, empty if there is no record, or NULL on failure. */
json_t *record_read(const char *dir, const char *name, rngckpt_error_t *err);

/* Decode one item. If `dir` has moved, and the checkpoint with it, the path is the new one. */
int record_item(const json_t *items, size_t index, const char *dir, record_item_t *item, rngckpt_error_t *err);

/* Whether the save `save_id` is the item's or a later one of the same run. */
bool record_item_covers(const record_item_t *item, const char *save_id);

#endif
