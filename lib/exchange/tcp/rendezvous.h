#ifndef RNGCKPT_EXCHANGE_RENDEZVOUS_H
#define RNGCKPT_EXCHANGE_RENDEZVOUS_H

#include "exchange/round.h"
#include "exchange/tcp/direct.h"

/* Connect `direct`, using `channel` to pass addresses and a secret. Collective: it works on all ranks or on none. */
int rendezvous(channel_t *channel, direct_t *direct, double seconds, rngckpt_error_t *err);

#endif
