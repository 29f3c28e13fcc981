#include "relay/limit.h"

#include "base/deadline.h"
#include "base/process.h"

#include <signal.h>
#include <sys/socket.h>
#include <unistd.h>

enum {
    SECONDS_BETWEEN_QUESTIONS = 120,
    SECONDS_TO_ABANDON = 30, /* a question whose relay may have been killed */
    SECONDS_TO_CONFIRM = 5,
    SECONDS_NEAR = 600,
    /* The margin is a share of the run, within bounds, and some steps and saves. It covers the step that has begun, the
     * ranks' agreeing, and the steps that are fingerprinted after the save. That save may be slower than earlier ones.
     */
    RUN_PER_SPARE = 6,
    SECONDS_SPARE_LEAST = 20,
    SECONDS_SPARE_MOST = 120,
    STEPS_IN_MARGIN = 4,
    SAVES_IN_MARGIN = 3
};

static double smaller(double one, double other)
{
    return one < other ? one : other;
}

static double larger(double one, double other)
{
    return one > other ? one : other;
}

static void ask(limit_t *limit)
{
    int ends[2];
    const char *argv[] = {limit->helper, HELPER_JOB_TIMES, NULL};
    process_t helper = {.argv = argv, .envp = limit->environment, .prepare = process_block_signals};
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) != 0)
        return;
    pid_t pid = process_start(&helper, ends[1]);
    close(ends[1]);
    limit->answer = ends[0];
    if (pid > 0)
        limit->pid = pid;
    else
        close(ends[0]);
}

bool limit_knows(limit_t *limit, double since)
{
    limit_shared_t *shared = limit->shared;
    int64_t now = (int64_t)(clock_seconds() * 1000) + 1;
    int64_t asked = shared->asked;
    int64_t answered = shared->answered;
    if (answered && (double)answered >= since * 1000)
        return true;
    if (!limit->pid && (asked <= answered || (now - asked) / 1000 > SECONDS_TO_ABANDON) &&
        atomic_compare_exchange_strong(&shared->asked, &asked, now)) {
        limit->asked = now;
        ask(limit);
    }
    return false;
}

/* If Slurm did not answer, the last times stand. */
void limit_take_answer(limit_t *limit)
{
    job_times_t times;
    if (recv(limit->answer, &times, sizeof times, MSG_DONTWAIT | MSG_TRUNC) == sizeof times)
        limit->shared->times = times;
    limit->shared->answered = limit->asked;
    close(limit->answer);
    limit->pid = 0;
}

void limit_close(limit_t *limit)
{
    if (!limit->pid)
        return;
    kill(limit->pid, SIGKILL);
    limit->shared->asked = limit->shared->answered;
}

bool limit_is_within(limit_t *limit, double seconds)
{
    const job_times_t *times = &limit->shared->times;
    double period = times->end ? SECONDS_BETWEEN_QUESTIONS : SECONDS_TO_ABANDON;
    limit_knows(limit, larger(clock_seconds() - period, limit->moved));
    return times->end && difftime(times->end, time(NULL)) <= seconds;
}

static double run_length(const limit_t *limit)
{
    return difftime(limit->shared->times.end, limit->shared->times.start);
}

bool limit_is_due(limit_t *limit, double step, double save)
{
    const job_times_t *times = &limit->shared->times;
    double spare = larger(smaller(run_length(limit) / RUN_PER_SPARE, SECONDS_SPARE_MOST), SECONDS_SPARE_LEAST);
    double margin = smaller(spare + STEPS_IN_MARGIN * step + SAVES_IN_MARGIN * save, run_length(limit) / 2);
    if (!(limit_is_within(limit, margin) || times->preempted) || !times->requeueable) {
        limit->due_since = 0;
        return false;
    }
    if (limit->due_since == 0)
        limit->due_since = clock_seconds();
    return limit_knows(limit, limit->due_since) || clock_seconds() - limit->due_since > SECONDS_TO_CONFIRM;
}

bool limit_is_near(limit_t *limit)
{
    return limit_is_within(limit, smaller(SECONDS_NEAR, run_length(limit) / 2)) && limit->shared->times.requeueable;
}
