/* Finding a run among those on record: the one that fits best and that nobody has claimed in this start of the job, or
 * else a new one. Runs that look alike are taken in the order in which they first came. */
#include "base/text.h"
#include "base/token.h"
#include "run/periodic.h"
#include "run/run.h"
#include "run/traits.h"
#include "store/file.h"
#include "store/lock.h"

#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    NAMES_SHOWN = 3
};

typedef struct {
    char text[200];
    uint32_t count;
} names_t;

typedef struct {
    uint32_t number;
    run_file_t file;
    uint32_t faults;      /* differences that rule it out */
    uint32_t differences; /* all but the masked ones */
    uint32_t masked;
} candidate_t;

typedef struct {
    rngckpt_run_t *run;
    bool inner;
    bool continued; /* the outer run is taken up where it was left, or by the job that ran it */
    char group[sizeof((settings_t *)NULL)->name];
    candidate_t *candidates;
    size_t count;
    uint32_t last_number;
} claim_t;

/* One candidate against this run. */
typedef struct {
    const claim_t *claim;
    candidate_t *candidate;
    json_t *telling; /* the names of traits that alone tell it from a run beside it; NULL if not yet known */
    names_t faults;
    names_t changes;
} judging_t;

static void add_name(names_t *names, const char *name)
{
    size_t used = strlen(names->text);
    if (names->count++ < NAMES_SHOWN)
        text_format(names->text + used, sizeof names->text - used, "%s%.60s", used ? ", " : "", name);
}

static void write_names(char *out, size_t size, const char *before, const names_t *names, const char *after)
{
    char more[32] = "";
    if (names->count > NAMES_SHOWN)
        text_format(more, sizeof more, " and %u more", names->count - NAMES_SHOWN);
    text_format(out, size, "%s%s%s%s", before, names->text, more, after);
}

static int numbered(path_t *path, const claim_t *claim, uint32_t number, const char *suffix, rngckpt_error_t *err)
{
    return path_format(path, err, "%s/%s/%u%s", claim->run->settings.dir.text, claim->group, number, suffix);
}

static int read_candidate(claim_t *claim, uint32_t number, bytes_t *list, rngckpt_error_t *err)
{
    candidate_t candidate = {.number = number};
    path_t path;
    claim->last_number = number > claim->last_number ? number : claim->last_number;
    int code =
        numbered(&path, claim, number, RUN_SUFFIX, err) ? err->code : run_file_read(path.text, &candidate.file, err);
    if (!code)
        bytes_add(list, &candidate, sizeof candidate);
    if (code || list->failed)
        json_decref(candidate.file.root);
    if (code == RNGCKPT_ERR_DAMAGED || code == RNGCKPT_ERR_VERSION)
        text_format(claim->run->passed_over, sizeof claim->run->passed_over, "%s", err->text);
    else if (code && code != RNGCKPT_NONE)
        return code;
    error_clear(err);
    return list->failed ? error_memory(err) : 0;
}

static int read_candidates(claim_t *claim, rngckpt_error_t *err)
{
    bytes_t list = {0};
    path_t folder;
    if (numbered(&folder, claim, 0, "", err) || file_make_parent(folder.text, err))
        return err->code;
    path_up(&folder);
    DIR *listing = opendir(folder.text);
    if (!listing)
        return error_errno(err, "cannot read the directory %s", folder.text);
    for (const struct dirent *file; !err->code && (file = readdir(listing));) {
        char digits[10];
        uint32_t number = 0;
        size_t size = strspn(file->d_name, "0123456789");
        if (strcmp(file->d_name + size, RUN_SUFFIX) == 0 &&
            text_format(digits, sizeof digits, "%.*s", (int)size, file->d_name) && text_to_u32(digits, &number))
            read_candidate(claim, number, &list, err);
    }
    closedir(listing);
    claim->candidates = (candidate_t *)(void *)list.data;
    claim->count = list.size / sizeof(candidate_t);
    return err->code;
}

static bool is_continued(const claim_t *claim, const run_file_t *file)
{
    const char *job = claim->run->settings.job.id;
    return claim->inner ? claim->continued : file->stage != RNGCKPT_ENDED || (*job && strcmp(file->job, job) == 0);
}

static bool may_differ(const judging_t *judging, const difference_t *difference)
{
    const run_file_t *file = &judging->candidate->file;
    bool unfinished = file->stage != RNGCKPT_ENDED;
    if (difference->weight == RNGCKPT_DECISIVE || json_object_get(judging->telling, difference->name))
        return false;
    if (difference->weight == RNGCKPT_SETTING)
        return unfinished && difference->one_sided;
    return unfinished || (difference->weight == RNGCKPT_HINT && is_continued(judging->claim, file));
}

static void weigh(void *arg, const difference_t *difference)
{
    judging_t *judging = arg;
    judging->candidate->masked += difference->masked;
    if (difference->masked)
        return;
    judging->candidate->differences++;
    if (!may_differ(judging, difference))
        add_name(&judging->faults, difference->name);
    if (difference->weight > RNGCKPT_HINT || judging->claim->inner)
        add_name(&judging->changes, difference->name);
}

