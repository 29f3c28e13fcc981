#include "store/flag_files.h"

#include "base/text.h"
#include "store/file.h"

#include <dirent.h>
#include <unistd.h>

int flag_create(const char *dir, const job_t *job, const char *what, rngckpt_error_t *err)
{
    path_t path;
    if (flag_path(&path, dir, job, what, err) || file_make_parent(path.text, err))
        return err->code;
    return file_create(path.text, err);
}

bool flag_exists(const char *dir, const job_t *job, const char *what)
{
    path_t path;
    rngckpt_error_t ignored;
    return flag_path(&path, dir, job, what, &ignored) == 0 && path_exists(path.text);
}

bool flag_take(const char *dir, const job_t *job, const char *what)
{
    path_t path;
    rngckpt_error_t ignored;
    return flag_path(&path, dir, job, what, &ignored) == 0 && unlink(path.text) == 0;
}

/* Count, and perhaps remove, the files whose names begin with `start`. */
static size_t sweep(const char *dir, const char *start, bool remove)
{
    path_t folder;
    size_t count = 0;
    DIR *listing = text_format(folder.text, sizeof folder.text, "%s/.notes", dir) ? opendir(folder.text) : NULL;
    if (!listing)
        return 0;
    for (const struct dirent *file; (file = readdir(listing));) {
        if (!text_starts_with(file->d_name, start))
            continue;
        count++;
        if (remove)
            unlinkat(dirfd(listing), file->d_name, 0);
    }
    closedir(listing);
    return count;
}

static size_t sweep_run(const char *dir, const job_t *job, const char *start, bool remove)
{
    char name[NAME_MAX + 1];
    return text_format(name, sizeof name, "%s.%u.%s", job->id, job->restart, start) ? sweep(dir, name, remove) : 0;
}

size_t flags_count(const char *dir, const job_t *job, const char *start)
{
    return sweep_run(dir, job, start, false);
}

void flags_take(const char *dir, const job_t *job, const char *start)
{
    sweep_run(dir, job, start, true);
}

void flags_remove(const char *dir, const job_t *job)
{
    char start[sizeof job->id + 1];
    path_t folder;
    text_format(start, sizeof start, "%s.", job->id);
    sweep(dir, start, true);
    if (text_format(folder.text, sizeof folder.text, "%s/.notes", dir))
        rmdir(folder.text);
}
