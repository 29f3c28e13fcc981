/* Saving: each rank encodes and hashes its own entry, and rank 0 only joins them. */
#include "save.h"

#include "base/text.h"
#include "check.h"
#include "context.h"
#include "stop.h"
#include "store/file.h"
#include "store/sidecar.h"
#include "store/temporary.h"

#include <stdlib.h>
#include <string.h>

typedef struct {
    rngckpt_t *ctx;
    const char *checkpoint;
    head_t head;
} saving_t;

static void complete_head(saving_t *saving)
{
    text_format(saving->head.exchange, sizeof saving->head.exchange, "%s", rngckpt_info(saving->ctx)->exchange);
    saving->head.job = saving->ctx->settings.job;
    head_set_time(&saving->head);
    if (!text_format(saving->head.checks, sizeof saving->head.checks, "%s", saving->ctx->check.windows.folder.text))
        saving->head.checks[0] = '\0';
}

static int to_sidecar(void *arg, const rngckpt_buffer_t *entries, rngckpt_buffer_t *replies, rngckpt_error_t *err)
{
    (void)replies;
    saving_t *saving = arg;
    rngckpt_t *ctx = saving->ctx;
    sidecar_t sidecar;
    complete_head(saving);
    /* The folder comes before the record, so that one that is missing later is known to be lost. */
    if (context_sidecar(ctx, saving->checkpoint, &sidecar, err) || file_make_parent(sidecar.current.text, err) ||
        recorder_announce(&ctx->recorder, &sidecar.checkpoint, saving->head.save.id, false, err))
        return err->code;
    if (!ctx->swept)
        temporary_sweep(sidecar.current.text);
    ctx->swept = true;
    if (sidecar_write(&sidecar, &saving->head, &ctx->foreign, entries, err))
        return err->code;
    recorder_stored(&ctx->recorder);
    return 0;
}

static int to_memory(void *arg, const rngckpt_buffer_t *entries, rngckpt_buffer_t *replies, rngckpt_error_t *err)
{
    (void)replies;
    saving_t *saving = arg;
    bytes_t *text = &saving->ctx->text;
    size_t count = 0;
    size_t size = 0;
    complete_head(saving);
    bytes_cut(text, 0);
    head_write(&saving->head, FORMAT_MANIFEST, text);
    rngckpt_buffer_t *pieces = manifest_pieces(text, entries, saving->head.save.world_size, &count, err);
    if (!pieces)
        return err->code;
    for (size_t i = 1; i < count; i++)
        size += pieces[i].size;
    char *at = bytes_extend(text, size);
    for (size_t i = 1; at && i < count; i++)
        at = mempcpy(at, pieces[i].data, pieces[i].size);
    free(pieces);
    return at ? 0 : error_memory(err);
}

static int save(saving_t *saving, int64_t step, decide_f *store, rngckpt_error_t *err)
{
    rngckpt_t *ctx = saving->ctx;
    save_t *save = &saving->head.save;
    states_t states = ctx->put;
    ctx->put = (states_t){0};
    check_saving(ctx);
    rngckpt_starting_afresh(ctx);
    if (!group_join(&ctx->group, err)) {
        *save = (save_t){.step = step, .world_size = ctx->info.world_size};
        text_format(save->id, sizeof save->id, "%s-%llu", ctx->group.run, (unsigned long long)++ctx->saves);
        bytes_cut(&ctx->text, 0);
        if (!context_check_step(step, err) && !registry_read(&ctx->registry, &states, err))
            entry_write(save, ctx->info.rank, ctx->settings.host, &states, &ctx->text, err);
        round_t round = {
            .purpose = PURPOSE_SAVE, .step = step, .request = bytes_view(&ctx->text), .decide = store, .arg = saving};
        context_round(ctx, &round, err);
    }
    states_free(&states);
    if (err->code)
        return err->code;
    ctx->last_save = *save;
    check_saved(ctx);
    stop_saved(ctx);
    return 0;
}

int rngckpt_save(rngckpt_t *ctx, const char *checkpoint, int64_t step, rngckpt_error_t *out)
{
    rngckpt_error_t err;
    if (!context_enter(ctx, &err))
        save(&(saving_t){.ctx = ctx, .checkpoint = checkpoint}, step, to_sidecar, &err);
    return error_deliver(&err, out);
}

int rngckpt_save_memory(rngckpt_t *ctx, int64_t step, rngckpt_buffer_t *manifest, rngckpt_error_t *out)
{
    return save_to_memory(ctx, "", step, manifest, out);
}

int save_to_memory(rngckpt_t *ctx, const char *run, int64_t step, rngckpt_buffer_t *manifest, rngckpt_error_t *out)
{
    rngckpt_error_t err;
    saving_t saving = {.ctx = ctx};
    text_format(saving.head.run, sizeof saving.head.run, "%s", run);
    bool saved = !context_enter(ctx, &err) && !save(&saving, step, to_memory, &err);
    if (manifest)
        *manifest = saved && ctx->info.rank == 0 ? bytes_view(&ctx->text) : (rngckpt_buffer_t){0};
    return error_deliver(&err, out);
}

int rngckpt_placeholder(rngckpt_t *ctx, const char *reason, rngckpt_buffer_t *manifest, rngckpt_error_t *out)
{
    rngckpt_error_t err;
    if (context_enter(ctx, &err))
        return error_deliver(&err, out);
    states_free(&ctx->put);
    bytes_cut(&ctx->text, 0);
    head_write_placeholder(reason ? reason : "no reason was given", &ctx->text);
    if (ctx->text.failed)
        (void)error_memory(&err);
    else if (manifest)
        *manifest = bytes_view(&ctx->text);
    return error_deliver(&err, out);
}

int rngckpt_record(rngckpt_t *ctx, const char *checkpoint, rngckpt_error_t *out)
{
    rngckpt_error_t err;
    path_t path;
    if (context_enter(ctx, &err))
        return error_deliver(&err, out);
    if (!checkpoint || !*checkpoint || !ctx->last_save.id[0])
        error_format(&err, RNGCKPT_ERR_USAGE, "recording needs a checkpoint's path, and a save before it");
    else if (ctx->info.rank == 0 && !path_absolute(&path, checkpoint, &err))
        recorder_announce(&ctx->recorder, &path, ctx->last_save.id, true, &err);
    return error_deliver(&err, out);
}
