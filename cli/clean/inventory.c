/* A job's directory may be one that the user also keeps files in, so each file must show that it is ours. */
#include "base/text.h"
#include "clean.h"
#include "store/lock.h"
#include "store/mark_file.h"
#include "store/periodic.h"
#include "store/record.h"
#include "store/search.h"
#include "store/temporary.h"

#include <dirent.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#define RUNS_FOLDER "runs"
#define DIGITS "0123456789"

enum {
    MOST_DEPTH = 32
};

typedef struct {
    inventory_t *inventory;
    rngckpt_error_t *err;
    bytes_t periodic; /* see periodic_list */
} walk_t;

/* Says whether an entry of a folder is ours, and adds what that holds. */
typedef bool claim_f(walk_t *walk, const char *path, const struct stat *status, int depth);

static void add_job(inventory_t *inventory, const char *text)
{
    char digits[16];
    uint32_t id = 0;
    if (text_format(digits, sizeof digits, "%.*s", (int)strspn(text, DIGITS), text) && text_to_u32(digits, &id))
        bytes_add(&inventory->jobs, &id, sizeof id);
}

static void add(inventory_t *inventory, const char *path, const struct stat *status)
{
    bytes_add(&inventory->paths, path, strlen(path) + 1);
    if (!S_ISDIR(status->st_mode))
        inventory->bytes += (uint64_t)status->st_size;
    if (status->st_mtime > inventory->changed)
        inventory->changed = status->st_mtime;
}

/* True if every entry is ours. */
static bool claim_entries(walk_t *walk, const char *folder, claim_f *claim, int depth)
{
    bool all = true;
    DIR *listing = opendir(folder);
    if (!listing) {
        (void)error_errno(walk->err, "cannot read the directory %s", folder);
        return false;
    }
    for (const struct dirent *file; (file = readdir(listing));) {
        path_t path;
        struct stat status;
        if (strcmp(file->d_name, ".") == 0 || strcmp(file->d_name, "..") == 0)
            continue;
        bool ours = !path_format(&path, walk->err, "%s/%s", folder, file->d_name) && lstat(path.text, &status) == 0 &&
                    claim(walk, path.text, &status, depth);
        if (ours)
            add(walk->inventory, path.text, &status);
        all &= ours;
    }
    closedir(listing);
    return all;
}

static bool claim_lock(walk_t *walk, const char *path)
{
    job_t holder;
    walk->inventory->locked |= lock_inspect(path, &holder);
    add_job(walk->inventory, holder.id);
    return true;
}

static bool claim_mark(walk_t *walk, const char *path, const struct stat *status, int depth)
{
    (void)depth;
    const char *name = path_name(path);
    uint32_t rank = 0;
    return S_ISREG(status->st_mode) &&
           (mark_file_rank(name, ".json", &rank) || mark_file_rank(name, ".json.tmp", &rank) || temporary_is(name) ||
            (mark_file_rank(name, LOCK_SUFFIX, &rank) && claim_lock(walk, path)));
}

/* JOB.RESTART.WHAT, where JOB is empty outside Slurm. */
static bool claim_flag(walk_t *walk, const char *path, const struct stat *status, int depth)
{
    (void)depth;
    const char *name = path_name(path);
    const char *restart = name + strspn(name, DIGITS);
    size_t size = *restart == '.' ? strspn(restart + 1, DIGITS) : 0;
    if (!S_ISREG(status->st_mode) || !size || restart[size + 1] != '.')
        return false;
    add_job(walk->inventory, name);
    return true;
}

/* TensorBoard also writes into a folder named "runs". */
static bool claim_tree(walk_t *walk, const char *path, const struct stat *status, int depth)
{
    if (S_ISDIR(status->st_mode))
        return depth < MOST_DEPTH && claim_entries(walk, path, claim_tree, depth + 1);
    return !strstr(path_name(path), "tfevents");
}

static bool claim_periodic(walk_t *walk, const char *path, const struct stat *status, int depth)
{
    return periodic_owns(&walk->periodic, path_name(path)) && claim_tree(walk, path, status, depth);
}

