#include "store/flag_files.h"

#include "base/text.h"
#include "store/file.h"

#include <dirent.h>
#include <string.h>
#include <unistd.h>

int flag_path(path_t *path, const char *dir, const job_t *job, const char *what, rngckpt_error_t *err)
{
    return path_format(path, err, "%s/.notes/%s.%u.%s", dir, job->id, job->restart, what);
}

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

void flags_remove(const char *dir, const job_t *job)
{
    path_t notes;
    DIR *listing = text_format(notes.text, sizeof notes.text, "%s/.notes", dir) ? opendir(notes.text) : NULL;
    if (!listing)
        return;
    for (const struct dirent *file; (file = readdir(listing));)
        if (text_starts_with(file->d_name, job->id) && file->d_name[strlen(job->id)] == '.')
            unlinkat(dirfd(listing), file->d_name, 0);
    closedir(listing);
    rmdir(notes.text);
}
