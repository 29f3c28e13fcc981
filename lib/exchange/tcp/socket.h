/* TCP with deadlines. Every descriptor is non-blocking and closed on exec. On failure errno tells why: ETIMEDOUT when
 * the time is up, ECONNRESET when the peer has gone. */
#ifndef RNGCKPT_EXCHANGE_SOCKET_H
#define RNGCKPT_EXCHANGE_SOCKET_H

#include "base/deadline.h"
#include "rngckpt.h"

#include <stdbool.h>

/* Listen on a free port. Returns the descriptor or -1. */
int socket_listen(uint16_t *port);
int socket_accept(int listener);
int socket_connect(const char *host, uint16_t port, deadline_t *deadline);

bool socket_send(int fd, rngckpt_buffer_t first, rngckpt_buffer_t second, deadline_t *deadline);
bool socket_receive(int fd, void *data, size_t size, deadline_t *deadline);

#endif
