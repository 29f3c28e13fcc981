/* One context's writing of the record of saves. A run of saves under one name needs only one item. */
#ifndef RNGCKPT_STORE_RECORDER_H
#define RNGCKPT_STORE_RECORDER_H

#include "settings/settings.h"
#include "store/record.h"

typedef struct {
    const settings_t *settings;
    int lock;
    path_t path;
    record_item_t last;
    bool recorded; /* `last` is the record's last item */
    bool stored;   /* and its manifest is no longer awaited */
} recorder_t;

void recorder_open(recorder_t *recorder, const settings_t *settings);

/* Before a save's manifest or checkpoint is written. Does nothing without a directory. */
int recorder_announce(recorder_t *recorder, const path_t *checkpoint, const char *save_id, bool embedded,
                      rngckpt_error_t *err);

/* After the manifest of the save last announced is stored in a file of its own. */
void recorder_stored(recorder_t *recorder);

/* Take a checkpoint that this recorder has announced off the record. */
int recorder_retract(recorder_t *recorder, const path_t *checkpoint, rngckpt_error_t *err);

/* Release the lock. The process that owns the context first notes whether its last checkpoint was written. */
void recorder_close(recorder_t *recorder, bool owner);

#endif
