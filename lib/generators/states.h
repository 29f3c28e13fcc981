/* One rank's states, as owned copies. */
#ifndef RNGCKPT_GENERATORS_STATES_H
#define RNGCKPT_GENERATORS_STATES_H

#include "base/bytes.h"
#include "base/error.h"

typedef struct {
    rngckpt_state_t *items;
    size_t count;
    size_t room;
    size_t bytes;
} states_t;

/* Check that `text` may be a state's name or kind. */
int states_check_name(const char *text, const char *what, rngckpt_error_t *err);

int states_add(states_t *states, const rngckpt_state_t *state, rngckpt_error_t *err);

/* Sort by name. A name that occurs twice is an error. */
int states_sort(states_t *states, rngckpt_error_t *err);

/* The state of that name among sorted states, or NULL. */
const rngckpt_state_t *states_find(const states_t *states, const char *name);

void states_free(states_t *states);

#endif
