#include "pattern.h"

#include <errno.h>
#include <pwd.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    ROOM_FOR_FILES = 256 /* the longest name that the library adds to the directory */
};

static const char *value_of(char code, lookup_f *lookup, void *arg)
{
    const char *value = NULL;
    switch (code) {
    case '%':
        return "%";
    case 'a':
        value = lookup(arg, "SLURM_ARRAY_TASK_ID");
        return value ? value : "4294967294"; /* as in the name of a job's output file */
    case 'A':
        value = lookup(arg, "SLURM_ARRAY_JOB_ID");
        value = value ? value : lookup(arg, "SLURM_JOB_ID");
        break;
    case 'j':
        value = lookup(arg, "SLURM_JOB_ID");
        break;
    case 'x':
        value = lookup(arg, "SLURM_JOB_NAME");
        break;
    case 'u':
        value = lookup(arg, "SLURM_JOB_USER");
        break;
    default:
        return NULL;
    }
    return value && strcmp(value, ".") != 0 && strcmp(value, "..") != 0 ? value : "_";
}

int pattern_expand(path_t *dir, const char *pattern, lookup_f *lookup, void *arg, rngckpt_error_t *err)
{
    size_t used = 0;
    size_t component = 0;
    for (const char *at = pattern; *at; at++) {
        bool literal = *at != '%';
        const char *text = literal ? (char[]){*at, '\0'} : value_of(*++at, lookup, arg);
        if (!text)
            return error_set(err, RNGCKPT_ERR_USAGE, "%%%.1s is not one of %%j, %%A, %%a, %%x, %%u and %%%%", at);
        for (; *text; text++) {
            /* A job's name stays one component. */
            dir->text[used] = *text;
            if (!literal && *text == '/')
                dir->text[used] = '_';
            component = dir->text[used++] == '/' ? 0 : component + 1;
            if (used >= PATH_MAX - ROOM_FOR_FILES || component > NAME_MAX)
                return error_set(err, RNGCKPT_ERR_LIMIT, "the path is longer than %d bytes, or a name in it than %d",
                                 PATH_MAX - ROOM_FOR_FILES - 1, NAME_MAX);
        }
    }
    dir->text[used] = '\0';
    return 0;
}

/* Stands for the values that are unknown at submit. No real path has it. */
#define UNKNOWN "\x01"

static const char *lookup_at_submit(void *user, const char *name)
{
    return user && strcmp(name, "SLURM_JOB_USER") == 0 ? user : UNKNOWN;
}

int pattern_make(path_t *pattern, const char *text, rngckpt_error_t *err)
{
    path_t here = {""};
    path_t escaped;
    path_t joined;
    size_t used = 0;
    if (!*text)
        return error_set(err, RNGCKPT_ERR_USAGE, "the directory is empty; name one, or leave out the = sign");
    if (text[0] == '~')
        return error_set(err, RNGCKPT_ERR_USAGE, "nothing expands ~ here; write the path in full, or start it with ./");
    if (text[0] != '/' && path_absolute(&here, ".", err))
        return err->code;
    for (const char *at = here.text; *at && used < PATH_MAX - 2; at++) {
        if (*at == '%')
            escaped.text[used++] = '%';
        escaped.text[used++] = *at;
    }
    escaped.text[used] = '\0';
    if (path_format(&joined, err, "%s/%s", escaped.text, text) || path_absolute(pattern, joined.text, err))
        return err->code;
    return pattern_expand(&joined, pattern->text, lookup_at_submit, NULL, err);
}

bool pattern_has(const char *pattern, const char *codes)
{
    for (const char *at = strchr(pattern, '%'); at && at[1]; at = strchr(at + 2, '%'))
        if (strchr(codes, at[1]))
            return true;
    return false;
}

int directory_check_access(const path_t *wanted, rngckpt_error_t *err)
{
    path_t dir = *wanted;
    struct stat status;
    while (strstr(dir.text, UNKNOWN) || (lstat(dir.text, &status) != 0 && (errno == ENOENT || errno == ENOTDIR)))
        path_up(&dir);
    if (stat(dir.text, &status) != 0)
        return error_errno(err, "cannot reach %s", dir.text);
    if (!S_ISDIR(status.st_mode))
        return error_set(err, RNGCKPT_ERR_IO, "%s is not a directory", dir.text);
    return access(dir.text, W_OK | X_OK) == 0 ? 0 : error_errno(err, "cannot write in %s", dir.text);
}

int pattern_check_access(const path_t *pattern, rngckpt_error_t *err)
{
    path_t dir;
    const struct passwd *user = getpwuid(getuid());
    if (pattern_expand(&dir, pattern->text, lookup_at_submit, user ? user->pw_name : NULL, err))
        return err->code;
    return directory_check_access(&dir, err);
}
