/* The public calls that check a resume. */
#include "check.h"

#include "base/text.h"
#include "check/digests.h"
#include "context.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    SAVES_IN_JOURNAL = 32, /* of a start; its progress has the last */
    CALLS_STORED_AT_ONCE = 16
};

void check_open(rngckpt_t *ctx)
{
    const settings_t *settings = &ctx->settings;
    windows_t *windows = &ctx->check.windows;
    windows->rank = ctx->info.rank;
    windows->world_size = ctx->info.world_size;
    windows->length = settings->rehearsal ? settings->rehearsal : WINDOW_STEPS;
    ctx->check.step = ctx->check.rehearsed = -1;
    if (ctx->info.dir &&
        path_format(&windows->folder, &(rngckpt_error_t){0}, "%s/%s" CHECKS_SUFFIX, ctx->info.dir, settings->name))
        windows->folder.text[0] = '\0';
}

void check_started(rngckpt_t *ctx)
{
    const char *folder = ctx->check.windows.folder.text;
    if (ctx->info.rank == 0 && *folder)
        journal_start(&ctx->check.journal, folder, &ctx->settings.job, ctx->info.world_size);
}

/* ---- The verdict. */

/* A later event with the same number replaces an earlier one. */
static void record_verdict(rngckpt_t *ctx, const findings_t *findings, const char *reason)
{
    const check_t *check = &ctx->check;
    if (!check->journal.path.text[0])
        return;
    json_t *members = verdict_json(findings, reason);
    json_object_set_new(members, "number", json_integer(check->resumes));
    journal_add(&check->journal, "resume", members);
}

static int announce(rngckpt_t *ctx, const findings_t *findings, const char *reason, rngckpt_error_t *err)
{
    const rngckpt_options_t *options = &ctx->settings.options;
    bytes_t line = {0};
    verdict_line(findings, reason, &line);
    const char *text = line.failed ? "there is no memory for the verdict on this resume" : line.data;
    record_verdict(ctx, findings, reason);
    if (ctx->info.rank == 0 && options->verdict)
        options->verdict(options->warn_arg, !verdict_is_bad(findings), text);
    else if (ctx->info.rank == 0)
        (void)fprintf(stderr, "rng-ckpt: %s\n", text);
    if (findings->strict && verdict_is_bad(findings))
        error_format(err, RNGCKPT_ERR_INEXACT, "RNGCKPT_STRICT is set, and the job %s", text);
    bytes_free(&line);
    return err->code;
}

static const char *reason_of(const resume_t *resume)
{
    return resume->reason.size && !resume->reason.failed ? resume->reason.data : "";
}

static int conclude(rngckpt_t *ctx, rngckpt_error_t *err)
{
    resume_t *resume = ctx->check.resume;
    if (!resume)
        return 0;
    ctx->check.resume = NULL;
    int code = announce(ctx, &resume->findings, reason_of(resume), err);
    resume_free(resume);
    free(resume);
    return code;
}

static void store_ended_step(check_t *check)
{
    if (check->calls)
        windows_store(&check->windows, check->collectives_at, true);
    check->usual_calls = check->calls;
    check->calls = 0;
}

void rngckpt_end_checks(rngckpt_t *ctx)
{
    rngckpt_error_t ignored;
    if (context_enter(ctx, &ignored))
        return;
    store_ended_step(&ctx->check);
    ctx->check.step = -1;
    ctx->check.windows.count = 0;
    conclude(ctx, &ignored);
}

void check_close(rngckpt_t *ctx)
{
    check_t *check = &ctx->check;
    if (ctx->owner != getpid()) {
        if (check->resume)
            resume_free(check->resume);
        free(check->resume);
        return;
    }
    rngckpt_end_checks(ctx);
    const char *how = ctx->stop.agreed ? "stopped" : ctx->pending.code ? "failed" : "ended";
    if (check->journal.path.text[0])
        journal_add(&check->journal, "end",
                    json_pack("{ss so sI}", "how", how, "text", jsonx_lossy(ctx->pending.text), "saves",
                              (json_int_t)ctx->saves));
}

/* ---- A rehearsal ends the process, so that the program saves nothing more. */

