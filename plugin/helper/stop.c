/* The helper's part in a stop. */
#include "base/text.h"
#include "helper/helper.h"
#include "store/flag_files.h"
#include "variables.h"

#include <unistd.h>

/* srun drops its unread output when the job is requeued, so a batch script's own task_exit tells the user. */
static void report(const helper_t *helper, run_state_t state)
{
    const handover_t *handover = &helper->handover;
    if (!helper->script && !env_text(VARIABLE_IN_BATCH))
        handover_report(handover, state, flag_exists(handover->dir, &handover->job, FLAG_SAVED));
}

/* One task acts for its step. It keeps the step, and with it the script, from going on until the job ends. */
int stop_requeue(const helper_t *helper)
{
    rngckpt_error_t err;
    const handover_t *handover = &helper->handover;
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
    if (end->terminated && flag_exists(helper->dir.text, &handover->job, FLAG_USED))
        handover_await_savers(handover, 0);
    if (flag_exists(handover->dir, &handover->job, FLAG_STOPPED))
        return stop_requeue(helper);
    return flag_exists(handover->dir, &handover->job, FLAG_UNFINISHED) ? BESIDE_UNFINISHED : BESIDE_DONE;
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
    if (path_is_dir(handover->dir) || !helper->script)
        flag_create(handover->dir, &handover->job, saving, &err);
    bool told = read(STDIN_FILENO, &end, sizeof end) == sizeof end;
    bool stopped = told && (end.kind == END_SAVED || end.kind == END_KILLED);
    if (stopped)
        handover_record(handover, end.kind == END_SAVED, end.worked, end.step);
    flag_take(handover->dir, &handover->job, saving);
    if (told && end.kind == END_UNSAVED)
        return end_unsaved(helper);
    if (told && helper->script)
        return stopped ? stop_requeue(helper) : end_script(helper, &end);
    return stopped && acts_for_step(helper) ? stop_requeue(helper) : BESIDE_DONE;
}