static void judge(judging_t *judging)
{
    candidate_t *candidate = judging->candidate;
    candidate->differences = candidate->masked = 0;
    judging->faults = judging->changes = (names_t){0};
    traits_compare(judging->claim->run->traits, candidate->file.traits, weigh, judging);
    candidate->faults = judging->faults.count;
}

typedef struct {
    json_t *names;
    bool told_apart; /* by a trait that would do so anyway */
    bool failed;
} contrast_t;

static void note_contrast(void *arg, const difference_t *difference)
{
    contrast_t *contrast = arg;
    if (difference->masked)
        return;
    contrast->told_apart |=
        difference->weight == RNGCKPT_DECISIVE || (difference->weight == RNGCKPT_SETTING && !difference->one_sided);
    contrast->failed |= json_object_set(contrast->names, difference->name, json_true()) != 0;
}

/* However light a trait is, it counts once two runs of one start have differed in nothing weightier. */
static json_t *telling_traits(const claim_t *claim, const run_file_t *file)
{
    json_t *telling = json_object();
    for (size_t i = 0; telling && i < claim->count; i++) {
        const run_file_t *other = &claim->candidates[i].file;
        if (strcmp(other->start, file->start) != 0)
            continue;
        contrast_t contrast = {.names = json_object()};
        traits_compare(file->traits, other->traits, note_contrast, &contrast);
        if (contrast.failed || (!contrast.told_apart && json_object_update(telling, contrast.names))) {
            json_decref(telling);
            telling = NULL;
        }
        json_decref(contrast.names);
    }
    return telling;
}

static int by_fit(const void *one, const void *other)
{
    const candidate_t *a = one;
    const candidate_t *b = other;
    const uint32_t keys[][2] = {
        {a->faults, b->faults}, {a->differences, b->differences}, {a->masked, b->masked}, {a->number, b->number}};
    for (size_t i = 0; i < sizeof keys / sizeof *keys; i++)
        if (keys[i][0] != keys[i][1])
            return keys[i][0] < keys[i][1] ? -1 : 1;
    return 0;
}

/* Creating a file excludes other nodes on every file system, which a lock does not. The lock shows who is alive. */
static int occupy(const claim_t *claim, uint32_t number, bool again, rngckpt_error_t *err)
{
    rngckpt_run_t *run = claim->run;
    settings_t *settings = &run->settings;
    path_t path;
    if (!text_format(settings->name, sizeof settings->name, "%s/%u", claim->group, number))
        return error_set(err, RNGCKPT_ERR_LIMIT, "runs are nested too deeply");
    if (run->lock >= 0)
        close(run->lock);
    run->lock = -1;
    if (!claim->inner &&
        (numbered(&path, claim, number, LOCK_SUFFIX, err) || lock_take(path.text, &settings->job, &run->lock, err)))
        return err->code;
    if (again || !run->start[0])
        return 0;
    return path_format(&path, err, "%s/%s.%s", settings->dir.text, settings->name, run->start)
               ? err->code
               : file_create(path.text, err);
}

static void explain(rngckpt_run_t *run, const run_file_t *file, const char *before, const names_t *names,
                    const char *after)
{
    if (file->used && !run->passed_over[0])
        write_names(run->passed_over, sizeof run->passed_over, before, names, after);
}

/* Returns RNGCKPT_ERR_BUSY to go on to the next. Within one start, only an outer run that has died at work is taken
 * again, as by a loop that retries a step; and only on its own node, where its lock can be trusted. */
static int try_candidate(claim_t *claim, candidate_t *candidate, rngckpt_error_t *err)
{
    rngckpt_run_t *run = claim->run;
    const run_file_t *file = &candidate->file;
    judging_t judging = {.claim = claim, .candidate = candidate};
    bool again = run->start[0] && strcmp(file->start, run->start) == 0;
    if (again && (claim->inner || file->stage != RNGCKPT_WORKING || candidate->differences))
        return RNGCKPT_ERR_BUSY;
    if (again && strcmp(file->host, run->settings.host) != 0) {
        explain(run, file, "a run like it may still be going on ", &judging.faults, file->host);
        return RNGCKPT_ERR_BUSY;
    }
    if (candidate->differences && !candidate->faults && !(judging.telling = telling_traits(claim, file)))
        return error_memory(err);
    judge(&judging);
    json_decref(judging.telling);
    if (candidate->faults && run->settings.resume != RNGCKPT_RESUME_ALWAYS) {
        explain(run, file, "the nearest run on record differs in ", &judging.faults,
                "; RNGCKPT_RESUME=always would take it for this one");
        return RNGCKPT_ERR_BUSY;
    }
    if (occupy(claim, candidate->number, again, err)) {
        if (run->lock < 0 && !claim->inner && !again)
            explain(run, file, "", &(names_t){0}, err->text);
        return err->code;
    }
    write_names(run->changed, sizeof run->changed, "", &judging.changes, "");
    text_format(run->id, sizeof run->id, "%s", file->id);
    run->passed_over[0] = '\0';
    run->used = file->used;
    run->stage = claim->inner ? file->stage : RNGCKPT_WORKING;
    run->info.known = 1;
    run->info.requeued = !again && *file->job && strcmp(file->job, run->settings.job.id) == 0;
    run->info.finished = file->stage == RNGCKPT_ENDED;
    claim->continued = is_continued(claim, file);
    return traits_keep_weights(run->traits, file->traits) ? 0 : error_memory(err);
}

