#include "store/file.h"

#include "base/limits.h"
#include "store/temporary.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

int file_open(file_t *file, const char *path, rngckpt_error_t *err)
{
    struct stat status;
    int code = 0;
    *file = (file_t){.path = path, .fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY)};
    if (file->fd < 0 && errno == ENOENT)
        code = error_set(err, RNGCKPT_NONE, "%s does not exist", path);
    else if (file->fd < 0 || fstat(file->fd, &status) != 0)
        code = error_errno(err, "cannot read %s", path);
    else if (!S_ISREG(status.st_mode))
        code = error_set(err, RNGCKPT_ERR_IO, "cannot read %s: it is not a regular file", path);
    else
        file->size = (uint64_t)status.st_size;
    if (code)
        file_close(file);
    return code;
}

int file_read_at(const file_t *file, uint64_t offset, void *data, size_t size, rngckpt_error_t *err)
{
    for (size_t done = 0; done < size;) {
        ssize_t got = 0;
        if (offset <= file->size)
            got = pread(file->fd, (char *)data + done, size - done, (off_t)(offset + done));
        if (got == 0)
            return error_set(err, RNGCKPT_ERR_DAMAGED, "%s is cut short", file->path);
        if (got < 0 && errno != EINTR)
            return error_errno(err, "cannot read %s", file->path);
        done += got > 0 ? (size_t)got : 0;
    }
    return 0;
}

int file_load(const file_t *file, uint64_t offset, uint64_t size, bytes_t *out, rngckpt_error_t *err)
{
    if (offset > file->size || size > file->size - offset)
        return error_set(err, RNGCKPT_ERR_DAMAGED, "%s is cut short", file->path);
    if (size > LIMIT_MANIFEST_BYTES)
        return error_set(err, RNGCKPT_ERR_LIMIT, "%s is past the limit of %d GiB", file->path,
                         (int)(LIMIT_MANIFEST_BYTES >> 30));
    bytes_cut(out, 0);
    if (!bytes_extend(out, size))
        return error_memory(err);
    return file_read_at(file, offset, out->data, size, err);
}

void file_close(file_t *file)
{
    if (file->fd >= 0)
        close(file->fd);
    file->fd = -1;
}

int file_read(const char *path, bytes_t *out, rngckpt_error_t *err)
{
    file_t file;
    if (file_open(&file, path, err))
        return err->code;
    int code = file_load(&file, 0, file.size, out, err);
    file_close(&file);
    return code;
}

static bool write_pieces(int fd, const rngckpt_buffer_t *pieces, size_t count)
{
    size_t done = 0; /* of the first piece */
    while (count) {
        struct iovec batch[512];
        size_t used = count < sizeof batch / sizeof *batch ? count : sizeof batch / sizeof *batch;
        for (size_t i = 0; i < used; i++)
            batch[i] = (struct iovec){(char *)pieces[i].data + (i ? 0 : done), pieces[i].size - (i ? 0 : done)};
        ssize_t written = writev(fd, batch, (int)used);
        if (written < 0 && errno != EINTR)
            return false;
        done += written > 0 ? (size_t)written : 0;
        for (; count && done >= pieces->size; count--)
            done -= pieces++->size;
    }
    return true;
}

/* Takes over `fd`, which may be the -1 of a failed open. */
static int write_and_close(int fd, const char *path, const rngckpt_buffer_t *pieces, size_t count, rngckpt_error_t *err)
{
    int code = 0;
    if (fd < 0 || !write_pieces(fd, pieces, count) || fsync(fd) != 0)
        code = error_errno(err, "cannot write %s", path);
    if (fd >= 0 && close(fd) != 0 && !code)
        code = error_errno(err, "cannot write %s", path);
    return code;
}

