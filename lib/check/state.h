/* What a context keeps for checking resumes. */
#ifndef RNGCKPT_CHECK_STATE_H
#define RNGCKPT_CHECK_STATE_H

#include "check/journal.h"
#include "check/progress.h"
#include "check/resume.h"
#include "manifest/head.h"

typedef struct {
    windows_t windows;
    journal_t journal;
    progress_t progress;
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

#endif
