/* How well the run that starts fits one on record. rngckpt_private.h states the rule. */
#ifndef RNGCKPT_RUN_FIT_H
#define RNGCKPT_RUN_FIT_H

#include "run/runs.h"
#include "run/traits.h"

typedef struct {
    candidate_t *candidate;
    bool requeued;  /* it is from an earlier start of this job */
    uint32_t bound; /* differences that never give way */
    uint32_t differences;
    uint32_t unknown;
    uint32_t masked;
    uint32_t same;
    char names[256]; /* of what differs, for the user */
} fit_t;

fit_t fit_measure(const rngckpt_runs_t *runs, traits_t *traits, candidate_t *candidate);

/* For qsort: the best first. Runs that look alike stay in the order in which they first came. */
int fit_order(const void *one, const void *other);

/* Whether the candidate is the run that starts. */
bool fit_holds(const rngckpt_runs_t *runs, traits_t *traits, const fit_t *fit);

#endif
