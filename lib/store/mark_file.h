/* A stored mark: a manifest of its own format that holds one rank. */
#ifndef RNGCKPT_STORE_MARK_FILE_H
#define RNGCKPT_STORE_MARK_FILE_H

#include "manifest/entry.h"

int mark_file_write(const char *path, int64_t step, uint32_t rank, uint32_t world_size, const states_t *states,
                    rngckpt_error_t *err);

/* Read and verify the mark of `rank`. Returns RNGCKPT_NONE if the file is missing. */
int mark_file_read(const char *path, uint32_t rank, save_t *save, entry_t *entry, rngckpt_error_t *err);

#endif
