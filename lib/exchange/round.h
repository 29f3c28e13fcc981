/* A round is how ranks agree on anything: each sends a request to rank 0, which decides and answers each. A rank that
 * has already failed takes part with its error, so that no other waits for it and all get one verdict. */
#ifndef RNGCKPT_EXCHANGE_ROUND_H
#define RNGCKPT_EXCHANGE_ROUND_H

#include "base/bytes.h"
#include "base/error.h"
#include "exchange/inbox.h"

/* Ranks that come for different purposes get an error. */
typedef enum {
    PURPOSE_JOIN,
    PURPOSE_CONNECT,
    PURPOSE_SAVE,
    PURPOSE_LATEST,
    PURPOSE_RESTORE,
    PURPOSE_CONFIRM,
    PURPOSE_STOP,
    PURPOSE_CLOSE,
    PURPOSE_VOTE,
    PURPOSE_BROADCAST,
    PURPOSE_CHECK,
    PURPOSE_COUNT
} purpose_t;

/* Runs on rank 0 if no rank has failed. Both arrays have one item a rank, and `replies` starts empty. */
typedef int decide_f(void *arg, const rngckpt_buffer_t *requests, rngckpt_buffer_t *replies, rngckpt_error_t *err);

typedef struct {
    purpose_t purpose;
    int64_t step; /* must be the same on all ranks */
    rngckpt_buffer_t request;
    rngckpt_buffer_t messages; /* parts that go to the inbox of rank 0 */
    decide_f *decide;          /* may be NULL */
    void *arg;
    size_t weight;          /* the bytes a rank that the replies will take, if that is more than the request */
    bool hold;              /* do not send over this exchange: the round only tells all ranks so */
    bool held;              /* out: some rank did that, and nothing was decided */
    rngckpt_buffer_t reply; /* out: valid until the next round */
} round_t;

typedef struct {
    rngckpt_exchange_t exchange;
    rngckpt_error_t broken;     /* once the exchange itself has failed, the ranks are out of step for good */
    rngckpt_buffer_t *requests; /* on rank 0, two arrays of one item a rank */
    rngckpt_buffer_t *replies;
    bytes_t out;
    inbox_t inbox;
    uint64_t tag;       /* tells apart the contexts that share an exchange; 0 until the ranks have joined */
    bool pmix;          /* the present call may use PMIx, which no other thread then does */
    uint64_t allowance; /* the largest request that PMIx may still carry, as rank 0 told in the last round */
} channel_t;

int channel_init(channel_t *channel, uint32_t rank, uint32_t world_size, rngckpt_error_t *err);
void channel_free(channel_t *channel);

/* `err` comes in with this rank's own failure, if it has one, and goes out with the verdict. */
int round_run(channel_t *channel, round_t *round, rngckpt_error_t *err);

#define ROUND_THREADS_REMEDY                                                                                           \
    "contexts that share PMIx must make their calls one at a time, in the same order on all ranks; to use them from "  \
    "several threads at once, give each a name and launch with --mpi=none, or give each an exchange"

#define round_malformed(err) error_set(err, RNGCKPT_ERR_EXCHANGE, "the exchange delivered a malformed message")

/* For an exchange: the error when `rank` has been silent for `timeout` seconds. */
int round_timed_out(uint32_t rank, double timeout, rngckpt_error_t *err);

/* For a decide function: give every rank the same reply. */
void round_reply_all(rngckpt_buffer_t *replies, uint32_t world_size, const void *data, size_t size);

#endif
