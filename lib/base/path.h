#ifndef RNGCKPT_BASE_PATH_H
#define RNGCKPT_BASE_PATH_H

#include "base/error.h"

#include <glob.h>
#include <limits.h>
#include <stdbool.h>

typedef struct {
    char text[PATH_MAX];
} path_t;

/* Format a path. One that is too long is an error. */
int path_format(path_t *path, rngckpt_error_t *err, const char *format, ...) PRINTF_LIKE(3);

/* Put the working directory before a relative path, and drop "." and spare slashes. Links and ".." stay. */
int path_absolute(path_t *path, const char *text, rngckpt_error_t *err);

/* Drop the last component of an absolute path. */
void path_up(path_t *path);

/* Cancel each ".." of an absolute path against the component before it, as if there were no links. */
void path_flatten(path_t *path);

/* If the absolute `path` is a link that this user may follow, make it what the link names, which need not exist. */
bool path_follow_link(path_t *path);

/* What follows the last slash. */
const char *path_name(const char *path);

/* Whether `path` lies below the directory `dir`, by their spelling. */
bool path_is_below(const char *path, const char *dir);

/* The paths that are `start`, taken literally, and then match `pattern`, in natural order. Free them with globfree. */
void path_glob(const char *start, const char *pattern, glob_t *found);

/* Remove a file, or a directory with all that it holds on its own file system. Links are not followed. */
bool path_remove_all(const char *path);

bool path_same_file(const char *one, const char *other);
bool path_exists(const char *path);
bool path_is_dir(const char *path);

#endif
