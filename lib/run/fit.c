#include "run/fit.h"

#include "base/text.h"
#include "store/file.h"

#include <float.h>
#include <string.h>

enum {
    NAMES_SHOWN = 3
};

/* One candidate against the run that starts. */
typedef struct {
    const rngckpt_runs_t *runs;
    traits_t *traits;
    fit_t fit;
    bool refused;
} judging_t;

static bool is_of_this_job(const rngckpt_runs_t *runs, const candidate_t *candidate)
{
    const char *job = runs->settings.job.id;
    return runs->outer || (*job && strcmp(candidate->file.job, job) == 0);
}

/* Whether the run has written this file, or has put a folder above it in place. */
static bool has_written(const rngckpt_runs_t *runs, const candidate_t *candidate, const char *name)
{
    rngckpt_error_t ignored;
    path_t path;
    bytes_t outputs = {0};
    bool found = false;
    if (!runs_path(&path, runs, candidate->number, OUTPUTS_SUFFIX, &ignored))
        file_read(path.text, &outputs, &ignored);
    for (size_t at = 0, size = 0; !found && at < outputs.size; at += size + 1) {
        size = strlen(outputs.data + at);
        found = size && strncmp(name, outputs.data + at, size) == 0 && (!name[size] || name[size] == '/');
    }
    bytes_free(&outputs);
    return found;
}

/* A file that has appeared since may be another run's result. One that has changed may be that run's message to this.
 */
static bool is_output(const judging_t *judging, const comparison_t *comparison)
{
    const rngckpt_runs_t *runs = judging->runs;
    if (runs->outer || !strchr(comparison->name, '/'))
        return false;
    for (size_t i = 0; comparison->likeness == TRAIT_ADDED && i < runs->count; i++)
        if (has_written(runs, &runs->candidates[i], comparison->name))
            return true;
    return has_written(runs, judging->fit.candidate, comparison->name);
}

/* A record lacks what its run had not yet read. Release 0.1.0, which stored no time, described a fit by other traits.
 */
static bool differs(const judging_t *judging, const comparison_t *comparison)
{
    const run_file_t *file = &judging->fit.candidate->file;
    bool inner = judging->runs->outer;
    bool is_whole = file->used && file->since > 0;
    switch (comparison->likeness) {
    case TRAIT_SAME:
    case TRAIT_UNKNOWN:
        return false;
    case TRAIT_MASKED: /* a date may be what the user has changed, and nothing is lost by training again */
        if (inner || judging->fit.requeued || file->stage != RNGCKPT_ENDED)
            return false;
        break;
    case TRAIT_ADDED:
        if (inner ? !is_whole : is_whole ? comparison->made <= file->since : comparison->made < DBL_MAX)
            return false;
        break;
    case TRAIT_GONE:
        return is_whole;
    case TRAIT_OTHER:
        break;
    }
    return !is_output(judging, comparison);
}

static void add_difference(fit_t *fit, const char *name)
{
    size_t used = strlen(fit->names);
    if (fit->differences++ < NAMES_SHOWN)
        text_format(fit->names + used, sizeof fit->names - used, "%s%.70s", used ? ", " : "",
                    text_starts_with(name, "./") ? name + 2 : name);
}

static void count(void *arg, const comparison_t *comparison)
{
    judging_t *judging = arg;
    fit_t *fit = &judging->fit;
    fit->same += comparison->likeness == TRAIT_SAME;
    fit->unknown += comparison->likeness == TRAIT_UNKNOWN;
    fit->masked += comparison->likeness == TRAIT_MASKED;
    if (differs(judging, comparison)) {
        fit->bound += comparison->kind == RNGCKPT_BINDING;
        add_difference(fit, comparison->name);
    }
}

