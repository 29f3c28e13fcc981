/* A job's directory may be one that the user also keeps files in, so each file must show that it is ours. */
#include "base/text.h"
#include "check/journal.h"
#include "check/step_file.h"
#include "clean.h"
#include "run/periodic.h"
#include "run/run.h"
#include "store/lock.h"
#include "store/mark_file.h"
#include "store/mark_slots.h"
#include "store/record.h"
#include "store/search.h"
#include "store/temporary.h"

#include <dirent.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#define DIGITS "0123456789"

enum {
    MOST_DEPTH = 2, /* below DIR/runs */
    DIGEST_DIGITS = 32
};

typedef struct {
    inventory_t *inventory;
    rngckpt_error_t *err;
    const char *dir;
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
            mark_file_rank(name, ".json" MARK_UNSTORED_SUFFIX, &rank) ||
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

/* A run's files and its folder begin with its number. Many programs have a folder named "runs". */
static bool claim_run(walk_t *walk, const char *path, const struct stat *status, int depth)
{
    const char *name = path_name(path);
    size_t before = walk->inventory->paths.size;
    if (S_ISDIR(status->st_mode))
        return depth < MOST_DEPTH && claim_entries(walk, path, claim_run, depth + 1) &&
               walk->inventory->paths.size > before;
    path_t own;
    run_file_t file = {0};
    size_t digits = strspn(name, DIGITS);
    bool ours = digits && name[digits] == '.' &&
                text_format(own.text, sizeof own.text, "%.*s" RUN_SUFFIX, (int)(name + digits - path), path) &&
                !run_file_read(own.text, &file, &(rngckpt_error_t){0});
    if (ours)
        add_job(walk->inventory, file.job);
    json_decref(file.root);
    return S_ISREG(status->st_mode) &&
           (temporary_is(name) || (ours && (!text_ends_with(name, LOCK_SUFFIX) || claim_lock(walk, path))));
}

/* A checkpoint may be a directory. */
static bool claim_periodic(walk_t *walk, const char *path, const struct stat *status, int depth)
{
    const char *name = path_name(path);
    bool ours = depth || periodic_belongs(walk->dir, name, NULL) || periodic_is_temporary(name);
    if (S_ISDIR(status->st_mode))
        return ours && depth <= MOST_DEPTH && claim_entries(walk, path, claim_periodic, depth + 1);
    return ours && S_ISREG(status->st_mode);
}

static bool claim_check(walk_t *walk, const char *path, const struct stat *status, int depth)
{
    (void)depth;
    const char *name = path_name(path);
    path_t folder;
    if (S_ISREG(status->st_mode) && strcmp(name, PROGRESS_NAME) == 0)
        return true;
    if (!S_ISREG(status->st_mode) || strcmp(name, JOURNAL_NAME) != 0)
        return S_ISREG(status->st_mode) && strspn(name, DIGITS "abcdef") >= TOKEN_DIGITS &&
               text_ends_with(name, STEPS_SUFFIX);
    text_format(folder.text, sizeof folder.text, "%.*s", (int)(name - path), path);
    json_t *events = journal_read(folder.text);
    size_t count = json_array_size(events);
    for (size_t i = 0; i < count; i++) {
        const char *id = jsonx_text(json_object_get(json_array_get(events, i), "job"), "id");
        add_job(walk->inventory, id ? id : "");
    }
    json_decref(events);
    return count > 0;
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

static claim_f *claim_of_folder(const char *name)
{
    if (text_ends_with(name, MARKS_SUFFIX))
        return claim_mark;
    if (text_ends_with(name, CHECKS_SUFFIX))
        return claim_check;
    if (strcmp(name, RUNS_FOLDER) == 0)
        return claim_run;
    if (strcmp(name, PERIODIC_FOLDER) == 0)
        return claim_periodic;
    return strcmp(name, ".notes") == 0 ? claim_flag : NULL;
}

/* What only a job's directory has. */
static bool claim_telltale(walk_t *walk, const char *path, const struct stat *status, int depth)
{
    const char *name = path_name(path);
    claim_f *claim = S_ISDIR(status->st_mode) ? claim_of_folder(name) : NULL;
    size_t before = walk->inventory->paths.size;
    return claim ? claim_entries(walk, path, claim, depth) && walk->inventory->paths.size > before
                 : S_ISREG(status->st_mode) && claim_named(walk, path);
}

/* Copies of a job's source are in a folder named by its id. They, and the links of commands, are named by digests. */
static bool claim_digest(walk_t *walk, const char *path, const struct stat *status, int depth)
{
    const char *name = path_name(path);
    if (S_ISDIR(status->st_mode))
        return !depth && !name[strspn(name, DIGITS)] && claim_entries(walk, path, claim_digest, 1);
    return strspn(name, DIGITS "abcdef") == DIGEST_DIGITS || text_starts_with(name, "said-");
}

/* The rest, once the directory is known to be a job's. */
static bool claim_temporary(walk_t *walk, const char *path, const struct stat *status, int depth)
{
    (void)depth;
    if (S_ISDIR(status->st_mode) && (!strcmp(path_name(path), ".source") || !strcmp(path_name(path), ".commands")))
        return claim_entries(walk, path, claim_digest, 0);
    return S_ISREG(status->st_mode) && temporary_is(path_name(path));
}

int inventory_take(inventory_t *inventory, const char *dir, rngckpt_error_t *err)
{
    static const char usual[] = "rng-ckpt-";
    walk_t walk = {inventory, err, dir};
    *inventory = (inventory_t){0};
    error_clear(err);
    claim_entries(&walk, dir, claim_telltale, 0);
    if (inventory->paths.size)
        claim_entries(&walk, dir, claim_temporary, 0);
    if (text_starts_with(path_name(dir), usual))
        add_job(inventory, path_name(dir) + strlen(usual));
    return inventory->paths.failed || inventory->jobs.failed ? error_memory(err) : err->code;
}

void inventory_free(inventory_t *inventory)
{
    bytes_free(&inventory->paths);
    bytes_free(&inventory->jobs);
}
