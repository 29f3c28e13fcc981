/* Taking a run: the one on record that fits best and that nobody has claimed in this start of the job, or a new one. */
#include "base/text.h"
#include "base/token.h"
#include "run/fit.h"
#include "run/periodic.h"
#include "store/file.h"
#include "store/lock.h"

#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

typedef struct {
    rngckpt_runs_t *runs;
    traits_t traits;
    rngckpt_run_t *run;
    const rngckpt_run_t *misfit; /* that this process had taken before it knew all its traits; or NULL */
} claim_t;

static double now(void)
{
    struct timespec time = {0};
    clock_gettime(CLOCK_REALTIME, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static bool was_claimed(const rngckpt_runs_t *runs, const run_file_t *file)
{
    return runs->start[0] && strcmp(file->start, runs->start) == 0;
}

static int marker_path(path_t *path, const rngckpt_run_t *run, rngckpt_error_t *err)
{
    return path_format(path, err, "%s/%s.%s", run->settings.dir.text, run->settings.name, run->start);
}

/* Creating a file excludes other nodes on every file system, which a lock does not. The lock shows who is alive. */
static int occupy(const claim_t *claim, uint32_t number, bool again, rngckpt_error_t *err)
{
    rngckpt_run_t *run = claim->run;
    settings_t *settings = &run->settings;
    path_t path;
    if (!text_format(settings->name, sizeof settings->name, "%s/%u", claim->runs->group, number))
        return error_set(err, RNGCKPT_ERR_LIMIT, "runs are nested too deeply");
    run->number = number;
    if (run->lock >= 0)
        close(run->lock);
    run->lock = -1;
    if (!claim->runs->outer && (runs_path(&path, claim->runs, number, LOCK_SUFFIX, err) ||
                                lock_take(path.text, &settings->job, &run->lock, err)))
        return err->code;
    if (again || !run->start[0])
        return 0;
    return marker_path(&path, run, err) ? err->code : file_create(path.text, err);
}

static void explain(rngckpt_run_t *run, const run_file_t *file, const char *before, const char *text, const char *after)
{
    if (file->used && !run->passed_over[0])
        text_format(run->passed_over, sizeof run->passed_over, "%s%s%s", before, text, after);
}

static void explain_misfit(rngckpt_run_t *run, const fit_t *fit)
{
    explain(run, &fit->candidate->file, "the nearest run on record differs in ", fit->names,
            "; RNGCKPT_RESUME=always would take it for this one");
}

static bool accepts(claim_t *claim, const fit_t *fit)
{
    return claim->runs->settings.resume == RNGCKPT_RESUME_ALWAYS || fit_holds(claim->runs, &claim->traits, fit);
}

/* Returns RNGCKPT_ERR_BUSY to go on to the next. Within one start, only an outer run that has died at work is taken
 * again, as by a loop that retries a step; and only on its own node, where its lock can be trusted. */
static int try_candidate(claim_t *claim, const fit_t *fit, rngckpt_error_t *err)
{
    rngckpt_run_t *run = claim->run;
    const run_file_t *file = &fit->candidate->file;
    bool again = was_claimed(claim->runs, file);
    if (again && fit->differences)
        return RNGCKPT_ERR_BUSY;
    if (again && strcmp(file->host, run->settings.host) != 0) {
        explain(run, file, "a run like it may still be going on ", file->host, "");
        return RNGCKPT_ERR_BUSY;
    }
    if (!accepts(claim, fit)) {
        explain_misfit(run, fit);
        return RNGCKPT_ERR_BUSY;
    }
    int code = occupy(claim, fit->candidate->number, again, err);
    if (code && run->lock < 0 && !claim->runs->outer && !again)
        explain(run, file, "", err->text, "");
    if (code && code != RNGCKPT_ERR_IO) /* a directory that is full or read-only can still be resumed from */
        return code;
    fit->candidate->taken = true;
    text_format(run->changed, sizeof run->changed, "%s", fit->names);
    text_format(run->id, sizeof run->id, "%s", file->id);
    run->passed_over[0] = '\0';
    run->used = file->used;
    run->saved = file->saved;
    run->stage = claim->runs->outer ? file->stage : RNGCKPT_WORKING;
    run->info = (rngckpt_run_info_t){.since = file->since,
                                     .known = 1,
                                     .requeued = fit->requeued,
                                     .finished = file->used && file->stage == RNGCKPT_ENDED};
    return json_object_update(run->traits, (json_t *)file->traits) ? error_memory(err) : 0;
}

static int begin_new(claim_t *claim, rngckpt_error_t *err)
{
    rngckpt_runs_t *runs = claim->runs;
    rngckpt_run_t *run = claim->run;
    token_t halves[2];
    path_t path;
    int code = RNGCKPT_ERR_BUSY;
    while (code == RNGCKPT_ERR_BUSY) {
        if (runs_path(&path, runs, ++runs->last_number, RUN_SUFFIX, err) || file_make_parent(path.text, err))
            return err->code;
        code = file_create(path.text, err) ? err->code : occupy(claim, runs->last_number, false, err);
    }
    if (code || token_draw(&halves[0], err) || token_draw(&halves[1], err))
        return err->code;
    if (claim->misfit) /* its id has seeded the generators */
        text_format(run->id, sizeof run->id, "%s", claim->misfit->id);
    else
        text_format(run->id, sizeof run->id, "%s%s", halves[0].text, halves[1].text);
    if (runs->loss.code)
        text_format(run->passed_over, sizeof run->passed_over, "%s", runs->loss.text);
    error_clear(&runs->loss);
    run->info.since = now();
    return traits_store(&claim->traits, run->traits) ? 0 : error_memory(err);
}

static bool is_free(const claim_t *claim, const candidate_t *candidate)
{
    const run_file_t *file = &candidate->file;
    if (candidate->taken || (claim->misfit && !file->used))
        return false;
    return !was_claimed(claim->runs, file) || (!claim->runs->outer && file->stage == RNGCKPT_WORKING);
}

static int choose(claim_t *claim, rngckpt_error_t *err)
{
    rngckpt_runs_t *runs = claim->runs;
    bytes_t list = {0};
    int code = RNGCKPT_ERR_BUSY;
    for (size_t i = 0; code == RNGCKPT_ERR_BUSY && i < runs->count; i++) {
        if (!is_free(claim, &runs->candidates[i]))
            continue;
        fit_t fit = fit_measure(runs, &claim->traits, &runs->candidates[i]);
        if (runs->outer && !fit.differences && !fit.masked) /* none fits better, and a job may have thousands */
            code = try_candidate(claim, &fit, err);
        else
            bytes_add(&list, &fit, sizeof fit);
    }
    fit_t *fits = (fit_t *)(void *)list.data;
    size_t count = list.size / sizeof(fit_t);
    if (list.failed)
        code = error_memory(err);
    else if (count)
        qsort(fits, count, sizeof(fit_t), fit_order);
    for (size_t i = 0; code == RNGCKPT_ERR_BUSY && i < count; i++)
        code = try_candidate(claim, &fits[i], err);
    bytes_free(&list);
    return code == RNGCKPT_ERR_BUSY ? begin_new(claim, err) : code;
}

/* A record keeps the values of the start that first trained, unless the user has overruled it. */
static int complete(claim_t *claim, rngckpt_run_t *run, rngckpt_error_t *err)
{
    if (!run->used || !(run->info.since > 0) || claim->runs->settings.resume == RNGCKPT_RESUME_ALWAYS) {
        json_object_clear(run->traits);
        run->info.since = now();
    }
    run->used = true;
    return traits_store(&claim->traits, run->traits) ? 0 : error_memory(err);
}

static int publish(rngckpt_run_t *run, rngckpt_error_t *err)
{
    const settings_t *settings = &run->settings;
    rngckpt_run_info_t *info = &run->info;
    token_t token;
    error_clear(err);
    if (run_file_write(run, err) && !(info->known && err->code == RNGCKPT_ERR_IO))
        return err->code;
    error_clear(err);
    if (token_draw(&token, err) || periodic_path(&run->checkpoint, settings->dir.text, settings->name, err) ||
        path_format(&run->outputs, err, "%s/%s" OUTPUTS_SUFFIX, settings->dir.text, settings->name))
        return err->code;
    int how = info->requeued ? OUTER_REQUEUED : info->known && !info->finished ? OUTER_CONTINUES : OUTER_BEGINS;
    text_format(run->handle, sizeof run->handle, "%s%c%s", token.text, how, settings->name);
    info->id = run->id;
    info->handle = run->handle;
    info->checkpoint = run->checkpoint.text;
    info->outputs = run->outputs.text;
    info->changed = run->changed;
    info->passed_over = run->passed_over;
    info->stage = run->stage;
    return 0;
}

/* `misfit` is how the run that was taken first fits, if there was one. */
static rngckpt_run_t *take(claim_t *claim, const fit_t *misfit, rngckpt_error_t *err)
{
    rngckpt_run_t *run = claim->run = calloc(1, sizeof *run);
    if (run) {
        *run =
            (rngckpt_run_t){.settings = claim->runs->settings, .owner = getpid(), .traits = json_object(), .lock = -1};
        text_format(run->start, sizeof run->start, "%s", claim->runs->start);
        recorder_open(&run->recorder, &run->settings);
    }
    if (run && misfit)
        explain_misfit(run, misfit);
    if (!run || !run->traits ? error_memory(err)
                             : choose(claim, err) || ((claim->runs->outer || misfit) && complete(claim, run, err)) ||
                                   publish(run, err)) {
        rngckpt_run_close(run);
        return NULL;
    }
    return run;
}

static int begin_claim(claim_t *claim, const rngckpt_traits_t *traits, rngckpt_error_t *err)
{
    error_clear(err);
    if (!claim->runs)
        return error_set(err, RNGCKPT_ERR_USAGE, "the runs to choose from are NULL");
    return traits_make(&claim->traits, traits, err);
}

rngckpt_run_t *rngckpt_run_claim(rngckpt_runs_t *runs, const rngckpt_traits_t *traits, rngckpt_error_t *out)
{
    rngckpt_error_t err;
    claim_t claim = {.runs = runs};
    rngckpt_run_t *run = begin_claim(&claim, traits, &err) ? NULL : take(&claim, NULL, &err);
    traits_free(&claim.traits);
    error_deliver(&err, out);
    return run;
}

/* Leave the record as it was found. */
static void give_back(rngckpt_run_t *run, const run_file_t *found)
{
    rngckpt_error_t ignored;
    path_t marker;
    run_file_put(&run->settings, json_incref(found->root), &ignored);
    if (run->start[0] && strcmp(found->start, run->start) != 0 && !marker_path(&marker, run, &ignored))
        unlink(marker.text);
    rngckpt_run_close(run);
}

static rngckpt_run_t *settle(claim_t *claim, rngckpt_run_t *run, rngckpt_error_t *err)
{
    const rngckpt_runs_t *runs = claim->runs;
    for (candidate_t *own = runs->candidates; own < runs->candidates + runs->count; own++) {
        if (own->number != run->number)
            continue;
        fit_t fit = fit_measure(runs, &claim->traits, own);
        text_format(run->changed, sizeof run->changed, "%s", fit.names);
        if (!own->file.used || accepts(claim, &fit))
            break;
        claim->misfit = run;
        rngckpt_run_t *other = take(claim, &fit, err);
        if (other)
            give_back(run, &own->file);
        return other;
    }
    if (complete(claim, run, err))
        return NULL;
    run_file_write(run, &(rngckpt_error_t){0}); /* a full directory is reported by the first save */
    return run;
}

rngckpt_run_t *rngckpt_run_settle(rngckpt_runs_t *runs, rngckpt_run_t *run, const rngckpt_traits_t *traits,
                                  rngckpt_error_t *out)
{
    rngckpt_error_t err;
    claim_t claim = {.runs = runs};
    rngckpt_run_t *settled =
        run_enter(run, &err) || begin_claim(&claim, traits, &err) ? NULL : settle(&claim, run, &err);
    traits_free(&claim.traits);
    error_deliver(&err, out);
    return settled;
}