static void end_rehearsal(rngckpt_t *ctx)
{
    rngckpt_error_t err;
    rngckpt_end_checks(ctx);
    error_clear(&err);
    group_round(&ctx->group, &(round_t){.purpose = PURPOSE_CLOSE}, &err);
    journal_add(&ctx->check.journal, "end", json_pack("{ss}", "how", "rehearsed"));
    (void)fflush(NULL);
    rngckpt_disconnect();
    _exit(0);
}

static void count_rehearsed_step(rngckpt_t *ctx)
{
    if (ctx->settings.rehearsal && ctx->check.rehearsed >= 0 && ++ctx->check.rehearsed >= ctx->settings.rehearsal)
        end_rehearsal(ctx);
}

/* ---- Saving. */

void check_saving(rngckpt_t *ctx)
{
    ctx->check.collectives++;
    if (ctx->settings.rehearsal && (ctx->check.rehearsed > 0 || (ctx->check.rehearsed == 0 && ctx->check.calls)))
        end_rehearsal(ctx);
}

void check_count_save(rngckpt_t *ctx)
{
    check_t *check = &ctx->check;
    progress_saved(&check->progress, &check->journal, ctx->last_save.step);
    if (check->journal.path.text[0] && ctx->saves <= SAVES_IN_JOURNAL)
        journal_add(&check->journal, "save",
                    json_pack("{sI sI}", "step", (json_int_t)ctx->last_save.step, "number", (json_int_t)ctx->saves));
    if (ctx->settings.rehearsal && check->rehearsed < 0)
        check->rehearsed = 0;
}

void check_saved(rngckpt_t *ctx)
{
    check_count_save(ctx);
    windows_open(&ctx->check.windows, ctx->last_save.id, ctx->last_save.step);
    if (ctx->settings.rehearsal)
        store_ended_step(&ctx->check);
}

int rngckpt_put_digests(rngckpt_t *ctx, const rngckpt_digest_t *digests, size_t count, rngckpt_error_t *out)
{
    bytes_t text = {0};
    jsonx_add(&text, digests_make(digests, digests ? count : 0));
    rngckpt_state_t state = {DIGESTS_NAME, DIGESTS_KIND, text.data, text.failed ? 0 : text.size};
    int code = rngckpt_put(ctx, &state, out);
    bytes_free(&text);
    return code;
}

/* ---- Resuming. */

bool check_is_id(const char *id)
{
    return *id && !id[strspn(id, "0123456789abcdef-")];
}

static gap_t read_log(const rngckpt_t *ctx, steps_t *logged)
{
    const check_t *check = &ctx->check;
    const char *folders[] = {check->windows.folder.text, check->source_folder};
    for (size_t i = 0; check_is_id(check->source.id) && i < sizeof folders / sizeof *folders; i++) {
        rngckpt_error_t err;
        path_t path;
        if (!*folders[i] || path_format(&path, &err, "%s/%s" STEPS_SUFFIX, folders[i], check->source.id))
            continue;
        int code = step_file_read(path.text, ctx->info.rank, ctx->info.world_size, logged, &err);
        if (code == 0 || code == RNGCKPT_ERR_DAMAGED)
            return code ? GAP_DAMAGED_LOG : GAP_NONE;
    }
    return GAP_NONE;
}

static void add_doubts(const rngckpt_t *ctx, const rngckpt_check_t *given, resume_t *resume)
{
    const save_t *source = &ctx->check.source;
    bool resized = source->id[0] && source->world_size != ctx->info.world_size;
    resume->findings.doubt = resized ? RNGCKPT_CERTAIN : given->doubt;
    resume->findings.doubt_rank = resized ? 0 : given->doubt_rank;
    bytes_add_text(&resume->reason, resized         ? "the number of ranks has changed; resume with as many as saved"
                                    : given->reason ? given->reason
                                                    : "");
}

