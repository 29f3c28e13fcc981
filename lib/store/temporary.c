#include "store/temporary.h"

#include "base/text.h"
#include "base/token.h"
#include "manifest/digest.h"

#include <dirent.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#define PREFIX ".rng-ckpt."
#define SUFFIX ".tmp"

enum {
    HASH_DIGITS = 8,
    SECONDS_TO_ABANDON = 3600
};

typedef struct {
    char text[sizeof PREFIX + HASH_DIGITS + 1];
} stem_t;

static stem_t stem_of(const char *name)
{
    stem_t stem;
    text_format(stem.text, sizeof stem.text, PREFIX "%.*s.", HASH_DIGITS,
                digest_hex(digest_of(name, strlen(name))).text);
    return stem;
}

int temporary_name(path_t *temporary, const char *path, rngckpt_error_t *err)
{
    token_t token;
    const char *name = path_name(path);
    if (token_draw(&token, err))
        return err->code;
    return path_format(temporary, err, "%.*s%s%s" SUFFIX, (int)(name - path), path, stem_of(name).text, token.text);
}

bool temporary_is(const char *name)
{
    const size_t stem_size = sizeof(stem_t) - 1;
    return text_starts_with(name, PREFIX) && strlen(name) > stem_size && token_starts(name + stem_size) &&
           strcmp(name + stem_size + TOKEN_DIGITS, SUFFIX) == 0;
}

void temporary_sweep(const char *path)
{
    path_t folder;
    stem_t own = stem_of(path_name(path));
    if (path_absolute(&folder, path, &(rngckpt_error_t){0}))
        return;
    path_up(&folder);
    DIR *listing = opendir(folder.text);
    if (!listing)
        return;
    for (const struct dirent *file; (file = readdir(listing));) {
        struct stat status;
        if (temporary_is(file->d_name) && (text_starts_with(file->d_name, own.text) ||
                                           (fstatat(dirfd(listing), file->d_name, &status, AT_SYMLINK_NOFOLLOW) == 0 &&
                                            difftime(time(NULL), status.st_mtime) > SECONDS_TO_ABANDON)))
            unlinkat(dirfd(listing), file->d_name, 0);
    }
    closedir(listing);
}
