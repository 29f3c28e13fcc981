/* One rank's part of a manifest. Each rank writes and verifies its own. */
#ifndef RNGCKPT_MANIFEST_ENTRY_H
#define RNGCKPT_MANIFEST_ENTRY_H

#include "generators/states.h"
#include "manifest/digest.h"
#include "manifest/head.h"

typedef struct {
    char host[256];
    states_t states; /* sorted; the caller frees them */
} entry_t;

/* The checksum of sorted states, as docs/format.md defines it. */
digest_t entry_digest(const save_t *save, uint32_t rank, const states_t *states);

/* Append the entry as one line, without a line end. */
int entry_write(const save_t *save, uint32_t rank, const char *host, const states_t *states, bytes_t *out,
                rngckpt_error_t *err);

/* Parse and verify the entry of `rank`. On failure there is nothing to free. */
int entry_read(const save_t *save, uint32_t rank, rngckpt_buffer_t text, entry_t *entry, rngckpt_error_t *err);
int entry_read_parsed(const save_t *save, uint32_t rank, const json_t *root, entry_t *entry, rngckpt_error_t *err);

#endif
