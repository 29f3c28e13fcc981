/* The ranks of one context, and their rounds over the exchange that route.h chooses. */
#ifndef RNGCKPT_EXCHANGE_GROUP_H
#define RNGCKPT_EXCHANGE_GROUP_H

#include "exchange/state.h"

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
