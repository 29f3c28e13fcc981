/* The options of sbatch, salloc and srun. A bad DIR is refused in the option's callback, the only place where an
 * `optional` plugin can stop a submission. */
#include "base/mark_memory.h"
#include "base/process.h"
#include "base/text.h"
#include "job_dir.h"
#include "plugin.h"
#include "relay/proc.h"
#include "variables.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <time.h>
#include <unistd.h>

enum {
    OPTION_ON,
    OPTION_OFF
};

enum {
    SECONDS_FOR_HELPER = 10
};

static struct {
    const config_t *config;
    path_t inherited; /* the enclosing job's pattern, OPTED_OUT or "" */
    path_t chosen;    /* likewise, from this command's options */
    bool in_job;      /* an enclosing job has it on */
    bool new_job;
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
    if (spank_context() == S_CTX_LOCAL && submit.config->pmix)
        mpi_change(option == OPTION_ON);
    return 0;
}

/* A shell has the commands that it starts in the background ignore SIGINT. */
static bool may_be_steered(void)
{
    struct sigaction interrupt;
    return !proc_is_shell(getppid()) || (!sigaction(SIGINT, NULL, &interrupt) && interrupt.sa_handler == SIG_IGN);
}

/* Before the variables of the enclosing job are taken back. */
static void note_successor(void)
{
    char pid[16];
    char output[256];
    text_format(pid, sizeof pid, "%d", getpid());
    process_ask((const char *[]){submit.config->helper, HELPER_SUBMITTING, pid, NULL}, SECONDS_FOR_HELPER, output,
                sizeof output, &(rngckpt_error_t){0});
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
    submit.new_job = spank_context() == S_CTX_ALLOCATOR || !env_text("SLURM_JOB_ID");
    submit.in_job = inherited && inherited[0] == '/';
    if (env_text(VARIABLE_SCRIPT) && implied_is_sbatch())
        note_successor();
    if (submit.new_job) {
        unsetenv(VARIABLE_SCRIPT);
        unsetenv(VARIABLE_WARNING);
    }
    unsetenv(VARIABLE_STEERED);
    if (!submit.new_job && env_text(VARIABLE_SCRIPT) && may_be_steered())
        setenv(VARIABLE_STEERED, "1", 1);
    /* The site's default is worked out afresh for each job. */
    if (inherited && !(submit.new_job && env_text(VARIABLE_UNASKED)))
        text_format(submit.inherited.text, sizeof submit.inherited.text, "%s", inherited);
    if (spank_context() == S_CTX_LOCAL && config->pmix)
        mpi_init(is_on(&submit.inherited) && !env_text(VARIABLE_UNASKED));
}

/* Take back what the plugin gave the task that this command runs in. */
static void forget_enclosing_task(void)
{
    static const char *const given[] = {GIVEN_VARIABLES};
    static const char *const ours[] = {VARIABLE_IN_BATCH,   VARIABLE_SITE_DEFAULT, VARIABLE_RELAY_SOCKET,
                                       VARIABLE_HELPER_DIR, MARK_VARIABLE,         "RNGCKPT_RESTART"};
    char record[64];
    for (size_t i = 0; i < sizeof given / sizeof *given; i++) {
        text_format(record, sizeof record, VARIABLE_GIVEN "%s", given[i]);
        const char *value = env_text(given[i]);
        const char *recorded = env_text(record);
        if (value && recorded && strcmp(value, recorded) == 0)
            unsetenv(given[i]);
        unsetenv(record);
    }
    for (size_t i = 0; i < sizeof ours / sizeof *ours; i++)
        unsetenv(ours[i]);
}

/* A job that is submitted from inside another must not take that one's facts for its own. A job that did not ask for
 * rng-ckpt keeps those that its directory does not depend on. */
static void begin_job(const path_t *pattern)
{
    char text[16];
    uint32_t token = (uint32_t)time(NULL) ^ (uint32_t)getpid() << 16;
    unsetenv("SLURM_RESTART_COUNT");
    if (!env_text(VARIABLE_UNASKED) || !pattern_has(pattern->text, "j") || pattern_has(pattern->text, "Aa")) {
        unsetenv("SLURM_ARRAY_JOB_ID");
        unsetenv("SLURM_ARRAY_TASK_ID");
    }
    ssize_t ignored = getrandom(&token, sizeof token, GRND_NONBLOCK);
    (void)ignored;
    text_format(text, sizeof text, "%u", token);
    setenv(VARIABLE_TOKEN, text, 1);
}

/* A job inherits the flag from the job that submits it, but not that job's saves. */
static void separate_from_enclosing_job(path_t *pattern)
{
    rngckpt_error_t ignored;
    if (!is_on(pattern) || pattern_has(pattern->text, "jA"))
        return;
    path_format(pattern, &ignored, "%s/job-%%j", submit.inherited.text);
    warner_say(&user_warner, "the new job gets the directory %s; to go on with this job's work, give it --rng-ckpt=%s",
               pattern->text, submit.inherited.text);
}

void submit_options_done(void)
{
    rngckpt_error_t ignored;
    path_t pattern = submit.chosen.text[0] ? submit.chosen : submit.inherited;
    if (submit.in_job && (submit.new_job || strcmp(pattern.text, submit.inherited.text) != 0))
        forget_enclosing_task();
    if (submit.new_job || !is_on(&pattern))
        unsetenv(VARIABLE_SCRIPT_RELAY);
    if (submit.chosen.text[0] || submit.new_job)
        unsetenv(VARIABLE_UNASKED);
    if (!submit.chosen.text[0] && submit.new_job && env_text("SLURM_JOB_ID"))
        separate_from_enclosing_job(&pattern);
    if (!pattern.text[0]) {
        unsetenv(VARIABLE_PATTERN);
        if (!config_has_default(submit.config) || pattern_make(&pattern, submit.config->dir, &ignored))
            return;
        setenv(VARIABLE_UNASKED, "1", 1);
    }
    setenv(VARIABLE_PATTERN, pattern.text, 1);
    if (submit.new_job && is_on(&pattern))
        begin_job(&pattern);
    if (is_on(&pattern) && !env_text(VARIABLE_UNASKED) && implied_is_sbatch())
        implied_set();
}

static const char *look_up(void *arg, const char *name)
{
    (void)arg;
    return env_text(name);
}

/* A job without a batch script begins with its first step. */
void submit_before_launch(spank_t spank)
{
    uint32_t step = 1;
    spank_get_item(spank, S_JOB_STEPID, &step);
    if (env_text(VARIABLE_PATTERN) && mpi_is_debugged())
        setenv(VARIABLE_DEBUGGED, "1", 1);
    if (step == 0 && !env_text(VARIABLE_IN_BATCH) && !env_text("SLURM_RESTART_COUNT"))
        job_dir_claim(look_up, NULL, &user_warner);
}
