/* The options of sbatch, salloc and srun. A bad DIR is refused in the option's callback, the only place where an
 * `optional` plugin can stop a submission. */
#include "base/mark_memory.h"
#include "base/text.h"
#include "pattern.h"
#include "plugin.h"
#include "variables.h"

#include <stdlib.h>
#include <string.h>

enum {
    OPTION_ON,
    OPTION_OFF
};

static struct {
    const config_t *config;
    path_t inherited; /* the enclosing job's pattern, OPTED_OUT or "" */
    path_t chosen;    /* likewise, from this command's options */
} submit;

static bool is_on(const path_t *pattern)
{
    return pattern->text[0] == '/';
}

/* Slurm replays an enclosing job's option from this variable. Its DIR is already resolved, against another working
 * directory. The argument is the variable's own memory, which tells it from an equal one on the command line. */
static bool is_replay(int option, const char *argument)
{
    const char *variable = option == OPTION_ON ? "SLURM_SPANK__SLURM_SPANK_OPTION_rng_ckpt_rng_ckpt"
                                               : "SLURM_SPANK__SLURM_SPANK_OPTION_rng_ckpt_no_rng_ckpt";
    return argument && argument == getenv(variable);
}

static int choose(const char *argument, rngckpt_error_t *err)
{
    if (!argument && is_on(&submit.chosen))
        return 0;
    if (!argument && is_on(&submit.inherited) && spank_context() == S_CTX_LOCAL)
        return path_format(&submit.chosen, err, "%s", submit.inherited.text);
    if (pattern_make(&submit.chosen, argument ? argument : submit.config->dir, err))
        return err->code;
    return pattern_check_access(&submit.chosen, err);
}

static int on_option(int option, const char *argument, int remote)
{
    rngckpt_error_t err;
    if (remote)
        return 0;
    if (is_replay(option, argument)) {
        if (submit.inherited.text[0] || submit.chosen.text[0])
            return 0;
        argument = *argument ? argument : NULL; /* sbatch --export-file has dropped our variable */
    }
    if (option == OPTION_OFF) {
        path_format(&submit.chosen, &err, OPTED_OUT);
    } else if (choose(argument, &err)) {
        text_make_printable(err.text);
        slurm_error("rng-ckpt: cannot use the directory: %s", err.text);
        return -1;
    }
    if (spank_context() == S_CTX_LOCAL)
        mpi_change(option == OPTION_ON);
    return 0;
}

void submit_init(spank_t spank, const config_t *config)
{
    static struct spank_option options[] = {
        {"rng-ckpt", "[DIR]",
         "keep every rank's random state with the job's checkpoints, so that a restart is exact; DIR holds the record "
         "of saves and takes %j, %A, %a, %x and %u",
         2, OPTION_ON, on_option},
        {"no-rng-ckpt", NULL, "turn rng-ckpt off where the site or the job has it on", 0, OPTION_OFF, on_option},
    };
    for (size_t i = 0; i < sizeof options / sizeof *options; i++)
        spank_option_register(spank, &options[i]);
    if (spank_remote(spank))
        return;
    const char *inherited = env_text(VARIABLE_PATTERN);
    submit.config = config;
    text_format(submit.inherited.text, sizeof submit.inherited.text, "%s", inherited ? inherited : "");
    if (spank_context() == S_CTX_LOCAL)
        mpi_init(inherited ? is_on(&submit.inherited) : config->on_by_default);
}

/* A job that is submitted from inside another must not take that one's facts for its own. */
static void forget_enclosing_job(void)
{
    static const char *const names[] = {"SLURM_RESTART_COUNT", "SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID"};
    for (size_t i = 0; i < sizeof names / sizeof *names; i++)
        unsetenv(names[i]);
}

void submit_options_done(void)
{
    rngckpt_error_t ignored;
    path_t pattern = submit.chosen.text[0] ? submit.chosen : submit.inherited;
    bool new_job = spank_context() == S_CTX_ALLOCATOR;
    if (submit.chosen.text[0])
        unsetenv(VARIABLE_UNASKED);
    if (!pattern.text[0]) {
        if (!submit.config->on_by_default || pattern_make(&pattern, submit.config->dir, &ignored))
            return;
        setenv(VARIABLE_UNASKED, "1", 1);
    }
    setenv(VARIABLE_PATTERN, pattern.text, 1);
    if (new_job && is_on(&pattern))
        forget_enclosing_job();
    if (is_on(&submit.inherited) && (new_job || strcmp(pattern.text, submit.inherited.text) != 0)) {
        unsetenv(VARIABLE_IN_BATCH);
        unsetenv("RNGCKPT_DIR");
        unsetenv("RNGCKPT_RESTART");
        unsetenv(MARK_VARIABLE);
    }
}
