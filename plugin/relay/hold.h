/* A script would take the status 0 of a program that has stopped for the end of its work. So while such a program
 * closes, the scripts above it are frozen. When it has ended they get SIGTERM, and time for their EXIT traps.
 *
 * A script that has handled the signal knows of the stop, and is left to go on. So is a launcher, which its ranks need.
 */
#ifndef RNGCKPT_PLUGIN_RELAY_HOLD_H
#define RNGCKPT_PLUGIN_RELAY_HOLD_H

#include "relay/clients.h"

enum {
    HOLD_MAX = 256
};

typedef struct {
    uint64_t signals; /* the stop signals and SIGTERM that the task has had */
    uint64_t for_all; /* those of them that each of its processes has had */
    double dismissed; /* when scripts were first told to end, or 0 */
    bool may_go_on;   /* one of those handles SIGTERM */
    size_t count;
    size_t ending; /* of the scripts, so many were told to end; the rest are frozen */
    pid_t scripts[HOLD_MAX];
} hold_t;

/* Freeze the scripts above each context that is closing. `top` is the relay's child, or 0 if that has ended. */
void hold_freeze(hold_t *hold, const clients_t *clients, pid_t top);
bool hold_is_frozen(const hold_t *hold, pid_t pid);

void hold_dismiss(hold_t *hold);

/* Whether a script that was frozen has yet to end. */
bool hold_has_scripts(const hold_t *hold);

#endif
