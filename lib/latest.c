/* Asking whether there is something to resume from. */
#include "context.h"

#include "base/text.h"
#include "check.h"
#include "store/search.h"

#include <string.h>

/* Sent without the unused end of the path. */
typedef struct {
    int64_t step;
    path_t checkpoint;
} answer_t;

typedef struct {
    rngckpt_t *ctx;
    answer_t answer;
} query_t;

/* A first run is silent, and a loss never is. Starting again would overwrite a checkpoint that has lost its states, and
 * in a requeued job nobody can have meant a folder to be gone: those are errors, unless RNGCKPT_ON_MISMATCH=warn. */
static int judge_loss(const rngckpt_t *ctx, const found_t *found, rngckpt_error_t *err)
{
    const settings_t *settings = &ctx->settings;
    if (!found->loss || found->loss == LOSS_DAMAGE || (err->code != RNGCKPT_NONE && err->code != RNGCKPT_ERR_DAMAGED))
        return err->code;
    if (!settings->lenient && found->loss == LOSS_STATES)
        return err->code;
    if (!settings->lenient && found->loss == LOSS_FOLDER && settings->job.restart)
        return error_set(err, RNGCKPT_ERR_DAMAGED, "%s; bring it back, or remove %s to start again", err->text,
                         ctx->info.dir);
    warner_say(&settings->warner, "starting from nothing, although %s records a save: %s", ctx->info.dir,
               found->cause.text);
    return err->code = RNGCKPT_NONE;
}

static int look(void *arg, const rngckpt_buffer_t *requests, rngckpt_buffer_t *replies, rngckpt_error_t *err)
{
    (void)requests;
    query_t *query = arg;
    rngckpt_t *ctx = query->ctx;
    found_t found;
    ctx->looked = true;
    check_started(ctx);
    if (context_need_dir(ctx, "finding the latest checkpoint", err)) {
        warner_say(&ctx->settings.warner, "starting from nothing: %s", err->text);
        return err->code = RNGCKPT_NONE;
    }
    if (search_name(ctx->info.dir, ctx->settings.name, &ctx->settings.warner, &found, err))
        return judge_loss(ctx, &found, err);
    query->answer = (answer_t){found.head.save.step, found.checkpoint};
    round_reply_all(replies, ctx->info.world_size, &query->answer,
                    offsetof(answer_t, checkpoint) + strlen(found.checkpoint.text));
    return 0;
}

int rngckpt_latest(rngckpt_t *ctx, char *checkpoint, size_t size, int64_t *step, rngckpt_error_t *out)
{
    rngckpt_error_t err;
    query_t query = {.ctx = ctx};
    round_t round = {.purpose = PURPOSE_LATEST, .decide = look, .arg = &query};
    answer_t answer = {0};
    if (context_enter(ctx, &err) || context_round(ctx, &round, &err))
        return error_deliver(&err, out);
    memcpy(&answer, round.reply.data, round.reply.size < sizeof answer ? round.reply.size : sizeof answer - 1);
    if (checkpoint && strlen(answer.checkpoint.text) >= size)
        error_format(&err, RNGCKPT_ERR_USAGE, "the path %s does not fit in %zu bytes", answer.checkpoint.text, size);
    if (context_round(ctx, &(round_t){.purpose = PURPOSE_CONFIRM}, &err))
        return error_deliver(&err, out);
    if (checkpoint)
        text_format(checkpoint, size, "%s", answer.checkpoint.text);
    if (step)
        *step = answer.step;
    return error_deliver(&err, out);
}

void rngckpt_starting_afresh(rngckpt_t *ctx)
{
    rngckpt_error_t ignored;
    found_t found;
    if (context_enter(ctx, &ignored) || ctx->begun)
        return;
    ctx->begun = true;
    check_started(ctx);
    const settings_t *settings = &ctx->settings;
    if (ctx->info.rank || !settings->job.restart || !ctx->info.dir)
        return;
    if (search_name(ctx->info.dir, settings->name, &settings->warner, &found, &ignored)) {
        if (found.loss && !ctx->looked)
            warner_say(&settings->warner, "this job was requeued and is starting from nothing: %s", ignored.text);
        return;
    }
    if (found.head.run[0] && settings->resume != RNGCKPT_RESUME_NEVER) /* that run resumes by itself */
        return;
    /* An earlier program of this same start is no reason to warn. */
    if (strcmp(found.head.job.id, settings->job.id) == 0 && found.head.job.restart == settings->job.restart &&
        settings->job.id[0])
        return;
    warner_say(&settings->warner,
               "this job was requeued and is starting from nothing, although it has the checkpoint %s of step %lld; "
               "make the program load its last checkpoint",
               found_path(&found), (long long)found.head.save.step);
}
