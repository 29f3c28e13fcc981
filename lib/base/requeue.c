#include "base/requeue.h"

#include "base/process.h"
#include "base/text.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    OUTPUT_SIZE = 4 << 20, /* a line for each task of an array */
    SECONDS_FOR_SLURM = 20
};

enum {
    FIELD_ID,
    FIELD_NAME,
    FIELD_STATE,
    FIELD_RESTARTS,
    FIELD_BATCH,
    FIELD_REQUEUE,
    FIELD_START,
    FIELD_END,
    FIELD_PREEMPTED,
    FIELD_REASON,
    FIELDS
};
#define FORMAT                                                                                                         \
    "--Format=JobID:|,JobArrayID:|,State:|,RestartCnt:|,BatchFlag:|,Requeue:|,StartTime:|,EndTime:|,PreemptTime:|,"    \
    "Reason:|"

/* A user's defaults for Slurm's commands, such as SQUEUE_PARTITION, can hide the job from them. */
static bool is_users_default(const char *variable)
{
    static const char *const starts[] = {"SQUEUE_", "SCANCEL_", "SCONTROL_", "SLURM_CLUSTERS=", "SLURM_TIME_FORMAT="};
    for (size_t i = 0; i < sizeof starts / sizeof *starts; i++)
        if (text_starts_with(variable, starts[i]))
            return true;
    return false;
}

static int ask(const char *const *argv, char *output, size_t size, rngckpt_error_t *err)
{
    size_t count = 0;
    while (environ && environ[count])
        count++;
    const char **envp = calloc(count + 2, sizeof *envp);
    if (!envp)
        return error_memory(err);
    size_t used = 0;
    envp[used++] = "SLURM_TIME_FORMAT=%s";
    for (size_t i = 0; i < count; i++)
        if (!is_users_default(environ[i]))
            envp[used++] = environ[i];
    process_t command = {.argv = argv, .envp = envp, .timeout = SECONDS_FOR_SLURM, .prepare = process_block_signals};
    int code = process_check(&command, output, size, err);
    free(envp);
    return code;
}

/* While a job's processes are ended its state reads COMPLETING, whatever the cause. */
static run_state_t state_of(char *const *field, const job_t *job)
{
    const char *state = field[FIELD_STATE];
    uint32_t restarts = 0;
    if (!strcmp(state, "RUNNING") || !strcmp(state, "SUSPENDED") || !strcmp(state, "SIGNALING") ||
        !strcmp(state, "STOPPED") || !strcmp(state, "RESIZING"))
        return RUN_GOING;
    if (text_to_u32(field[FIELD_RESTARTS], &restarts) && restarts > job->restart && strcmp(state, "CANCELLED") != 0)
        return RUN_REQUEUED;
    return !strcmp(state, "TIMEOUT") || !strcmp(field[FIELD_REASON], "TimeLimit") ? RUN_TIMED_OUT : RUN_ENDED;
}

/* The last task of an array has the array's own id, so the job is named as squeue names it: "<array>_<task>". */
static bool read_line(char *line, const job_t *job, run_t *run)
{
    char *field[FIELDS];
    for (size_t i = 0; i < FIELDS; i++)
        if (!(field[i] = strsep(&line, "|")))
            return false;
    if (strcmp(field[FIELD_ID], job->id) != 0)
        return false;
    *run = (run_t){.state = state_of(field, job),
                   .batch = strcmp(field[FIELD_BATCH], "0") != 0,
                   .heterogeneous = strchr(field[FIELD_NAME], '+') != NULL,
                   .requeueable = strcmp(field[FIELD_REQUEUE], "0") != 0,
                   .preempted = strtol(field[FIELD_PREEMPTED], NULL, 10) > 0,
                   .start = strtol(field[FIELD_START], NULL, 10),
                   .end = strtol(field[FIELD_END], NULL, 10)};
    /* A heterogeneous job is requeued as one. */
    text_format(run->name, sizeof run->name, "%.*s", (int)strcspn(field[FIELD_NAME], "+"), field[FIELD_NAME]);
    return true;
}

int run_look_up(const job_t *job, run_t *run, rngckpt_error_t *err)
{
    const char *argv[] = {"squeue", "--noheader", "--all", "--states=all", (FORMAT), "--jobs", job->id, NULL};
    char *output = malloc(OUTPUT_SIZE);
    int code = output ? ask(argv, output, OUTPUT_SIZE, err) : error_memory(err);
    bool found = false;
    for (char *rest = output; !code && rest && !found;)
        found = read_line(strsep(&rest, "\n"), job, run);
    free(output);
    return code || found ? code : error_set(err, RNGCKPT_ERR_IO, "squeue does not list job %s", job->id);
}

bool run_must_end_steps_first(const run_t *run)
{
    char output[512];
    return run->heterogeneous &&
           !ask((const char *[]){"squeue", "--version", NULL}, output, sizeof output, &(rngckpt_error_t){0}) &&
           strstr(output, " 26.05.");
}

/* Those of srun have a number after the dot, unlike "batch" and "extern". */
bool run_has_steps(const run_t *run)
{
    char output[4096];
    const char *argv[] = {"squeue", "--noheader", "--all", "--steps", "--format=%i", "--jobs", run->name, NULL};
    if (ask(argv, output, sizeof output, &(rngckpt_error_t){0}))
        return false;
    for (const char *dot = output; (dot = strchr(dot, '.')); dot++)
        if (dot[1] >= '0' && dot[1] <= '9')
            return true;
    return false;
}

int run_end_script(const run_t *run, rngckpt_error_t *err)
{
    char output[512];
    return ask((const char *[]){"scancel", "--batch", "--signal=TERM", run->name, NULL}, output, sizeof output, err);
}

int run_requeue(const run_t *run, rngckpt_error_t *err)
{
    char output[512];
    /* Without Incomplete, scontrol would bring back a job that its owner has just cancelled. */
    return ask((const char *[]){"scontrol", "requeue", "Incomplete", run->name, NULL}, output, sizeof output, err);
}

int run_cancel(const run_t *run, rngckpt_error_t *err)
{
    char output[512];
    return ask((const char *[]){"scancel", "--state=RUNNING", run->name, NULL}, output, sizeof output, err);
}
