/* What the launcher's environment says of this process, without connecting to anything. */
#ifndef RNGCKPT_EXCHANGE_LAUNCHER_H
#define RNGCKPT_EXCHANGE_LAUNCHER_H

#include "base/error.h"

#include <stdbool.h>

typedef struct {
    uint32_t rank;
    uint32_t world_size; /* 0 if only PMIx can tell */
    uint32_t step;       /* Slurm's, or UINT32_MAX */
    bool has_pmix;       /* and its server is that of the launcher that gave the rank */
} launcher_t;

/* Fails, and leaves `launcher` without a size or PMIx, if the variables do not tell the rank. */
int launcher_read(launcher_t *launcher, rngckpt_error_t *err);

#endif
