/* A whole manifest: its head, and the unparsed text of each rank's entry. */
#ifndef RNGCKPT_MANIFEST_MANIFEST_H
#define RNGCKPT_MANIFEST_MANIFEST_H

#include "base/path.h"
#include "manifest/entry.h"

typedef struct {
    path_t source; /* what messages call it */
    bytes_t text;
    head_t head;
    rngckpt_buffer_t *entries; /* by rank; they point into `text` or `respelled` */
    bytes_t respelled;
} manifest_t;

/* Fill `head` and `entries` from `text`. Every rank has exactly one entry afterwards, but none is verified. */
int manifest_parse(manifest_t *manifest, rngckpt_error_t *err);

/* Read the head from the start of a manifest in the writer's layout. False for any other text. */
bool manifest_parse_first_line(const char *text, size_t size, head_t *head);

int manifest_entry(const manifest_t *manifest, uint32_t rank, entry_t *entry, rngckpt_error_t *err);

/* Verify every entry. */
int manifest_verify(const manifest_t *manifest, rngckpt_error_t *err);

/* Frees everything and leaves `manifest` ready for another use. */
void manifest_free(manifest_t *manifest);

/* The pieces whose concatenation is a manifest: `first_line`, the entries with separators, and the end. The caller
 * frees the array. Returns NULL on failure. */
rngckpt_buffer_t *manifest_pieces(const bytes_t *first_line, const rngckpt_buffer_t *entries, uint32_t world_size,
                                  size_t *count, rngckpt_error_t *err);

#endif
