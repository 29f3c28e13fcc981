#include "exchange/inbox.h"

#include "exchange/parts.h"

#include <string.h>

void inbox_add(inbox_t *inbox, uint32_t rank, rngckpt_buffer_t messages)
{
    for (rngckpt_buffer_t message; parts_take(&messages, 1, &message);) {
        bytes_add(&inbox->bytes, &rank, sizeof rank);
        parts_add(&inbox->bytes, message);
    }
}

bool inbox_next(inbox_t *inbox, uint32_t *rank, rngckpt_buffer_t *message)
{
    if (inbox->bytes.failed || inbox->read == inbox->bytes.size) {
        inbox_clear(inbox);
        return false;
    }
    const char *at = inbox->bytes.data + inbox->read;
    rngckpt_buffer_t rest = {at + sizeof *rank, inbox->bytes.size - inbox->read - sizeof *rank};
    memcpy(rank, at, sizeof *rank);
    parts_take(&rest, 1, message);
    inbox->read = inbox->bytes.size - rest.size;
    return true;
}

void inbox_clear(inbox_t *inbox)
{
    bytes_free(&inbox->bytes);
    inbox->read = 0;
}
