/* A buffer that grows. A failed allocation is remembered in `failed`, so a run of appends needs one check. */
#ifndef RNGCKPT_BASE_BYTES_H
#define RNGCKPT_BASE_BYTES_H

#include "rngckpt.h"

#include <stdbool.h>

typedef struct {
    char *data; /* once anything was added, a NUL follows the last byte */
    size_t size;
    size_t room;
    bool failed;
} bytes_t;

/* Add `size` bytes for the caller to fill. Returns them, or NULL. */
char *bytes_extend(bytes_t *bytes, size_t size);
void bytes_add(bytes_t *bytes, const void *data, size_t size);
void bytes_add_text(bytes_t *bytes, const char *text);

/* Keep the first `size` bytes and the memory, and forget a failure. */
void bytes_cut(bytes_t *bytes, size_t size);

/* As a cut to nothing, but the memory of a very large buffer is released. */
void bytes_empty(bytes_t *bytes);
void bytes_free(bytes_t *bytes);

static inline rngckpt_buffer_t bytes_view(const bytes_t *bytes)
{
    return (rngckpt_buffer_t){bytes->data, bytes->size};
}

#endif
