/* A time limit that does not run while the job is suspended: it is spent in short slices, and a slice that took far
 * longer than asked counts as one second. */
#ifndef RNGCKPT_BASE_DEADLINE_H
#define RNGCKPT_BASE_DEADLINE_H

#include <poll.h>

typedef struct {
    double left;
    double checked;
} deadline_t;

double clock_seconds(void);
deadline_t deadline_in(double seconds);

/* How many milliseconds to wait before asking again; 0 when the time is up. */
int deadline_slice(deadline_t *deadline);

/* poll(), through signals, until the deadline. Returns 0 when the time is up. */
int deadline_poll(deadline_t *deadline, struct pollfd *fds, nfds_t count);

#endif
