/* Opening, closing and registering. */
#include "context.h"

#include "base/text.h"
#include "exchange/launcher.h"
#include "exchange/pmix_link.h"
#include "store/notes.h"

#include <stdlib.h>
#include <unistd.h>

const char *rngckpt_version(void)
{
    return PACKAGE_VERSION;
}

/* Independent programs in the tasks of one step share its directory. */
static void choose_name(rngckpt_t *ctx)
{
    settings_t *settings = &ctx->settings;
    launcher_t place = launcher_read();
    if (settings->name[0])
        return;
    if (ctx->info.world_size == 1 && place.world_size > 1)
        text_format(settings->name, sizeof settings->name, "task-%u", place.rank);
    else
        text_format(settings->name, sizeof settings->name, "default");
}

static int set_up(rngckpt_t *ctx, const rngckpt_options_t *opts, rngckpt_error_t *err)
{
    settings_t *settings = &ctx->settings;
    ctx->owner = getpid();
    ctx->lock = ctx->mark_lock = -1;
    ctx->restored_step = -1;
    if (settings_read(settings, opts, err) || group_open(&ctx->group, settings, err))
        return err->code;
    ctx->info = (rngckpt_info_t){
        .rank = ctx->group.channel.exchange.rank,
        .world_size = ctx->group.channel.exchange.world_size,
        .restart = settings->job.restart,
        .lenient = settings->lenient,
        .timeout = settings->options.timeout,
        .dir = settings->dir.text[0] ? settings->dir.text : NULL,
        .name = settings->name,
    };
    choose_name(ctx);
    if (ctx->info.rank == 0 && settings->job_dir.text[0] && settings->job.id[0])
        note_leave(settings->job_dir.text, &settings->job, NOTE_USED, &(rngckpt_error_t){0});
    return 0;
}

rngckpt_t *rngckpt_open(const rngckpt_options_t *opts, rngckpt_error_t *out)
{
    rngckpt_error_t err;
    error_clear(&err);
    rngckpt_t *ctx = calloc(1, sizeof *ctx);
    if (ctx ? set_up(ctx, opts, &err) : error_memory(&err)) {
        free(ctx);
        ctx = NULL;
    }
    error_deliver(&err, out);
    return ctx;
}

void rngckpt_close(rngckpt_t *ctx)
{
    if (!ctx)
        return;
    bool owner = ctx->owner == getpid();
    mark_finish(ctx);
    if (ctx->lock >= 0)
        close(ctx->lock);
    if (owner)
        stop_finish(ctx);
    group_close(&ctx->group, owner);
    registry_free(&ctx->registry);
    states_free(&ctx->put);
    states_free(&ctx->fetched.states);
    bytes_free(&ctx->text);
    free(ctx);
}

const rngckpt_info_t *rngckpt_info(rngckpt_t *ctx)
{
    if (!ctx)
        return NULL;
    ctx->info.exchange = ctx->group.channel.exchange.name;
    ctx->info.connected = pmix_link_connected();
    return &ctx->info;
}

int context_round(rngckpt_t *ctx, round_t *round, rngckpt_error_t *err)
{
    if (ctx->pending.code)
        *err = ctx->pending;
    error_clear(&ctx->pending);
    return group_round(&ctx->group, round, err);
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

int rngckpt_add_bytes(rngckpt_t *ctx, const char *name, void *state, size_t size, rngckpt_error_t *out)
{
    rngckpt_error_t err;
    if (context_enter(ctx, &err))
        return error_deliver(&err, out);
    if (!state)
        error_format(&err, RNGCKPT_ERR_USAGE, "the state to register is NULL");
    else
        registry_add(&ctx->registry, name, NULL, state, size, &err);
    return error_deliver(&err, out);
}

int rngckpt_add_generator(rngckpt_t *ctx, const char *name, const rngckpt_generator_t *generator, void *arg,
                          rngckpt_error_t *out)
{
    rngckpt_error_t err;
    if (context_enter(ctx, &err))
        return error_deliver(&err, out);
    if (!generator || generator->size < offsetof(rngckpt_generator_t, seed) || !generator->get || !generator->set) {
        error_format(&err, RNGCKPT_ERR_USAGE, "a generator needs its size, kind, get and set");
        return error_deliver(&err, out);
    }
    rngckpt_generator_t whole = {sizeof whole, generator->kind, generator->get, generator->set,
                                 generator->size >= sizeof whole ? generator->seed : NULL};
    registry_add(&ctx->registry, name, &whole, arg, 0, &err);
    return error_deliver(&err, out);
}

void rngckpt_fail(rngckpt_t *ctx, const char *text)
{
    if (ctx && !ctx->pending.code)
        error_format(&ctx->pending, RNGCKPT_ERR_GENERATOR, "%s", text ? text : "the program gave up");
}

int rngckpt_agree(rngckpt_t *ctx, rngckpt_error_t *out)
{
    rngckpt_error_t err;
    if (!context_enter(ctx, &err))
        context_round(ctx, &(round_t){.purpose = PURPOSE_CONFIRM}, &err);
    return error_deliver(&err, out);
}
