/* torch.save writes a zip archive whose member <name>/data.pkl is stored without compression. The manifest is in that
 * pickle, or is the member <name>/rng_ckpt. Finding one stored member
 * takes less code than a zip library's interface, and adds nothing to what must load inside a user's Python. */
#include "store/torch_file.h"

#include "manifest/pickle.h"

#include <string.h>

enum {
    END_SIZE = 22,
    LOCATOR_SIZE = 20,
    END64_SIZE = 56,
    LISTING_SIZE = 46,
    LOCAL_SIZE = 30,
    COMMENT_MAX = 65535
};

typedef struct {
    uint64_t offset;
    uint64_t size;
} span_t;

static uint64_t little(const char *at, size_t size)
{
    uint64_t value = 0;
    while (size--)
        value = value << 8 | (uint8_t)at[size];
    return value;
}

static int damaged(const file_t *file, const char *cause, rngckpt_error_t *err)
{
    return error_set(err, RNGCKPT_ERR_DAMAGED, "%s is damaged: %s; resume from an earlier checkpoint", file->path,
                     cause);
}

static int find_directory(const file_t *file, bytes_t *tail, span_t *directory, rngckpt_error_t *err)
{
    uint64_t size = LOCATOR_SIZE + END_SIZE + COMMENT_MAX;
    size = size < file->size ? size : file->size;
    if (file_load(file, file->size - size, size, tail, err))
        return err->code;
    for (size_t after = size; after >= END_SIZE; after--) {
        const char *end = tail->data + after - END_SIZE;
        if (memcmp(end, "PK\5\6", 4) != 0 || little(end + 20, 2) != size - after)
            continue;
        *directory = (span_t){little(end + 16, 4), little(end + 12, 4)};
        if (end - tail->data < LOCATOR_SIZE || memcmp(end - LOCATOR_SIZE, "PK\6\7", 4) != 0)
            return 0;
        char end64[END64_SIZE];
        if (file_read_at(file, little(end - LOCATOR_SIZE + 8, 8), end64, sizeof end64, err))
            return err->code;
        *directory = (span_t){little(end64 + 48, 8), little(end64 + 40, 8)};
        return 0;
    }
    return damaged(file, "it is cut short", err);
}

/* A field that is all ones has its value in the zip64 extra, in the order: size, stored size, offset. */
static span_t listed_span(const char *listing, const char *extra, size_t extra_size)
{
    uint64_t fields[] = {little(listing + 24, 4), little(listing + 20, 4), little(listing + 42, 4)};
    for (size_t at = 0; at + 4 <= extra_size; at += 4 + little(extra + at + 2, 2)) {
        size_t next = at + 4;
        for (size_t i = 0; i < 3 && little(extra + at, 2) == 1; i++) {
            if (fields[i] == UINT32_MAX && next + 8 <= extra_size) {
                fields[i] = little(extra + next, 8);
                next += 8;
            }
        }
    }
    return (span_t){fields[2], fields[1]};
}

static int find_member(const file_t *file, const bytes_t *directory, const char *wanted, span_t *member,
                       rngckpt_error_t *err)
{
    for (size_t at = 0; at + LISTING_SIZE <= directory->size;) {
        const char *listing = directory->data + at;
        const char *name = listing + LISTING_SIZE;
        size_t name_size = little(listing + 28, 2);
        size_t extra_size = little(listing + 30, 2);
        at += LISTING_SIZE + name_size + extra_size + little(listing + 32, 2);
        if (memcmp(listing, "PK\1\2", 4) != 0 || at > directory->size)
            return damaged(file, "its zip directory is malformed", err);
        if (name_size < strlen(wanted) || memcmp(name + name_size - strlen(wanted), wanted, strlen(wanted)) != 0)
            continue;
        if (little(listing + 10, 2) != 0)
            return error_set(err, RNGCKPT_ERR_IO, "%s was compressed after torch.save; pack it again with zip -0",
                             file->path);
        char local[LOCAL_SIZE];
        *member = listed_span(listing, name + name_size, extra_size);
        if (file_read_at(file, member->offset, local, sizeof local, err))
            return err->code;
        member->offset += LOCAL_SIZE + little(local + 26, 2) + little(local + 28, 2);
        return 0;
    }
    return error_set(err, RNGCKPT_NONE, "%s is a zip archive, but not one from torch.save", file->path);
}

int torch_file_read_manifest(const file_t *file, bytes_t *text, rngckpt_error_t *err)
{
    span_t span = {0};
    rngckpt_buffer_t found;
    if (find_directory(file, text, &span, err) || file_load(file, span.offset, span.size, text, err))
        return err->code;
    if (find_member(file, text, "/rng_ckpt", &span, err) != RNGCKPT_NONE)
        return err->code ? err->code : file_load(file, span.offset, span.size, text, err);
    error_clear(err);
    if (find_member(file, text, "/data.pkl", &span, err) || file_load(file, span.offset, span.size, text, err))
        return err->code;
    if (pickle_find_manifest(bytes_view(text), &found, err))
        return err->code == RNGCKPT_NONE ? error_prefix(err, "%s: ", file->path) : damaged(file, err->text, err);
    memmove(text->data, found.data, found.size);
    bytes_cut(text, found.size);
    return 0;
}
