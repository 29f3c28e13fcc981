#ifndef RNGCKPT_SAVE_H
#define RNGCKPT_SAVE_H

#include "rngckpt.h"

/* As rngckpt_save_memory, with the id of a run in the manifest, or "". */
int save_to_memory(rngckpt_t *ctx, const char *run, int64_t step, rngckpt_buffer_t *manifest, rngckpt_error_t *out);

#endif
