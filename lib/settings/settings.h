/* A context's settings: the caller's options, then the environment, then the defaults. */
#ifndef RNGCKPT_SETTINGS_SETTINGS_H
#define RNGCKPT_SETTINGS_SETTINGS_H

#include "base/job.h"
#include "base/path.h"

#define VARIABLE_REHEARSAL "RNGCKPT_REHEARSAL"
#define REHEARSAL_STEPS_MAX 50

typedef struct {
    rngckpt_options_t options; /* complete, with the timeout and flags settled */
    warner_t warner;
    path_t dir;     /* "" if there is none */
    path_t job_dir; /* RNGCKPT_DIR, where the plugin looks for flag files */
    char name[200]; /* "" if none was chosen */
    char host[256];
    job_t job;
    bool lenient;
    bool site_default; /* neither the flag nor the user's own RNGCKPT_DIR has turned rng-ckpt on */
    uint64_t signals;  /* bit N - 1 for signal N */
    double stop_interval;
    bool strict;
    uint32_t rehearsal; /* the steps after which `rng-ckpt rehearse` wants the process ended, or 0 */
    uint32_t resume;    /* an rngckpt_resume */
    rngckpt_every_t every;
} settings_t;

int settings_read(settings_t *settings, const rngckpt_options_t *opts, rngckpt_error_t *err);

/* Check a value of RNGCKPT_NAME, which becomes part of file names. */
int settings_check_name(const char *name, rngckpt_error_t *err);

#endif