/* Takes over `differing`. Without memory a rank still takes part, so that the others do not wait. */
static int begin(rngckpt_t *ctx, const rngckpt_check_t *given, findings_t findings, json_t *differing,
                 rngckpt_error_t *err)
{
    check_t *check = &ctx->check;
    rngckpt_end_checks(ctx);
    resume_t *resume = check->resume = calloc(1, sizeof *resume);
    if (!resume) {
        json_decref(differing);
        (void)error_memory(err);
        group_round(&ctx->group, &(round_t){.purpose = PURPOSE_CHECK}, err);
        error_clear(err);
        return 0;
    }
    findings.step = given->step;
    findings.world_size = ctx->info.world_size;
    findings.strict = ctx->settings.strict;
    resume->findings = findings;
    resume->wanted = check->windows.length;
    resume->differing = differing;
    resume->window = window_make(given->step, 0);
    add_doubts(ctx, given, resume);
    if (!findings.gap && resume->findings.doubt != RNGCKPT_CERTAIN)
        resume->findings.gap = read_log(ctx, &resume->logged);
    check->resumes++;
    progress_at(&check->progress, given->step);
    check->rehearsed = 0;
    if (check_is_id(check->source.id)) {
        char name[sizeof resume->window.name];
        text_format(name, sizeof name, "%s+%s-%u", check->source.id, ctx->group.run, check->resumes);
        windows_open(&check->windows, name, given->step);
    }
    if (!resume_begin(resume, &ctx->group, given->may_wait))
        return conclude(ctx, err);
    record_verdict(ctx, &resume->findings, reason_of(resume));
    return 0;
}

int check_restored(rngckpt_t *ctx, const char *differing, rngckpt_error_t *err)
{
    rngckpt_check_t given = {.size = sizeof given, .step = ctx->handed.step};
    findings_t findings = {.difference = {given.step, differing != NULL, ctx->info.rank, RNGCKPT_REGISTERED, 0, ""}};
    text_format(findings.difference.name, sizeof findings.difference.name, "%s", differing ? differing : "");
    return begin(ctx, &given, findings, NULL, err);
}

void check_restored_mark(rngckpt_t *ctx, int64_t step)
{
    check_started(ctx);
    if (ctx->restored_step >= 0)
        return;
    ctx->check.resumes++;
    progress_at(&ctx->check.progress, step);
    announce(ctx, &(findings_t){.step = step, .gap = GAP_MARKS}, "", &(rngckpt_error_t){0});
}

int rngckpt_check(rngckpt_t *ctx, const rngckpt_check_t *given, rngckpt_error_t *out)
{
    rngckpt_error_t err;
    if (!context_enter(ctx, &err) && (!given || given->size < sizeof *given || given->doubt > RNGCKPT_CERTAIN))
        error_format(&err, RNGCKPT_ERR_USAGE, "the check needs its size, and a known doubt");
    if (err.code || !given || context_check_step(given->step, &err))
        return error_deliver(&err, out);
    json_t *saved = ctx->check.source.id[0] ? digests_read(&ctx->fetched.states) : NULL;
    json_t *present = digests_make(given->digests, given->digests ? given->count : 0);
    if (saved && present) {
        digests_subtract(saved, present);
    } else {
        json_decref(saved);
        saved = NULL;
    }
    json_decref(present);
    check_started(ctx);
    begin(ctx, given, (findings_t){.gap = saved ? GAP_NONE : GAP_NO_DIGESTS}, saved, &err);
    return error_deliver(&err, out);
}

/* ---- Steps. */

int rngckpt_is_checking(const rngckpt_t *ctx)
{
    return ctx && (ctx->check.windows.count || ctx->check.resume);
}

static void add(check_t *check, int64_t step, uint32_t subject, const char *name, print_t print)
{
    for (uint32_t i = 0; i < check->windows.count; i++)
        window_add(&check->windows.open[i], step, subject, name, print);
    if (check->resume)
        window_add(&check->resume->window, step, subject, name, print);
}

static int compare(rngckpt_t *ctx, int64_t step, rngckpt_error_t *err)
{
    resume_t *resume = ctx->check.resume;
    return resume && !resume_compare(resume, &ctx->group, step) ? conclude(ctx, err) : 0;
}

int rngckpt_end_step(rngckpt_t *ctx, rngckpt_error_t *out)
{
    rngckpt_error_t err;
    if (context_enter(ctx, &err))
        return error_deliver(&err, out);
    check_t *check = &ctx->check;
    windows_store(&check->windows, check->collectives, true);
    if (check->resume) {
        window_t *window = &check->resume->window;
        compare(ctx, window->base + 1 + window->index, &err);
    }
    if (check->resume) {
        window_t *window = &check->resume->window;
        window->index += !window->now.size;
        window_next(window);
    }
    count_rehearsed_step(ctx);
    return error_deliver(&err, out);
}

