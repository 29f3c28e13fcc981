#ifndef RNGCKPT_MANIFEST_DIGEST_H
#define RNGCKPT_MANIFEST_DIGEST_H

#include <stddef.h>
#include <stdint.h>

/* A SHA-256. */
typedef struct {
    uint8_t bytes[32];
} digest_t;

typedef struct {
    char text[2 * sizeof(digest_t) + 1];
} hex_t;

digest_t digest_of(const void *data, size_t size);
hex_t digest_hex(digest_t digest);

#endif
