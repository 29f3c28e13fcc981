/* What hooks.c dispatches to. */
#ifndef RNGCKPT_PLUGIN_PLUGIN_H
#define RNGCKPT_PLUGIN_PLUGIN_H

#include "config.h"

#include <slurm/spank.h>

/* submit.c: in sbatch, salloc and srun, as the user. */
void submit_init(spank_t spank, const config_t *config);
void submit_options_done(void);

/* mpi.c: in srun. */
void mpi_init(bool wanted);
void mpi_change(bool wanted);

/* step.c: in slurmstepd, as root. */
typedef struct {
    bool on;
    int marks; /* the memfd for the marks of this node's tasks, or -1 */
    /* Shared memory, because newer releases of Slurm can run each task_exit in a child. */
    struct {
        uint32_t tasks_left;
        bool task_failed;
        bool helper_hung;
        double spoke_at; /* clock_seconds() of the last line for the user, or 0 */
    } * progress;
} step_t;

void step_begin(spank_t spank, step_t *step);
void step_end(step_t *step);

/* Whether this is the job's script, or salloc's shell, and not a step of srun. */
bool step_is_script(spank_t spank);

/* A variable of the job's environment, or NULL if it is unset or empty. Valid until the next spank_setenv. */
const char *step_variable(void *spank, const char *name);

/* stale_pmix.c: in slurmstepd, as root, before its PMIx server starts. */
void stale_pmix_clear(spank_t spank);

/* task_init.c: in the task's process, as the user, just before exec. */
void task_init(spank_t spank, const config_t *config, const step_t *step);

/* task_exit.c: in slurmstepd, as root. */
void task_exit(spank_t spank, const config_t *config, const step_t *step);

#endif
