/* doctor --run: submit a job of two nodes that is requeued half-way, and compare its results with those of streams
 * that never stopped. It works in a new directory under the current one, which is kept if the trial fails. */
#include "base/deadline.h"
#include "base/process.h"
#include "base/text.h"
#include "doctor.h"
#include "store/file.h"

#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define SCRIPT "#!/bin/sh\nexec srun \"$@\"\n"

typedef struct {
    path_t dir;
    char job[16];
    const char *fix; /* for the stage that was reached */
} trial_t;

static volatile sig_atomic_t interrupted;

static void on_signal(int number)
{
    interrupted = number;
}

static bool enter(const void *dir)
{
    return chdir(dir) == 0;
}

static int run(const trial_t *trial, const char *const *argv, char *output, size_t size, rngckpt_error_t *err)
{
    process_t process = {.argv = argv, .timeout = DOCTOR_PATIENCE, .prepare = enter, .arg = trial->dir.text};
    return process_run(&process, output, size, err);
}

static int prepare(trial_t *trial, rngckpt_error_t *err)
{
    path_t script;
    trial->fix = "run doctor in a directory that you can write and that the nodes share";
    if (path_absolute(&trial->dir, "rng-ckpt-doctor.XXXXXX", err))
        return err->code;
    if (!mkdtemp(trial->dir.text)) {
        trial->dir.text[0] = '\0';
        return error_errno(err, "cannot make a directory here");
    }
    if (path_format(&script, err, "%s/script", trial->dir.text))
        return err->code;
    return file_replace(script.text, NULL, &(rngckpt_buffer_t){SCRIPT, strlen(SCRIPT)}, 1, err);
}

static int submit(trial_t *trial, const site_t *site, rngckpt_error_t *err)
{
    char self[PATH_MAX] = "";
    char output[2048];
    char *rest = NULL;
    uint32_t id = 0;
    if (readlink("/proc/self/exe", self, sizeof self - 1) < 0)
        return error_errno(err, "cannot find this program's path");
    /* Where PMIx is the plugin's to turn on, the trial leaves that to it. */
    const char *mpi = site->other_mpi[0] ? "--mpi=pmix" : "--quiet";
    const char *argv[] = {"sbatch", "--parsable", "--job-name=rng-ckpt-doctor", "--nodes=2", "--ntasks=2", "--time=5",
                          "--requeue", "--output=output", "--open-mode=append", "--rng-ckpt=state",
                          /* The script passes the rest to srun. */
                          "script", "--kill-on-bad-exit", mpi, self, "doctor-task", NULL};
    trial->fix = site->has_option ? "set SBATCH_PARTITION, SBATCH_ACCOUNT or SBATCH_QOS so that you may use two nodes"
                                  : "mend the faults above first";
    int status = run(trial, argv, output, sizeof output, err);
    if (status < 0)
        return err->code;
    error_format(err, RNGCKPT_ERR_IO, "the job was refused: %.*s", (int)strcspn(output, "\n"), output);
    /* A site's own messages can come before the id, and a cluster's name after it. */
    for (char *word = strtok_r(output, ";\n", &rest); word && !status; word = strtok_r(NULL, ";\n", &rest))
        if (text_to_u32(word, &id))
            text_format(trial->job, sizeof trial->job, "%u", id);
    return trial->job[0] ? 0 : err->code;
}

static int await_end(trial_t *trial, double timeout, rngckpt_error_t *err)
{
    char state[256] = "";
    char ignored[256];
    deadline_t deadline = deadline_in(timeout);
    (void)fprintf(stderr, "rng-ckpt: waiting for job %s; Slurm holds a requeued job for about two minutes\n",
                  trial->job);
    for (int polls = 0; !interrupted && deadline_slice(&deadline); polls++) {
        sleep(polls < 15 ? 1 : 5); /* spare a busy controller */
        int status = run(trial, (const char *[]){"squeue", "-h", "-o", "%T (%r)", "-j", trial->job, NULL}, state,
                         sizeof state, err);
        if (status == 0 ? !state[0] : strstr(state, "Invalid job id") != NULL)
            return 0;
    }
    run(trial, (const char *[]){"scancel", trial->job, NULL}, ignored, sizeof ignored, err);
    trial->fix = "try again when two nodes are free, or with a longer --timeout";
    return error_set(err, RNGCKPT_ERR_TIMEOUT, "job %s was still %.*s, and is cancelled", trial->job,
                     (int)strcspn(state, "\n"), state);
}

static int compare(trial_t *trial, rngckpt_error_t *err)
{
    path_t path;
    bytes_t output = {0};
    char line[64];
    trial->fix = "run doctor in a directory that the nodes share";
    int code = path_format(&path, err, "%s/output", trial->dir.text) ? err->code : file_read(path.text, &output, err);
    const char *text = output.data ? output.data : "";
    for (uint32_t rank = 0; !code && rank < TRIAL_RANKS; rank++) {
        text_format(line, sizeof line, "rank %u ends with %016" PRIx64 "\n", rank, trial_result(rank, 2 * TRIAL_STEPS));
        if (strstr(text, line))
            continue;
        const char *cause = strstr(text, "rng-ckpt: ");
        cause = cause ? cause : text;
        trial->fix = "read the job's output there, and run doctor on its nodes, with srun";
        code = error_set(err, RNGCKPT_ERR_GENERATOR, "rank %u of job %s did not end as a run that never stopped: %.*s",
                         rank, trial->job, (int)strcspn(cause, "\n"), *cause ? cause : "it printed nothing");
    }
    bytes_free(&output);
    return code;
}

void check_run(report_t *report, const site_t *site, double timeout)
{
    rngckpt_error_t err;
    trial_t trial = {0};
    sigaction(SIGINT, &(struct sigaction){.sa_handler = on_signal}, NULL);
    sigaction(SIGTERM, &(struct sigaction){.sa_handler = on_signal}, NULL);
    bool ran = !prepare(&trial, &err) && !submit(&trial, site, &err) && !await_end(&trial, timeout, &err);
    if (ran && compare(&trial, &err)) {
        report_add(report, "run", VERDICT_FAIL, trial.fix, "%s (files kept in %s)", err.text, trial.dir.text);
        return;
    }
    if (ran)
        report_add(report, "run", VERDICT_OK, NULL,
                   "job %s was requeued, and its ranks on two nodes ended as if it had never stopped", trial.job);
    else
        report_add(report, "run", VERDICT_FAIL, trial.fix, "%s", err.text);
    if (trial.dir.text[0])
        path_remove_all(trial.dir.text);
}
