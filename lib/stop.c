/* Stopping on the stop signal. A rank learns of it from its handler, from rngckpt_request_stop, or from the plugin's
 * relay. Every so many queries the ranks compare what they know, and rank 0 names the number of queries until the next
 * time, so that all count alike and stop in the same turn. */
#include "stop.h"
#include "context.h"

#include "base/deadline.h"
#include "base/mark_memory.h"
#include "base/plugin_variables.h"
#include "base/text.h"
#include "stop/handler.h"
#include "stop/handover.h"
#include "store/flag_files.h"

#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#define SECONDS_BETWEEN_LOOKS 0.001 /* a single rank may ask far more often than a system call can be afforded */

enum {
    SECONDS_FOR_SIGTERM = 3,
    MILLISECONDS_WORTH_TELLING = 500
};

/* A binding may close its context, and open another for the save. */
static atomic_bool process_is_stopping;

typedef struct {
    uint32_t stop;
    uint32_t interval;
    uint64_t events;
} ruling_t; /* a rank's request has the same layout */

typedef struct {
    rngckpt_t *ctx;
    ruling_t ruling;
} poll_t;

static bool has_handler(const rngckpt_t *ctx)
{
    return !(ctx->settings.options.flags & RNGCKPT_NO_SIGNALS);
}

/* Where this rank writes flag files: NULL except on rank 0 of a job that has a directory. */
static const char *flag_dir(const rngckpt_t *ctx)
{
    const settings_t *settings = &ctx->settings;
    return ctx->info.rank == 0 && settings->job_dir.text[0] && settings->job.id[0] ? settings->job_dir.text : NULL;
}

/* The relay does this for a context that has one. */
static void flag_saving(const rngckpt_t *ctx, bool saving)
{
    char what[160];
    const char *step = env_text("SLURM_STEP_ID");
    uint32_t number = UINT32_MAX;
    if (!flag_dir(ctx) || ctx->stop.relay.connected)
        return;
    text_to_u32(step, &number);
    text_format(what, sizeof what, FLAG_SAVING "%u.%s", number, ctx->settings.name);
    if (saving)
        flag_create(flag_dir(ctx), &ctx->settings.job, what, &(rngckpt_error_t){0});
    else
        flag_take(flag_dir(ctx), &ctx->settings.job, what);
}

void rngckpt_request_stop(rngckpt_t *ctx)
{
    if (ctx)
        ctx->stop.requested = 1;
}

/* The interval at most doubles, so a few quick turns at the start do not set it for slow ones. */
static int rule(void *arg, const rngckpt_buffer_t *flags, rngckpt_buffer_t *replies, rngckpt_error_t *err)
{
    (void)err;
    poll_t *poll = arg;
    stop_t *stop = &poll->ctx->stop;
    uint32_t world_size = poll->ctx->info.world_size;
    double now = clock_seconds();
    double period = poll->ctx->settings.stop_interval * (group_is_slow(&poll->ctx->group) ? 4 : 1);
    double fitting = stop->interval * period / (now - stop->last_round + 1e-9);
    double most = stop->interval < UINT32_MAX / 4 ? 2.0 * stop->interval : stop->interval;
    stop->last_round = now;
    poll->ruling.interval = fitting < 1 ? 1 : (uint32_t)(fitting < most ? fitting : most);
    for (uint32_t rank = 0; rank < world_size; rank++) {
        ruling_t request = {.stop = flags[rank].size != 0};
        if (flags[rank].size == sizeof request)
            memcpy(&request, flags[rank].data, sizeof request);
        poll->ruling.stop |= request.stop;
        poll->ruling.events |= request.events;
    }
    round_reply_all(replies, world_size, &poll->ruling, sizeof poll->ruling);
    return 0;
}

static bool wants_to_stop(rngckpt_t *ctx)
{
    stop_t *stop = &ctx->stop;
    if (stop->relay.connected && clock_seconds() - stop->last_look >= SECONDS_BETWEEN_LOOKS) {
        stop->last_look = clock_seconds();
        relay_link_has_stop(&stop->relay);
    }
    return stop->requested || stop->relay.stop || (has_handler(ctx) && stop_handler_has_run());
}

