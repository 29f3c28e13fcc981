/* A context's part in checking resumes. The public calls are in check.c. */
#ifndef RNGCKPT_CHECK_H
#define RNGCKPT_CHECK_H

#include "rngckpt.h"

#include <stdbool.h>

void check_open(rngckpt_t *ctx);
void check_close(rngckpt_t *ctx);

/* The program has looked for a checkpoint, restored, or begun without one. */
void check_started(rngckpt_t *ctx);

/* Collective, around each save. The second is called only if it succeeded. */
void check_saving(rngckpt_t *ctx);
void check_saved(rngckpt_t *ctx);

/* The part of check_saved that a save which the ranks make apart needs. */
void check_count_save(rngckpt_t *ctx);

/* An id becomes a file's name, and comes from a file that anyone may have written. */
bool check_is_id(const char *id);

/* Collective, after registered states were set. `differing` is one that does not read back as it was saved, or NULL. */
int check_restored(rngckpt_t *ctx, const char *differing, rngckpt_error_t *err);

void check_restored_mark(rngckpt_t *ctx, int64_t step);

#endif
