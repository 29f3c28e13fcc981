/* When periodic saves are due: a minute of work lost at most, for under 1% of the time. */
#ifndef RNGCKPT_SETTINGS_SCHEDULE_H
#define RNGCKPT_SETTINGS_SCHEDULE_H

#include "base/error.h"

/* `text` is the value of RNGCKPT_EVERY, or NULL. */
int schedule_parse(const char *text, rngckpt_every_t *every, rngckpt_error_t *err);

#endif
