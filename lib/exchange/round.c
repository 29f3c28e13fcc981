#include "exchange/round.h"

#include "exchange/pmix/link.h"

#include <stdlib.h>
#include <string.h>

/* Starts each request and reply. The payload follows, or the error's text. */
typedef struct {
    int32_t code;
    int32_t rank;
    uint32_t purpose;
    uint32_t held;
    int64_t step;
    uint64_t tag;
    uint64_t allowance;
    uint64_t attached; /* the size of the messages at the end of a request */
} header_t;

/* A message that needs no allocation, so that running out of memory can be told too. */
typedef struct {
    header_t header;
    char text[sizeof((rngckpt_error_t){0}.text)];
} brief_t;

static const char *const purposes[PURPOSE_COUNT] = {
    "making its first call",
    "connecting",
    "saving",
    "looking for the latest checkpoint",
    "restoring",
    "agreeing",
    "asking whether to stop",
    "closing",
    "voting",
    "broadcasting",
    "checking the resume",
};

int channel_init(channel_t *channel, uint32_t rank, uint32_t world_size, rngckpt_error_t *err)
{
    *channel = (channel_t){.exchange = {.rank = rank, .world_size = world_size}};
    if (rank)
        return 0;
    channel->requests = calloc(2 * (size_t)world_size, sizeof *channel->requests);
    if (!channel->requests)
        return error_memory(err);
    channel->replies = channel->requests + world_size;
    return 0;
}

void channel_free(channel_t *channel)
{
    free(channel->requests);
    bytes_free(&channel->out);
    inbox_clear(&channel->inbox);
}

int round_timed_out(uint32_t rank, double timeout, rngckpt_error_t *err)
{
    return error_set(err, RNGCKPT_ERR_TIMEOUT,
                     "nothing came from rank %u within %g s; every rank must make the call, or raise RNGCKPT_TIMEOUT",
                     rank, timeout);
}

void round_reply_all(rngckpt_buffer_t *replies, uint32_t world_size, const void *data, size_t size)
{
    for (uint32_t rank = 0; rank < world_size; rank++)
        replies[rank] = (rngckpt_buffer_t){data, size};
}

static rngckpt_buffer_t write_brief(brief_t *brief, header_t header, const rngckpt_error_t *err)
{
    size_t size = err->code ? strlen(err->text) : 0;
    brief->header = header;
    brief->header.code = err->code;
    brief->header.rank = err->rank;
    memcpy(brief->text, err->text, size);
    return (rngckpt_buffer_t){brief, sizeof header + size};
}

/* Split the header off `message`, and take over the error that it carries. */
static int unwrap(rngckpt_buffer_t *message, header_t *header, rngckpt_error_t *err)
{
    if (message->size < sizeof *header)
        return round_malformed(err);
    memcpy(header, message->data, sizeof *header);
    *message = (rngckpt_buffer_t){(const char *)message->data + sizeof *header, message->size - sizeof *header};
    if (header->code) {
        error_format(err, header->code, "%.*s", (int)(message->size % sizeof err->text), (const char *)message->data);
        err->rank = header->rank;
    }
    return header->code;
}

static int compare(const round_t *round, uint64_t tag, const header_t *header, uint32_t rank, rngckpt_error_t *err)
{
    if (header->tag != tag)
        return error_set(err, RNGCKPT_ERR_USAGE,
                         "rank %u calls with another context than rank 0; " ROUND_THREADS_REMEDY, rank);
    if (header->purpose != round->purpose)
        return error_set(err, RNGCKPT_ERR_USAGE, "rank %u is %s while rank 0 is %s; all ranks must make the same calls",
                         rank, purposes[header->purpose % PURPOSE_COUNT], purposes[round->purpose]);
    if (header->step != round->step)
        return error_set(err, RNGCKPT_ERR_STEP, "rank %u is %s step %lld but rank 0 step %lld; all must give one step",
                         rank, purposes[round->purpose], (long long)header->step, (long long)round->step);
    return 0;
}

static void detach_messages(channel_t *channel, uint32_t rank, uint64_t size)
{
    rngckpt_buffer_t *request = &channel->requests[rank];
    if (size > request->size)
        return;
    request->size -= size;
    inbox_add(&channel->inbox, rank, (rngckpt_buffer_t){(const char *)request->data + request->size, size});
}

