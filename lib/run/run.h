/* The run behind rngckpt_run_t, and its file in <dir>/runs. docs/format.md has the layout. */
#ifndef RNGCKPT_RUN_RUN_H
#define RNGCKPT_RUN_RUN_H

#include "store/recorder.h"

#include <sys/types.h>

#define RUNS_FOLDER "runs"
#define RUN_SUFFIX ".json"
#define OUTPUTS_SUFFIX ".outputs"
#define RUN_ID_SIZE 33
#define RUN_START_SIZE 64

struct rngckpt_run {
    settings_t settings; /* its name is the run's: the path from the job's directory to its files, without a suffix */
    rngckpt_run_info_t info;
    pid_t owner;
    json_t *traits;
    char id[RUN_ID_SIZE];
    uint32_t number;
    char start[RUN_START_SIZE]; /* no run is claimed twice under one of these; "" outside Slurm */
    char handle[256];
    char changed[256];
    char passed_over[sizeof((rngckpt_error_t *)NULL)->text];
    path_t checkpoint;
    path_t outputs;
    uint32_t stage;
    bool used;  /* it has come as far as training, so all its traits are on record */
    bool saved; /* it has recorded a checkpoint */
    int lock;
    recorder_t recorder;
};

/* A run's file. */
typedef struct {
    json_t *root; /* holds the texts below */
    const json_t *traits;
    const char *id;
    const char *job;
    const char *start;
    const char *host;
    uint32_t stage;
    double since; /* when the traits were recorded; 0 from release 0.1.0 */
    bool used;
    bool saved;
} run_file_t;

/* Returns RNGCKPT_NONE for a file that another process has only just made. The caller releases `root` in any case. */
int run_file_read(const char *path, run_file_t *file, rngckpt_error_t *err);
int run_file_write(const rngckpt_run_t *run, rngckpt_error_t *err);

/* Write the file of the run that `settings` names. It releases `root`. */
int run_file_put(const settings_t *settings, json_t *root, rngckpt_error_t *err);

/* Start a public call: clear `err`, and refuse a NULL run or one from another process. */
int run_enter(const rngckpt_run_t *run, rngckpt_error_t *err);

#endif
