/* A POSIX record lock: it works over NFS, ends with its process, and is not inherited by a forked worker that outlives
 * it. A lost node's lock can linger on a file server, so the file names its holder, and a later run of the same job
 * replaces it: Slurm never runs a job twice at once. */
#include "store/lock.h"

#include "base/text.h"
#include "store/file.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

static job_t read_holder(int fd)
{
    job_t holder = {0};
    char text[64] = "";
    if (pread(fd, text, sizeof text - 1, 0) > 0) {
        char *rest = NULL;
        const char *id = strtok_r(text, " \n", &rest);
        if (id && text_to_u32(strtok_r(NULL, " \n", &rest), &holder.restart))
            text_format(holder.id, sizeof holder.id, "%s", id);
    }
    return holder;
}

static void write_holder(int fd, const job_t *job)
{
    char text[64];
    text_format(text, sizeof text, "%-40s %10u\n", job->id, job->restart);
    ssize_t ignored = pwrite(fd, text, strlen(text), 0); /* the lock holds without the name */
    (void)ignored;
}

int lock_take(const char *path, const job_t *job, int *fd, rngckpt_error_t *err)
{
    if (*fd >= 0)
        return 0;
    if (file_make_parent(path, err))
        return err->code;
    for (bool replaced = false;; replaced = true) {
        int file = open(path, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK, 0666);
        if (file < 0)
            return error_errno(err, "cannot write %s", path);
        struct flock lock = {.l_type = F_WRLCK, .l_whence = SEEK_SET};
        /* Any other error means a file system without locks, which must not stop the job. */
        if (fcntl(file, F_SETLK, &lock) == 0 || (errno != EACCES && errno != EAGAIN)) {
            write_holder(file, job);
            *fd = file;
            return 0;
        }
        job_t holder = read_holder(file);
        close(file);
        bool superseded = job->id[0] && strcmp(holder.id, job->id) == 0 && holder.restart < job->restart;
        if (replaced || !superseded || unlink(path) != 0)
            return error_set(err, RNGCKPT_ERR_BUSY,
                             "another live program%s%s holds %s; give this one its own RNGCKPT_NAME or directory",
                             holder.id[0] ? " in job " : "", holder.id, path);
    }
}
