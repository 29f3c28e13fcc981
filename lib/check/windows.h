/* The steps whose fingerprints this rank keeps. Each save and each resume opens a window on the next few. */
#ifndef RNGCKPT_CHECK_WINDOWS_H
#define RNGCKPT_CHECK_WINDOWS_H

#include "base/path.h"
#include "check/step.h"

enum {
    WINDOW_STEPS = 5,
    WINDOWS_MAX = 16
};

typedef struct {
    char name[200]; /* of its file, or "" if it is only compared */
    int64_t base;   /* the step of the save */
    uint32_t index; /* how many steps have ended */
    uint32_t left;
    prints_t now;
} window_t;

typedef struct {
    path_t folder; /* "" if there is none */
    uint32_t rank;
    uint32_t world_size;
    uint32_t length; /* steps in a window */
    uint64_t files;  /* how many it has begun */
    window_t open[WINDOWS_MAX];
    uint32_t count;
} windows_t;

window_t window_make(int64_t base, uint32_t length);

/* Add to the present step. One that has no number yet gets `step`, or with RNGCKPT_ANY_STEP the next. */
void window_add(window_t *window, int64_t step, uint32_t subject, const char *name, print_t print);
void window_next(window_t *window);

/* Does nothing without a folder. */
void windows_open(windows_t *windows, const char *name, int64_t base);

/* For a save that lies `missed` steps back. Those are stored without fingerprints. */
void windows_open_late(windows_t *windows, const char *name, int64_t base, uint32_t missed, uint32_t collectives);

/* Close the one of that name, if it is open. */
void windows_close(windows_t *windows, const char *name);

/* Write the present step. With `ended`, go on to the next. A failure only shortens the log. */
void windows_store(windows_t *windows, uint32_t collectives, bool ended);

#endif
