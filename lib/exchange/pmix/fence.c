#include "exchange/pmix/fence.h"

#include "exchange/parts.h"
#include "exchange/pmix/link.h"
#include "exchange/round.h"

int fence_connect(const fence_t *fence, rngckpt_error_t *err)
{
    uint32_t rank = 0;
    uint32_t world_size = 0;
    if (pmix_link_connect(&rank, &world_size, err))
        return err->code;
    if (rank != fence->rank || world_size != fence->world_size)
        return error_set(err, RNGCKPT_ERR_EXCHANGE, "this is rank %u of %u, but to PMIx it is rank %u of %u",
                         fence->rank, fence->world_size, rank, world_size);
    return 0;
}

static int tell(fence_t *fence, bool fine, rngckpt_error_t *err)
{
    bytes_cut(&fence->buffer, 0);
    bytes_add_text(&fence->buffer, fine ? "" : "no");
    return pmix_link_share(&fence->buffer, fence->timeout, err);
}

/* Whether ranks `first` to `end` - 1 have all told that they are fine. */
static bool hear(fence_t *fence, uint32_t first, uint32_t end)
{
    for (uint32_t rank = first; rank < end && rank < fence->world_size; rank++) {
        bytes_cut(&fence->buffer, 0);
        if (pmix_link_read(rank, &fence->buffer, &(rngckpt_error_t){0}) || fence->buffer.size)
            return false;
    }
    return true;
}

/* Where fences are broken, a node's first fetch from a rank brings all that it has put so far, and later ones fail.
 * So every rank spends that fetch on rank 0, rank 0 makes sure of it, and only then puts the key that decides. Ranks
 * on rank 0's node learn the outcome from the others: no node has so many tasks that the ranks asked are all its own.
 */
int fence_probe(fence_t *fence, bool *carries, rngckpt_error_t *err)
{
    const uint32_t asked = 1024;
    if (tell(fence, true, err))
        return err->code;
    bool fine = hear(fence, 0, 1);
    if (tell(fence, fine, err))
        return err->code;
    fine = fine && (fence->rank || hear(fence, 1, fence->world_size));
    if (tell(fence, fine, err))
        return err->code;
    fine = fine && hear(fence, 0, 1);
    if (tell(fence, fine, err))
        return err->code;
    *carries = fine && hear(fence, 1, asked);
    return 0;
}

static int gather(void *arg, const rngckpt_buffer_t *mine, rngckpt_buffer_t *all, rngckpt_error_t *err)
{
    fence_t *fence = arg;
    bytes_cut(&fence->buffer, 0);
    bytes_add(&fence->buffer, mine->data, mine->size);
    if (pmix_link_share(&fence->buffer, fence->timeout, err))
        return err->code;
    if (!all)
        return 0;
    bytes_cut(&fence->buffer, 0);
    for (uint32_t rank = 0; rank < fence->world_size; rank++) {
        size_t begun = parts_begin(&fence->buffer);
        if (pmix_link_read(rank, &fence->buffer, err))
            return err->code;
        parts_end(&fence->buffer, begun);
    }
    rngckpt_buffer_t rest = bytes_view(&fence->buffer);
    parts_take(&rest, fence->world_size, all);
    return 0;
}

/* Rank 0 shares every rank's part, or a single one if all are the same. */
static int scatter(void *arg, const rngckpt_buffer_t *all, rngckpt_buffer_t *mine, rngckpt_error_t *err)
{
    fence_t *fence = arg;
    bytes_t *buffer = &fence->buffer;
    uint32_t count = all ? 1 : 0;
    for (uint32_t rank = 1; all && rank < fence->world_size; rank++)
        if (all[rank].data != all[0].data)
            count = fence->world_size;
    bytes_cut(buffer, 0);
    for (uint32_t rank = 0; rank < count; rank++)
        parts_add(buffer, all[rank]);
    if (pmix_link_share(buffer, fence->timeout, err))
        return err->code;
    bytes_cut(buffer, 0);
    if (pmix_link_read(0, buffer, err))
        return err->code;
    rngckpt_buffer_t rest = bytes_view(buffer);
    for (uint32_t rank = 0; rank == 0 || (rank <= fence->rank && rest.size); rank++)
        if (!parts_take(&rest, 1, mine))
            return round_malformed(err);
    return 0;
}

rngckpt_exchange_t fence_exchange(fence_t *fence)
{
    return (rngckpt_exchange_t){sizeof(rngckpt_exchange_t), "pmix", fence,  fence->rank,
                                fence->world_size,          gather, scatter};
}
