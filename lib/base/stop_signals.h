/* Sets of signals, in which bit N - 1 stands for signal N, as in /proc/PID/status. */
#ifndef RNGCKPT_BASE_STOP_SIGNALS_H
#define RNGCKPT_BASE_STOP_SIGNALS_H

#include "base/error.h"

static inline uint64_t signal_bit(int number)
{
    return number >= 1 && number <= 64 ? UINT64_C(1) << (number - 1) : 0;
}

/* Add the signals of `list`, a value of RNGCKPT_SIGNAL or NULL for its default, to the set. */
int stop_signals_parse(const char *list, uint64_t *signals, rngckpt_error_t *err);

#endif
