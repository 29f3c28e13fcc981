/* A POSIX record lock: it works over NFS, ends with its process, and is not inherited by a forked worker that outlives
 * it. A lost node's lock can linger on a file server, so the file names its holder, and a later run of the same job
 * replaces it: Slurm never runs a job twice at once.
 *
 * Such a lock does not exclude its own process, and closing any descriptor of the file releases it. So the process
 * lists the locks that it holds, and does not open those files again. */
#include "store/lock.h"

#include "base/text.h"
#include "store/file.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

typedef struct held {
    struct held *next;
    int fd; /* the entry is free once this is closed */
    pid_t pid;
    dev_t device;
    ino_t inode;
} held_t;

static held_t *held;
static pthread_mutex_t guard = PTHREAD_MUTEX_INITIALIZER;

static void enter(void)
{
    pthread_mutex_lock(&guard);
}

static void leave(void)
{
    pthread_mutex_unlock(&guard);
}

static void guard_forks(void)
{
    pthread_atfork(enter, leave, leave);
}

static bool is_file(const held_t *entry, const struct stat *status)
{
    return entry->device == status->st_dev && entry->inode == status->st_ino;
}

static bool is_live(const held_t *entry)
{
    struct stat status;
    return entry->pid == getpid() && fstat(entry->fd, &status) == 0 && is_file(entry, &status);
}

static bool is_held_here(const char *path)
{
    struct stat status;
    for (const held_t *entry = held && stat(path, &status) == 0 ? held : NULL; entry; entry = entry->next)
        if (is_file(entry, &status) && is_live(entry))
            return true;
    return false;
}

static held_t *free_entry(void)
{
    held_t *entry = held;
    while (entry && is_live(entry))
        entry = entry->next;
    if (!entry && (entry = calloc(1, sizeof *entry))) {
        entry->next = held;
        held = entry;
    }
    return entry;
}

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

static int take(const char *path, const job_t *job, int *fd, rngckpt_error_t *err)
{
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

static int take_and_list(const char *path, const job_t *job, int *fd, rngckpt_error_t *err)
{
    struct stat status;
    if (is_held_here(path))
        return error_set(err, RNGCKPT_ERR_BUSY,
                         "another context of this process holds %s; close it, or give this one its own name", path);
    held_t *entry = free_entry();
    if (!entry)
        return error_memory(err);
    if (take(path, job, fd, err))
        return err->code;
    if (fstat(*fd, &status) == 0)
        *entry = (held_t){entry->next, *fd, getpid(), status.st_dev, status.st_ino};
    return 0;
}

int lock_take(const char *path, const job_t *job, int *fd, rngckpt_error_t *err)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (*fd >= 0)
        return 0;
    if (file_make_parent(path, err))
        return err->code;
    pthread_once(&once, guard_forks);
    enter();
    int code = take_and_list(path, job, fd, err);
    leave();
    return code;
}

bool lock_inspect(const char *path, job_t *holder)
{
    struct flock lock = {.l_type = F_WRLCK, .l_whence = SEEK_SET};
    int file = open(path, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
    *holder = (job_t){0};
    if (file < 0)
        return false;
    bool locked = fcntl(file, F_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
    *holder = read_holder(file);
    close(file);
    return locked;
}
