/* Saves in which the ranks cannot meet. Each rank writes its share as a file, and rank 0 joins them later. */
#include "context.h"

#include "base/limits.h"
#include "base/text.h"
#include "check.h"
#include "check/step_file.h"
#include "store/file.h"
#include "store/pruning.h"
#include "store/shares.h"

#include <string.h>

static int make_head(const rngckpt_t *ctx, const char *id, int64_t step, head_t *head, rngckpt_error_t *err)
{
    *head = (head_t){.save = {.step = step, .world_size = ctx->info.world_size}, .exchange = "files"};
    if (context_need_dir(ctx, "a save that ranks make apart", err) || context_check_step(step, err))
        return err->code;
    if (!id || !check_is_id(id) || !text_format(head->save.id, sizeof head->save.id, "%s", id))
        return error_set(err, RNGCKPT_ERR_USAGE, "a save's id is 1 to 127 lower-case hexadecimal digits and dashes");
    if (!ctx->check.windows.folder.text[0] ||
        !text_format(head->checks, sizeof head->checks, "%s", ctx->check.windows.folder.text))
        return error_set(err, RNGCKPT_ERR_LIMIT, "the path %s is too long for a manifest", ctx->info.dir);
    head->job = ctx->settings.job;
    head_set_time(head);
    return 0;
}

static void follow(rngckpt_t *ctx, const save_t *save, uint32_t steps_since)
{
    path_t path;
    if (strcmp(ctx->last_save.id, save->id) == 0)
        return;
    ctx->last_save = *save;
    if (!path_format(&path, &(rngckpt_error_t){0}, "%s/" JOURNAL_NAME, ctx->check.windows.folder.text))
        file_make_parent(path.text, &(rngckpt_error_t){0});
    windows_open_late(&ctx->check.windows, save->id, save->step, steps_since, ctx->check.collectives);
}

int rngckpt_save_apart(rngckpt_t *ctx, const char *id, int64_t step, uint32_t steps_since, rngckpt_error_t *out)
{
    rngckpt_error_t err;
    head_t head;
    if (context_enter(ctx, &err))
        return error_deliver(&err, out);
    states_t states = ctx->put;
    ctx->put = (states_t){0};
    if (!make_head(ctx, id, step, &head, &err) && !registry_read(&ctx->registry, &states, &err) &&
        !share_write(&head, ctx->info.rank, &states, &err))
        follow(ctx, &head.save, steps_since);
    states_free(&states);
    return error_deliver(&err, out);
}

int rngckpt_confirm_apart(rngckpt_t *ctx, rngckpt_buffer_t *reference, rngckpt_error_t *out)
{
    rngckpt_error_t err;
    head_t head;
    path_t joined;
    char where[PATH_MAX + 64];
    if (context_enter(ctx, &err) || make_head(ctx, ctx->last_save.id, ctx->last_save.step, &head, &err) ||
        shares_joined_path(&joined, head.checks, head.save.id, &err))
        return error_deliver(&err, out);
    check_started(ctx);
    ctx->saves++;
    check_count_save(ctx);
    bytes_cut(&ctx->text, 0);
    text_format(where, sizeof where, "the ranks saved theirs apart, for %s", joined.text);
    head_write_reference(&head, where, &ctx->text);
    if (ctx->text.failed)
        (void)error_memory(&err);
    else if (reference)
        *reference = bytes_view(&ctx->text);
    return error_deliver(&err, out);
}

int rngckpt_settle_apart(rngckpt_t *ctx, const char *id, int was_saved, rngckpt_error_t *out)
{
    rngckpt_error_t err;
    head_t head;
    path_t steps;
    if (context_enter(ctx, &err) || make_head(ctx, id, 0, &head, &err))
        return error_deliver(&err, out);
    if (was_saved) {
        if (ctx->info.rank == 0)
            shares_join(head.checks, id, &err);
        return error_deliver(&err, out);
    }
    windows_close(&ctx->check.windows, id);
    share_remove(head.checks, id, ctx->info.rank);
    if (!path_format(&steps, &err, "%s/%s" STEPS_SUFFIX, head.checks, id))
        unlink(steps.text);
    return error_deliver(&err, out);
}

