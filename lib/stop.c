/* Stopping on notice. The handler only sets a flag. Every so many queries the ranks compare flags, and rank 0 names
 * the number of queries until the next time, so that all count alike and stop in the same turn. */
#include "context.h"

#include "base/deadline.h"
#include "base/mark_memory.h"
#include "base/requeue.h"
#include "base/text.h"
#include "store/flag_files.h"

#include <string.h>

/* A signal handler has no argument to reach a context by. */
static volatile sig_atomic_t signalled;
static struct sigaction earlier[32];

typedef struct {
    uint32_t stop;
    uint32_t interval;
} ruling_t;

typedef struct {
    rngckpt_t *ctx;
    ruling_t ruling;
} poll_t;

static void on_signal(int number, siginfo_t *info, void *context)
{
    const struct sigaction *next = &earlier[number];
    signalled = 1;
    if (next->sa_handler == SIG_DFL || next->sa_handler == SIG_IGN)
        return;
    if (next->sa_flags & SA_SIGINFO)
        next->sa_sigaction(number, info, context);
    else
        next->sa_handler(number);
}

/* The handler stays after rngckpt_close, so that a late second signal does not kill the program. */
static void listen_for(uint64_t signals)
{
    struct sigaction ours = {.sa_sigaction = on_signal, .sa_flags = SA_SIGINFO | SA_RESTART};
    for (int number = 1; number < (int)(sizeof earlier / sizeof *earlier); number++) {
        struct sigaction present;
        if (!(signals >> (number - 1) & 1) || sigaction(number, NULL, &present) || present.sa_sigaction == on_signal)
            continue;
        earlier[number] = present;
        sigaction(number, &ours, NULL);
    }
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
    for (uint32_t rank = 0; rank < world_size; rank++)
        poll->ruling.stop |= flags[rank].size != 0;
    round_reply_all(replies, world_size, &poll->ruling, sizeof poll->ruling);
    return 0;
}

static int query(rngckpt_t *ctx, rngckpt_error_t *err)
{
    stop_t *stop = &ctx->stop;
    bool own_handler = !(ctx->settings.options.flags & RNGCKPT_NO_SIGNALS);
    if (!stop->listening && own_handler)
        listen_for(ctx->settings.signals);
    stop->listening = true;
    bool wanted = stop->requested || (own_handler && signalled);
    if (ctx->info.world_size == 1) {
        stop->agreed = wanted;
        return 0;
    }
    if (context_enter(ctx, err))
        return err->code;
    poll_t poll = {.ctx = ctx};
    /* Frequent small rounds are PMIx's worst case: each takes milliseconds, and memory that is never freed. */
    round_t round = {
        .purpose = PURPOSE_STOP, .request = {"!", wanted}, .decide = rule, .arg = &poll, .weight = SIZE_MAX};
    if (context_round(ctx, &round, err))
        return err->code;
    if (round.reply.size != sizeof poll.ruling)
        return round_malformed(err);
    memcpy(&poll.ruling, round.reply.data, sizeof poll.ruling);
    stop->agreed = poll.ruling.stop;
    stop->interval = poll.ruling.interval;
    stop->left = stop->interval - 1;
    return 0;
}

int rngckpt_should_stop(rngckpt_t *ctx, int *stop, rngckpt_error_t *out)
{
    rngckpt_error_t err;
    error_clear(&err);
    if (!ctx || !stop) {
        error_format(&err, RNGCKPT_ERR_USAGE, "the context or the place for the answer is NULL");
        return error_deliver(&err, out);
    }
    if (ctx->stop.left)
        ctx->stop.left--;
    else if (!ctx->stop.agreed)
        query(ctx, &err);
    *stop = ctx->stop.agreed;
    return error_deliver(&err, out);
}

void stop_open(rngckpt_t *ctx)
{
    const settings_t *settings = &ctx->settings;
    if (ctx->info.rank == 0 && settings->job_dir.text[0] && settings->job.id[0])
        flag_create(settings->job_dir.text, &settings->job, FLAG_USED, &(rngckpt_error_t){0});
}

/* The plugin requeues a job that has stopped only if this flag file says that it saved. */
void stop_saved(rngckpt_t *ctx)
{
    const settings_t *settings = &ctx->settings;
    rngckpt_error_t err;
    ctx->stop.saved = ctx->stop.agreed;
    if (!ctx->stop.saved || ctx->info.rank || !settings->job_dir.text[0] || !settings->job.id[0])
        return;
    if (flag_create(settings->job_dir.text, &settings->job, FLAG_REQUEUE, &err) && err.code != RNGCKPT_ERR_BUSY)
        warner_say(&settings->warner, "the job may not be requeued: %s", err.text);
}

/* Waits for all ranks, which may still be writing their parts of the checkpoint. Under the plugin the requeue is left
 * to task_exit, which has scontrol even when the task does not. */
void stop_finish(rngckpt_t *ctx)
{
    rngckpt_error_t err;
    if (!ctx->stop.saved)
        return;
    error_clear(&err);
    context_round(ctx, &(round_t){.purpose = PURPOSE_CLOSE}, &err);
    if (ctx->info.rank || !ctx->settings.job.id[0] || env_text(MARK_VARIABLE))
        return;
    if (requeue_job(ctx->settings.job.id, &err) && err.code != RNGCKPT_NONE)
        warner_say(&ctx->settings.warner, "%s", err.text);
}
