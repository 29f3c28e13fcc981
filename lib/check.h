/* A context's part in checking resumes. The public calls are in check.c. */
#ifndef RNGCKPT_CHECK_H
#define RNGCKPT_CHECK_H

#include "check/journal.h"
#include "check/resume.h"
#include "manifest/head.h"

typedef struct {
    windows_t windows;
    journal_t journal;
    resume_t *resume; /* NULL unless a verdict is pending */
    uint32_t resumes;

    save_t source; /* of the last fetch; its id is "" if that failed */
    char source_folder[sizeof((head_t){0}.checks)];

    uint32_t collectives;    /* the program's saves and polls */
    uint32_t collectives_at; /* the last call of rngckpt_fingerprint */
    int64_t step;            /* of that call */
    uint32_t calls;          /* in that step */
    uint32_t usual_calls;    /* in the step before */
    int64_t rehearsed;       /* steps since the save or the resume, or -1 before one */
} check_t;

void check_open(rngckpt_t *ctx);
void check_close(rngckpt_t *ctx);

/* The program has looked for a checkpoint, restored, or begun without one. */
void check_started(rngckpt_t *ctx);

/* Collective, around each save. The second is called only if it succeeded. */
void check_saving(rngckpt_t *ctx);
void check_saved(rngckpt_t *ctx);

/* The part of check_saved that a save which the ranks make apart needs. */
void check_count_save(rngckpt_t *ctx);

/* An id becomes a file's name, and comes from a file that anyone may have written. */
bool check_is_id(const char *id);

/* Collective, after registered states were set. `differing` is one that does not read back as it was saved, or NULL. */
int check_restored(rngckpt_t *ctx, const char *differing, rngckpt_error_t *err);

void check_restored_mark(rngckpt_t *ctx, int64_t step);

#endif
