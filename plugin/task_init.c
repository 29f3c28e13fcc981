/* Preparing a task: it gets variables, one descriptor and, with the flag, a relay. */
#include "base/bytes.h"
#include "base/mark_memory.h"
#include "base/stop_signals.h"
#include "base/text.h"
#include "job_dir.h"
#include "plugin.h"
#include "store/flag_files.h"
#include "variables.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <slurm/slurm.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum {
    FIRST_SPARE_FD = 100 /* shell scripts redirect the low ones */
};

/* The shim tells by this which source files the job has generated. It is the clock that stamps files. */
static void note_beginning(spank_t spank)
{
    struct timespec now;
    char text[32];
    if (step_is_script(spank) && !clock_gettime(CLOCK_REALTIME_COARSE, &now) &&
        text_format(text, sizeof text, "%lld%09ld", (long long)now.tv_sec, now.tv_nsec))
        spank_setenv(spank, "SLURM_RNGCKPT_BEGAN", text, 1);
}

static void add_shim(spank_t spank, const char *shim)
{
    const char *present = step_variable(spank, "PYTHONPATH");
    bytes_t path = {0};
    for (const char *at = present; at; at = strchr(at, ':'), at += at != NULL)
        if (text_starts_with(at, shim) && strcspn(at + strlen(shim), ":") == 0)
            return;
    bytes_add_text(&path, present ? present : "");
    bytes_add_text(&path, present ? ":" : "");
    bytes_add_text(&path, shim);
    if (!path.failed)
        spank_setenv(spank, "PYTHONPATH", path.data, 1);
    bytes_free(&path);
}

static void pass_mark_memory(spank_t spank, const step_t *step)
{
    char value[32] = "none"; /* the variable also tells the library that task_exit will run */
    int index = 0;
    int fd = step->marks < 0 ? -1 : fcntl(step->marks, F_DUPFD, FIRST_SPARE_FD);
    if (fd >= 0 && spank_get_item(spank, S_TASK_ID, &index) == ESPANK_SUCCESS) {
        text_format(value, sizeof value, "%d:%d", fd, index);
        step->shared->tasks[index].pid = getpid();
    }
    spank_setenv(spank, MARK_VARIABLE, value, 1);
}

/* Set a variable, and record that its value is ours. */
static void give(spank_t spank, const char *name, const char *value)
{
    char record[64];
    text_format(record, sizeof record, VARIABLE_GIVEN "%s", name);
    spank_setenv(spank, name, value, 1);
    spank_setenv(spank, record, value, 1);
}

/* Give a variable this value, or none for NULL, unless the user has set it. */
static void offer(spank_t spank, const char *name, const char *value)
{
    char record[64];
    text_format(record, sizeof record, VARIABLE_GIVEN "%s", name);
    const char *present = step_variable(spank, name);
    const char *given = step_variable(spank, record);
    if (present && (!given || strcmp(present, given) != 0))
        return;
    if (value) {
        give(spank, name, value);
    } else if (given) {
        spank_unsetenv(spank, name);
        spank_unsetenv(spank, record);
    }
}

/* The same at each start of a job and in all its steps. Ids that differ give different seeds, as in an array. */
static void offer_hash_seed(spank_t spank)
{
    char text[16];
    uint32_t seed = 0;
    uint32_t id = 0;
    if (!text_to_u32(step_variable(spank, VARIABLE_GIVEN "PYTHONHASHSEED"), &seed)) {
        text_to_u32(step_variable(spank, VARIABLE_TOKEN), &seed);
        text_to_u32(step_variable(spank, "SLURM_JOB_ID"), &id);
        seed += id * UINT32_C(2654435761);
    }
    text_format(text, sizeof text, "%u", seed);
    offer(spank, "PYTHONHASHSEED", text);
}

/* A terminal sends its signals to the right processes by itself. */
static bool wants_relay(spank_t spank, const config_t *config)
{
    const char *choice = step_variable(spank, "RNGCKPT_RELAY");
    uint32_t id = 0;
    spank_get_item(spank, S_JOB_STEPID, &id);
    return config->relay && !step_variable(spank, VARIABLE_UNASKED) && !(choice && strcmp(choice, "0") == 0) &&
           !step_variable(spank, VARIABLE_DEBUGGED) && id != SLURM_INTERACTIVE_STEP && !isatty(STDIN_FILENO);
}

/* proctrack/pgid would lose a process that leaves the task's group. */
static bool tracks_by_group(void)
{
    const slurm_conf_t *conf = dlsym(RTLD_DEFAULT, "slurm_conf");
    return !conf || !conf->proctrack_type || text_ends_with(conf->proctrack_type, "pgid");
}

