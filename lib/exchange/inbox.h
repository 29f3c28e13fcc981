/* On rank 0, the messages that ranks have attached to a round. */
#ifndef RNGCKPT_EXCHANGE_INBOX_H
#define RNGCKPT_EXCHANGE_INBOX_H

#include "base/bytes.h"

typedef struct {
    bytes_t bytes; /* for each message its rank, then the message as a part */
    size_t read;
} inbox_t;

/* Add each of the parts in `messages`. */
void inbox_add(inbox_t *inbox, uint32_t rank, rngckpt_buffer_t messages);

/* Take the oldest message, valid until the next call. False if none is left, and the memory is then released. */
bool inbox_next(inbox_t *inbox, uint32_t *rank, rngckpt_buffer_t *message);
void inbox_clear(inbox_t *inbox);

#endif
