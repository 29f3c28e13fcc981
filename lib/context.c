#include "context.h"

#include "exchange/pmix/link.h"

int context_round(rngckpt_t *ctx, round_t *round, rngckpt_error_t *err)
{
    if (ctx->pending.code)
        *err = ctx->pending;
    error_clear(&ctx->pending);
    round->messages = ctx->outbox.failed ? (rngckpt_buffer_t){0} : bytes_view(&ctx->outbox);
    int code = group_round(&ctx->group, round, err);
    bytes_free(&ctx->outbox);
    return code;
}

int context_need_dir(const rngckpt_t *ctx, const char *what, rngckpt_error_t *err)
{
    if (ctx->info.dir)
        return 0;
    return error_set(err, RNGCKPT_ERR_USAGE, "%s needs the job's directory; submit with --rng-ckpt, or set RNGCKPT_DIR",
                     what);
}

int context_sidecar(const rngckpt_t *ctx, const char *checkpoint, sidecar_t *sidecar, rngckpt_error_t *err)
{
    if (checkpoint && *checkpoint)
        return sidecar_of_checkpoint(sidecar, checkpoint, err);
    if (context_need_dir(ctx, "a manifest without a checkpoint", err))
        return err->code;
    return sidecar_in_dir(sidecar, ctx->info.dir, ctx->settings.name, err);
}

int context_check_step(int64_t step, rngckpt_error_t *err)
{
    if (step >= 0 && step <= LIMIT_STEP)
        return 0;
    return error_set(err, RNGCKPT_ERR_USAGE, "the step is %lld, but must be from 0 to 2^53", (long long)step);
}

const rngckpt_info_t *rngckpt_info(rngckpt_t *ctx)
{
    if (!ctx)
        return NULL;
    ctx->info.exchange = ctx->group.channel.exchange.name;
    ctx->info.connected = pmix_link_connected();
    ctx->info.last_save = ctx->last_save.id;
    return &ctx->info;
}

int rngckpt_put(rngckpt_t *ctx, const rngckpt_state_t *state, rngckpt_error_t *out)
{
    rngckpt_error_t err;
    if (context_enter(ctx, &err))
        return error_deliver(&err, out);
    if (!state || (state->size && !state->data))
        error_format(&err, RNGCKPT_ERR_USAGE, "the state to put is NULL");
    else
        states_add(&ctx->put, state, &err);
    if (err.code && !ctx->pending.code)
        ctx->pending = err;
    return error_deliver(&err, out);
}
