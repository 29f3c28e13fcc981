/* The ranks' shares of a save that they make apart: a file for each, in the format of a mark, until they are joined
 * into one manifest. They lie in NAME.states, beside the folder of checks by which each call finds them. */
#ifndef RNGCKPT_STORE_SHARES_H
#define RNGCKPT_STORE_SHARES_H

#include "base/path.h"
#include "manifest/entry.h"

#define SHARES_SUFFIX ".states"

/* What the names of all files of one save begin with. */
int shares_stem(path_t *stem, const char *checks, const char *id, rngckpt_error_t *err);

int share_write(const head_t *head, uint32_t rank, const states_t *states, rngckpt_error_t *err);

/* From the rank's own file, or else from the joined manifest. RNGCKPT_NONE if neither is there. */
int share_read(const char *checks, const save_t *save, uint32_t rank, entry_t *entry, rngckpt_error_t *err);

void share_remove(const char *checks, const char *id, uint32_t rank);

int shares_joined_path(path_t *path, const char *checks, const char *id, rngckpt_error_t *err);

/* RNGCKPT_NONE, with nothing changed, if a rank's share is missing. */
int shares_join(const char *checks, const char *id, rngckpt_error_t *err);

#endif
