/* The exchange named "files", for sites where ranks cannot connect to each other: each rank has one file for its
 * messages to rank 0 and one for the answers, and the reader polls. */
#ifndef RNGCKPT_EXCHANGE_MAILBOX_H
#define RNGCKPT_EXCHANGE_MAILBOX_H

#include "base/bytes.h"
#include "base/path.h"

typedef struct {
    uint32_t rank;
    uint32_t world_size;
    double timeout;
    path_t prefix; /* of the files' names; "" until they exist */
    uint64_t round;
    bytes_t buffer;
} mailbox_t;

/* Make this rank's files. */
int mailbox_create(mailbox_t *mailbox, const char *prefix, rngckpt_error_t *err);

/* A first round, for ranks that have had no barrier since mailbox_create. Rank 0 admits: it waits for all, and answers.
 * Each other rank knocks, and then asks until the answer is not RNGCKPT_NONE. */
int mailbox_admit(mailbox_t *mailbox, rngckpt_error_t *err);
int mailbox_knock(mailbox_t *mailbox, rngckpt_error_t *err);
int mailbox_answered(mailbox_t *mailbox, rngckpt_error_t *err);

/* Sleep between two looks, longer each time. `*nanoseconds` starts at 0. */
void mailbox_pause(long *nanoseconds);

/* On rank 0, after a barrier: check that every rank's files can be seen from here. */
int mailbox_check(const mailbox_t *mailbox, rngckpt_error_t *err);

rngckpt_exchange_t mailbox_exchange(mailbox_t *mailbox);
void mailbox_close(mailbox_t *mailbox, bool remove_files);

#endif
