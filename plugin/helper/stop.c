/* The helper's part in a stop. */
#include "base/deadline.h"
#include "base/text.h"
#include "helper/helper.h"
#include "store/flag_files.h"
#include "variables.h"

#include <string.h>
#include <unistd.h>

enum {
    MILLISECONDS_FOR_SCRIPT = 250, /* to get the signal that a step has had */
    MILLISECONDS_FOR_STEPS = 1500, /* to get the signal that the script has passed on */
    MILLISECONDS_TO_END_SCRIPT = 1000,
    MILLISECONDS_PER_LOOK = 500,
    SECONDS_FOR_STOP_TO_BEGIN = 60
};

static bool has_flag(const helper_t *helper, const char *what)
{
    return flags_count(helper->handover.dir, &helper->handover.job, what) != 0;
}

/* srun drops its unread output when the job is requeued, so a batch script's own task_exit tells the user. */
static void report(const helper_t *helper, run_state_t state)
{
    const handover_t *handover = &helper->handover;
    if (!helper->script && !env_text(VARIABLE_IN_BATCH))
        handover_report(handover, state, flag_exists(handover->dir, &handover->job, FLAG_SAVED));
}

/* One task acts for its step. It keeps the step, and with it the script, from going on until the job ends. But a script
 * that handles the signal is left to finish, and to see to its own successor. */
int stop_requeue(const helper_t *helper)
{
    rngckpt_error_t err;
    const handover_t *handover = &helper->handover;
    poll(NULL, 0, helper->script ? 0 : MILLISECONDS_FOR_SCRIPT);
    if (has_flag(helper, FLAG_IN_CHARGE) && (!helper->script || has_flag(helper, FLAG_SUCCESSOR)))
        return BESIDE_DONE;
    run_state_t state = handover_requeue(handover);
    if (flag_exists(handover->dir, &handover->job, FLAG_STOPPED))
        report(helper, state);
    else /* the directory cannot be written */
        handover_report(handover, state, false);
    if (state != RUN_GOING)
        return BESIDE_JOB_ENDS;
    flag_create(handover->dir, &handover->job, FLAG_UNFINISHED, &err);
    return BESIDE_UNFINISHED;
}

/* Where no step may run at the requeue, the script is ended first, and its relay requeues the job. */
static int requeue_for_step(const helper_t *helper)
{
    rngckpt_error_t ignored;
    run_t run;
    if (!env_text(VARIABLE_HETEROGENEOUS) || !env_text(VARIABLE_SCRIPT_RELAY) || has_flag(helper, FLAG_IN_CHARGE) ||
        !has_flag(helper, FLAG_STOPPED) || run_look_up(&helper->handover.job, &run, &ignored) ||
        run.state != RUN_GOING || !run_must_end_steps_first(&run) || run_end_script(&run, &ignored))
        return stop_requeue(helper);
    poll(NULL, 0, MILLISECONDS_TO_END_SCRIPT);
    return BESIDE_DONE;
}

static bool acts_for_step(const helper_t *helper)
{
    rngckpt_error_t err;
    char what[64];
    text_format(what, sizeof what, "acting.%s", helper->step);
    return flag_create(helper->handover.dir, &helper->handover.job, what, &err) != RNGCKPT_ERR_BUSY;
}

/* When the script has ended, its steps may still be saving, or one of them may have stopped without a requeue. */
static int end_script(const helper_t *helper, const task_end_t *end)
{
    const handover_t *handover = &helper->handover;
    if (end->warned && flag_exists(helper->dir.text, &handover->job, FLAG_USED)) {
        poll(NULL, 0, has_flag(helper, FLAG_IN_CHARGE) && !has_flag(helper, FLAG_STOPPED) ? MILLISECONDS_FOR_STEPS : 0);
        handover_await_savers(handover, 0);
    }
    if (has_flag(helper, FLAG_STOPPED))
        return stop_requeue(helper);
    return has_flag(helper, FLAG_UNFINISHED) ? BESIDE_UNFINISHED : BESIDE_DONE;
}