static bool start_relay(spank_t spank, const config_t *config, const step_t *step)
{
    rngckpt_error_t err;
    helper_environment_t environment;
    char name[16];
    char socket_name[RELAY_NAME_SIZE];
    char pid[16];
    int index = 0;
    const char *warning = step_variable(spank, VARIABLE_WARNING);
    relay_options_t options = {.helper = config->helper,
                               .environment = environment.list,
                               .step = name,
                               .script = step_is_script(spank),
                               .steered = step_variable(spank, VARIABLE_STEERED) != NULL,
                               .watches = warning && strcmp(warning, NO_WARNING) == 0,
                               .patience = HELPER_PATIENCE,
                               .limit = &step->shared->limit,
                               .requeue_claimed = &step->shared->requeue_claimed};
    options.own_group = options.script && !tracks_by_group();
    text_to_u32(warning, &options.warning);
    if (step_variable(spank, "RNGCKPT_TIMEOUT"))
        text_to_seconds(step_variable(spank, "RNGCKPT_TIMEOUT"), &options.patience);
    if (spank_get_item(spank, S_TASK_ID, &index) || spank_get_item(spank, S_TASK_GLOBAL_ID, &options.rank))
        return false;
    options.report = &step->shared->tasks[index].relay;
    step_name(spank, name);
    /* The library reports a bad value. */
    stop_signals_parse(step_variable(spank, "RNGCKPT_SIGNAL"), &options.stop_signals, &err);
    helper_environment_make(&environment, config, step_variable, spank);
    int code = relay_start(&options, socket_name, &err);
    if (code) {
        warner_say(&user_warner, "a stop signal will reach only this task's top process: %s", err.text);
    } else {
        text_format(pid, sizeof pid, "%d", getpid());
        spank_setenv(spank, options.script ? VARIABLE_SCRIPT_RELAY : VARIABLE_RELAY_SOCKET, socket_name, 1);
        spank_setenv(spank, "SLURM_TASK_PID", pid, 1);
    }
    helper_environment_free(&environment);
    return code == 0;
}

/* See may_run_again in helper/after_tasks.c. The run takes the note over, as proof that the job has used the flag. */
static void end_needless_run(spank_t spank, const char *dir, uint32_t restart)
{
    static const char *const ends[] = {FLAG_COMPLETED, FLAG_FAILED};
    rngckpt_error_t ignored;
    path_t note;
    path_t used;
    const char *id = step_variable(spank, "SLURM_JOB_ID");
    job_t job = {.restart = restart};
    text_format(job.id, sizeof job.id, "%s", id ? id : "");
    flag_path(&used, dir, &job, FLAG_USED, &ignored);
    job.restart--;
    for (int status = 0; status < 2; status++) {
        if (flag_path(&note, dir, &job, ends[status], &ignored) || rename(note.text, used.text) != 0)
            continue;
        warner_say(&user_warner, "job %s has %s already; Slurm started it again for an earlier preemption", job.id,
                   ends[status]);
        _exit(status);
    }
}

static void name_script(spank_t spank)
{
    int count = 0;
    char **words = NULL;
    if (!spank_get_item(spank, S_JOB_ARGV, &count, &words) && count > 0 && step_variable(spank, VARIABLE_WARNING))
        spank_setenv(spank, VARIABLE_SCRIPT, words[0], 1);
}

void task_init(spank_t spank, const config_t *config, const step_t *step)
{
    rngckpt_error_t err;
    path_t given;
    path_t used;
    uint32_t count = 0;
    char restart[16];
    bool unasked = step_variable(spank, VARIABLE_UNASKED) != NULL;
    bool own_dir = job_dir_own(step_variable, spank) != NULL;
    spank_unsetenv(spank, VARIABLE_RELAY_SOCKET);
    spank_unsetenv(spank, VARIABLE_SITE_DEFAULT);
    /* S_SLURM_RESTART_COUNT stays 0 in the steps of srun. */
    text_to_u32(step_variable(spank, "SLURM_RESTART_COUNT"), &count);
    if (step_is_script(spank) && count == 0)
        job_dir_claim(step_variable, spank, &user_warner);
    if (job_dir_given(&given, step_variable, spank, &err) || job_dir_used(&used, step_variable, spank, &err)) {
        warner_say(&user_warner, "is off for this task, so a restart will not be exact: %s", err.text);
        return;
    }
    /* A job that did not ask for a directory runs as it would without the plugin if it cannot have one. */
    if (unasked && !own_dir && directory_check_access(&given, &err))
        return;
    note_beginning(spank);
    if (!own_dir)
        give(spank, "RNGCKPT_DIR", given.text);
    text_format(restart, sizeof restart, "%u", count);
    spank_setenv(spank, "RNGCKPT_RESTART", restart, 1);
    spank_setenv(spank, VARIABLE_HELPER_DIR, used.text, 1);
    if (step_is_script(spank)) {
        if (count)
            end_needless_run(spank, given.text, count);
        spank_setenv(spank, VARIABLE_IN_BATCH, given.text, 1);
        name_script(spank);
    }
    if (unasked && !own_dir)
        spank_setenv(spank, VARIABLE_SITE_DEFAULT, "1", 1);
    offer(spank, "RNGCKPT_ON_MISMATCH", unasked && !own_dir ? "warn" : NULL);
    offer(spank, "RNGCKPT_TIMEOUT", config->timeout);
    if (!unasked)
        offer_hash_seed(spank);
    if (config->python)
        add_shim(spank, config->shim);
    pass_mark_memory(spank, step);
    /* A task without a relay must not take the script's for its own. */
    if (!wants_relay(spank, config) || !start_relay(spank, config, step))
        spank_unsetenv(spank, VARIABLE_SCRIPT_RELAY);
}
