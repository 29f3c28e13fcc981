/* What task_exit needs done with the user's files. It runs as the user, and each line that it prints reaches the
 * job's output. */
#include "base/mark_memory.h"
#include "base/requeue.h"
#include "base/text.h"
#include "helper/arguments.h"
#include "pattern.h"
#include "store/flag_files.h"
#include "store/mark_slots.h"
#include "store/search.h"
#include "variables.h"

#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define FLAG_TOLD "told"

enum {
    SECONDS_FOR_REQUEUE = 3
};

static void print_line(void *arg, const char *text)
{
    (void)arg;
    char line[sizeof((rngckpt_error_t){0}.text)];
    text_format(line, sizeof line, "%s", text);
    text_make_printable(line);
    (void)puts(line);
    (void)fflush(stdout);
}

static const warner_t user = {print_line, NULL};

static const char *lookup(void *arg, const char *name)
{
    (void)arg;
    return env_text(name);
}

/* Of the nodes where a step's tasks failed, the one that leaves the step's note speaks. A script that ends with its
 * step shares one message with it. */
static bool wins_the_word(const char *dir, const job_t *job, const char *step)
{
    rngckpt_error_t err;
    char note[64];
    text_format(note, sizeof note, FLAG_TOLD ".%s", step);
    if (flag_create(dir, job, note, &err) == RNGCKPT_ERR_BUSY)
        return false;
    return flag_create(dir, job, FLAG_TOLD, &err) != RNGCKPT_ERR_BUSY ||
           !flag_exists(dir, job, FLAG_TOLD "." HELPER_SCRIPT_STEP);
}

static void report_failure(const char *dir, const job_t *job, const char *step, bool has_marks)
{
    rngckpt_error_t err;
    found_t found;
    if (!path_is_dir(dir) || !wins_the_word(dir, job, step))
        return;
    if (search_dir(dir, &user, &found, &err) == 0)
        warner_say(&user, "a task failed; the newest whole checkpoint is %s (step %lld)", found_path(&found),
                   (long long)found.head.save.step);
    else if (err.code == RNGCKPT_NONE && has_marks)
        warner_say(&user, "a task failed; the ranks' last marks are kept in %s", dir);
    else
        warner_say(&user, "a task failed; %s", err.text);
}

static void requeue(const char *dir, const job_t *job)
{
    rngckpt_error_t err;
    sigset_t term;
    sigemptyset(&term);
    sigaddset(&term, SIGTERM);
    flag_create(dir, job, FLAG_TOLD, &err); /* the script's end by the requeue is no failure to report */
    int code = requeue_job(job->id, &err);
    if (code == 0) {
        warner_say(&user, "job %s saved on notice and is requeued", job->id);
        /* Until the signal arrives, keep the script from going on as if the program had finished. */
        sigtimedwait(&term, NULL, &(struct timespec){.tv_sec = SECONDS_FOR_REQUEUE});
    } else if (code != RNGCKPT_NONE) {
        warner_say(&user, "%s", err.text);
    }
}

/* A script often has steps that save nothing, so inside one only its own end judges whether the flag was used. */
static void finish_step(const char *dir, const job_t *job, bool script, bool failed)
{
    if (flag_take(dir, job, FLAG_REQUEUE))
        requeue(dir, job);
    if ((script || !env_text(VARIABLE_IN_BATCH)) && !env_text(VARIABLE_UNASKED) && !flag_exists(dir, job, FLAG_USED))
        warner_say(&user,
                   "warning: --rng-ckpt was given, but nothing used it, so no random state was saved; it takes a "
                   "Lightning Trainer, or calls to the rngckpt library");
    if (script && !failed)
        flags_remove(dir, job);
}

int main(int argc, char **argv)
{
    rngckpt_error_t err;
    path_t dir;
    job_t job = job_read();
    uint32_t index = 0;
    error_clear(&err);
    if (argc != HELPER_ARGUMENTS) {
        (void)fputs("this program is run by the Slurm plugin rng_ckpt.so of the same release\n", stderr);
        return 2;
    }
    bool has_marks = text_to_u32(argv[HELPER_MARKS], &index);
    if (has_marks && mark_slots_store(STDIN_FILENO, index * MARK_REGION_SIZE, &err))
        warner_say(&user, "a task's last mark is lost: %s", err.text);
    if (pattern_job_dir(&dir, lookup, NULL, &err)) /* task_init has said so */
        return 0;
    if (argv[HELPER_FAILED][0])
        report_failure(dir.text, &job, argv[HELPER_STEP], has_marks);
    if (argv[HELPER_FIRST][0])
        finish_step(dir.text, &job, strcmp(argv[HELPER_STEP], HELPER_SCRIPT_STEP) == 0, argv[HELPER_FAILED][0]);
    return 0;
}
