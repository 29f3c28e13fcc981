/* A run's checkpoints. It has a record of saves of its own, and its id in each manifest, since runs may write to one
 * path in turn. */
#include "base/text.h"
#include "context.h"
#include "run/run.h"
#include "save.h"
#include "store/search.h"

int rngckpt_run_save(const rngckpt_run_t *run, rngckpt_t *ctx, int64_t step, rngckpt_buffer_t *manifest,
                     rngckpt_error_t *out)
{
    return save_to_memory(ctx, run ? run->id : "", step, manifest, out);
}

int rngckpt_run_record(rngckpt_run_t *run, rngckpt_t *ctx, const char *checkpoint, rngckpt_error_t *out)
{
    rngckpt_error_t err;
    path_t path;
    if (run_enter(run, &err) || context_enter(ctx, &err))
        return error_deliver(&err, out);
    if (!checkpoint || !*checkpoint || !ctx->last_save.id[0])
        error_format(&err, RNGCKPT_ERR_USAGE, "recording needs a checkpoint's path, and a save before it");
    run->settings.warner = ctx->settings.warner;
    if (err.code || path_absolute(&path, checkpoint, &err) ||
        recorder_announce(&run->recorder, &path, ctx->last_save.id, true, &err))
        return error_deliver(&err, out);
    if (!run->saved) {
        run->saved = true;
        run_file_write(run, &(rngckpt_error_t){0});
    }
    /* Of runs that go on at once, only one can write the record of their common name. */
    if (run->stage != RNGCKPT_ENDED && rngckpt_record(ctx, checkpoint, &err) == RNGCKPT_ERR_BUSY)
        error_clear(&err);
    return error_deliver(&err, out);
}

int rngckpt_run_retract(rngckpt_run_t *run, const char *checkpoint, rngckpt_error_t *out)
{
    rngckpt_error_t err;
    path_t path;
    if (!run_enter(run, &err) && (!checkpoint || !*checkpoint))
        error_format(&err, RNGCKPT_ERR_USAGE, "retracting needs a checkpoint's path");
    if (!err.code && !path_absolute(&path, checkpoint, &err))
        recorder_retract(&run->recorder, &path, &err);
    return error_deliver(&err, out);
}

int rngckpt_run_latest(rngckpt_run_t *run, rngckpt_t *ctx, rngckpt_check_f *check, void *arg, char *checkpoint,
                       size_t size, int64_t *step, rngckpt_error_t *out)
{
    rngckpt_error_t err;
    found_t found;
    if (run_enter(run, &err) || context_enter(ctx, &err))
        return error_deliver(&err, out);
    const settings_t *settings = &run->settings;
    search_filter_t filter = {run->id, check, arg};
    int code = search_filtered(settings->dir.text, settings->name, &filter, &ctx->settings.warner, &found, &err);
    if (code == RNGCKPT_NONE && !found.loss && run->saved && run->stage != RNGCKPT_ENDED) {
        found.loss = LOSS_DELETED;
        error_format(&found.cause, RNGCKPT_NONE,
                     "it had saved, but its checkpoint or its record of saves in %s is gone", settings->dir.text);
    }
    if (found.loss && (code == RNGCKPT_NONE || code == RNGCKPT_ERR_DAMAGED)) {
        warner_say(&ctx->settings.warner, "no checkpoint of this run is left to resume from: %s", found.cause.text);
        err.code = RNGCKPT_NONE;
    } else if (!code && (!checkpoint || !text_format(checkpoint, size, "%s", found.checkpoint.text))) {
        error_format(&err, RNGCKPT_ERR_USAGE, "the path %s does not fit in %zu bytes", found.checkpoint.text, size);
    } else if (!code && step) {
        *step = found.head.save.step;
    }
    return error_deliver(&err, out);
}

int rngckpt_has_run(const char *checkpoint)
{
    manifest_t manifest = {0};
    bool has = checkpoint && !sidecar_load_file(checkpoint, &manifest, &(rngckpt_error_t){0}) && manifest.head.run[0];
    manifest_free(&manifest);
    return has;
}
