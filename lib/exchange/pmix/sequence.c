#include "exchange/pmix/sequence.h"

#include "base/deadline.h"
#include "base/text.h"
#include "store/file.h"

#include <dirent.h>
#include <time.h>

typedef struct {
    char text[160];
} stem_t;

static stem_t stem_of(const char *space, uint32_t turn)
{
    stem_t stem;
    text_format(stem.text, sizeof stem.text, "rng-ckpt.%.128s.%u.", space, turn);
    return stem;
}

uint32_t sequence_take(const char *space, uint32_t rank)
{
    const char *dir = env_text("PMIX_SERVER_TMPDIR");
    rngckpt_error_t ignored;
    path_t path;
    uint32_t turn = 0;
    while (dir && !path_format(&path, &ignored, "%s/%s%u", dir, stem_of(space, turn).text, rank) &&
           file_create(path.text, &ignored) == RNGCKPT_ERR_BUSY)
        turn++;
    return turn;
}

static uint32_t count_files(const char *dir, const stem_t *stem)
{
    uint32_t count = 0;
    DIR *listing = opendir(dir);
    if (!listing)
        return UINT32_MAX;
    for (const struct dirent *file; (file = readdir(listing));)
        count += text_starts_with(file->d_name, stem->text);
    closedir(listing);
    return count;
}

void sequence_await(const char *space, uint32_t turn, uint32_t local_size, double timeout)
{
    const char *dir = env_text("PMIX_SERVER_TMPDIR");
    stem_t stem = stem_of(space, turn);
    deadline_t deadline = deadline_in(timeout);
    while (dir && turn && count_files(dir, &stem) < local_size && deadline_slice(&deadline))
        nanosleep(&(struct timespec){.tv_nsec = 10000000}, NULL);
}