static int ask_ranks(rngckpt_t *ctx, bool wanted, rngckpt_error_t *err)
{
    stop_t *stop = &ctx->stop;
    if (context_enter(ctx, err))
        return err->code;
    poll_t poll = {.ctx = ctx};
    ruling_t request = {.stop = wanted, .events = stop->events};
    /* Frequent small rounds are PMIx's worst case: each takes milliseconds, and memory that is never freed. */
    round_t round = {.purpose = PURPOSE_STOP,
                     .request = {&request, wanted || stop->events ? sizeof request : 0},
                     .decide = rule,
                     .arg = &poll,
                     .weight = SIZE_MAX};
    if (context_round(ctx, &round, err))
        return err->code;
    if (round.reply.size != sizeof poll.ruling)
        return round_malformed(err);
    memcpy(&poll.ruling, round.reply.data, sizeof poll.ruling);
    stop->agreed = poll.ruling.stop;
    stop->events = poll.ruling.events;
    stop->interval = poll.ruling.interval;
    stop->left = stop->interval - 1;
    return 0;
}

static void tell_origin(rngckpt_t *ctx)
{
    relay_link_tell(&ctx->stop.relay, RELAY_RESUMED, ctx->restored_step >= 0 || ctx->check.source.id[0]);
}

/* From these times the relay knows how long before the time limit the stop must begin. */
static void time_turn(rngckpt_t *ctx)
{
    bool saved = ctx->check.progress.has_saved;
    int64_t took = progress_query(&ctx->check.progress, &ctx->check.journal);
    if (saved || (took >= MILLISECONDS_WORTH_TELLING && ctx->info.rank == 0))
        relay_link_tell(&ctx->stop.relay, saved ? RELAY_SAVE_TOOK : RELAY_STEP_TOOK, took);
}

static void start_listening(rngckpt_t *ctx)
{
    if (ctx->stop.listening)
        return;
    if (has_handler(ctx))
        stop_handler_install(ctx->settings.signals, false);
    relay_link_tell(&ctx->stop.relay, RELAY_ASKING, ctx->info.rank);
    ctx->stop.listening = true;
}

static void note_work(stop_t *stop)
{
    if (!stop->worked)
        relay_link_tell(&stop->relay, RELAY_WORKING, 0);
    stop->worked = true;
}

int rngckpt_wants_stop(rngckpt_t *ctx)
{
    if (!ctx)
        return 0;
    start_listening(ctx);
    ctx->stop.asks_alone = true;
    time_turn(ctx);
    if (ctx->stop.agreed || wants_to_stop(ctx))
        return 1;
    note_work(&ctx->stop);
    return 0;
}

static void query(rngckpt_t *ctx, bool heed, rngckpt_error_t *err)
{
    stop_t *stop = &ctx->stop;
    if (heed)
        start_listening(ctx);
    if (ctx->info.world_size == 1)
        stop->agreed = heed && wants_to_stop(ctx);
    else if (ask_ranks(ctx, heed && wants_to_stop(ctx), err))
        return;
    if (stop->agreed) {
        process_is_stopping = true;
        relay_link_tell(&stop->relay, RELAY_AGREED, 0);
        flag_saving(ctx, true);
    } else if (heed) {
        note_work(stop);
    }
}

int rngckpt_should_stop(rngckpt_t *ctx, int *stop, rngckpt_error_t *out)
{
    return rngckpt_poll(ctx, RNGCKPT_POLL_STOP, &(uint64_t){0}, stop, out);
}

int rngckpt_poll(rngckpt_t *ctx, uint32_t flags, uint64_t *events, int *stop, rngckpt_error_t *out)
{
    rngckpt_error_t err;
    error_clear(&err);
    if (!ctx || !events || !stop) {
        error_format(&err, RNGCKPT_ERR_USAGE, "the context or the place for the answer is NULL");
        return error_deliver(&err, out);
    }
    if (!ctx->stop.asks_alone)
        time_turn(ctx);
    ctx->check.collectives++;
    ctx->stop.events |= *events;
    *events = 0;
    if (flags & RNGCKPT_POLL_NOW)
        ctx->stop.left = ctx->stop.interval = 0;
    if (ctx->stop.agreed && !ctx->stop.went_on) {
        ctx->stop.went_on = true;
        process_is_stopping = false;
        relay_link_tell(&ctx->stop.relay, RELAY_WORKING, 0);
    } else if (ctx->stop.left) {
        ctx->stop.left--;
    } else if (!ctx->stop.agreed) {
        query(ctx, flags & RNGCKPT_POLL_STOP, &err);
        *events = ctx->stop.events;
        ctx->stop.events = 0;
    }
    *stop = ctx->stop.agreed;
    return error_deliver(&err, out);
}

