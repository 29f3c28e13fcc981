/* After a task. This runs as root, so it opens no path and parses no text of the user's: it starts the helper with
 * the user's ids, hands it a few variables as they are, and passes on what it prints.
 *
 * slurmstepd reaps no task while a helper runs, and Slurm drains a node whose step does not end. So a step's helpers
 * share one time budget. Once a part of it is spent, what is due waits for the node's last task, and one helper then
 * does all of it at once. */
#include "base/bytes.h"
#include "base/deadline.h"
#include "base/mark_memory.h"
#include "base/process.h"
#include "base/text.h"
#include "helper/arguments.h"
#include "plugin.h"
#include "relay/proc.h"

#include <dlfcn.h>
#include <grp.h>
#include <signal.h>
#include <slurm/slurm.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

/* Under cgroup v1 the helper is outside the job's memory limit. */
#define HELPER_MEMORY ((rlim_t)2 << 30)

#define SECONDS_FOR_SRUN_TO_READ 0.5

/* Shares of the budget. Before the last task, no helper starts after the first or runs past the second. */
#define SHARE_TO_START_EARLY 0.1
#define SHARE_TO_END_EARLY 0.4

enum {
    HELPER_TRIES = 40,
    MILLISECONDS_FOR_SIBLINGS = 100
};

typedef struct {
    uid_t uid;
    gid_t gid;
    gid_t *groups;
    int group_count;
} user_t;

/* proctrack/linuxproc sends the job's signals to every child of slurmstepd, so they are blocked. */
static bool become_user(const void *arg)
{
    const user_t *user = arg;
    process_block_signals(NULL);
    if (chdir("/") != 0 || setrlimit(RLIMIT_AS, &(struct rlimit){HELPER_MEMORY, HELPER_MEMORY}) != 0)
        return false;
    if (getuid() != 0) /* a slurmd that is not root runs only its own user's jobs */
        return getuid() == user->uid;
    return setgroups((size_t)user->group_count, user->groups) == 0 && setresgid(user->gid, user->gid, user->gid) == 0 &&
           setresuid(user->uid, user->uid, user->uid) == 0;
}

static int run_and_print(const process_t *helper, bool *spoke, rngckpt_error_t *err)
{
    char output[8192];
    char *rest = NULL;
    int status = process_run(helper, output, sizeof output, err);
    for (char *line = strtok_r(output, "\n", &rest); line; line = strtok_r(NULL, "\n", &rest)) {
        warner_say(&user_warner, "%s", line);
        *spoke = true;
    }
    return status;
}

static double budget(const config_t *config)
{
    const slurm_conf_t *conf = dlsym(RTLD_DEFAULT, "slurm_conf");
    double most = conf && conf->unkillable_timeout ? conf->unkillable_timeout / 2.0 : config->helper_timeout;
    return config->helper_timeout < most ? config->helper_timeout : most;
}

static void list_due_marks(const step_t *step, bytes_t *list)
{
    char index[16];
    bytes_add_text(list, "");
    for (uint32_t i = 0; i < step->task_count; i++)
        if (step->shared->tasks[i].marks_due && text_format(index, sizeof index, "%u,", i))
            bytes_add_text(list, index);
}

/* Returns false if the helper ran out of time. */
static bool run_helper(spank_t spank, const config_t *config, const step_t *step, const char *marks, double seconds)
{
    user_t user = {0};
    helper_environment_t environment;
    rngckpt_error_t err = {0};
    char name[16];
    char duties[16];
    char limit[16];
    if (spank_get_item(spank, S_JOB_UID, &user.uid) || spank_get_item(spank, S_JOB_GID, &user.gid) ||
        spank_get_item(spank, S_JOB_SUPPLEMENTARY_GIDS, &user.groups, &user.group_count))
        return true;
    step_name(spank, name);
    text_format(duties, sizeof duties, "%u", step->shared->duties);
    text_format(limit, sizeof limit, "%u", (unsigned)seconds);
    const char *argv[] = {config->helper, HELPER_AFTER_TASKS, name, duties, marks, limit, NULL};
    helper_environment_make(&environment, config, step_variable, spank);
    process_t helper = {argv, environment.list, seconds, step->marks, become_user, &user};
    /* The job's SIGKILL cannot be blocked, but the helper's work can be done again. After KillWait, slurmd sends one
     * each second for ten seconds, and then one in ten. */
    int status = 128 + SIGKILL;
    bool spoke = false;
    double start = clock_seconds();
    for (int tries = 0; tries < HELPER_TRIES && status == 128 + SIGKILL && helper.timeout > 0; tries++) {
        status = run_and_print(&helper, &spoke, &err);
        helper.timeout = seconds - (clock_seconds() - start);
    }
    helper_environment_free(&environment);
    step->shared->helper_spent += clock_seconds() - start;
    bool late = status < 0 && err.code == RNGCKPT_ERR_TIMEOUT;
    if (late && step->shared->tasks_left)
        return false;
    if (status < 0)
        slurm_error("rng-ckpt: %s; marks of this node may be lost", err.text);
    else if (status)
        slurm_error("rng-ckpt: %s ended with status %d; marks of this node may be lost", argv[0], status);
    if (spoke || status)
        step->shared->spoke_at = clock_seconds();
    return !late;
}

