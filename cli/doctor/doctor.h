/* The checks of rng-ckpt doctor. Each adds its findings to the report and goes on, so that one run shows every fault.
 */
#ifndef RNGCKPT_CLI_DOCTOR_H
#define RNGCKPT_CLI_DOCTOR_H

#include "../cli.h"
#include "base/bytes.h"
#include "base/path.h"
#include "config.h"

enum {
    DOCTOR_PATIENCE = 30, /* seconds for one command of Slurm, or for Python */
    DOCTOR_ARGUMENTS = PATH_MAX / 2
};

/* doctor_report.c */
typedef enum {
    VERDICT_OK,
    VERDICT_WARN, /* jobs work, but not in every case */
    VERDICT_FAIL
} verdict_t;

typedef struct {
    json_t *findings; /* NULL when they are printed as they come */
    bool failed;
} report_t;

/* `fix` is NULL for VERDICT_OK. */
void report_add(report_t *report, const char *check, verdict_t verdict, const char *fix, const char *format, ...)
    PRINTF_LIKE(5);

/* doctor_slurm.c: what Slurm's own commands say. */
typedef struct {
    unsigned release; /* of this machine's commands: major << 8 | minor */
    path_t plugstack;
    char plugin_dirs[PATH_MAX];
    char other_mpi[64]; /* MpiDefault, unless that is none or PMIx */
    bool has_option;    /* sbatch knows --rng-ckpt */
} site_t;

/* Returns false if Slurm cannot be asked. */
bool check_slurm(report_t *report, site_t *site);
void check_option(report_t *report, const site_t *site);
void check_pmix(report_t *report, const site_t *site);

/* doctor_plugstack.c */
typedef struct {
    char text[PATH_MAX]; /* the plugin's line, cut into the words below */
    const char *plugin;
    char *arguments[DOCTOR_ARGUMENTS];
    int argument_count;
} plugin_line_t;

/* Returns whether a line names the plugin. */
bool check_plugstack(report_t *report, const site_t *site, plugin_line_t *line);
config_t check_arguments(report_t *report, const plugin_line_t *line);

/* doctor_plugin.c. The paths that the plugin was built with; this program's own differ if it is a user's copy. */
typedef struct {
    path_t helper;
    path_t shim;
} built_in_t;

/* Returns whether Slurm should be able to load it. A path that is not found in it stays as it was. */
bool check_plugin(report_t *report, const site_t *site, const char *name, built_in_t *paths);

/* doctor_task.c: what each task of the trial job runs. */
enum {
    TRIAL_RANKS = 2,
    TRIAL_STEPS = 1000 /* before the stop, and again after it */
};

/* The result of `rank` after so many steps from its seed, with no rng-ckpt involved. */
uint64_t trial_result(uint32_t rank, int steps);

/* doctor_run.c */
void check_run(report_t *report, const site_t *site, double timeout);

#endif
