/* Removing the shares that no checkpoint needs any more.
 *
 * For each folder into which a checkpoint of a save is written, NAME.states has a note SAVE_ID.HASH.at with its path.
 * Scripts rename, copy and overwrite checkpoints, so what counts is which saves the files there, and in the folders
 * around it, refer to now. A save without a note, or one whose folders cannot be read, is kept, and so are the newest.
 */
#ifndef RNGCKPT_STORE_PRUNING_H
#define RNGCKPT_STORE_PRUNING_H

#include "manifest/head.h"

/* The save that a manifest or a reference names. */
bool pruning_read_id(const bytes_t *text, save_t *save);

/* Note that `folder` gets a checkpoint of the save `id`; NULL stands for an unknown place. Now and then it prunes. */
int pruning_note(const char *checks, const char *id, const char *folder, rngckpt_error_t *err);

#endif