int rngckpt_place_apart(rngckpt_t *ctx, const void *text, size_t size, const char *folder, rngckpt_error_t *out)
{
    rngckpt_error_t err;
    save_t save;
    bytes_t copy = {0};
    if (context_enter(ctx, &err) || context_need_dir(ctx, "a save that ranks make apart", &err))
        return error_deliver(&err, out);
    bytes_add(&copy, text, text ? size : 0);
    if (copy.failed || !copy.size || !pruning_read_id(&copy, &save) || !check_is_id(save.id))
        error_format(&err, RNGCKPT_ERR_USAGE, "the text is neither a manifest nor a reference");
    else
        pruning_note(ctx->check.windows.folder.text, save.id, folder, &err);
    bytes_free(&copy);
    return error_deliver(&err, out);
}

/* A reference has a head and no ranks. */
static int read_given(const void *text, size_t size, manifest_t *manifest, rngckpt_error_t *err)
{
    if (!text || size > LIMIT_MANIFEST_BYTES)
        return error_set(err, text ? RNGCKPT_ERR_LIMIT : RNGCKPT_ERR_USAGE, "the manifest is NULL or too large");
    path_format(&manifest->source, err, "the checkpoint's manifest");
    bytes_add(&manifest->text, text, size);
    if (manifest->text.failed)
        return error_memory(err);
    if (manifest_parse(manifest, err) != RNGCKPT_NONE || !head_read_reference(&manifest->text, &manifest->head))
        return err->code;
    error_clear(err);
    return 0;
}

/* The directory may have been moved, so this job's own comes first. */
static int find_entry(rngckpt_t *ctx, const manifest_t *given, rngckpt_error_t *err)
{
    const head_t *head = &given->head;
    const char *folders[] = {ctx->check.windows.folder.text, head->checks};
    if (head->save.world_size != ctx->info.world_size)
        return error_set(err, RNGCKPT_ERR_WORLD_SIZE, "it was saved by %u ranks, but this job has %u",
                         head->save.world_size, ctx->info.world_size);
    for (size_t i = 0; check_is_id(head->save.id) && i < sizeof folders / sizeof *folders; i++) {
        int code = share_read(folders[i], &head->save, ctx->info.rank, &ctx->fetched, err);
        if (code != RNGCKPT_NONE)
            return code;
        error_clear(err);
    }
    if (given->entries)
        return manifest_entry(given, ctx->info.rank, &ctx->fetched, err);
    return error_set(err, RNGCKPT_NONE, "this rank had yet to store its own when the job ended, or %s is gone",
                     head->checks);
}

int rngckpt_fetch_apart(rngckpt_t *ctx, const void *text, size_t size, const rngckpt_entry_t **entry,
                        rngckpt_error_t *out)
{
    rngckpt_error_t err;
    manifest_t given = {0};
    if (entry)
        *entry = NULL;
    if (context_enter(ctx, &err))
        return error_deliver(&err, out);
    states_free(&ctx->fetched.states);
    ctx->new_rank = false;
    ctx->begun = true;
    ctx->check.source.id[0] = '\0';
    check_started(ctx);
    if (!read_given(text, size, &given, &err)) {
        const head_t *head = &given.head;
        if (!find_entry(ctx, &given, &err)) {
            ctx->check.source = head->save;
            text_format(ctx->check.source_folder, sizeof ctx->check.source_folder, "%s", head->checks);
        }
        const states_t *states = &ctx->fetched.states;
        bool same_job = strcmp(head->job.id, ctx->settings.job.id) == 0;
        ctx->handed = (rngckpt_entry_t){head->save.step, head->save.world_size, states->count, states->items, same_job};
        if (entry)
            *entry = &ctx->handed;
    }
    manifest_free(&given);
    return error_deliver(&err, out);
}