static void do_what_is_due(spank_t spank, const config_t *config, const step_t *step)
{
    bytes_t marks = {0};
    bool last = step->shared->tasks_left == 0;
    double spent = step->shared->helper_spent;
    double seconds = budget(config) * (last ? 1 : SHARE_TO_END_EARLY) - spent;
    if (!last && spent > budget(config) * SHARE_TO_START_EARLY)
        return;
    list_due_marks(step, &marks);
    if (!marks.failed && (marks.size || step->shared->duties) &&
        run_helper(spank, config, step, marks.size ? marks.data : "", seconds)) {
        step->shared->duties = 0;
        for (uint32_t i = 0; i < step->task_count; i++)
            step->shared->tasks[i].marks_due = false;
    }
    bytes_free(&marks);
}

/* Asks only whether any page of the task's part was written. */
static bool has_marks(const step_t *step, uint32_t index)
{
    off_t start = (off_t)index * MARK_REGION_SIZE;
    off_t data = step->marks < 0 ? -1 : lseek(step->marks, start, SEEK_DATA);
    return data >= start && data < start + MARK_REGION_SIZE;
}

static void note_end(const step_t *step, uint32_t index)
{
    task_t *task = &step->shared->tasks[index];
    if (!task->seen_ended)
        task->marks_due = has_marks(step, index);
    task->seen_ended = true;
}

/* A job's tasks are killed together, but slurmstepd reports them one by one. The first helper takes the marks of all,
 * while there is still time before SIGKILL. */
static void note_ended_siblings(spank_t spank, const step_t *step, bool wait)
{
    if (wait && step->shared->tasks_left)
        poll(NULL, 0, MILLISECONDS_FOR_SIBLINGS);
    for (uint32_t i = 0; i < step->task_count; i++) {
        const task_t *task = &step->shared->tasks[i];
        uint32_t index = 0;
        if (task->seen_ended || spank_get_item(spank, S_JOB_PID_TO_LOCAL_ID, task->pid, &index) || index != i)
            continue;
        proc_status_t status = proc_status(task->pid);
        if (status.known && !status.alive)
            note_end(step, i);
    }
}

static void note_what_is_due(spank_t spank, const step_t *step)
{
    int index = 0;
    int status = 0;
    uint32_t rank = 0;
    if (spank_get_item(spank, S_TASK_ID, &index) || spank_get_item(spank, S_TASK_EXIT_STATUS, &status) ||
        spank_get_item(spank, S_TASK_GLOBAL_ID, &rank) || (uint32_t)index >= step->task_count)
        return;
    task_t *task = &step->shared->tasks[index];
    bool first_failure = status != 0 && !step->shared->task_failed; /* it stands for all of this node */
    bool terminated =
        !step_is_script(spank) && (WIFSIGNALED(status) ? WTERMSIG(status) : WEXITSTATUS(status) - 128) == SIGTERM;
    note_end(step, (uint32_t)index);
    if (task->marks_due && status != 0)
        note_ended_siblings(spank, step, first_failure);
    step->shared->task_failed |= status != 0;
    step->shared->duties |= (first_failure ? DUTY_FAILED : 0) | (rank == 0 ? DUTY_FIRST : 0) |
                            (rank == 0 && task->relay.used ? DUTY_USED : 0) |
                            (task->relay.saving ? DUTY_NOT_SAVING : 0) | (task->relay.requeue ? DUTY_REQUEUE : 0) |
                            (task->relay.saved ? DUTY_SAVED : 0) |
                            (rank == 0 && task->relay.same_dir ? DUTY_SAME_DIR : 0) |
                            (rank == 0 && task->relay.resumed ? DUTY_RESUMED : 0) |
                            (rank == 0 && terminated && !task->relay.judged ? DUTY_SIGTERM : 0);
}

/* If a task died of SIGKILL or SIGTERM, srun drops its unread output on hearing of the last task's end
 * (slurm_step_launch_wait_finish), and it acknowledges no output. So that news is held back a little. */
static void let_srun_read(double spoke_at)
{
    deadline_t deadline = deadline_in(spoke_at + SECONDS_FOR_SRUN_TO_READ - clock_seconds());
    deadline_poll(&deadline, NULL, 0);
}

void task_exit(spank_t spank, const config_t *config, const step_t *step)
{
    step->shared->tasks_left--;
    note_what_is_due(spank, step);
    do_what_is_due(spank, config, step);
    if (step->shared->tasks_left == 0 && step->shared->task_failed && !step_is_script(spank))
        let_srun_read(step->shared->spoke_at);
}
