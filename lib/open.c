/* Opening, closing and registering. */
#include "base/text.h"
#include "check.h"
#include "context.h"
#include "mark.h"
#include "stop.h"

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
    const launcher_t place = ctx->group.launcher;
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
    ctx->mark_lock = -1;
    recorder_open(&ctx->recorder, settings);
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
    check_open(ctx);
    stop_open(ctx);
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
    check_close(ctx);
    mark_finish(ctx);
    recorder_close(&ctx->recorder, owner);
    if (owner)
        stop_finish(ctx);
    journal_close(&ctx->check.journal);
    group_close(&ctx->group, owner);
    registry_free(&ctx->registry);
    states_free(&ctx->put);
    states_free(&ctx->fetched.states);
    bytes_free(&ctx->text);
    bytes_free(&ctx->outbox);
    free(ctx);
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
