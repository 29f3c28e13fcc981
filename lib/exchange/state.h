/* The ranks of one context, and the exchanges that they may use. */
#ifndef RNGCKPT_EXCHANGE_STATE_H
#define RNGCKPT_EXCHANGE_STATE_H

#include "exchange/files/mailbox.h"
#include "exchange/launcher.h"
#include "exchange/pmix/fence.h"
#include "exchange/round.h"
#include "exchange/tcp/direct.h"
#include "settings/settings.h"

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

#endif
