/* Making the connections of the direct exchange. Both ends of each prove that they hold a secret, which travels
 * only through the exchange that came before. */
#ifndef RNGCKPT_EXCHANGE_HANDSHAKE_H
#define RNGCKPT_EXCHANGE_HANDSHAKE_H

#include "exchange/tcp/direct.h"

typedef struct {
    uint8_t bytes[32];
} secret_t;

/* Connect to the parent, unless this is rank 0, and admit the children that come to `listener`. */
int handshake_run(direct_t *direct, int listener, const char *parent_host, uint16_t parent_port, const secret_t *secret,
                  double timeout, rngckpt_error_t *err);

#endif
