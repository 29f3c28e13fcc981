/* The process's handler for the stop signals. It only sets a flag, and calls the handler that was there before. It
 * stays after rngckpt_close, so that a late second signal does not kill the program. */
#ifndef RNGCKPT_STOP_HANDLER_H
#define RNGCKPT_STOP_HANDLER_H

#include <stdbool.h>
#include <stdint.h>

/* With `only_unhandled`, leave alone each signal that the program handles or ignores. */
void stop_handler_install(uint64_t signals, bool only_unhandled);
bool stop_handler_has_run(void);

#endif
