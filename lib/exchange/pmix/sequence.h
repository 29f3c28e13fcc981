/* Programs that use PMIx one after another in the same tasks. The server keeps the keys of the earlier ones, and does
 * not reliably show them to a process, so each leaves an empty file in the server's directory, which goes with the
 * step. */
#ifndef RNGCKPT_EXCHANGE_SEQUENCE_H
#define RNGCKPT_EXCHANGE_SEQUENCE_H

#include <stdint.h>

/* How many programs of this rank came before this one. */
uint32_t sequence_take(const char *space, uint32_t rank);

/* Wait, for at most `timeout`, until all `local_size` ranks of the node have come to `turn`. A rank that is still
 * disconnecting from the turn before would be counted out of a fence that another has begun. */
void sequence_await(const char *space, uint32_t turn, uint32_t local_size, double timeout);

#endif
