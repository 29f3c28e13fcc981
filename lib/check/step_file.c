#include "check/step_file.h"

#include "base/limits.h"
#include "base/text.h"
#include "store/file.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define PAGE UINT64_C(4096)
#define FOLDER_BYTES (UINT64_C(60) << 20)

enum {
    FILES_MIN = 4,
    FILES_MAX = 64
};

typedef struct {
    prints_t steps[STEPS_PER_PAGE];
    uint8_t zeros[PAGE - STEPS_PER_PAGE * sizeof(prints_t)];
} page_t;

static print_t checksum(const char *path, uint32_t rank, uint32_t index, const prints_t *step)
{
    struct {
        char origin[320];
        prints_t step;
    } all = {"", *step};
    all.step.checksum = (print_t){0};
    text_format(all.origin, sizeof all.origin, "rng-ckpt-steps 1 %s %u %u", path_name(path), rank, index);
    return print_of(&all, sizeof all);
}

static uint64_t page_offset(uint32_t rank, uint32_t world_size, uint32_t index)
{
    return ((uint64_t)(index / STEPS_PER_PAGE) * world_size + rank) * PAGE;
}

int step_file_write(const char *path, uint32_t rank, uint32_t index, uint32_t most, prints_t *step,
                    rngckpt_error_t *err)
{
    const int flags = O_WRONLY | O_CREAT | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK;
    uint64_t offset = page_offset(rank, step->world_size, index) + index % STEPS_PER_PAGE * sizeof *step;
    uint64_t size = page_offset(0, step->world_size, most + STEPS_PER_PAGE - 1);
    step->checksum = checksum(path, rank, index, step);
    int fd = open(path, flags, 0666);
    if (fd < 0 && errno == ENOENT && !file_make_parent(path, err))
        fd = open(path, flags, 0666);
    /* The full size at once, so that a file which is cut short can be told. */
    bool written = fd >= 0 && (index || ftruncate(fd, (off_t)size) == 0) &&
                   pwrite(fd, step, sizeof *step, (off_t)offset) == sizeof *step;
    return (fd >= 0 && close(fd) != 0) || !written ? error_errno(err, "cannot write %s", path) : 0;
}

static bool is_zero(const void *data, size_t size)
{
    static const page_t zeros;
    return memcmp(data, &zeros, size) == 0;
}

static bool take_page(const file_t *file, const page_t *page, uint32_t rank, uint32_t first, steps_t *steps)
{
    for (uint32_t i = 0; i < STEPS_PER_PAGE; i++) {
        const prints_t *step = &page->steps[i];
        if (is_zero(step, sizeof *step))
            continue;
        print_t expected = checksum(file->path, rank, first + i, step);
        if (steps->count != first + i || memcmp(&step->checksum, &expected, sizeof expected) != 0)
            return false;
        steps->steps[steps->count++] = *step;
    }
    return is_zero(page->zeros, sizeof page->zeros);
}

static int read_pages(const file_t *file, uint32_t rank, uint32_t world_size, steps_t *steps, rngckpt_error_t *err)
{
    page_t page;
    if (!world_size && file_read_at(file, 0, &page, sizeof page, err))
        return err->code;
    world_size = world_size ? world_size : page.steps[0].world_size;
    if (!world_size || world_size > LIMIT_RANKS || !file->size || file->size % (world_size * PAGE))
        return error_set(err, RNGCKPT_ERR_DAMAGED, "%s is cut short", file->path);
    for (uint32_t first = 0; first < STEPS_MAX && page_offset(rank, world_size, first) < file->size;
         first += STEPS_PER_PAGE) {
        if (file_read_at(file, page_offset(rank, world_size, first), &page, sizeof page, err))
            return err->code;
        if (!take_page(file, &page, rank, first, steps) || (steps->count && steps->steps[0].world_size != world_size))
            return error_set(err, RNGCKPT_ERR_DAMAGED, "%s is damaged", file->path);
    }
    return 0;
}

int step_file_read(const char *path, uint32_t rank, uint32_t world_size, steps_t *steps, rngckpt_error_t *err)
{
    file_t file;
    steps->count = 0;
    if (file_open(&file, path, err))
        return err->code;
    int code = read_pages(&file, rank, world_size, steps, err);
    file_close(&file);
    if (code)
        steps->count = 0;
    return code;
}

static bool compare_rank(const steps_t *sides, int64_t step, uint32_t rank, difference_t *first)
{
    bool compared = false;
    for (const prints_t *one = sides[0].steps; one < sides[0].steps + sides[0].count; one++)
        for (const prints_t *other = sides[1].steps; other < sides[1].steps + sides[1].count; other++)
            if (one->step == other->step && (step == RNGCKPT_ANY_STEP || one->step == step) &&
                (one->calls == other->calls || (one->ended && other->ended)))
                compared |= step_compare(one, other, rank, first);
    return compared;
}

bool step_files_compare(const char *one, const char *other, int64_t step, difference_t *first)
{
    rngckpt_error_t ignored;
    steps_t *sides = calloc(2, sizeof *sides);
    bool compared = false;
    uint32_t world_size = 0;
    if (sides && !step_file_read(one, 0, 0, &sides[0], &ignored) && sides[0].count)
        world_size = sides[0].steps[0].world_size;
    for (uint32_t rank = 0; rank < world_size; rank++)
        if (!step_file_read(one, rank, world_size, &sides[0], &ignored) &&
            !step_file_read(other, rank, world_size, &sides[1], &ignored))
            compared |= compare_rank(sides, step, rank, first);
    free(sides);
    return compared;
}

/* A file system's clock is coarse, and the names of one run count up. */
static int by_age(const void *left, const void *right)
{
    const step_file_t *one = left;
    const step_file_t *other = right;
    if (one->nanoseconds != other->nanoseconds)
        return one->nanoseconds < other->nanoseconds ? -1 : 1;
    return strverscmp(one->name, other->name);
}

size_t step_files_list(const char *folder, bytes_t *files)
{
    DIR *listing = opendir(folder);
    if (!listing)
        return 0;
    for (const struct dirent *entry; (entry = readdir(listing));) {
        struct stat status;
        if (text_ends_with(entry->d_name, STEPS_SUFFIX) && fstatat(dirfd(listing), entry->d_name, &status, 0) == 0) {
            step_file_t file = {status.st_mtim.tv_sec % INT32_MAX * 1000000000 + status.st_mtim.tv_nsec, ""};
            text_format(file.name, sizeof file.name, "%s", entry->d_name);
            bytes_add(files, &file, sizeof file);
        }
    }
    closedir(listing);
    size_t count = files->failed ? 0 : files->size / sizeof(step_file_t);
    if (count)
        qsort(files->data, count, sizeof(step_file_t), by_age);
    return count;
}

void step_files_thin(const char *folder, uint32_t world_size, uint64_t number)
{
    uint64_t fitting = FOLDER_BYTES / (world_size * PAGE);
    size_t most = fitting < FILES_MIN ? FILES_MIN : fitting > FILES_MAX ? FILES_MAX : fitting;
    bytes_t listed = {0};
    if (number % (most / 4))
        return;
    size_t count = step_files_list(folder, &listed);
    step_file_t *files = (step_file_t *)listed.data;
    while (count > most) {
        size_t kept = 0;
        for (size_t i = 0; i < count; i++) {
            path_t path;
            if (i % 2 == 0 || i > count / 2)
                files[kept++] = files[i];
            else if (!path_format(&path, &(rngckpt_error_t){0}, "%s/%s", folder, files[i].name))
                unlink(path.text);
        }
        count = kept;
    }
    bytes_free(&listed);
}
