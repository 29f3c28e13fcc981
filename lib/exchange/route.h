/* The choice of exchange.
 *
 * Under Slurm a group starts on PMIx. slurmstepd never frees what passes through it, so when a round would take the
 * total past a budget the group moves for good: to direct connections, else to the caller's exchange, else to files in
 * the job's directory. If none of these works, it stays. With RNGCKPT_TRY_DIRECT the connections are made at the start,
 * over the caller's exchange. Ranks with neither PMIx nor a caller's exchange meet in the job's directory, and connect.
 * route_start and route_leave_pmix are collective. */
#ifndef RNGCKPT_EXCHANGE_ROUTE_H
#define RNGCKPT_EXCHANGE_ROUTE_H

#include "exchange/state.h"

int route_start(group_t *group, rngckpt_error_t *err);
int route_leave_pmix(group_t *group, rngckpt_error_t *err);
bool route_on_pmix(const group_t *group);

/* Whether the next round might touch PMIx. */
bool route_may_use_pmix(const group_t *group);

#endif
