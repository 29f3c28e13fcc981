#include "fetch.h"

#include "base/text.h"
#include "check.h"
#include "exchange/parts.h"

#include <stdlib.h>
#include <string.h>

/* A reply is this, the manifest's name and its folder of checks, each with a NUL, and the rank's entry if it has one.
 */
typedef struct {
    save_t save;
    job_t job;
    digest_t origin; /* after a resize, what new ranks derive their seeds from */
} cover_t;

typedef struct {
    rngckpt_t *ctx;
    manifest_t manifest;
    cover_t cover;
    bytes_t replies;
} dealer_t;

static int load(rngckpt_t *ctx, const source_t *source, manifest_t *manifest, rngckpt_error_t *err)
{
    sidecar_t sidecar;
    if (!source->memory) {
        const char *named = source->checkpoint;
        if (named && *named ? sidecar_find(&sidecar, named, err) : context_sidecar(ctx, NULL, &sidecar, err))
            return err->code;
        int code = sidecar_load(&sidecar, source->step, manifest, err);
        if (code == 0 || code == RNGCKPT_NONE)
            ctx->foreign = sidecar_stamp(&sidecar);
        if (code == 0 && source->step == RNGCKPT_ANY_STEP)
            sidecar_warn_if_changed(&sidecar, &manifest->head, &ctx->settings.warner);
        return code;
    }
    if (!source->memory->data)
        return error_set(err, RNGCKPT_ERR_USAGE, "the manifest is NULL");
    if (source->memory->size > LIMIT_MANIFEST_BYTES)
        return error_set(err, RNGCKPT_ERR_LIMIT, "the manifest is past the limit of %d GiB",
                         (int)(LIMIT_MANIFEST_BYTES >> 30));
    path_format(&manifest->source, err, "the checkpoint's manifest");
    bytes_add(&manifest->text, source->memory->data, source->memory->size);
    if (manifest->text.failed)
        return error_memory(err);
    return manifest_parse(manifest, err) ? err->code : sidecar_check_step(manifest, source->step, err);
}

/* The origin leaves out the save's id, so that two runs that reach the same states resize in the same way. */
static int plan_resize(dealer_t *dealer, rngckpt_error_t *err)
{
    const rngckpt_t *ctx = dealer->ctx;
    const manifest_t *manifest = &dealer->manifest;
    save_t save = dealer->cover.save = manifest->head.save;
    dealer->cover.job = manifest->head.job;
    entry_t first;
    if (save.world_size == ctx->info.world_size)
        return 0;
    if (!(ctx->settings.options.flags & RNGCKPT_RESIZE))
        return error_set(err, RNGCKPT_ERR_WORLD_SIZE,
                         "%s was saved by %u ranks, but this job has %u; run with %u, or set RNGCKPT_RESIZE=1 to go on "
                         "as a different run",
                         manifest->source.text, save.world_size, ctx->info.world_size, save.world_size);
    if (manifest_entry(manifest, 0, &first, err))
        return err->code;
    save.id[0] = '\0';
    dealer->cover.origin = entry_digest(&save, 0, &first.states);
    states_free(&first.states);
    return 0;
}

static int deal(void *arg, const rngckpt_buffer_t *requests, rngckpt_buffer_t *replies, rngckpt_error_t *err)
{
    (void)requests;
    dealer_t *dealer = arg;
    const manifest_t *manifest = &dealer->manifest;
    uint32_t world_size = dealer->ctx->info.world_size;
    for (uint32_t rank = 0; rank < world_size; rank++) {
        size_t begun = parts_begin(&dealer->replies);
        bytes_add(&dealer->replies, &dealer->cover, sizeof dealer->cover);
        bytes_add(&dealer->replies, manifest->source.text, strlen(manifest->source.text) + 1);
        bytes_add(&dealer->replies, manifest->head.checks, strlen(manifest->head.checks) + 1);
        if (rank < dealer->cover.save.world_size)
            bytes_add(&dealer->replies, manifest->entries[rank].data, manifest->entries[rank].size);
        parts_end(&dealer->replies, begun);
    }
    manifest_free(&dealer->manifest);
    rngckpt_buffer_t rest = bytes_view(&dealer->replies);
    return !dealer->replies.failed && parts_take(&rest, world_size, replies) ? 0 : error_memory(err);
}

/* Cut a text with its NUL off the start of `rest`. */
static const char *take_text(rngckpt_buffer_t *rest)
{
    const char *text = rest->data;
    const char *end = memchr(text, '\0', rest->size);
    if (end)
        *rest = (rngckpt_buffer_t){end + 1, rest->size - (size_t)(end + 1 - text)};
    return end ? text : NULL;
}