static int begin_new(claim_t *claim, rngckpt_error_t *err)
{
    rngckpt_run_t *run = claim->run;
    token_t halves[2];
    path_t path;
    int code = RNGCKPT_ERR_BUSY;
    while (code == RNGCKPT_ERR_BUSY) {
        code = numbered(&path, claim, ++claim->last_number, RUN_SUFFIX, err) ? err->code : file_create(path.text, err);
        code = code ? code : occupy(claim, claim->last_number, false, err);
    }
    if (code || token_draw(&halves[0], err) || token_draw(&halves[1], err))
        return err->code;
    text_format(run->id, sizeof run->id, "%s%s", halves[0].text, halves[1].text);
    run->used = claim->inner;
    return 0;
}

static int choose(claim_t *claim, rngckpt_error_t *err)
{
    int code = RNGCKPT_ERR_BUSY;
    for (size_t i = 0; i < claim->count; i++)
        judge(&(judging_t){.claim = claim, .candidate = &claim->candidates[i]});
    if (claim->count)
        qsort(claim->candidates, claim->count, sizeof(candidate_t), by_fit);
    for (size_t i = 0; code == RNGCKPT_ERR_BUSY && i < claim->count; i++)
        code = try_candidate(claim, &claim->candidates[i], err);
    return code == RNGCKPT_ERR_BUSY ? begin_new(claim, err) : code;
}

/* A handle is a new token, + or - for `continued`, and the run's name. */
static int find_group(claim_t *claim, const char *outer, const char *place, rngckpt_error_t *err)
{
    rngckpt_run_t *run = claim->run;
    const job_t *job = &run->settings.job;
    const char *name = run->settings.name[0] ? run->settings.name : "default";
    if (!run->settings.dir.text[0])
        return error_set(err, RNGCKPT_ERR_USAGE, "a run needs the job's directory; set RNGCKPT_DIR");
    if (!outer) {
        if (job->id[0] && !run->settings.rehearsal) /* each of its commands is a new start */
            text_format(run->start, sizeof run->start, "%s-%u", job->id, job->restart);
        if (place && !strchr(place, '/') && !strchr(run->start, '/') &&
            text_format(claim->group, sizeof claim->group, RUNS_FOLDER "/%s-%s", name, place))
            return 0;
    } else if (token_starts(outer) && outer[TOKEN_DIGITS] &&
               text_starts_with(outer + TOKEN_DIGITS + 1, RUNS_FOLDER "/") && !strstr(outer, "/..")) {
        text_format(run->start, sizeof run->start, "%.*s", TOKEN_DIGITS, outer);
        claim->continued = outer[TOKEN_DIGITS] == '+';
        if (text_format(claim->group, sizeof claim->group, "%s", outer + TOKEN_DIGITS + 1))
            return 0;
    }
    return error_set(err, RNGCKPT_ERR_USAGE, "a run needs another run's handle, or a short place without a slash");
}

static int publish(const claim_t *claim, rngckpt_error_t *err)
{
    rngckpt_run_t *run = claim->run;
    token_t token;
    error_clear(err);
    if (token_draw(&token, err) || run_file_write(run, err) ||
        periodic_path(&run->checkpoint, run->settings.dir.text, run->settings.name, err))
        return err->code;
    text_format(run->handle, sizeof run->handle, "%s%c%s", token.text, claim->continued ? '+' : '-',
                run->settings.name);
    run->info = (rngckpt_run_info_t){.id = run->id,
                                     .handle = run->handle,
                                     .checkpoint = run->checkpoint.text,
                                     .changed = run->changed,
                                     .passed_over = run->passed_over,
                                     .known = run->info.known,
                                     .stage = run->stage,
                                     .requeued = run->info.requeued,
                                     .finished = run->info.finished};
    return 0;
}

rngckpt_run_t *rngckpt_run_claim(const char *outer, const char *place, const rngckpt_trait_t *traits, size_t count,
                                 rngckpt_error_t *out)
{
    rngckpt_error_t err;
    rngckpt_run_t *run = calloc(1, sizeof *run);
    claim_t claim = {.run = run, .inner = outer != NULL};
    error_clear(&err);
    if (run) {
        run->owner = getpid();
        run->lock = -1;
        recorder_open(&run->recorder, &run->settings);
    }
    if (!run ? error_memory(&err)
             : settings_read(&run->settings, NULL, &err) || !(run->traits = traits_make(traits, count, &err)) ||
                   find_group(&claim, outer, place, &err) || read_candidates(&claim, &err) || choose(&claim, &err) ||
                   publish(&claim, &err)) {
        rngckpt_run_close(run);
        run = NULL;
    }
    for (size_t i = 0; i < claim.count; i++)
        json_decref(claim.candidates[i].file.root);
    free(claim.candidates);
    error_deliver(&err, out);
    return run;
}