/* The registered states go into each window at its first call of a step. */
static void take(rngckpt_t *ctx, int64_t step, const char *name, print_t print)
{
    check_t *check = &ctx->check;
    window_t *windows[WINDOWS_MAX + 1];
    size_t count = 0;
    bool first = false;
    states_t states = {0};
    for (; count < check->windows.count; count++)
        windows[count] = &check->windows.open[count];
    if (check->resume)
        windows[count++] = &check->resume->window;
    for (size_t i = 0; i < count; i++)
        first |= !windows[i]->now.calls;
    if (first && registry_read(&ctx->registry, &states, &(rngckpt_error_t){0}))
        states_free(&states);
    for (const rngckpt_state_t *state = states.items; state && state < states.items + states.count; state++) {
        print_t of_state = print_of(state->data, state->size);
        for (size_t i = 0; i < count; i++)
            if (!windows[i]->now.calls)
                window_add(windows[i], step, RNGCKPT_REGISTERED, state->name, of_state);
    }
    states_free(&states);
    for (size_t i = 0; i < count; i++)
        windows[i]->now.calls++;
    add(check, step, RNGCKPT_DATA, name, print);
}

static int begin_step(rngckpt_t *ctx, int64_t step, rngckpt_error_t *err)
{
    check_t *check = &ctx->check;
    bool had_calls = check->calls;
    store_ended_step(check);
    check->step = step;
    progress_step(&check->progress, &check->journal, step);
    if (check->resume && check->resume->logged.count)
        compare(ctx, step - 1, err);
    if (check->resume)
        window_next(&check->resume->window);
    if (had_calls)
        count_rehearsed_step(ctx);
    return err->code;
}

int rngckpt_note(rngckpt_t *ctx, int64_t step, const rngckpt_digest_t *item, rngckpt_error_t *out)
{
    rngckpt_error_t err;
    if (context_enter(ctx, &err))
        return error_deliver(&err, out);
    if (!item || !item->name || item->subject >= SUBJECT_COUNT) {
        error_format(&err, RNGCKPT_ERR_USAGE, "a note needs a name and a known subject");
    } else if (step == RNGCKPT_ANY_STEP || step == ctx->check.step ||
               (!context_check_step(step, &err) && !begin_step(ctx, step, &err))) {
        add(&ctx->check, step, item->subject, item->name, print_of(item->data, item->size));
        if (item->subject == RNGCKPT_BEGINNING)
            windows_store(&ctx->check.windows, ctx->check.collectives, false);
        if (ctx->check.resume)
            digests_look_again(ctx->check.resume->differing, item);
    }
    return error_deliver(&err, out);
}

int rngckpt_fingerprint(rngckpt_t *ctx, int64_t step, const char *name, const void *data, size_t size,
                        rngckpt_error_t *out)
{
    rngckpt_error_t err;
    error_clear(&err);
    if ((!ctx || rngckpt_is_checking(ctx)) && context_enter(ctx, &err))
        return error_deliver(&err, out);
    if (!name || !*name || (size && !data))
        error_format(&err, RNGCKPT_ERR_USAGE, "a fingerprint needs a name, and data unless its size is 0");
    if (err.code || context_check_step(step, &err) || (step != ctx->check.step && begin_step(ctx, step, &err)))
        return error_deliver(&err, out);
    check_t *check = &ctx->check;
    uint32_t calls = ++check->calls;
    check->collectives_at = check->collectives;
    if (!rngckpt_is_checking(ctx))
        return error_deliver(&err, out);
    take(ctx, step, name, print_of(data, size));
    /* Only the next step shows that this one has ended, and a kill may come first. */
    if (calls == check->usual_calls || (calls > check->usual_calls && calls <= CALLS_STORED_AT_ONCE))
        windows_store(&check->windows, check->collectives, false);
    if (check->resume && resume_is_due(check->resume))
        compare(ctx, step, &err);
    return error_deliver(&err, out);
}
