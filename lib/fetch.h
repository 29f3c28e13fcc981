/* The first half of a restore: rank 0 reads the manifest and deals out its entries, and each rank verifies its own. */
#ifndef RNGCKPT_FETCH_H
#define RNGCKPT_FETCH_H

#include "context.h"

typedef struct {
    const char *checkpoint;
    const rngckpt_buffer_t *memory; /* if not NULL, the manifest's text */
    int64_t step;
} source_t;

/* Collective. Returns the verdict of all ranks so far. If that is 0, `err` may still hold this rank's own failure,
 * which the caller takes into fetch_confirm; if it does not, `ctx->fetched` and `ctx->handed` are filled. */
int fetch_entry(rngckpt_t *ctx, const source_t *source, rngckpt_error_t *err);

/* Collective: the verdict on what each rank did with its entry. After a resize, a new rank gives the digest of the
 * states that it starts with in `start`, and two that are alike are refused. */
int fetch_confirm(rngckpt_t *ctx, const digest_t *start, rngckpt_error_t *err);

#endif