fit_t fit_measure(const rngckpt_runs_t *runs, traits_t *traits, candidate_t *candidate)
{
    const run_file_t *file = &candidate->file;
    judging_t judging = {.runs = runs, .traits = traits, .fit.candidate = candidate};
    fit_t *fit = &judging.fit;
    fit->requeued = runs->outer
                        ? runs->outer == OUTER_REQUEUED
                        : is_of_this_job(runs, candidate) && runs->start[0] && strcmp(file->start, runs->start) != 0;
    traits_compare(traits, file->traits, count, &judging);
    if (!runs->outer && !fit->requeued && file->used && file->stage == RNGCKPT_ENDED && !(file->since > 0))
        add_difference(fit, "the release of rng-ckpt"); /* its sources are not on record */
    size_t used = strlen(fit->names);
    if (fit->differences > NAMES_SHOWN)
        text_format(fit->names + used, sizeof fit->names - used, " and %u more", fit->differences - NAMES_SHOWN);
    return *fit;
}

int fit_order(const void *one, const void *other)
{
    const fit_t *a = one;
    const fit_t *b = other;
    const uint32_t keys[][2] = {{a->bound, b->bound},
                                {b->requeued, a->requeued},
                                {a->differences, b->differences},
                                {a->unknown, b->unknown},
                                {a->masked, b->masked},
                                {b->candidate->file.used, a->candidate->file.used},
                                {b->same, a->same},
                                {a->candidate->number, b->candidate->number}};
    for (size_t i = 0; i < sizeof keys / sizeof *keys; i++)
        if (keys[i][0] != keys[i][1])
            return keys[i][0] < keys[i][1] ? -1 : 1;
    return 0;
}

static bool recurs(const judging_t *judging, const char *name)
{
    const rngckpt_runs_t *runs = judging->runs;
    for (size_t i = 0; i < runs->count; i++)
        if (is_of_this_job(runs, &runs->candidates[i]) &&
            traits_share(judging->traits, runs->candidates[i].file.traits, name))
            return true;
    return false;
}

static void weigh(void *arg, const comparison_t *comparison)
{
    judging_t *judging = arg;
    if (judging->refused || !differs(judging, comparison))
        return;
    if (comparison->kind == RNGCKPT_DRAWN)
        judging->refused = !judging->fit.requeued && !recurs(judging, comparison->name);
    else
        judging->refused = recurs(judging, comparison->name);
}

static bool may_differ(const rngckpt_runs_t *runs, traits_t *traits, const fit_t *fit)
{
    judging_t judging = {.runs = runs, .traits = traits, .fit = *fit, .refused = fit->bound};
    traits_compare(traits, fit->candidate->file.traits, weigh, &judging);
    return !judging.refused;
}

/* A job that has only finished runs may be going on with the next value of a sweep. */
static bool precedes_interrupted(const rngckpt_runs_t *runs, const candidate_t *candidate)
{
    for (const candidate_t *later = candidate + 1; later < runs->candidates + runs->count; later++)
        if (is_of_this_job(runs, later) && later->file.used && later->file.stage != RNGCKPT_ENDED && !later->taken &&
            strcmp(later->file.start, runs->start) != 0)
            return true;
    return false;
}

/* Runs that went on at once have no order. */
static bool has_rival(const rngckpt_runs_t *runs, traits_t *traits, const fit_t *fit)
{
    for (candidate_t *other = runs->candidates; other < runs->candidates + runs->count; other++) {
        if (other == fit->candidate || other->taken || !is_of_this_job(runs, other) || !other->file.used ||
            other->file.stage != RNGCKPT_WORKING)
            continue;
        fit_t rival = fit_measure(runs, traits, other);
        if (rival.differences <= fit->differences && may_differ(runs, traits, &rival))
            return true;
    }
    return false;
}

bool fit_holds(const rngckpt_runs_t *runs, traits_t *traits, const fit_t *fit)
{
    if (!fit->differences)
        return true;
    if (!(fit->requeued || runs->outer == OUTER_CONTINUES) || !may_differ(runs, traits, fit))
        return false;
    uint32_t stage = fit->candidate->file.stage;
    if (stage == RNGCKPT_ENDED)
        return precedes_interrupted(runs, fit->candidate);
    return stage == RNGCKPT_IDLE || !has_rival(runs, traits, fit);
}
