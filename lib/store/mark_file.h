/* A stored mark: a manifest of its own format that holds one rank. */
#ifndef RNGCKPT_STORE_MARK_FILE_H
#define RNGCKPT_STORE_MARK_FILE_H

#include "manifest/entry.h"

#define MARKS_SUFFIX ".marks"

int mark_file_write(const char *path, int64_t step, uint32_t rank, uint32_t world_size, const states_t *states,
                    rngckpt_error_t *err);

int mark_file_write_as(const char *path, const head_t *head, uint32_t rank, const states_t *states,
                       rngckpt_error_t *err);

/* Read and verify the mark of `rank`. Returns RNGCKPT_NONE if the file is missing. */
int mark_file_read(const char *path, uint32_t rank, save_t *save, entry_t *entry, rngckpt_error_t *err);

/* The same for any rank: the one in the file's name, or else the one that it holds. */
int mark_file_inspect(const char *path, uint32_t *rank, head_t *head, entry_t *entry, rngckpt_error_t *err);

/* Whether `name` is "rank-", a number and `suffix`. */
bool mark_file_rank(const char *name, const char *suffix, uint32_t *rank);

#endif
