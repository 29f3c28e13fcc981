/* The exchange named "direct": TCP connections in a tree. A rank's subtree is a run of ranks that starts with its
 * own, so a gather is a concatenation, and no rank holds more than DIRECT_CHILDREN + 1 sockets. */
#ifndef RNGCKPT_EXCHANGE_DIRECT_H
#define RNGCKPT_EXCHANGE_DIRECT_H

#include "base/bytes.h"
#include "base/error.h"

#define DIRECT_CHILDREN 256

typedef struct {
    uint32_t rank;
    uint32_t count; /* of the ranks in its subtree */
    int fd;
} peer_t;

typedef struct {
    uint32_t rank;
    uint32_t world_size;
    double timeout;
    peer_t parent;
    peer_t children[DIRECT_CHILDREN];
    uint32_t child_count;
    bytes_t buffer;
} direct_t;

/* Work out the rank's place in the tree. Nothing is connected yet. */
void direct_init(direct_t *direct, uint32_t rank, uint32_t world_size, double timeout);
uint32_t direct_parent_of(uint32_t rank, uint32_t world_size);
rngckpt_exchange_t direct_exchange(direct_t *direct);

/* With `hang_up`, the peers see the end even while a forked child holds the sockets. */
void direct_close(direct_t *direct, bool hang_up);

#endif
