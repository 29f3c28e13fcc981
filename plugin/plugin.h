/* What hooks.c dispatches to. */
#ifndef RNGCKPT_PLUGIN_PLUGIN_H
#define RNGCKPT_PLUGIN_PLUGIN_H

#include "config.h"
#include "helper/environment.h"
#include "relay/relay.h"

#include <slurm/spank.h>

/* hooks.c: its lines reach the terminal or the job's output. */
extern const warner_t user_warner;

/* submit.c: in sbatch, salloc and srun, as the user. */
void submit_init(spank_t spank, const config_t *config);
void submit_options_done(void);
void submit_before_launch(spank_t spank);

/* implied.c: in sbatch. */
bool implied_is_sbatch(void);
void implied_set(void);

/* mpi.c: in srun. */
void mpi_init(bool wanted);
void mpi_change(bool wanted);
bool mpi_is_debugged(void);

/* step.c: in slurmstepd, as root. */
typedef struct {
    relay_report_t relay;
    pid_t pid;
    bool seen_ended;
    bool marks_due; /* it has ended, and its marks are not stored yet */
} task_t;

typedef struct {
    bool on;
    int marks; /* the memfd for the marks of this node's tasks, or -1 */
    uint32_t task_count;
    /* Shared with the tasks' relays, and with the child in which newer releases of Slurm can run a task_exit. */
    struct {
        atomic_flag requeue_claimed; /* see relay_options_t */
        limit_shared_t limit;
        uint32_t tasks_left;
        bool task_failed;
        unsigned duties;     /* the helper's, that are still to be done */
        double helper_spent; /* seconds */
        double spoke_at;     /* clock_seconds() of the last line for the user, or 0 */
        task_t tasks[];
    } * shared;
} step_t;

void step_begin(spank_t spank, const config_t *config, step_t *step);
void step_end(step_t *step);

/* Whether this is the job's script, or salloc's shell, and not a step of srun. */
bool step_is_script(spank_t spank);

/* A variable of the job's environment, or NULL if it is unset or empty. Valid until the next spank_setenv. */
const char *step_variable(void *spank, const char *name);

/* The step's id as the helper takes it. */
void step_name(spank_t spank, char name[16]);

/* stale_pmix.c: in slurmstepd, as root, before its PMIx server starts and as the step ends. */
void stale_pmix_clear(spank_t spank);
void stale_pmix_flush(void);

/* task_init.c: in the task's process, as the user, just before exec. */
void task_init(spank_t spank, const config_t *config, const step_t *step);

/* task_exit.c: in slurmstepd, as root. */
void task_exit(spank_t spank, const config_t *config, const step_t *step);

#endif
