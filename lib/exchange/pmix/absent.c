/* Takes the place of pmix.c in a build made --without-pmix. */
#include "exchange/pmix/link.h"

int pmix_link_load(rngckpt_error_t *err)
{
    return error_set(err, RNGCKPT_ERR_EXCHANGE, "this rng-ckpt was built without PMIx; build it where pmix.h is");
}

int pmix_link_connect(uint32_t *rank, uint32_t *world_size, rngckpt_error_t *err)
{
    *rank = *world_size = 0;
    return pmix_link_load(err);
}

bool pmix_link_connected(void)
{
    return false;
}

void rngckpt_disconnect(void)
{
}

int pmix_link_share(const bytes_t *value, double timeout, rngckpt_error_t *err)
{
    (void)value, (void)timeout;
    return pmix_link_load(err);
}

int pmix_link_read(uint32_t rank, bytes_t *out, rngckpt_error_t *err)
{
    (void)rank, (void)out;
    return pmix_link_load(err);
}

void pmix_link_token(char *token, size_t size)
{
    if (size)
        token[0] = '\0';
}

uint64_t pmix_link_allowance(void)
{
    return 0;
}
