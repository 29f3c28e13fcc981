/* What is due when tasks have ended: a requeue that no relay has made, lines for the user, and cleaning up. */
#include "base/text.h"
#include "check/journal.h"
#include "helper/helper.h"
#include "pattern.h"
#include "run/periodic.h"
#include "store/flag_files.h"
#include "store/search.h"
#include "variables.h"

#include <ctype.h>
#include <dirent.h>
#include <fcntl.h>
#include <signal.h>
#include <slurm/slurm_version.h>
#include <string.h>
#include <unistd.h>

#define FLAG_TOLD "told"

enum {
    SECONDS_FOR_SIGTERM = 3,
    SECONDS_FOR_SCRIPT = 1 /* to get its own SIGTERM, before its srun returns */
};

static bool has_flag(const helper_t *helper, const char *what)
{
    return flag_exists(helper->job_dir.text, &helper->handover.job, what);
}

/* Only the first node to create the step's flag file prints the message. A script that ends with its step shares one
 * message with it. */
static bool is_first_to_report(const helper_t *helper)
{
    rngckpt_error_t err;
    const job_t *job = &helper->handover.job;
    const char *dir = helper->dir.text;
    char what[64];
    text_format(what, sizeof what, FLAG_TOLD ".%s", helper->step);
    if (flag_create(dir, job, what, &err) == RNGCKPT_ERR_BUSY)
        return false;
    return flag_create(dir, job, FLAG_TOLD, &err) != RNGCKPT_ERR_BUSY ||
           !flag_exists(dir, job, FLAG_TOLD "." HELPER_SCRIPT_STEP);
}

/* The saves of a script that writes its own files are only in the journal. */
static bool has_unrecorded_saves(const char *dir)
{
    glob_t folders;
    bool found = false;
    journal_folders(dir, &folders);
    for (size_t i = 0; !found && i < folders.gl_pathc; i++) {
        json_t *events = journal_read(folders.gl_pathv[i]);
        for (size_t k = 0; !found && k < json_array_size(events); k++)
            found = strcmp(json_string_value(json_object_get(json_array_get(events, k), "event")), "save") == 0;
        json_decref(events);
    }
    globfree(&folders);
    return found;
}

static void report_failure(const helper_t *helper, bool has_marks)
{
    rngckpt_error_t err;
    found_t found;
    const char *dir = helper->dir.text;
    run_t run;
    if (!path_is_dir(dir) || !is_first_to_report(helper))
        return;
    const char *event = "a task failed";
    if (!run_look_up(&helper->handover.job, &run, &err) && (run.preempted || run.state == RUN_REQUEUED))
        event = run.preempted ? "the job is preempted" : "the job is being requeued";
    if (search_dir(dir, helper->user, &found, &err) == 0)
        warner_say(helper->user, "%s; the newest complete checkpoint is %s (step %lld)", event, found_path(&found),
                   (long long)found.head.save.step);
    else if (err.code == RNGCKPT_NONE && has_marks)
        warner_say(helper->user, "%s; the ranks' last marks are kept in %s", event, dir);
    else if (err.code == RNGCKPT_NONE && has_unrecorded_saves(dir))
        warner_say(helper->user, "%s; `rng-ckpt status %s` lists the script's own saves", event, dir);
    else
        warner_say(helper->user, "%s; %s", event, err.text);
}

static void requeue(const helper_t *helper, bool saved)
{
    helper_t waiting_here = *helper;
    sigset_t term;
    sigemptyset(&term);
    sigaddset(&term, SIGTERM);
    handover_record(&helper->handover, &(stopped_t){.saved = saved, .worked = true, .step = -1});
    /* Programs without a relay say in their own directory that they are saving. */
    waiting_here.handover.dir = helper->dir.text;
    if (flags_count(helper->dir.text, &helper->handover.job, FLAG_SAVING)) {
        handover_await_savers(&waiting_here.handover, 0);
        waiting_here.handover.patience = 0;
    }
    waiting_here.handover.dir = helper->handover.dir;
    /* Until the signal arrives, keep the script from going on as if the program had finished. */
    if (stop_requeue(&waiting_here) == BESIDE_JOB_ENDS && !helper->script &&
        sigtimedwait(&term, NULL, &(struct timespec){.tv_sec = SECONDS_FOR_SIGTERM}) == SIGTERM)
        sleep(SECONDS_FOR_SCRIPT);
}

