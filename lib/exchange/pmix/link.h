/* The process's one PMIx connection. It is made once and kept until exit: connecting for each save races and leaks,
 * and MPI_Init fails after a disconnect. */
#ifndef RNGCKPT_EXCHANGE_PMIX_LINK_H
#define RNGCKPT_EXCHANGE_PMIX_LINK_H

#include "base/bytes.h"
#include "base/error.h"

int pmix_link_load(rngckpt_error_t *err);
int pmix_link_connect(uint32_t *rank, uint32_t *world_size, rngckpt_error_t *err);
bool pmix_link_connected(void);

/* Publish `value` and wait until every rank has published one. */
int pmix_link_share(const bytes_t *value, double timeout, rngckpt_error_t *err);

/* Append what `rank` published in the last share. */
int pmix_link_read(uint32_t rank, bytes_t *out, rngckpt_error_t *err);

/* A name that every rank can work out after a share, and that no other share of any step has. */
void pmix_link_token(char *token, size_t size);

/* How many bytes each rank may send in one more round before the shares cost each slurmstepd more than its budget.
 * Only rank 0, which reads every value, can tell. */
uint64_t pmix_link_allowance(void);

#endif