static bool is_record(const char *path)
{
    json_t *items = path_exists(path) ? record_read(path, &(rngckpt_error_t){0}) : NULL;
    json_decref(items);
    return items != NULL;
}

/* The files of one RNGCKPT_NAME. A manifest beside a checkpoint of that name belongs to the checkpoint. */
static bool claim_named(walk_t *walk, const char *path)
{
    static const char *const suffixes[] = {RECORD_SUFFIX,        RECORD_SUFFIX RECORD_DAMAGED_SUFFIX,
                                           RECORD_SUFFIX ".tmp", LOCK_SUFFIX,
                                           ".rng.json",          ".rng.prev.json",
                                           ".rng.json.tmp"};
    for (size_t i = 0; i < sizeof suffixes / sizeof *suffixes; i++) {
        path_t stem;
        path_t record;
        if (!text_ends_with(path, suffixes[i]) ||
            !text_format(stem.text, sizeof stem.text, "%.*s", (int)(strlen(path) - strlen(suffixes[i])), path) ||
            !text_format(record.text, sizeof record.text, "%s" RECORD_SUFFIX, stem.text) || !is_record(record.text))
            continue;
        if (strcmp(suffixes[i], LOCK_SUFFIX) == 0)
            return claim_lock(walk, path);
        return !text_starts_with(suffixes[i], ".rng.") || !path_exists(stem.text);
    }
    return false;
}

static bool is_plain_folder(const char *name)
{
    return strcmp(name, PERIODIC_FOLDER) == 0 || strcmp(name, RUNS_FOLDER) == 0;
}

/* What only a job's directory has. */
static bool claim_telltale(walk_t *walk, const char *path, const struct stat *status, int depth)
{
    const char *name = path_name(path);
    size_t before = walk->inventory->paths.size;
    bool ours = false;
    if (S_ISREG(status->st_mode))
        ours = claim_named(walk, path);
    else if (S_ISDIR(status->st_mode) && text_ends_with(name, MARKS_SUFFIX))
        ours = claim_entries(walk, path, claim_mark, depth) && walk->inventory->paths.size > before;
    else if (S_ISDIR(status->st_mode) && strcmp(name, ".notes") == 0)
        ours = claim_entries(walk, path, claim_flag, depth) && walk->inventory->paths.size > before;
    walk->inventory->foreign |= !ours && !is_plain_folder(name) && !temporary_is(name);
    return ours;
}

/* The rest, once the directory is known to be a job's. Many programs have a folder named "runs", so beside anything
 * foreign it is left alone. */
static bool claim_plain(walk_t *walk, const char *path, const struct stat *status, int depth)
{
    inventory_t *inventory = walk->inventory;
    const char *name = path_name(path);
    if (!S_ISDIR(status->st_mode))
        return temporary_is(name);
    if (strcmp(name, PERIODIC_FOLDER) == 0)
        return claim_entries(walk, path, claim_periodic, depth + 1);
    if (strcmp(name, RUNS_FOLDER) != 0 || inventory->foreign)
        return false;
    size_t size = inventory->paths.size;
    uint64_t bytes = inventory->bytes;
    if (claim_tree(walk, path, status, depth))
        return true;
    if (!inventory->paths.failed)
        bytes_cut(&inventory->paths, size);
    inventory->bytes = bytes;
    return false;
}

int inventory_take(inventory_t *inventory, const char *dir, rngckpt_error_t *err)
{
    static const char usual[] = "rng-ckpt-";
    walk_t walk = {.inventory = inventory, .err = err};
    *inventory = (inventory_t){0};
    error_clear(err);
    claim_entries(&walk, dir, claim_telltale, 0);
    if (inventory->paths.size) {
        periodic_list(dir, &walk.periodic);
        claim_entries(&walk, dir, claim_plain, 0);
        bytes_free(&walk.periodic);
    }
    if (text_starts_with(path_name(dir), usual))
        add_job(inventory, path_name(dir) + strlen(usual));
    return inventory->paths.failed || inventory->jobs.failed ? error_memory(err) : err->code;
}

void inventory_free(inventory_t *inventory)
{
    bytes_free(&inventory->paths);
    bytes_free(&inventory->jobs);
}
