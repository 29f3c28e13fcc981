/* How far a program has got, and how much of its time goes into saves. A context learns both from the program's queries
 * for the stop signal and its fingerprints. The time between two of those holds all of a save, also the writing of the
 * program's own checkpoint. Rank 0 overwrites the journal's one "progress" event ten times a second at most. */
#ifndef RNGCKPT_CHECK_PROGRESS_H
#define RNGCKPT_CHECK_PROGRESS_H

#include "check/journal.h"

typedef struct {
    int64_t turns;
    int64_t milliseconds;
} tally_t;

typedef struct {
    int64_t last_turn; /* the clock in milliseconds, or 0 */
    int64_t written;   /* likewise */
    tally_t plain;     /* the turns without a save */
    tally_t saving;
    bool has_saved; /* in the present turn */
    uint64_t saves;
    int64_t saved_step;
    int64_t known_step;    /* the last step that the program has named */
    int64_t turns_since;   /* queries since then */
    double steps_per_turn; /* between the last two saves, or 0 */
    bool has_known_step;
    bool queries;
    bool names_steps; /* in fingerprints, so that no estimate is needed */
} progress_t;

/* The program asks whether to stop. Returns the milliseconds since it last did. */
int64_t progress_query(progress_t *progress, journal_t *journal);

/* The program fingerprints a new step. This ends a turn only if it never asks whether to stop. */
void progress_step(progress_t *progress, journal_t *journal, int64_t step);

/* The program is at this step, as after a restore. */
void progress_at(progress_t *progress, int64_t step);
void progress_saved(progress_t *progress, journal_t *journal, int64_t step);

/* Ends the last turn if it has a save. Returns the milliseconds that it took then, and otherwise -1. */
int64_t progress_close(progress_t *progress, journal_t *journal);

#endif
