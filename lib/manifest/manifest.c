/* The writer puts the head on the first line and one rank on each line after it. A file still in that layout is split
 * at its line ends, and only the head is parsed here. Any other spelling is parsed whole. */
#include "manifest/manifest.h"

#include "base/limits.h"
#include "base/text.h"

#include <stdlib.h>
#include <string.h>

enum {
    FIRST_LINE_MAX = 2048
};

/* The line at `*at`, without its end. `*at` moves to the next. */
static rngckpt_buffer_t next_line(const char **at, const char *end)
{
    const char *start = *at;
    const char *stop = memchr(start, '\n', (size_t)(end - start));
    *at = stop ? stop + 1 : end;
    stop = stop ? stop : end;
    if (stop > start && stop[-1] == '\r')
        stop--;
    return (rngckpt_buffer_t){start, (size_t)(stop - start)};
}

static bool line_ends_with(rngckpt_buffer_t line, const char *end)
{
    size_t size = strlen(end);
    return line.size >= size && memcmp((const char *)line.data + line.size - size, end, size) == 0;
}

bool manifest_parse_first_line(const char *text, size_t size, head_t *head)
{
    char closed[FIRST_LINE_MAX + 2];
    rngckpt_buffer_t line = next_line(&text, text + (size < FIRST_LINE_MAX ? size : FIRST_LINE_MAX));
    if (!line_ends_with(line, ",\"ranks\":["))
        return false;
    memcpy(closed, line.data, line.size);
    closed[line.size] = ']';
    closed[line.size + 1] = '}';
    rngckpt_error_t ignored;
    json_t *root = jsonx_parse(closed, line.size + 2, NULL, &ignored);
    bool read = root && head_read(root, FORMAT_MANIFEST, head, &ignored) == 0;
    json_decref(root);
    return read;
}

static bool split_lines(manifest_t *manifest)
{
    const char *at = manifest->text.data;
    const char *end = at + manifest->text.size;
    uint32_t world_size = manifest->head.save.world_size;
    next_line(&at, end);
    for (uint32_t rank = 0; rank < world_size; rank++) {
        char start[32];
        text_format(start, sizeof start, "{\"rank\":%u,", rank);
        if (!text_starts_with(at, start))
            return false;
        rngckpt_buffer_t line = next_line(&at, end);
        bool last = rank + 1 == world_size;
        if (!line_ends_with(line, last ? "}}" : "}},"))
            return false;
        manifest->entries[rank] = (rngckpt_buffer_t){line.data, line.size - !last};
    }
    return text_starts_with(at, "]}") && at + 2 + strspn(at + 2, " \t\r\n") == end;
}

static int allocate_entries(manifest_t *manifest, rngckpt_error_t *err)
{
    free(manifest->entries);
    manifest->entries = calloc(manifest->head.save.world_size, sizeof *manifest->entries);
    return manifest->entries ? 0 : error_memory(err);
}

static int split_parsed(manifest_t *manifest, const json_t *ranks, rngckpt_error_t *err)
{
    uint32_t world_size = manifest->head.save.world_size;
    int64_t rank = 0;
    if (!json_is_array(ranks))
        return error_set(err, RNGCKPT_ERR_DAMAGED, "its \"ranks\" is missing or is not a list");
    for (size_t i = 0; i < json_array_size(ranks); i++) {
        json_t *entry = json_array_get(ranks, i);
        if (!jsonx_whole(entry, "rank", world_size - 1, &rank))
            return error_set(err, RNGCKPT_ERR_DAMAGED, "item %zu of its \"ranks\" has no \"rank\" from 0 to %u", i,
                             world_size - 1);
        if (manifest->entries[rank].size)
            return error_set(err, RNGCKPT_ERR_DAMAGED, "rank %u is in it twice", (unsigned)rank);
        size_t before = manifest->respelled.size;
        jsonx_add(&manifest->respelled, json_incref(entry));
        if (manifest->respelled.failed)
            return error_memory(err);
        manifest->entries[rank].size = manifest->respelled.size - before;
    }
    for (uint32_t missing = 0; missing < world_size; missing++)
        if (!manifest->entries[missing].size)
            return error_set(err, RNGCKPT_ERR_DAMAGED, "rank %u of %u is missing from it", missing, world_size);
    /* Only now has the buffer stopped moving. */
    const char *at = manifest->respelled.data;
    for (size_t i = 0; i < world_size; i++) {
        jsonx_whole(json_array_get(ranks, i), "rank", world_size - 1, &rank);
        manifest->entries[rank].data = at;
        at += manifest->entries[rank].size;
    }
    return 0;
}