/* The flag file makes the script's end a failure. Where it cannot be made, only cancelling keeps the job from ending
 * COMPLETED. */
static int end_unsaved(const helper_t *helper)
{
    rngckpt_error_t err;
    run_t run;
    const handover_t *handover = &helper->handover;
    int code = flag_create(handover->dir, &handover->job, FLAG_UNFINISHED, &err);
    warner_say(helper->user, "a program stopped on the stop signal without saving, so its task counts as failed");
    if (!code || code == RNGCKPT_ERR_BUSY || helper->script || !env_text(VARIABLE_IN_BATCH) ||
        run_look_up(&handover->job, &run, &err) || run.state != RUN_GOING)
        return BESIDE_UNFINISHED;
    handover_report(handover, RUN_ENDED, false);
    handover_await_savers(handover, run.end);
    return run_cancel(&run, &err) ? BESIDE_UNFINISHED : BESIDE_JOB_ENDS;
}

int stop_beside_task(const helper_t *helper, const char *rank)
{
    rngckpt_error_t err;
    const handover_t *handover = &helper->handover;
    task_end_t end = {0};
    char saving[64];
    text_format(saving, sizeof saving, FLAG_SAVING "%s.%s", helper->step, rank);
    /* A job that has never used its directory gets none. */
    if (path_is_dir(handover->dir) || path_is_dir(helper->dir.text))
        flag_create(handover->dir, &handover->job, saving, &err);
    bool told = read(STDIN_FILENO, &end, sizeof end) == sizeof end;
    bool stopped = told && (end.kind == END_SAVED || end.kind == END_KILLED ||
                            (end.kind == END_SIGTERM && stop_is_preempted(helper)));
    if (stopped)
        handover_record(handover, &end.program);
    flag_take(handover->dir, &handover->job, saving);
    if (told && end.kind == END_UNSAVED)
        return end_unsaved(helper);
    if (told && helper->script)
        return stopped ? stop_requeue(helper) : end_script(helper, &end);
    return stopped && acts_for_step(helper) ? requeue_for_step(helper) : BESIDE_DONE;
}

int stop_beside_script(const helper_t *helper)
{
    rngckpt_error_t ignored;
    const handover_t *handover = &helper->handover;
    deadline_t deadline = deadline_in(SECONDS_FOR_STOP_TO_BEGIN);
    while (deadline_slice(&deadline) || has_flag(helper, FLAG_SAVING)) {
        if (path_is_dir(handover->dir) || path_is_dir(helper->dir.text))
            flag_create(handover->dir, &handover->job, FLAG_IN_CHARGE, &ignored);
        if (poll(&(struct pollfd){.fd = STDIN_FILENO, .events = POLLIN}, 1, MILLISECONDS_PER_LOOK) > 0)
            return BESIDE_DONE;
        if (has_flag(helper, FLAG_STOPPED))
            return BESIDE_STOPPED;
    }
    flag_take(handover->dir, &handover->job, FLAG_IN_CHARGE);
    return BESIDE_DONE;
}

bool stop_is_preempted(const helper_t *helper)
{
    run_t run;
    return !run_look_up(&helper->handover.job, &run, &(rngckpt_error_t){0}) && run.state == RUN_GOING && run.preempted;
}

int stop_write_times(const helper_t *helper)
{
    run_t run;
    job_times_t times;
    if (run_look_up(&helper->handover.job, &run, &(rngckpt_error_t){0}) || run.state != RUN_GOING)
        return BESIDE_DONE;
    memset(&times, 0, sizeof times);
    times.start = run.start;
    times.end = run.end;
    times.requeueable = run.batch && run.requeueable && !has_flag(helper, FLAG_SUCCESSOR);
    times.preempted = run.preempted;
    return write(STDOUT_FILENO, &times, sizeof times) < 0 ? BESIDE_UNFINISHED : BESIDE_DONE;
}
