#include "exchange/tcp/direct.h"

#include "base/limits.h"
#include "exchange/parts.h"
#include "exchange/round.h"
#include "exchange/tcp/socket.h"

#include <errno.h>
#include <sys/socket.h>
#include <unistd.h>

/* How many ranks each child of a subtree of `count` ranks gets. */
static uint32_t share_of(uint32_t count)
{
    return count > 1 ? (count - 2) / DIRECT_CHILDREN + 1 : 1;
}

static peer_t child_with(peer_t parent, uint32_t rank)
{
    uint32_t share = share_of(parent.count);
    uint32_t first = rank - (rank - parent.rank - 1) % share;
    uint32_t left = parent.rank + parent.count - first;
    return (peer_t){first, share < left ? share : left, -1};
}

static peer_t locate(uint32_t rank, uint32_t world_size, peer_t *parent)
{
    peer_t at = *parent = (peer_t){0, world_size, -1};
    while (at.rank != rank) {
        *parent = at;
        at = child_with(at, rank);
    }
    return at;
}

uint32_t direct_parent_of(uint32_t rank, uint32_t world_size)
{
    peer_t parent;
    locate(rank, world_size, &parent);
    return parent.rank;
}

void direct_init(direct_t *direct, uint32_t rank, uint32_t world_size, double timeout)
{
    *direct = (direct_t){.rank = rank, .world_size = world_size, .timeout = timeout};
    peer_t self = locate(rank, world_size, &direct->parent);
    for (uint32_t child = rank + 1; child < rank + self.count; child += share_of(self.count))
        direct->children[direct->child_count++] = child_with(self, child);
}

static void close_peer(peer_t *peer, bool hang_up)
{
    if (peer->fd >= 0 && hang_up)
        shutdown(peer->fd, SHUT_WR);
    if (peer->fd >= 0)
        close(peer->fd);
    peer->fd = -1;
}

void direct_close(direct_t *direct, bool hang_up)
{
    close_peer(&direct->parent, hang_up);
    for (uint32_t i = 0; i < direct->child_count; i++)
        close_peer(&direct->children[i], hang_up);
    bytes_free(&direct->buffer);
}

static int lost(const direct_t *direct, const peer_t *peer, rngckpt_error_t *err)
{
    if (errno == ETIMEDOUT)
        return round_timed_out(peer->rank, direct->timeout, err);
    return error_set(err, RNGCKPT_ERR_EXCHANGE, "rank %u has ended, or has given up on another rank; see its message",
                     peer->rank);
}

static int send_to(direct_t *direct, const peer_t *peer, rngckpt_buffer_t message, deadline_t *deadline,
                   rngckpt_error_t *err)
{
    uint64_t size = message.size;
    if (direct->buffer.failed)
        return error_memory(err);
    return socket_send(peer->fd, (rngckpt_buffer_t){&size, sizeof size}, message, deadline) ? 0
                                                                                            : lost(direct, peer, err);
}

/* Appends to the buffer. */
static int receive_from(direct_t *direct, const peer_t *peer, deadline_t *deadline, rngckpt_error_t *err)
{
    uint64_t size = 0;
    if (!socket_receive(peer->fd, &size, sizeof size, deadline))
        return lost(direct, peer, err);
    if (size > 2 * LIMIT_MANIFEST_BYTES)
        return error_set(err, RNGCKPT_ERR_LIMIT, "rank %u sends more than a manifest may hold", peer->rank);
    char *data = bytes_extend(&direct->buffer, size);
    if (!data)
        return error_memory(err);
    return socket_receive(peer->fd, data, size, deadline) ? 0 : lost(direct, peer, err);
}

static int gather(void *arg, const rngckpt_buffer_t *mine, rngckpt_buffer_t *all, rngckpt_error_t *err)
{
    direct_t *direct = arg;
    deadline_t deadline = deadline_in(direct->timeout);
    bytes_empty(&direct->buffer);
    parts_add(&direct->buffer, *mine);
    for (uint32_t i = 0; i < direct->child_count; i++)
        if (receive_from(direct, &direct->children[i], &deadline, err))
            return err->code;
    rngckpt_buffer_t rest = bytes_view(&direct->buffer);
    if (!all)
        return send_to(direct, &direct->parent, rest, &deadline, err);
    return parts_take(&rest, direct->world_size, all) ? 0 : round_malformed(err);
}

static int scatter_from_root(direct_t *direct, const rngckpt_buffer_t *all, deadline_t *deadline, rngckpt_error_t *err)
{
    for (uint32_t i = 0; i < direct->child_count; i++) {
        const peer_t *child = &direct->children[i];
        bytes_cut(&direct->buffer, 0);
        for (uint32_t rank = child->rank; rank < child->rank + child->count; rank++)
            parts_add(&direct->buffer, all[rank]);
        if (send_to(direct, child, bytes_view(&direct->buffer), deadline, err))
            return err->code;
    }
    return 0;
}

static int scatter(void *arg, const rngckpt_buffer_t *all, rngckpt_buffer_t *mine, rngckpt_error_t *err)
{
    direct_t *direct = arg;
    deadline_t deadline = deadline_in(direct->timeout);
    if (all) {
        *mine = all[0];
        return scatter_from_root(direct, all, &deadline, err);
    }
    bytes_cut(&direct->buffer, 0);
    if (receive_from(direct, &direct->parent, &deadline, err))
        return err->code;
    rngckpt_buffer_t rest = bytes_view(&direct->buffer);
    if (!parts_take(&rest, 1, mine))
        return round_malformed(err);
    for (uint32_t i = 0; i < direct->child_count; i++) {
        rngckpt_buffer_t from = rest;
        if (!parts_take(&rest, direct->children[i].count, NULL))
            return round_malformed(err);
        if (send_to(direct, &direct->children[i], (rngckpt_buffer_t){from.data, from.size - rest.size}, &deadline, err))
            return err->code;
    }
    return 0;
}

rngckpt_exchange_t direct_exchange(direct_t *direct)
{
    return (rngckpt_exchange_t){sizeof(rngckpt_exchange_t), "direct", direct, direct->rank,
                                direct->world_size,         gather,   scatter};
}
