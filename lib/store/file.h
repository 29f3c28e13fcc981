/* Files that are read with limits and written so that a crash leaves the old one or the new one. */
#ifndef RNGCKPT_STORE_FILE_H
#define RNGCKPT_STORE_FILE_H

#include "base/bytes.h"
#include "base/path.h"

typedef struct {
    const char *path;
    int fd;
    uint64_t size;
} file_t;

/* Open a regular file for reading. A FIFO or a device is refused without blocking. RNGCKPT_NONE if it is missing. */
int file_open(file_t *file, const char *path, rngckpt_error_t *err);
int file_read_at(const file_t *file, uint64_t offset, void *data, size_t size, rngckpt_error_t *err);

/* Replace the content of `out` with a part of the file. */
int file_load(const file_t *file, uint64_t offset, uint64_t size, bytes_t *out, rngckpt_error_t *err);
void file_close(file_t *file);

/* Open, load all and close. */
int file_read(const char *path, bytes_t *out, rngckpt_error_t *err);

/* Write the pieces to `path`, atomically and durably. With `keep`, the file that was there gets that name. */
int file_replace(const char *path, const char *keep, const rngckpt_buffer_t *pieces, size_t count,
                 rngckpt_error_t *err);

/* Add to an existing file, durably. */
int file_append(const char *path, rngckpt_buffer_t data, rngckpt_error_t *err);
int file_append_unsynced(const char *path, rngckpt_buffer_t data, rngckpt_error_t *err);

/* Write over the start of an existing file, neither atomically nor durably. */
int file_overwrite(const char *path, const rngckpt_buffer_t *pieces, size_t count, rngckpt_error_t *err);

/* Make an empty file that only its owner can read. Returns RNGCKPT_ERR_BUSY if there is one. */
int file_create(const char *path, rngckpt_error_t *err);

/* The same, but one that is there will do. Unlike a look at a name that is still missing, this leaves no absence in a
 * network file system's cache. */
int file_touch(const char *path, rngckpt_error_t *err);

/* Make the directories that lead to `path`, durably. */
int file_make_parent(const char *path, rngckpt_error_t *err);

#endif
