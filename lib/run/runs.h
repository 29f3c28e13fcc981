/* The runs on record in one folder of <dir>/runs, read once for all the claims of a process. */
#ifndef RNGCKPT_RUN_RUNS_H
#define RNGCKPT_RUN_RUNS_H

#include "run/run.h"

/* How an outer run goes on. Its handle is a token, this character, and its name. */
enum {
    OUTER_BEGINS = '-', /* it is new, or had finished in another job */
    OUTER_CONTINUES = '+',
    OUTER_REQUEUED = '*'
};

typedef struct {
    uint32_t number;
    run_file_t file; /* as it was found */
    bool taken;      /* by this process */
} candidate_t;

struct rngckpt_runs {
    settings_t settings;
    char outer; /* 0 if these are outer runs */
    char group[sizeof((settings_t *)NULL)->name];
    char start[RUN_START_SIZE];
    candidate_t *candidates; /* by number */
    size_t count;
    uint32_t last_number;
    rngckpt_error_t loss; /* of a record that is damaged or gone; told once */
};

int runs_path(path_t *path, const rngckpt_runs_t *runs, uint32_t number, const char *suffix, rngckpt_error_t *err);

#endif
