/* The ranks of one context, and their rounds over the exchange that route.h chooses. */
#ifndef RNGCKPT_EXCHANGE_GROUP_H
#define RNGCKPT_EXCHANGE_GROUP_H

#include "exchange/files/mailbox.h"
#include "exchange/launcher.h"
#include "exchange/pmix/fence.h"
#include "exchange/round.h"
#include "exchange/tcp/direct.h"
#include "settings.h"

typedef struct {
    channel_t channel;
    const settings_t *settings;
    launcher_t launcher;
    rngckpt_exchange_t caller; /* its gather is NULL if there is none */
    char caller_name[64];
    rngckpt_exchange_t aside; /* with a caller's exchange: the one to use where PMIx is not */
    fence_t fence;
    direct_t direct;
    mailbox_t mailbox;
    bool try_pmix;    /* before the caller's exchange */
    bool try_direct;  /* in place of it */
    bool pinned;      /* to PMIx, whatever it costs */
    bool leave_early; /* at the first round */
    bool no_sockets;
    bool routed;
    bool joined;
    char run[33]; /* once joined, a random name that all ranks share */
} group_t;

/* `group` must not move afterwards, and borrows `settings`. Reaches no other rank. */
int group_open(group_t *group, const settings_t *settings, rngckpt_error_t *err);

/* Collective the first time: choose the exchange, and agree on `run`. */
int group_join(group_t *group, rngckpt_error_t *err);

/* As round_run, over the exchange that suits the round's size. It joins first if need be. */
int group_round(group_t *group, round_t *round, rngckpt_error_t *err);

/* Whether a round takes milliseconds or more, however small it is. */
bool group_is_slow(const group_t *group);

void group_close(group_t *group, bool hang_up);

#endif