static int take(rngckpt_t *ctx, rngckpt_buffer_t reply, rngckpt_error_t *err)
{
    cover_t cover;
    if (reply.size < sizeof cover)
        return round_malformed(err);
    memcpy(&cover, reply.data, sizeof cover);
    rngckpt_buffer_t text = {(const char *)reply.data + sizeof cover, reply.size - sizeof cover};
    const char *name = take_text(&text);
    const char *checks = take_text(&text);
    if (!name || !checks)
        return round_malformed(err);
    ctx->new_rank = ctx->info.rank >= cover.save.world_size;
    if (ctx->new_rank) {
        rngckpt_state_t origin = {"origin", "seed", &cover.origin, sizeof cover.origin};
        ctx->seed = entry_digest(&(save_t){0}, ctx->info.rank, &(states_t){.items = &origin, .count = 1});
    } else if (entry_read(&cover.save, ctx->info.rank, text, &ctx->fetched, err)) {
        return error_prefix(err, "%s: ", name);
    }
    const states_t *states = &ctx->fetched.states;
    bool same_job = strncmp(cover.job.id, ctx->settings.job.id, sizeof cover.job.id) == 0;
    ctx->handed = (rngckpt_entry_t){cover.save.step, cover.save.world_size, states->count, states->items, same_job};
    ctx->check.source = cover.save;
    text_format(ctx->check.source_folder, sizeof ctx->check.source_folder, "%s", checks);
    return 0;
}

int fetch_entry(rngckpt_t *ctx, const source_t *source, rngckpt_error_t *err)
{
    dealer_t dealer = {.ctx = ctx};
    round_t round = {.purpose = PURPOSE_RESTORE, .step = source->step, .decide = deal, .arg = &dealer};
    states_free(&ctx->fetched.states);
    ctx->new_rank = false;
    ctx->begun = true;
    ctx->check.source.id[0] = '\0';
    check_started(ctx);
    if (source->step != RNGCKPT_ANY_STEP)
        context_check_step(source->step, err);
    if (!err->code && ctx->info.rank == 0 && !load(ctx, source, &dealer.manifest, err) && !plan_resize(&dealer, err))
        round.weight = dealer.manifest.text.size / ctx->info.world_size;
    int verdict = context_round(ctx, &round, err);
    manifest_free(&dealer.manifest);
    bytes_free(&dealer.replies);
    if (!verdict)
        take(ctx, round.reply, err);
    return verdict;
}

static int by_digest(const void *left, const void *right)
{
    const rngckpt_buffer_t *one = left;
    const rngckpt_buffer_t *other = right;
    if (one->size != other->size)
        return one->size < other->size ? -1 : 1;
    return memcmp(one->data, other->data, one->size);
}

static int refuse_twins(void *arg, const rngckpt_buffer_t *starts, rngckpt_buffer_t *replies, rngckpt_error_t *err)
{
    const rngckpt_t *ctx = arg;
    uint32_t world_size = ctx->info.world_size;
    if (world_size <= ctx->handed.saved_world_size)
        return 0;
    size_t count = world_size - ctx->handed.saved_world_size;
    memcpy(replies, starts + ctx->handed.saved_world_size, count * sizeof *starts);
    qsort(replies, count, sizeof *replies, by_digest);
    for (size_t i = 1; i < count && !err->code; i++)
        if (replies[i].size && by_digest(&replies[i - 1], &replies[i]) == 0)
            error_format(err, RNGCKPT_ERR_GENERATOR,
                         "two new ranks would start with the same states; seed each by its rank before restoring");
    round_reply_all(replies, world_size, NULL, 0);
    return err->code;
}

int fetch_confirm(rngckpt_t *ctx, const digest_t *start, rngckpt_error_t *err)
{
    round_t round = {.purpose = PURPOSE_CONFIRM, .decide = refuse_twins, .arg = ctx};
    round.request = (rngckpt_buffer_t){start, start ? sizeof *start : 0};
    if (context_round(ctx, &round, err)) {
        ctx->new_rank = false;
        ctx->check.source.id[0] = '\0';
        return err->code;
    }
    ctx->restored_step = ctx->handed.step;
    if (ctx->info.rank == 0 && ctx->handed.saved_world_size != ctx->info.world_size)
        warner_say(
            &ctx->settings.warner,
            "resized from %u to %u ranks at step %lld: this is no longer the same run, and will not end with the "
            "bits of an uninterrupted one",
            ctx->handed.saved_world_size, ctx->info.world_size, (long long)ctx->handed.step);
    return 0;
}

static int fetch(rngckpt_t *ctx, const source_t *source, const rngckpt_entry_t **entry, rngckpt_error_t *out)
{
    rngckpt_error_t err;
    bool fetched = !context_enter(ctx, &err) && !fetch_entry(ctx, source, &err) && !fetch_confirm(ctx, NULL, &err);
    if (entry)
        *entry = fetched ? &ctx->handed : NULL;
    return error_deliver(&err, out);
}

int rngckpt_fetch(rngckpt_t *ctx, const char *checkpoint, int64_t step, const rngckpt_entry_t **entry,
                  rngckpt_error_t *err)
{
    return fetch(ctx, &(source_t){.checkpoint = checkpoint, .step = step}, entry, err);
}

int rngckpt_fetch_memory(rngckpt_t *ctx, const void *manifest, size_t size, int64_t step, const rngckpt_entry_t **entry,
                         rngckpt_error_t *err)
{
    return fetch(ctx, &(source_t){.memory = &(rngckpt_buffer_t){manifest, size}, .step = step}, entry, err);
}

const uint8_t *rngckpt_new_rank_seed(const rngckpt_t *ctx)
{
    return ctx && ctx->new_rank ? ctx->seed.bytes : NULL;
}
