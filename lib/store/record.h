/* <dir>/<name>.saves: the checkpoints that a job has saved for, oldest first, one JSON object on a line. An item comes
 * before its manifest and its checkpoint, so a later line tells that they were written. */
#ifndef RNGCKPT_STORE_RECORD_H
#define RNGCKPT_STORE_RECORD_H

#include "base/path.h"
#include "manifest/json.h"

#define RECORD_SUFFIX ".saves"
#define RECORD_DAMAGED_SUFFIX ".damaged"

/* Where an item's manifest is. Older records do not say. */
typedef enum {
    MANIFEST_UNTOLD,
    MANIFEST_FIRST,   /* a file of its own, stored before the checkpoint's name existed */
    MANIFEST_BESIDE,  /* a file of its own, for a name that existed */
    MANIFEST_EMBEDDED /* in the checkpoint */
} manifest_place_t;

typedef struct {
    path_t checkpoint; /* "" for a manifest in the directory */
    char save_id[128]; /* the first of a run of saves to this checkpoint */
    manifest_place_t place;
    bool written; /* the manifest was stored, and the checkpoint was seen afterwards */
    path_t dir;   /* where the record then was */
} record_item_t;

/* Add an item, durably. `written` is the save_id of the item before, if that is now known to be written, or NULL.
 * The oldest are dropped when the file has grown, and a damaged record is put aside with a warning. The caller holds
 * the name's lock. */
int record_add(const char *path, const record_item_t *item, const char *written, const warner_t *warner,
               rngckpt_error_t *err);

/* Say only that the last item is written. It is not synced: to lose it in a crash costs a warning at most. */
int record_confirm(const char *path, const char *save_id, rngckpt_error_t *err);

/* Drop every item so far of this checkpoint. */
int record_retract(const char *path, const char *checkpoint, rngckpt_error_t *err);

int record_path(path_t *path, const char *dir, const char *name, rngckpt_error_t *err);

/* The items as a JSON array, empty if there is no record, or NULL on failure. */
json_t *record_read(const char *path, rngckpt_error_t *err);
int record_item(const json_t *items, size_t index, record_item_t *item, rngckpt_error_t *err);

/* Whether the save `save_id` is the item's or a later one of the same run. */
bool record_item_covers(const record_item_t *item, const char *save_id);

/* Whether any item is from the run that made this save. */
bool record_knows_run(const json_t *items, const char *save_id);

#endif
