/* Several ranks' messages in one buffer: each is its size in eight bytes, then its bytes. */
#ifndef RNGCKPT_EXCHANGE_PARTS_H
#define RNGCKPT_EXCHANGE_PARTS_H

#include "base/bytes.h"

/* Start a part, whose bytes the caller appends. The result is for parts_end. */
size_t parts_begin(bytes_t *out);
void parts_end(bytes_t *out, size_t begun);
void parts_add(bytes_t *out, rngckpt_buffer_t part);

/* Take `count` parts off the front of `rest`, into `parts` unless that is NULL. False if there are fewer. */
bool parts_take(rngckpt_buffer_t *rest, size_t count, rngckpt_buffer_t *parts);

#endif
