#include "stop/handover.h"

#include "base/deadline.h"
#include "base/text.h"
#include "store/flag_files.h"

#include <inttypes.h>

/* Slurm's signal reaches the nodes at slightly different times, and srun drops unread output when the job ends. */
#define SECONDS_TO_SETTLE 0.5
#define SECONDS_BETWEEN_LOOKS 0.25
#define SECONDS_FOR_STEPS 5.0

static void pause_for(double seconds)
{
    deadline_t deadline = deadline_in(seconds);
    deadline_poll(&deadline, NULL, 0);
}

void handover_record(const handover_t *handover, const stopped_t *stopped)
{
    rngckpt_error_t ignored;
    char at_step[32];
    const char *dir = handover->dir;
    job_t last_run = handover->job;
    if (!dir)
        return;
    last_run.restart--;
    text_format(at_step, sizeof at_step, "step.%" PRId64, stopped->step);
    bool began_again = stopped->afresh && stopped->step >= 0 && flag_exists(dir, &last_run, FLAG_SAVED) &&
                       !flag_exists(dir, &handover->job, FLAG_RESUMED);
    if (stopped->saved)
        flag_create(dir, &handover->job, FLAG_SAVED, &ignored);
    if (stopped->saved && stopped->step >= 0)
        flag_create(dir, &handover->job, at_step, &ignored);
    if (stopped->saved && stopped->worked && !began_again && !flag_exists(dir, &last_run, at_step))
        flag_create(dir, &handover->job, FLAG_PROGRESS, &ignored);
    flag_create(dir, &handover->job, FLAG_STOPPED, &ignored);
}

void handover_await_savers(const handover_t *handover, time_t end)
{
    deadline_t deadline = deadline_in(handover->patience);
    if (!handover->dir)
        return;
    pause_for(SECONDS_TO_SETTLE);
    while (flags_count(handover->dir, &handover->job, FLAG_SAVING)) {
        if (!deadline_slice(&deadline) || (end && time(NULL) >= end - HANDOVER_SECONDS)) {
            warner_say(handover->warner,
                       "another program of job %s is still saving, and there is no time to wait for it",
                       handover->job.id);
            return;
        }
        pause_for(SECONDS_BETWEEN_LOOKS);
    }
}

/* A preemption is not the job's fault, so it ends a row of stops without progress. */
static int check_due(const handover_t *handover, rngckpt_error_t *err)
{
    const char *dir = handover->dir;
    job_t run = handover->job;
    uint32_t idle = 0;
    if (dir && flag_exists(dir, &run, FLAG_SUCCESSOR))
        return error_set(err, RNGCKPT_ERR_USAGE, "its script has submitted itself again, and the jobs would double");
    for (; dir && flag_exists(dir, &run, FLAG_STOPPED) && !flag_exists(dir, &run, FLAG_PROGRESS) &&
           !flag_exists(dir, &run, FLAG_PREEMPTED);
         run.restart--)
        if (++idle > handover->idle_limit)
            return error_set(err, RNGCKPT_ERR_LIMIT,
                             "it has stopped %u times in a row without progress; give it more time, and see that it "
                             "resumes from its saves",
                             idle);
    return 0;
}

static int await_end_of_steps(const run_t *run, rngckpt_error_t *err)
{
    deadline_t deadline = deadline_in(SECONDS_FOR_STEPS);
    if (!run_must_end_steps_first(run))
        return 0;
    for (; run_has_steps(run); pause_for(SECONDS_TO_SETTLE))
        if (!deadline_slice(&deadline))
            return error_set(err, RNGCKPT_ERR_USAGE,
                             "Slurm 26.05 cancels a heterogeneous job that is requeued while a step runs");
    pause_for(SECONDS_TO_SETTLE); /* for srun to end */
    return 0;
}

run_state_t handover_requeue(const handover_t *handover)
{
    rngckpt_error_t err;
    rngckpt_error_t ignored;
    run_t run = {0};
    int code = run_look_up(&handover->job, &run, &err);
    if (!code && run.state != RUN_GOING)
        return run.state;
    /* A busy controller or a site's wrapper may keep squeue from answering. Only an array's task needs its answer. */
    if (code && !env_text("SLURM_ARRAY_TASK_ID")) {
        run_t assumed = {0};
        text_format(assumed.name, sizeof assumed.name, "%s", handover->job.id);
        handover_await_savers(handover, 0);
        if (!check_due(handover, &ignored) && !run_requeue(&assumed, &ignored))
            return RUN_REQUEUED;
    }
    if (!code && !run.batch)
        code = error_set(&err, RNGCKPT_ERR_USAGE, "only a job from sbatch can be");
    if (!code) {
        if (run.preempted && handover->dir)
            flag_create(handover->dir, &handover->job, FLAG_PREEMPTED, &ignored);
        handover_await_savers(handover, run.end);
        code = check_due(handover, &err) || await_end_of_steps(&run, &err) ? err.code : run_requeue(&run, &err);
        /* Someone else may have ended or requeued it in the meantime. */
        if (run_look_up(&handover->job, &run, &ignored) && !code)
            return RUN_REQUEUED;
        if (run.state != RUN_GOING || !code)
            return run.state == RUN_GOING ? RUN_REQUEUED : run.state;
    }
    warner_say(handover->warner, "job %s cannot be requeued: %s", handover->job.id, err.text);
    if (!run.batch)
        return RUN_GOING;
    pause_for(SECONDS_TO_SETTLE);
    return run_cancel(&run, &ignored) ? RUN_GOING : RUN_ENDED;
}

void handover_report(const handover_t *handover, run_state_t state, bool saved)
{
    const char *id = handover->job.id;
    const char *fate = state == RUN_TIMED_OUT ? "reached its time limit" : "stopped unfinished";
    bool preempted = handover->dir && flag_exists(handover->dir, &handover->job, FLAG_PREEMPTED);
    if (state == RUN_REQUEUED && preempted)
        warner_say(handover->warner, "job %s was preempted%s and is requeued", id, saved ? ", has saved," : "");
    else if (state == RUN_REQUEUED && saved)
        warner_say(handover->warner, "job %s saved on notice and is requeued", id);
    else if (state == RUN_REQUEUED)
        warner_say(handover->warner, "job %s had the stop signal before it could save, and is requeued", id);
    else if (handover->dir && flag_exists(handover->dir, &handover->job, FLAG_SUCCESSOR))
        warner_say(handover->warner, "job %s %s and is not requeued, since its script has submitted itself again", id,
                   fate);
    else if (handover->dir)
        warner_say(handover->warner, "job %s %s and is not requeued; to go on from its %s, submit it again with %s=%s",
                   id, fate, saved ? "save" : "last checkpoint", handover->dir_option, handover->dir);
    else
        warner_say(handover->warner, "job %s %s and is not requeued; to go on, submit it again", id, fate);
}
