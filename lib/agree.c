/* The collective calls that carry no state: bindings use them to decide things together. */
#include "context.h"
#include "exchange/parts.h"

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

/* A rank on which the fact does not hold sends one byte, and so does the reply. */
static int find_objection(void *arg, const rngckpt_buffer_t *requests, rngckpt_buffer_t *replies, rngckpt_error_t *err)
{
    (void)err;
    const rngckpt_t *ctx = arg;
    bool objection = false;
    for (uint32_t rank = 0; rank < ctx->info.world_size; rank++)
        objection |= requests[rank].size != 0;
    round_reply_all(replies, ctx->info.world_size, "!", objection);
    return 0;
}

int rngckpt_all(rngckpt_t *ctx, int fact, int *everywhere, rngckpt_error_t *out)
{
    rngckpt_error_t err;
    round_t round = {.purpose = PURPOSE_VOTE, .request = {"!", !fact}, .decide = find_objection, .arg = ctx};
    bool decided = !context_enter(ctx, &err) && !context_round(ctx, &round, &err);
    if (everywhere)
        *everywhere = decided && round.reply.size == 0;
    return error_deliver(&err, out);
}

typedef struct {
    uint32_t world_size;
    bytes_t data; /* a copy, since the caller's may be what the last call handed out */
} broadcast_t;

static int repeat_first(void *arg, const rngckpt_buffer_t *requests, rngckpt_buffer_t *replies, rngckpt_error_t *err)
{
    (void)requests, (void)err;
    const broadcast_t *broadcast = arg;
    round_reply_all(replies, broadcast->world_size, broadcast->data.data, broadcast->data.size);
    return 0;
}

static int broadcast_from(rngckpt_t *ctx, rngckpt_buffer_t data, rngckpt_buffer_t *first, rngckpt_error_t *err)
{
    broadcast_t broadcast = {.world_size = ctx->info.world_size};
    round_t round = {.purpose = PURPOSE_BROADCAST, .decide = repeat_first, .arg = &broadcast};
    if (!first || (ctx->info.rank == 0 && data.size && !data.data))
        error_format(err, RNGCKPT_ERR_USAGE, "the data to broadcast, or the place for it, is NULL");
    else if (ctx->info.rank == 0)
        bytes_add(&broadcast.data, data.data, data.size);
    if (broadcast.data.failed)
        (void)error_memory(err);
    round.weight = broadcast.data.size;
    if (!context_round(ctx, &round, err) && first)
        *first = round.reply;
    bytes_free(&broadcast.data);
    return err->code;
}

int rngckpt_broadcast(rngckpt_t *ctx, const void *data, size_t size, rngckpt_buffer_t *first, rngckpt_error_t *out)
{
    rngckpt_error_t err;
    if ((context_enter(ctx, &err) || broadcast_from(ctx, (rngckpt_buffer_t){data, size}, first, &err)) && first)
        *first = (rngckpt_buffer_t){0};
    return error_deliver(&err, out);
}

void rngckpt_send(rngckpt_t *ctx, const void *data, size_t size)
{
    if (!ctx || !data || !size)
        return;
    parts_add(&ctx->outbox, (rngckpt_buffer_t){data, size});
    if (ctx->outbox.failed && !ctx->pending.code)
        (void)error_memory(&ctx->pending);
}

int rngckpt_receive(rngckpt_t *ctx, uint32_t *rank, rngckpt_buffer_t *message)
{
    return ctx && rank && message && inbox_next(&ctx->group.channel.inbox, rank, message);
}
