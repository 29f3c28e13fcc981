#include "base/bytes.h"

#include <stdlib.h>
#include <string.h>

char *bytes_extend(bytes_t *bytes, size_t size)
{
    if (bytes->failed || size > SIZE_MAX / 2 - bytes->size) {
        bytes->failed = true;
        return NULL;
    }
    size_t needed = bytes->size + size + 1;
    if (needed > bytes->room) {
        size_t room = bytes->room + bytes->room / 2 + 256;
        room = needed > room ? needed : room;
        char *data = realloc(bytes->data, room);
        if (!data) {
            bytes->failed = true;
            return NULL;
        }
        bytes->data = data;
        bytes->room = room;
    }
    char *start = bytes->data + bytes->size;
    bytes->size += size;
    bytes->data[bytes->size] = '\0';
    return start;
}

void bytes_add(bytes_t *bytes, const void *data, size_t size)
{
    char *start = bytes_extend(bytes, size);
    if (start && size)
        memcpy(start, data, size);
}

void bytes_add_text(bytes_t *bytes, const char *text)
{
    bytes_add(bytes, text, strlen(text));
}

void bytes_cut(bytes_t *bytes, size_t size)
{
    bytes->size = size;
    bytes->failed = false;
    if (bytes->data)
        bytes->data[size] = '\0';
}

void bytes_empty(bytes_t *bytes)
{
    if (bytes->room > (size_t)256 << 20)
        bytes_free(bytes);
    bytes_cut(bytes, 0);
}

void bytes_free(bytes_t *bytes)
{
    free(bytes->data);
    *bytes = (bytes_t){0};
}
