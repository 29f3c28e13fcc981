/* A context's part in stopping on the stop signal. The public calls are in stop.c. */
#ifndef RNGCKPT_STOP_H
#define RNGCKPT_STOP_H

#include "rngckpt.h"

/* Called on every rank as the context opens, after each save that succeeded, and as it closes. */
void stop_open(rngckpt_t *ctx);
void stop_saved(rngckpt_t *ctx);
void stop_finish(rngckpt_t *ctx);

#endif
