#include "base/deadline.h"

#include <errno.h>
#include <time.h>

double clock_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

deadline_t deadline_in(double seconds)
{
    return (deadline_t){seconds, clock_seconds()};
}

int deadline_slice(deadline_t *deadline)
{
    double now = clock_seconds();
    double spent = now - deadline->checked;
    deadline->left -= spent < 1 ? spent : 1;
    deadline->checked = now;
    if (deadline->left <= 0)
        return 0;
    return deadline->left < 0.5 ? (int)(deadline->left * 1000) + 1 : 500;
}

int deadline_poll(deadline_t *deadline, struct pollfd *fds, nfds_t count)
{
    for (int slice; (slice = deadline_slice(deadline));) {
        int ready = poll(fds, count, slice);
        if (ready > 0 || (ready < 0 && errno != EINTR))
            return ready;
    }
    return 0;
}
