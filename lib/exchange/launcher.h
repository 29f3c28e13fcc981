/* What the launcher's environment says of this process, without connecting to anything. */
#ifndef RNGCKPT_EXCHANGE_LAUNCHER_H
#define RNGCKPT_EXCHANGE_LAUNCHER_H

#include <stdbool.h>
#include <stdint.h>

typedef struct {
    uint32_t rank;
    uint32_t world_size; /* 0 if only PMIx can tell */
    bool has_pmix;
} launcher_t;

launcher_t launcher_read(void);

#endif
