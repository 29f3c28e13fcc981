/* Setting the registered generators: each rank sets its own, and undoes that unless all have succeeded. */
#include "check.h"
#include "fetch.h"

#include <string.h>

/* Seed a rank that a resize has added, and digest what it starts with. */
static int seed_new_rank(rngckpt_t *ctx, digest_t *start, rngckpt_error_t *err)
{
    states_t states = {0};
    if (!registry_seed(&ctx->registry, ctx->seed.bytes, err) && !registry_read(&ctx->registry, &states, err))
        *start = entry_digest(&(save_t){0}, 0, &states);
    states_free(&states);
    return err->code;
}

/* A generator's `set` may not take all of its state. */
static int check_states(rngckpt_t *ctx, rngckpt_error_t *err)
{
    states_t now = {0};
    const char *differing = NULL;
    bool read = !ctx->new_rank && !registry_read(&ctx->registry, &now, &(rngckpt_error_t){0});
    for (size_t i = 0; read && !differing && i < now.count; i++) {
        const rngckpt_state_t *state = &now.items[i];
        const rngckpt_state_t *saved = states_find(&ctx->fetched.states, state->name);
        if (saved->size != state->size || memcmp(saved->data, state->data, state->size) != 0)
            differing = state->name;
    }
    int code = check_restored(ctx, differing, err);
    states_free(&now);
    return code;
}

static int restore(rngckpt_t *ctx, const source_t *source, rngckpt_error_t *err)
{
    states_t before = {0};
    digest_t start = {0};
    if (fetch_entry(ctx, source, err))
        return err->code;
    bool touched = !err->code && (ctx->new_rank || !registry_match(&ctx->registry, &ctx->fetched.states, err)) &&
                   !registry_read(&ctx->registry, &before, err);
    if (touched && ctx->new_rank)
        seed_new_rank(ctx, &start, err);
    else if (touched)
        registry_write(&ctx->registry, &ctx->fetched.states, err);
    const digest_t *starts_with = ctx->new_rank && ctx->registry.count ? &start : NULL;
    if ((fetch_confirm(ctx, starts_with, err) || check_states(ctx, err)) && touched)
        registry_undo(&ctx->registry, &before);
    states_free(&before);
    states_free(&ctx->fetched.states);
    return err->code;
}

int rngckpt_forgives(const rngckpt_t *ctx, int code)
{
    bool mismatch = code == RNGCKPT_NONE || (code >= RNGCKPT_ERR_DAMAGED && code <= RNGCKPT_ERR_GENERATOR);
    return ctx && ctx->settings.lenient && mismatch;
}

/* A verdict needs a step. */
static void forgive(rngckpt_t *ctx, int64_t step, rngckpt_error_t *err)
{
    const char *reason = "nothing was restored; resume from a complete checkpoint";
    rngckpt_check_t check = {.size = sizeof check, .step = step, .doubt = RNGCKPT_CERTAIN, .reason = reason};
    if (ctx->info.rank == 0)
        warner_say(&ctx->settings.warner, "nothing was restored, so this resume is not exact: %s", err->text);
    if (step != RNGCKPT_ANY_STEP)
        rngckpt_check(ctx, &check, err);
    else if (!ctx->settings.strict)
        error_clear(err);
}

static int restore_or_warn(rngckpt_t *ctx, const source_t *source, rngckpt_error_t *out)
{
    rngckpt_error_t err;
    if (!context_enter(ctx, &err) && rngckpt_forgives(ctx, restore(ctx, source, &err)))
        forgive(ctx, source->step, &err);
    return error_deliver(&err, out);
}

int rngckpt_restore(rngckpt_t *ctx, const char *checkpoint, int64_t step, rngckpt_error_t *err)
{
    return restore_or_warn(ctx, &(source_t){.checkpoint = checkpoint, .step = step}, err);
}

int rngckpt_restore_memory(rngckpt_t *ctx, const void *manifest, size_t size, int64_t step, rngckpt_error_t *err)
{
    return restore_or_warn(ctx, &(source_t){.memory = &(rngckpt_buffer_t){manifest, size}, .step = step}, err);
}
