/* The ranks of one context, and the choice of exchange between them.
 *
 * Under Slurm a group starts on PMIx. slurmstepd never frees what passes through it, so when a round would take the
 * total past a budget the group moves for good: to the caller's exchange if there is one, else to direct connections.
 * If those cannot be made, it stays. */
#ifndef RNGCKPT_EXCHANGE_GROUP_H
#define RNGCKPT_EXCHANGE_GROUP_H

#include "exchange/direct.h"
#include "exchange/fence.h"
#include "exchange/round.h"

typedef struct {
    channel_t channel;
    const warner_t *warner;
    rngckpt_exchange_t caller; /* its gather is NULL if there is none */
    char caller_name[64];
    fence_t fence;
    direct_t direct;
    bool has_pmix;    /* the launcher offers it */
    bool try_pmix;    /* before the caller's exchange */
    bool pinned;      /* to PMIx, whatever it costs */
    bool leave_early; /* for direct connections, at the first round */
    bool joined;
    uint64_t allowance; /* the largest request that PMIx may still carry */
    char run[33];       /* once joined, a random name that all ranks share */
} group_t;

/* `choice` is RNGCKPT_EXCHANGE's value or NULL. `group` must not move afterwards. Reaches no other rank. */
int group_open(group_t *group, const rngckpt_options_t *opts, const char *choice, const warner_t *warner,
               rngckpt_error_t *err);

/* Collective the first time: choose the exchange, and agree on `run`. */
int group_join(group_t *group, rngckpt_error_t *err);

/* As round_run, over the exchange that suits the round's size. It joins first if need be. */
int group_round(group_t *group, round_t *round, rngckpt_error_t *err);

void group_close(group_t *group, bool hang_up);

#endif
