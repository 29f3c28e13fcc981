/* After a task. This runs as root, so it opens no path and parses no text of the user's: it starts the helper with
 * the user's ids, hands it a few variables as they are, and passes on what it prints. */
#include "base/bytes.h"
#include "base/deadline.h"
#include "base/mark_memory.h"
#include "base/process.h"
#include "base/text.h"
#include "helper/arguments.h"
#include "pattern.h"
#include "plugin.h"
#include "variables.h"

#include <grp.h>
#include <signal.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

/* The helper is outside the job's memory limit. */
#define HELPER_MEMORY ((rlim_t)2 << 30)

#define SECONDS_FOR_SRUN_TO_READ 0.5

enum {
    VARIABLES_MAX = 16
};

typedef struct {
    uid_t uid;
    gid_t gid;
    gid_t *groups;
    int group_count;
} user_t;

typedef struct {
    bytes_t texts[VARIABLES_MAX];
    const char *list[VARIABLES_MAX + 1];
    size_t count;
} environment_t;

/* proctrack/linuxproc sends the job's signals to every child of slurmstepd, so they are blocked. */
static bool become_user(const void *arg)
{
    const user_t *user = arg;
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, NULL);
    if (chdir("/") != 0 || setrlimit(RLIMIT_AS, &(struct rlimit){HELPER_MEMORY, HELPER_MEMORY}) != 0)
        return false;
    if (getuid() != 0) /* a slurmd that is not root runs only its own user's jobs */
        return getuid() == user->uid;
    return setgroups((size_t)user->group_count, user->groups) == 0 && setresgid(user->gid, user->gid, user->gid) == 0 &&
           setresuid(user->uid, user->uid, user->uid) == 0;
}

static void add_variable(environment_t *environment, const char *name, const char *value)
{
    if (!value || strnlen(value, PATH_MAX) == PATH_MAX || environment->count == VARIABLES_MAX)
        return;
    bytes_t *text = &environment->texts[environment->count];
    bytes_add_text(text, name);
    bytes_add_text(text, "=");
    bytes_add_text(text, value);
    environment->list[environment->count++] = text->failed ? "" : text->data;
}

static int run_and_relay(const process_t *helper, bool *spoke, rngckpt_error_t *err)
{
    char output[8192];
    char *rest = NULL;
    int status = process_run(helper, output, sizeof output, err);
    for (char *line = strtok_r(output, "\n", &rest); line; line = strtok_r(NULL, "\n", &rest)) {
        text_make_printable(line);
        slurm_spank_log("rng-ckpt: %s", line);
        *spoke = true;
    }
    return status;
}

static void run_helper(spank_t spank, const config_t *config, const step_t *step, const char *const *argv)
{
    user_t user = {0};
    environment_t environment = {0};
    rngckpt_error_t err;
    if (spank_get_item(spank, S_JOB_UID, &user.uid) || spank_get_item(spank, S_JOB_GID, &user.gid) ||
        spank_get_item(spank, S_JOB_SUPPLEMENTARY_GIDS, &user.groups, &user.group_count))
        return;
    for (const char *const *name = pattern_variables; *name; name++)
        add_variable(&environment, *name, step_variable(spank, *name));
    add_variable(&environment, VARIABLE_UNASKED, step_variable(spank, VARIABLE_UNASKED));
    add_variable(&environment, "SLURM_RESTART_COUNT", step_variable(spank, "SLURM_RESTART_COUNT"));
    add_variable(&environment, "SLURM_CONF", env_text("SLURM_CONF"));
    add_variable(&environment, "PATH", SLURM_BINDIR ":/usr/local/bin:/usr/bin:/bin");

    process_t helper = {argv, environment.list, config->helper_timeout, step->marks, become_user, &user};
    /* The job's SIGKILL cannot be blocked, but the helper's work can be done again. */
    int status = 128 + SIGKILL;
    bool spoke = false;
    for (int tries = 0; tries < 3 && status == 128 + SIGKILL; tries++)
        status = run_and_relay(&helper, &spoke, &err);
    /* A directory that hangs must not hold up the step once for each task. */
    step->progress->helper_hung = status < 0 && err.code == RNGCKPT_ERR_TIMEOUT;
    if (status < 0)
        slurm_error("rng-ckpt: %s; marks of this node may be lost", err.text);
    else if (status)
        slurm_error("rng-ckpt: %s ended with status %d; marks of this task may be lost", argv[0], status);
    if (spoke || status)
        step->progress->spoke_at = clock_seconds();
    for (size_t i = 0; i < environment.count; i++)
        bytes_free(&environment.texts[i]);
}

/* Asks only whether any page of the task's part was written. */
static bool has_marks(const step_t *step, int index)
{
    off_t start = (off_t)index * MARK_REGION_SIZE;
    off_t data = step->marks < 0 ? -1 : lseek(step->marks, start, SEEK_DATA);
    return data >= start && data < start + MARK_REGION_SIZE;
}

static void look_after_task(spank_t spank, const config_t *config, const step_t *step)
{
    int index = 0;
    int status = 0;
    uint32_t rank = 0;
    uint32_t step_id = 0;
    if (spank_get_item(spank, S_TASK_ID, &index) || spank_get_item(spank, S_TASK_EXIT_STATUS, &status) ||
        spank_get_item(spank, S_TASK_GLOBAL_ID, &rank) || spank_get_item(spank, S_JOB_STEPID, &step_id))
        return;
    bool marks = has_marks(step, index);
    bool failed = status != 0 && !step->progress->task_failed; /* the node's first failure stands for all */
    step->progress->task_failed |= failed;
    if (step->progress->helper_hung || (!marks && !failed && rank != 0))
        return;

    char index_text[16] = "";
    char step_text[16] = HELPER_SCRIPT_STEP;
    if (marks)
        text_format(index_text, sizeof index_text, "%d", index);
    if (!step_is_script(spank))
        text_format(step_text, sizeof step_text, "%u", step_id);
    const char *argv[HELPER_ARGUMENTS + 1] = {
        [0] = config->helper,
        [HELPER_STEP] = step_text,
        [HELPER_MARKS] = index_text,
        [HELPER_FAILED] = failed ? "failed" : "",
        [HELPER_FIRST] = rank == 0 ? "first" : "",
    };
    run_helper(spank, config, step, argv);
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
    look_after_task(spank, config, step);
    if (--step->progress->tasks_left == 0 && step->progress->task_failed && !step_is_script(spank))
        let_srun_read(step->progress->spoke_at);
}
