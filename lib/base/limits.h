/* The limits that docs/format.md states. */
#ifndef RNGCKPT_BASE_LIMITS_H
#define RNGCKPT_BASE_LIMITS_H

#include <stdint.h>

#define LIMIT_RANKS (UINT32_C(1) << 20)
#define LIMIT_STATES 65536
#define LIMIT_NAME 255
#define LIMIT_STEP (INT64_C(1) << 53) /* the largest that every JSON tool keeps whole */
#define LIMIT_RANK_BYTES (UINT64_C(256) << 20)
#define LIMIT_MANIFEST_BYTES (UINT64_C(8) << 30)

#endif
