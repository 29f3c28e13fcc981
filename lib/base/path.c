#include "base/path.h"

#include <stdarg.h>
#include <stdio.h>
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
