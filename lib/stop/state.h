/* What a context keeps for stopping on the stop signal. */
#ifndef RNGCKPT_STOP_STATE_H
#define RNGCKPT_STOP_STATE_H

#include "stop/relay_link.h"

#include <signal.h>
#include <stdbool.h>

typedef struct {
    volatile sig_atomic_t requested;
    bool listening;
    bool asks_alone; /* it calls rngckpt_wants_stop, which then marks its turns */
    bool agreed;
    bool worked;     /* it was told to go on at least once */
    bool went_on;    /* it has asked again since it was told to stop */
    bool saved;      /* since it was agreed */
    bool saved_late; /* it has saved for a stop that an earlier context of this process agreed on */
    bool marked;     /* closing has stored a mark */
    bool flagged;    /* FLAG_REQUEUE is written */
    relay_link_t relay;
    double last_look;  /* at the relay's messages */
    uint32_t interval; /* queries from one round to the next */
    uint32_t left;
    double last_round;
    uint64_t events; /* of this rank, since the last round */
} stop_t;

#endif