/* The failure of the lowest rank is the verdict. */
static int hear_all(channel_t *channel, round_t *round, rngckpt_error_t *err)
{
    uint32_t world_size = channel->exchange.world_size;
    round_reply_all(channel->replies, world_size, NULL, 0);
    for (uint32_t rank = 0; rank < world_size; rank++) {
        header_t header;
        bool failed = unwrap(&channel->requests[rank], &header, err) != 0;
        if (failed && world_size > 1 && err->code != RNGCKPT_NONE)
            error_prefix(err, "rank %u: ", rank);
        if (failed || compare(round, channel->tag, &header, rank, err)) {
            err->rank = (int)rank;
            return err->code;
        }
        round->held |= header.held != 0;
        detach_messages(channel, rank, header.attached);
    }
    return channel->inbox.bytes.failed ? error_memory(err) : 0;
}

/* The messages stay whatever is decided: finding no checkpoint, say, is no rank's failure. */
static int judge(channel_t *channel, round_t *round, rngckpt_error_t *err)
{
    size_t received = channel->inbox.bytes.size;
    if (hear_all(channel, round, err) || round->held) {
        bytes_cut(&channel->inbox.bytes, received);
        return err->code;
    }
    return round->decide ? round->decide(round->arg, channel->requests, channel->replies, err) : 0;
}

/* Put a header before each reply. Equal neighbours stay one message, which lets an exchange send it once. */
static int wrap_replies(channel_t *channel, header_t header, rngckpt_error_t *err)
{
    const rngckpt_buffer_t *replies = channel->replies;
    rngckpt_buffer_t *wrapped = channel->requests;
    uint32_t world_size = channel->exchange.world_size;
    size_t total = 0;
    for (uint32_t rank = 0; rank < world_size; rank++) {
        bool repeat =
            rank && replies[rank].data == replies[rank - 1].data && replies[rank].size == replies[rank - 1].size;
        wrapped[rank].size = repeat ? 0 : sizeof header + replies[rank].size;
        total += wrapped[rank].size;
    }
    bytes_cut(&channel->out, 0);
    char *at = bytes_extend(&channel->out, total);
    if (!at)
        return error_memory(err);
    for (uint32_t rank = 0; rank < world_size; rank++) {
        if (!wrapped[rank].size) {
            wrapped[rank] = wrapped[rank - 1];
            continue;
        }
        wrapped[rank].data = memcpy(at, &header, sizeof header);
        if (replies[rank].size)
            memcpy(at + sizeof header, replies[rank].data, replies[rank].size);
        at += wrapped[rank].size;
    }
    return 0;
}

static int break_off(channel_t *channel, rngckpt_error_t *cause, rngckpt_error_t *err)
{
    bool ours = cause->code == RNGCKPT_ERR_TIMEOUT || cause->code == RNGCKPT_ERR_MEMORY;
    cause->text[sizeof cause->text - 1] = '\0';
    error_format(&channel->broken, ours ? cause->code : RNGCKPT_ERR_EXCHANGE, "the %s exchange failed: %s",
                 channel->exchange.name, cause->text);
    *err = channel->broken;
    return err->code;
}

int round_run(channel_t *channel, round_t *round, rngckpt_error_t *err)
{
    const rngckpt_exchange_t *exchange = &channel->exchange;
    header_t header = {.purpose = round->purpose, .step = round->step, .held = round->hold, .tag = channel->tag};
    brief_t brief;
    rngckpt_error_t cause;
    if (channel->broken.code) {
        *err = channel->broken;
        return err->code;
    }
    bool sends = !round->hold && !err->code;
    header.attached = sends ? round->messages.size : 0;
    bytes_empty(&channel->out);
    bytes_add(&channel->out, &header, sizeof header);
    if (sends) {
        bytes_add(&channel->out, round->request.data, round->request.size);
        bytes_add(&channel->out, round->messages.data, round->messages.size);
    }
    if (channel->out.failed && !err->code)
        (void)error_memory(err);
    rngckpt_buffer_t message = err->code ? write_brief(&brief, header, err) : bytes_view(&channel->out);

    error_clear(err);
    error_clear(&cause);
    round->held = false;
    if (exchange->gather(exchange->arg, &message, channel->requests, &cause))
        return break_off(channel, &cause, err);
    if (channel->requests) {
        bool failed = judge(channel, round, err) != 0;
        header = (header_t){.held = round->held && !failed, .allowance = channel->pmix ? pmix_link_allowance() : 0};
        if (failed || wrap_replies(channel, header, err)) {
            message = write_brief(&brief, header, err);
            round_reply_all(channel->requests, exchange->world_size, message.data, message.size);
        }
    }
    if (exchange->scatter(exchange->arg, channel->requests, &round->reply, &cause))
        return break_off(channel, &cause, err);
    error_clear(err);
    int code = unwrap(&round->reply, &header, err);
    round->held = !code && header.held;
    channel->allowance = header.allowance;
    return code;
}
