/* The exchange named "pmix": gather and scatter, each as one PMIx fence. */
#ifndef RNGCKPT_EXCHANGE_FENCE_H
#define RNGCKPT_EXCHANGE_FENCE_H

#include "base/bytes.h"
#include "base/error.h"

typedef struct {
    uint32_t rank;
    uint32_t world_size;
    double timeout;
    bytes_t buffer; /* the owner frees it */
} fence_t;

/* Connect, and check that PMIx has the ranks that `fence` names. */
int fence_connect(const fence_t *fence, rngckpt_error_t *err);

/* Find out whether fences carry data between nodes. In Slurm 22.05 the tree fence (PMIxFence=tree or
 * PMIxDirectConn=false) does not, and is no barrier either. Collective, with one answer for all. */
int fence_probe(fence_t *fence, bool *carries, rngckpt_error_t *err);

rngckpt_exchange_t fence_exchange(fence_t *fence);

#endif
