#include "base/path.h"

#include "base/bytes.h"
#include <errno.h>
#include <ftw.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

int path_format(path_t *path, rngckpt_error_t *err, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    int length = vsnprintf(path->text, sizeof path->text, format, args);
    va_end(args);
    if (length < 0 || length >= PATH_MAX)
        return error_set(err, RNGCKPT_ERR_LIMIT, "the path %.80s... is longer than %d bytes", path->text, PATH_MAX - 1);
    return 0;
}

int path_absolute(path_t *path, const char *text, rngckpt_error_t *err)
{
    path_t here = {""};
    if (text[0] != '/' && !getcwd(here.text, sizeof here.text))
        return error_errno(err, "cannot find the working directory, which %s is relative to", text);
    if (path_format(path, err, "%s/%s", here.text, text))
        return err->code;
    char *out = path->text;
    for (const char *in = path->text; *in; in++) {
        bool spare = in[0] == '/' && (in[1] == '/' || in[1] == '\0');
        bool dot = in[0] == '/' && in[1] == '.' && (in[2] == '/' || in[2] == '\0');
        if (dot)
            in++;
        else if (!spare)
            *out++ = *in;
    }
    if (out == path->text)
        *out++ = '/';
    *out = '\0';
    return 0;
}

void path_up(path_t *path)
{
    char *slash = strrchr(path->text, '/');
    if (slash)
        slash[slash == path->text] = '\0';
}

void path_flatten(path_t *path)
{
    char *out = path->text;
    for (const char *in = path->text, *end; *in; in = end) {
        end = strchrnul(in + 1, '/');
        if (end - in != 3 || strncmp(in, "/..", 3) != 0)
            out = (char *)memmove(out, in, (size_t)(end - in)) + (end - in);
        else
            while (out > path->text && *--out != '/')
                ;
    }
    if (out == path->text && *out)
        out++;
    *out = '\0';
}

/* stat refuses a loop, and another user's link in a sticky directory such as /tmp. */
bool path_follow_link(path_t *path)
{
    path_t target;
    path_t joined;
    rngckpt_error_t ignored;
    ssize_t size = readlink(path->text, target.text, sizeof target.text - 1);
    if (size <= 0 || (!path_exists(path->text) && errno != ENOENT))
        return false;
    target.text[size] = '\0';
    int folder = target.text[0] == '/' ? 0 : (int)(path_name(path->text) - path->text);
    return !path_format(&joined, &ignored, "%.*s%s", folder, path->text, target.text) &&
           !path_absolute(path, joined.text, &ignored);
}

const char *path_name(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

bool path_is_below(const char *path, const char *dir)
{
    size_t size = strlen(dir);
    return strncmp(path, dir, size) == 0 && (path[size] == '/' || strcmp(dir, "/") == 0);
}

static int by_number(const void *one, const void *other)
{
    return strverscmp(*(char *const *)one, *(char *const *)other);
}

void path_glob(const char *start, const char *pattern, glob_t *found)
{
    bytes_t all = {0};
    *found = (glob_t){0};
    for (const char *at = start; *at; at++) {
        bytes_add_text(&all, strchr("\\*?[", *at) ? "\\" : "");
        bytes_add(&all, at, 1);
    }
    bytes_add_text(&all, pattern);
    if (!all.failed && glob(all.data, GLOB_NOSORT, NULL, found) == 0)
        qsort(found->gl_pathv, found->gl_pathc, sizeof *found->gl_pathv, by_number);
    bytes_free(&all);
}

static int remove_one(const char *path, const struct stat *status, int type, struct FTW *place)
{
    (void)status, (void)type, (void)place;
    (void)remove(path);
    return 0;
}

bool path_remove_all(const char *path)
{
    struct stat status;
    return nftw(path, remove_one, 16, FTW_DEPTH | FTW_PHYS | FTW_MOUNT) == 0 && lstat(path, &status) != 0;
}

bool path_same_file(const char *one, const char *other)
{
    struct stat first;
    struct stat second;
    return stat(one, &first) == 0 && stat(other, &second) == 0 && first.st_dev == second.st_dev &&
           first.st_ino == second.st_ino;
}

bool path_exists(const char *path)
{
    struct stat status;
    return stat(path, &status) == 0;
}

bool path_is_dir(const char *path)
{
    struct stat status;
    return stat(path, &status) == 0 && S_ISDIR(status.st_mode);
}
