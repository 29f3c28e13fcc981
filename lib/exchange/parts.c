#include "exchange/parts.h"

#include <string.h>

size_t parts_begin(bytes_t *out)
{
    bytes_extend(out, sizeof(uint64_t));
    return out->size;
}

void parts_end(bytes_t *out, size_t begun)
{
    uint64_t size = out->size - begun;
    if (!out->failed)
        memcpy(out->data + begun - sizeof size, &size, sizeof size);
}

void parts_add(bytes_t *out, rngckpt_buffer_t part)
{
    size_t begun = parts_begin(out);
    bytes_add(out, part.data, part.size);
    parts_end(out, begun);
}

bool parts_take(rngckpt_buffer_t *rest, size_t count, rngckpt_buffer_t *parts)
{
    for (size_t i = 0; i < count; i++) {
        uint64_t size = 0;
        if (rest->size < sizeof size)
            return false;
        memcpy(&size, rest->data, sizeof size);
        if (size > rest->size - sizeof size)
            return false;
        const char *data = (const char *)rest->data + sizeof size;
        if (parts)
            parts[i] = (rngckpt_buffer_t){data, size};
        *rest = (rngckpt_buffer_t){data + size, rest->size - sizeof size - size};
    }
    return true;
}
