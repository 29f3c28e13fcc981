/* How ranks with no other exchange find each other. Rank 0 writes a random token in a file whose name all can work out,
 * and the token names their mailbox. Nothing is counted, so it does not matter what earlier programs left behind. */
#ifndef RNGCKPT_EXCHANGE_MEETING_H
#define RNGCKPT_EXCHANGE_MEETING_H

#include "exchange/files/mailbox.h"

/* Collective: make `mailbox`, which has its rank, world_size and timeout, ready for use. `card` is that file. */
int meeting_hold(mailbox_t *mailbox, const char *card, rngckpt_error_t *err);

/* Remove the card: after a failure, or once a round has shown that no rank still reads it. */
void meeting_end(const mailbox_t *mailbox, const char *card);

#endif
