/* The public calls for marks. */
#include "mark.h"

#include "check.h"
#include "context.h"
#include "store/lock.h"
#include "store/mark_file.h"

#include <unistd.h>

static int mark_path(const rngckpt_t *ctx, const char *suffix, path_t *path, rngckpt_error_t *err)
{
    if (context_need_dir(ctx, "a mark", err))
        return err->code;
    return path_format(path, err, "%s/%s.marks/rank-%u.%s", ctx->info.dir, ctx->settings.name, ctx->info.rank, suffix);
}

static int attach(rngckpt_t *ctx, rngckpt_error_t *err)
{
    path_t path;
    int code = context_enter(ctx, err);
    if (code || ctx->slots.header)
        return code;
    if (mark_path(ctx, "lock", &path, err) || lock_take(path.text, &ctx->settings.job, &ctx->mark_lock, err) ||
        mark_path(ctx, "json", &path, err) ||
        mark_slots_attach(&ctx->slots, path.text, ctx->info.rank, ctx->info.world_size, err))
        return err->code;
    if (ctx->slots.lost)
        warner_say(&ctx->settings.warner,
                   "rank %u's last mark was not stored when its task ended, as on a node that is lost or too busy; %s",
                   ctx->info.rank, path_exists(path.text) ? "it has only an earlier one" : "it has none");
    if (ctx->slots.own && ctx->info.rank == 0)
        warner_say(
            &ctx->settings.warner,
            "a kill will lose the marks since the last rngckpt_store_mark: the plugin does not hold them; submit "
            "with --rng-ckpt, and start the program with srun, one to a task");
    return 0;
}

int rngckpt_mark(rngckpt_t *ctx, int64_t step, rngckpt_error_t *out)
{
    rngckpt_error_t err;
    error_clear(&err);
    bool ready = ctx && ctx->slots.header && *ctx->slots.unforked;
    if ((ready || !attach(ctx, &err)) && !context_check_step(step, &err))
        mark_slots_mark(&ctx->slots, &ctx->registry, step, &err);
    return error_deliver(&err, out);
}

int rngckpt_store_mark(rngckpt_t *ctx, rngckpt_error_t *out)
{
    rngckpt_error_t err;
    if (!attach(ctx, &err))
        mark_slots_store(ctx->slots.fd, ctx->slots.offset, &err);
    return error_deliver(&err, out);
}

static int set_from(rngckpt_t *ctx, const char *path, const save_t *save, const states_t *states, rngckpt_error_t *err)
{
    states_t before = {0};
    if (save->step < ctx->restored_step)
        return error_set(err, RNGCKPT_NONE, "%s is older than the restored checkpoint", path);
    if (save->world_size != ctx->info.world_size && !(ctx->settings.options.flags & RNGCKPT_RESIZE))
        return error_set(err, RNGCKPT_ERR_WORLD_SIZE,
                         "%s was made in a job of %u ranks, but this job has %u; run with %u, or set RNGCKPT_RESIZE=1",
                         path, save->world_size, ctx->info.world_size, save->world_size);
    if (!registry_match(&ctx->registry, states, err) && !registry_read(&ctx->registry, &before, err) &&
        registry_write(&ctx->registry, states, err))
        registry_undo(&ctx->registry, &before);
    states_free(&before);
    if (err->code)
        return error_prefix(err, "%s: ", path);
    if (save->world_size != ctx->info.world_size && ctx->info.rank == 0)
        warner_say(&ctx->settings.warner, "resized from %u to %u ranks: this is no longer the same run",
                   save->world_size, ctx->info.world_size);
    return 0;
}

int rngckpt_restore_mark(rngckpt_t *ctx, int64_t *step, rngckpt_error_t *out)
{
    rngckpt_error_t err;
    path_t path;
    save_t save;
    entry_t entry;
    if (rngckpt_store_mark(ctx, &err) || mark_path(ctx, "json", &path, &err) ||
        mark_file_read(path.text, ctx->info.rank, &save, &entry, &err))
        return error_deliver(&err, out);
    if (!set_from(ctx, path.text, &save, &entry.states, &err)) {
        ctx->begun = true;
        check_restored_mark(ctx, save.step);
        if (step)
            *step = save.step;
    }
    states_free(&entry.states);
    return error_deliver(&err, out);
}

void mark_finish(rngckpt_t *ctx)
{
    rngckpt_error_t err;
    if (ctx->slots.header) {
        bool owner = *ctx->slots.unforked;
        bool stored = owner && rngckpt_store_mark(ctx, &err) == 0;
        if (owner && !stored)
            warner_say(&ctx->settings.warner, "rank %u could not store its last mark: %s", ctx->info.rank, err.text);
        ctx->stop.marked = stored;
        mark_slots_detach(&ctx->slots, stored);
    }
    if (ctx->mark_lock >= 0)
        close(ctx->mark_lock);
}
