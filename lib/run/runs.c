#include "run/runs.h"

#include "base/text.h"
#include "base/token.h"
#include "run/periodic.h"
#include "store/file.h"

#include <dirent.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    rngckpt_runs_t *runs;
    bytes_t candidates;
    bytes_t busy; /* the numbers of the runs that have left more than a record */
} reading_t;

int runs_path(path_t *path, const rngckpt_runs_t *runs, uint32_t number, const char *suffix, rngckpt_error_t *err)
{
    return path_format(path, err, "%s/%s/%u%s", runs->settings.dir.text, runs->group, number, suffix);
}

static int find_group(rngckpt_runs_t *runs, const char *outer, const char *place, rngckpt_error_t *err)
{
    const settings_t *settings = &runs->settings;
    if (!settings->dir.text[0])
        return error_set(err, RNGCKPT_ERR_USAGE, "a run needs the job's directory; set RNGCKPT_DIR");
    if (!outer) {
        if (settings->job.id[0] && !settings->rehearsal) /* each of its commands is a new start */
            text_format(runs->start, sizeof runs->start, "%s-%u", settings->job.id, settings->job.restart);
        if (place && !strchr(place, '/') &&
            text_format(runs->group, sizeof runs->group, RUNS_FOLDER "/%s-%s",
                        settings->name[0] ? settings->name : "default", place))
            return 0;
    } else if (token_starts(outer) && outer[TOKEN_DIGITS] &&
               text_starts_with(outer + TOKEN_DIGITS + 1, RUNS_FOLDER "/") && !strstr(outer, "/..")) {
        text_format(runs->start, sizeof runs->start, "%.*s", TOKEN_DIGITS, outer);
        runs->outer = outer[TOKEN_DIGITS];
        if (text_format(runs->group, sizeof runs->group, "%s", outer + TOKEN_DIGITS + 1))
            return 0;
    }
    return error_set(err, RNGCKPT_ERR_USAGE, "a run needs another run's handle, or a short place without a slash");
}

static int read_candidate(reading_t *reading, uint32_t number, rngckpt_error_t *err)
{
    candidate_t candidate = {.number = number};
    path_t path;
    int code = runs_path(&path, reading->runs, number, RUN_SUFFIX, err)
                   ? err->code
                   : run_file_read(path.text, &candidate.file, err);
    if (!code)
        bytes_add(&reading->candidates, &candidate, sizeof candidate);
    if (code || reading->candidates.failed)
        json_decref(candidate.file.root);
    if (code == RNGCKPT_ERR_DAMAGED || code == RNGCKPT_ERR_VERSION)
        reading->runs->loss = *err;
    else if (code && code != RNGCKPT_NONE)
        return code;
    error_clear(err);
    return 0;
}

/* The files in `folder` whose names are `start` and then a run's number. */
static int read_folder(reading_t *reading, const path_t *folder, const char *start, rngckpt_error_t *err)
{
    rngckpt_runs_t *runs = reading->runs;
    DIR *listing = opendir(folder->text);
    if (!listing)
        return *start ? 0 : error_errno(err, "cannot read the directory %s", folder->text);
    for (const struct dirent *file; !err->code && (file = readdir(listing));) {
        char digits[10];
        uint32_t number = 0;
        const char *name = text_starts_with(file->d_name, start) ? file->d_name + strlen(start) : "";
        const char *rest = name + strspn(name, "0123456789");
        if (!text_format(digits, sizeof digits, "%.*s", (int)(rest - name), name) || !text_to_u32(digits, &number) ||
            !number || (*start && !periodic_ends(rest, runs->outer ? 0 : 1)))
            continue;
        runs->last_number = number > runs->last_number ? number : runs->last_number;
        if (*start || !*rest || strcmp(rest, RECORD_SUFFIX) == 0)
            bytes_add(&reading->busy, &number, sizeof number);
        else if (strcmp(rest, RUN_SUFFIX) == 0)
            read_candidate(reading, number, err);
    }
    closedir(listing);
    return err->code;
}

static int by_number(const void *one, const void *other)
{
    uint32_t a = ((const candidate_t *)one)->number;
    uint32_t b = ((const candidate_t *)other)->number;
    return (a > b) - (a < b);
}

/* An empty record alone says nothing: another process may have only just made it. */
static void find_loss(rngckpt_runs_t *runs, const uint32_t *busy, size_t count)
{
    path_t path;
    for (size_t i = 0; i < count && !runs->loss.code; i++) {
        candidate_t key = {.number = busy[i]};
        if (!(runs->count && bsearch(&key, runs->candidates, runs->count, sizeof key, by_number)) &&
            !runs_path(&path, runs, busy[i], RUN_SUFFIX, &runs->loss))
            error_format(&runs->loss, RNGCKPT_NONE, "the record of an earlier run, %s, is empty or missing", path.text);
    }
}

static int read_runs(rngckpt_runs_t *runs, rngckpt_error_t *err)
{
    reading_t reading = {.runs = runs};
    path_t records;
    path_t checkpoints;
    char start[sizeof runs->group + 1];
    if (runs_path(&records, runs, 0, "", err) || file_make_parent(records.text, err) ||
        periodic_start(&checkpoints, runs->settings.dir.text, runs->group, err))
        return err->code;
    text_format(start, sizeof start, "%s", path_name(checkpoints.text));
    path_up(&records);
    path_up(&checkpoints);
    int code = read_folder(&reading, &checkpoints, start, err) ? err->code : read_folder(&reading, &records, "", err);
    runs->candidates = (candidate_t *)(void *)reading.candidates.data;
    runs->count = reading.candidates.size / sizeof(candidate_t);
    if (runs->count)
        qsort(runs->candidates, runs->count, sizeof(candidate_t), by_number);
    find_loss(runs, (const uint32_t *)(void *)reading.busy.data, reading.busy.size / sizeof(uint32_t));
    if (!code && (reading.candidates.failed || reading.busy.failed))
        code = error_memory(err);
    bytes_free(&reading.busy);
    return code;
}

rngckpt_runs_t *rngckpt_runs_open(const char *outer, const char *place, rngckpt_error_t *out)
{
    rngckpt_error_t err;
    rngckpt_runs_t *runs = calloc(1, sizeof *runs);
    error_clear(&err);
    if (!runs ? error_memory(&err)
              : settings_read(&runs->settings, NULL, &err) || find_group(runs, outer, place, &err) ||
                    read_runs(runs, &err)) {
        rngckpt_runs_close(runs);
        runs = NULL;
    }
    error_deliver(&err, out);
    return runs;
}

void rngckpt_runs_close(rngckpt_runs_t *runs)
{
    if (!runs)
        return;
    for (size_t i = 0; i < runs->count; i++)
        json_decref(runs->candidates[i].file.root);
    free(runs->candidates);
    free(runs);
}
