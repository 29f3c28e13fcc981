#ifndef RNGCKPT_MARK_H
#define RNGCKPT_MARK_H

#include "rngckpt.h"

/* As the context closes: store the last mark, and release the marks' memory and lock. */
void mark_finish(rngckpt_t *ctx);

#endif