static int parse(manifest_t *manifest, rngckpt_error_t *err)
{
    bytes_t *text = &manifest->text;
    if (text->size == 0)
        return error_set(err, RNGCKPT_ERR_DAMAGED, "it is empty");
    if (jsonx_decode(text, err))
        return err->code;
    if (manifest_parse_first_line(text->data, text->size, &manifest->head)) {
        if (allocate_entries(manifest, err))
            return err->code;
        if (split_lines(manifest))
            return 0;
    }
    json_t *root = jsonx_parse(text->data, text->size, NULL, err);
    bool failed = !root || head_read(root, FORMAT_MANIFEST, &manifest->head, err) || allocate_entries(manifest, err) ||
                  split_parsed(manifest, json_object_get(root, "ranks"), err);
    json_decref(root);
    return failed ? err->code : 0;
}

int manifest_parse(manifest_t *manifest, rngckpt_error_t *err)
{
    int code = parse(manifest, err);
    if (code == RNGCKPT_ERR_DAMAGED)
        return error_set(err, code, "%s is damaged: %s; resume from an earlier checkpoint", manifest->source.text,
                         err->text);
    return code ? error_prefix(err, "%s: ", manifest->source.text) : 0;
}

int manifest_entry(const manifest_t *manifest, uint32_t rank, entry_t *entry, rngckpt_error_t *err)
{
    if (entry_read(&manifest->head.save, rank, manifest->entries[rank], entry, err))
        return error_prefix(err, "%s: ", manifest->source.text);
    return 0;
}

int manifest_verify(const manifest_t *manifest, rngckpt_error_t *err)
{
    for (uint32_t rank = 0; rank < manifest->head.save.world_size; rank++) {
        entry_t entry;
        if (manifest_entry(manifest, rank, &entry, err))
            return err->code;
        states_free(&entry.states);
    }
    return 0;
}

void manifest_free(manifest_t *manifest)
{
    bytes_free(&manifest->text);
    bytes_free(&manifest->respelled);
    free(manifest->entries);
    manifest->entries = NULL;
}

rngckpt_buffer_t *manifest_pieces(const bytes_t *first_line, const rngckpt_buffer_t *entries, uint32_t world_size,
                                  size_t *count, rngckpt_error_t *err)
{
    uint64_t total = first_line->size + strlen(MANIFEST_END);
    for (uint32_t rank = 0; rank < world_size; rank++)
        total += entries[rank].size + 2;
    if (total > LIMIT_MANIFEST_BYTES) {
        error_format(err, RNGCKPT_ERR_LIMIT, "the manifest would be past the limit of %d GiB; register less state",
                     (int)(LIMIT_MANIFEST_BYTES >> 30));
        return NULL;
    }
    *count = 2 * (size_t)world_size + 1;
    rngckpt_buffer_t *pieces = first_line->failed ? NULL : malloc(*count * sizeof *pieces);
    if (!pieces) {
        (void)error_memory(err);
        return NULL;
    }
    pieces[0] = bytes_view(first_line);
    for (size_t rank = 0; rank < world_size; rank++) {
        const char *after = rank + 1 < world_size ? ",\n" : MANIFEST_END;
        pieces[2 * rank + 1] = entries[rank];
        pieces[2 * rank + 2] = (rngckpt_buffer_t){after, strlen(after)};
    }
    return pieces;
}