/* In a job, a signal that comes before the first query must not kill the program. */
void stop_open(rngckpt_t *ctx)
{
    const settings_t *settings = &ctx->settings;
    relay_link_open(&ctx->stop.relay, !settings->job.id[0] && !settings->rehearsal);
    if (has_handler(ctx) && (settings->job.id[0] || ctx->stop.relay.connected) && !settings->site_default)
        stop_handler_install(settings->signals, true);
    if (flag_dir(ctx))
        flag_create(flag_dir(ctx), &settings->job, FLAG_USED, &(rngckpt_error_t){0});
}

/* Whether the plugin's helper will see this context's flag files before the job's script can go on. */
static bool helper_follows(const rngckpt_t *ctx)
{
    const char *dir = env_text(VARIABLE_HELPER_DIR);
    return env_text(MARK_VARIABLE) && (!dir || (strcmp(dir, flag_dir(ctx)) == 0 && env_text("SLURM_STEP_ID")));
}

/* Said at once, so that a program that never closes its context is requeued too. */
static void announce_save(rngckpt_t *ctx, int64_t step)
{
    rngckpt_error_t err;
    tell_origin(ctx);
    if (relay_link_tell(&ctx->stop.relay, RELAY_SAVED, step) || !flag_dir(ctx) || !helper_follows(ctx))
        return;
    ctx->stop.flagged =
        !flag_create(flag_dir(ctx), &ctx->settings.job, FLAG_REQUEUE, &err) || err.code == RNGCKPT_ERR_BUSY;
}

void stop_saved(rngckpt_t *ctx)
{
    ctx->stop.saved = ctx->stop.agreed;
    ctx->stop.saved_late = !ctx->stop.agreed && process_is_stopping && !ctx->stop.listening;
    if (ctx->stop.saved_late)
        relay_link_tell(&ctx->stop.relay, RELAY_ASKING, ctx->info.rank);
    if (ctx->stop.saved || ctx->stop.saved_late)
        announce_save(ctx, ctx->last_save.step);
}

/* SIGTERM is held off until the user has been told, and then awaited, so that the script does not go on. */
static void requeue_without_plugin(const rngckpt_t *ctx)
{
    const settings_t *settings = &ctx->settings;
    handover_t handover = {flag_dir(ctx),       "RNGCKPT_DIR",    settings->job, settings->options.timeout,
                           HANDOVER_IDLE_LIMIT, &settings->warner};
    sigset_t term;
    sigset_t before;
    sigset_t pending;
    sigemptyset(&term);
    sigaddset(&term, SIGTERM);
    (void)fflush(NULL);
    pthread_sigmask(SIG_BLOCK, &term, &before);
    int64_t step = ctx->stop.saved ? ctx->last_save.step : -1;
    handover_record(&handover, &(stopped_t){.saved = true, .worked = ctx->stop.worked, .step = step});
    run_state_t state = handover_requeue(&handover);
    handover_report(&handover, state, true);
    deadline_t deadline = deadline_in(state == RUN_GOING ? 0 : SECONDS_FOR_SIGTERM);
    while (deadline_slice(&deadline) && !sigpending(&pending) && !sigismember(&pending, SIGTERM))
        poll(NULL, 0, 20);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

/* Waits for all ranks, which may still be writing their parts of the checkpoint. Under the plugin the requeue is left
 * to its helper, which has scontrol even when the task does not. */
void stop_finish(rngckpt_t *ctx)
{
    stop_t *stop = &ctx->stop;
    rngckpt_error_t err;
    error_clear(&err);
    tell_origin(ctx);
    int64_t last_save = progress_close(&ctx->check.progress, &ctx->check.journal);
    if (last_save >= 0)
        relay_link_tell(&stop->relay, RELAY_SAVE_TOOK, last_save);
    bool by_marks = stop->agreed && stop->marked && !stop->saved;
    if (by_marks)
        announce_save(ctx, -1);
    if (stop->saved)
        context_round(ctx, &(round_t){.purpose = PURPOSE_CLOSE}, &err);
    if (stop->agreed)
        flag_saving(ctx, false);
    if (stop->saved || stop->saved_late || by_marks) {
        process_is_stopping = false;
        if (stop->relay.connected)
            relay_link_leave(&stop->relay);
        else if (!stop->flagged && ctx->info.rank == 0 && ctx->settings.job.id[0])
            requeue_without_plugin(ctx);
    }
    relay_link_close(&stop->relay);
}
