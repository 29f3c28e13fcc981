#ifndef RNGCKPT_BASE_PATH_H
#define RNGCKPT_BASE_PATH_H

#include "base/error.h"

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

bool path_exists(const char *path);
bool path_is_dir(const char *path);

#endif
