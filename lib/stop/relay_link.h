/* A context's connection to the relay of its task. Without a relay, every call does nothing. */
#ifndef RNGCKPT_STOP_RELAY_LINK_H
#define RNGCKPT_STOP_RELAY_LINK_H

#include "base/relay_protocol.h"

typedef struct {
    bool connected;
    bool stop; /* the relay has said RELAY_STOP, or the script's relay RELAY_UNHANDLED */
    int fd;
    int script_fd; /* -1 unless a context of a step is connected to the script's relay too */
} relay_link_t;

/* With `may_search`, a relay that no variable names is looked for among the ancestors. */
void relay_link_open(relay_link_t *link, bool may_search);
void relay_link_close(relay_link_t *link);

/* False if there is no relay to hear it. */
bool relay_link_tell(relay_link_t *link, relay_kind_t kind, int64_t value);

/* Whether the task has had the stop signal, at any time since it started. Does not wait. */
bool relay_link_has_stop(relay_link_t *link);

/* Say that the context closes after a stop, and give the relay a moment to hold the script that started us. */
void relay_link_leave(relay_link_t *link);

#endif