static int open_periodic(const helper_t *helper, path_t *path)
{
    rngckpt_error_t ignored;
    if (path_format(path, &ignored, "%s/" PERIODIC_FOLDER, helper->dir.text))
        return -1;
    return open(path->text, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
}

/* What belongs with a run's checkpoint has a name that begins with the checkpoint's. */
static bool is_of_job(const helper_t *helper, const char *name)
{
    char start[NAME_MAX + 1];
    text_format(start, sizeof start, "%s", name);
    for (size_t size = strlen(start); size; size--) {
        if (name[size] && isalnum((unsigned char)name[size]))
            continue;
        start[size] = '\0';
        if (periodic_belongs(helper->dir.text, start, helper->handover.job.id))
            return true;
    }
    return false;
}

/* Any other directory may be the user's working directory, or be shared by jobs. */
static bool has_dir_alone(const helper_t *helper)
{
    const char *pattern = env_text(VARIABLE_PATTERN);
    return pattern && pattern_has(pattern, "j") && strcmp(helper->dir.text, helper->job_dir.text) == 0;
}

static void remove_folder(DIR *listing, const path_t *path)
{
    rewinddir(listing);
    for (const struct dirent *file; (file = readdir(listing));)
        if (periodic_is_temporary(file->d_name))
            unlinkat(dirfd(listing), file->d_name, 0);
    rmdir(path->text);
}

/* The script can end with status 0 while the job is being requeued or cancelled, or after a step has failed. */
static void remove_periodic(const helper_t *helper)
{
    rngckpt_error_t ignored;
    run_t run;
    path_t path;
    int fd = open_periodic(helper, &path);
    DIR *listing = fd < 0 ? NULL : fdopendir(fd);
    if (!listing)
        return;
    if (!flag_exists(helper->dir.text, &helper->handover.job, FLAG_TOLD) &&
        !run_look_up(&helper->handover.job, &run, &ignored) && run.state == RUN_GOING && !run.preempted) {
        bool had_any = false;
        bool left_any = false;
        for (const struct dirent *file; (file = readdir(listing));) {
            bool listed = strcmp(file->d_name, ".") != 0 && strcmp(file->d_name, "..") != 0;
            bool ours = listed && (has_dir_alone(helper) || is_of_job(helper, file->d_name));
            path_t own;
            had_any |=
                ours && !path_format(&own, &ignored, "%s/%s", path.text, file->d_name) && path_remove_all(own.text);
            left_any |= !ours && file->d_name[0] != '.';
        }
        if (had_any && !left_any)
            remove_folder(listing, &path);
    }
    closedir(listing);
}

/* From 24.05 Slurm marks a job at the start of its GraceTime, and `scontrol requeue` leaves the mark. When the script
 * ends in a later run, Slurm takes that for the preemption, and requeues the job. Leaving each requeue to Slurm would
 * hold the job after MaxBatchRequeue of them. So task_init ends that last run before its script starts. */
static bool may_run_again(const helper_t *helper)
{
    run_t run;
    bool marked = false;
    for (job_t job = helper->handover.job; !marked && job.restart--;)
        marked = flag_exists(helper->job_dir.text, &job, FLAG_PREEMPTED);
    return SLURM_VERSION_NUMBER >= SLURM_VERSION_NUM(24, 5, 0) && marked &&
           !run_look_up(&helper->handover.job, &run, &(rngckpt_error_t){0}) && run.state == RUN_GOING && !run.preempted;
}

static void end_script(const helper_t *helper, bool failed, bool used)
{
    rngckpt_error_t err;
    const handover_t *handover = &helper->handover;
    bool stopped = has_flag(helper, FLAG_STOPPED);
    bool again = may_run_again(helper);
    run_t run;
    if (stopped || has_flag(helper, FLAG_UNFINISHED)) {
        if (run_look_up(&handover->job, &run, &err))
            warner_say(helper->user, "job %s stopped unfinished, and whether it is requeued is unknown: %s",
                       handover->job.id, err.text);
        else
            handover_report(handover, run.state, has_flag(helper, FLAG_SAVED));
    } else if (!failed) {
        remove_periodic(helper);
        flags_remove(helper->dir.text, &handover->job);
        flags_remove(helper->job_dir.text, &handover->job);
    } else if (used && !run_look_up(&handover->job, &run, &err) && run.state == RUN_TIMED_OUT) {
        handover_report(handover, run.state, false);
    }
    if (again)
        flag_create(helper->job_dir.text, &handover->job, failed ? FLAG_FAILED : FLAG_COMPLETED, &err);
}

/* A script often has steps that save nothing, so inside one only its own end judges whether the flag was used. */
static void end_step(const helper_t *helper, unsigned duties)
{
    rngckpt_error_t ignored;
    const job_t *job = &helper->handover.job;
    bool used = has_flag(helper, FLAG_USED);
    /* Rank 0 makes the directory when it opens a context. */
    if (duties & DUTY_SAME_DIR && !(duties & DUTY_FAILED) && !path_is_dir(helper->dir.text))
        warner_say(helper->user,
                   "warning: a program used %s, but that is not there now, so a restart will find no saves; in a "
                   "container, mount it at the same path",
                   helper->dir.text);
    if (!used && (duties & DUTY_USED || flag_exists(helper->dir.text, job, FLAG_USED))) {
        used = true;
        if (!helper->script && env_text(VARIABLE_IN_BATCH) && !env_text(VARIABLE_UNASKED))
            flag_create(helper->job_dir.text, job, FLAG_USED, &ignored);
    }
    job_t last_run = *job;
    last_run.restart--;
    if (!used && !flag_exists(helper->job_dir.text, &last_run, FLAG_USED) &&
        (helper->script || !env_text(VARIABLE_IN_BATCH)) && !env_text(VARIABLE_UNASKED) &&
        !has_flag(helper, FLAG_STOPPED))
        warner_say(helper->user,
                   "warning: --rng-ckpt was given, but nothing used it, so no random state was saved; it takes a "
                   "Lightning Trainer, or calls to the rngckpt library");
    if (helper->script)
        end_script(helper, duties & DUTY_FAILED, used);
}

void after_tasks(const helper_t *helper, unsigned duties, bool has_marks)
{
    const job_t *job = &helper->handover.job;
    char saving[64];
    text_format(saving, sizeof saving, FLAG_SAVING "%s.", helper->step);
    if (duties & DUTY_NOT_SAVING)
        flags_take(helper->job_dir.text, job, saving);
    if (duties & DUTY_RESUMED && job->restart)
        flag_create(helper->job_dir.text, job, FLAG_RESUMED, &(rngckpt_error_t){0});
    bool preempted = duties & DUTY_SIGTERM && env_text(VARIABLE_IN_BATCH) &&
                     flag_exists(helper->dir.text, job, FLAG_USED) && stop_is_preempted(helper);
    bool asked = duties & DUTY_FIRST && flag_take(helper->dir.text, job, FLAG_REQUEUE);
    if (asked || preempted || duties & DUTY_REQUEUE)
        requeue(helper, asked || duties & DUTY_SAVED);
    /* An end by the stop is no failure to report. */
    if (duties & DUTY_FAILED && !(has_flag(helper, FLAG_STOPPED) && (helper->script || env_text(VARIABLE_IN_BATCH))))
        report_failure(helper, has_marks);
    if (duties & DUTY_FIRST)
        end_step(helper, duties);
}
