/* The check of one resume: the state, and then one round after each repeated step.
 *
 * A round in the middle of a program's step could hang it. So the ranks first compare their logs, and meet only in
 * steps that all of them had reached, between the same two collective calls. */
#ifndef RNGCKPT_CHECK_RESUME_H
#define RNGCKPT_CHECK_RESUME_H

#include "check/step_file.h"
#include "check/verdict.h"
#include "check/windows.h"
#include "exchange/group.h"

typedef struct {
    uint32_t wanted; /* identical steps that are enough */
    findings_t findings;
    bytes_t reason;    /* for the doubt */
    json_t *differing; /* digests that may yet be loaded, or NULL */
    uint32_t gap_if_loaded;
    steps_t logged;
    uint32_t next; /* among those */
    window_t window;
} resume_t;

/* Collective. The caller has filled the findings, `differing` and `logged` for its own rank. A rank `may_wait` if it is
 * sure to end a step. Returns whether there is more to compare. */
bool resume_begin(resume_t *resume, group_t *group, bool may_wait);

/* Whether the present step has had as many calls as it had in the log. */
bool resume_is_due(const resume_t *resume);

/* Collective if the log has a step up to `step`: compare those. Returns whether there is more to compare. */
bool resume_compare(resume_t *resume, group_t *group, int64_t step);

void resume_free(resume_t *resume);

#endif