static int sync_parent(const char *path, rngckpt_error_t *err)
{
    path_t dir;
    if (path_absolute(&dir, path, err))
        return err->code;
    path_up(&dir);
    int code = 0;
    int fd = open(dir.text, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    /* Some file systems cannot sync a directory, and one may be writable without being readable. */
    if (fd < 0 ? errno != EACCES : fsync(fd) != 0 && errno != EINVAL && errno != ENOTSUP)
        code = error_errno(err, "cannot sync the directory %s", dir.text);
    if (fd >= 0)
        close(fd);
    return code;
}

/* Give the file a second name, so that its first never vanishes. Some file systems have no links. */
static int keep_as(const char *path, const char *keep, rngckpt_error_t *err)
{
    path_t second;
    if (temporary_name(&second, path, err))
        return err->code;
    bool linked = link(path, second.text) == 0 && rename(second.text, keep) == 0;
    unlink(second.text); /* rename leaves it if `keep` is that file already */
    if (linked || rename(path, keep) == 0 || errno == ENOENT)
        return 0;
    return error_errno(err, "cannot rename %s to %s", path, keep);
}

/* `*swept` tells that the failure came from another job's temporary_sweep. */
static int replace_once(const char *path, const char *keep, const rngckpt_buffer_t *pieces, size_t count, bool *swept,
                        rngckpt_error_t *err)
{
    path_t temporary;
    *swept = false;
    if (temporary_name(&temporary, path, err))
        return err->code;
    int fd = open(temporary.text, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    int code = write_and_close(fd, path, pieces, count, err);
    if (!code && keep)
        code = keep_as(path, keep, err);
    if (!code && rename(temporary.text, path) != 0)
        code = error_errno(err, "cannot put %s in place", path);
    if (code && fd >= 0)
        *swept = unlink(temporary.text) != 0 && (errno == ENOENT || errno == ESTALE);
    return code;
}

int file_replace(const char *path, const char *keep, const rngckpt_buffer_t *pieces, size_t count, rngckpt_error_t *err)
{
    const int most_tries = 10;
    rngckpt_error_t cause;
    bool swept = false;
    for (int tries = 1; replace_once(path, keep, pieces, count, &swept, &cause); tries++)
        if (!swept || tries == most_tries)
            return (*err = cause).code;
    return sync_parent(path, err);
}

static int write_unsynced(const char *path, int flags, const rngckpt_buffer_t *pieces, size_t count,
                          rngckpt_error_t *err)
{
    int fd = open(path, O_WRONLY | O_CLOEXEC | O_NONBLOCK | flags);
    bool written = fd >= 0 && write_pieces(fd, pieces, count);
    return (fd >= 0 && close(fd) != 0) || !written ? error_errno(err, "cannot write %s", path) : 0;
}

int file_overwrite(const char *path, const rngckpt_buffer_t *pieces, size_t count, rngckpt_error_t *err)
{
    return write_unsynced(path, 0, pieces, count, err);
}

int file_append_unsynced(const char *path, rngckpt_buffer_t data, rngckpt_error_t *err)
{
    return write_unsynced(path, O_APPEND, &data, 1, err);
}

int file_create(const char *path, rngckpt_error_t *err)
{
    int fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (fd < 0)
        return errno == EEXIST ? error_set(err, RNGCKPT_ERR_BUSY, "%s exists", path)
                               : error_errno(err, "cannot write %s", path);
    close(fd);
    return 0;
}

int file_touch(const char *path, rngckpt_error_t *err)
{
    int fd = open(path, O_WRONLY | O_CREAT | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK, 0600);
    if (fd < 0)
        return error_errno(err, "cannot write %s", path);
    close(fd);
    return 0;
}

int file_append(const char *path, rngckpt_buffer_t data, rngckpt_error_t *err)
{
    return write_and_close(open(path, O_WRONLY | O_APPEND | O_CLOEXEC | O_NONBLOCK), path, &data, 1, err);
}

static int make_dirs(const char *path, rngckpt_error_t *err)
{
    path_t part;
    if (path_is_dir(path))
        return 0;
    for (const char *end = path; *end;) {
        end = strchrnul(end + 1, '/');
        if (path_format(&part, err, "%.*s", (int)(end - path), path))
            return err->code;
        if (mkdir(part.text, 0777) == 0) {
            if (sync_parent(part.text, err))
                return err->code;
            continue;
        }
        int cause = errno;
        if (!path_is_dir(part.text)) {
            errno = cause == EEXIST ? ENOTDIR : cause;
            return error_errno(err, "cannot make the directory %s", part.text);
        }
    }
    return 0;
}

int file_make_parent(const char *path, rngckpt_error_t *err)
{
    path_t dir;
    if (path_absolute(&dir, path, err))
        return err->code;
    path_up(&dir);
    return make_dirs(dir.text, err);
}
