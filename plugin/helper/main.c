/* What the plugin needs done with the user's files and with Slurm's commands. It runs as the user, and each line that
 * it prints reaches the job's output. */
#include "base/text.h"
#include "helper/helper.h"
#include "job_dir.h"

#include <stdio.h>
#include <string.h>

static void print_line(void *prefix, const char *text)
{
    char line[sizeof((rngckpt_error_t){0}.text)];
    text_format(line, sizeof line, "%s", text);
    text_make_printable(line);
    (void)printf("%s%s\n", (const char *)prefix, line);
    (void)fflush(stdout);
}

static const char *lookup(void *arg, const char *name)
{
    (void)arg;
    return env_text(name);
}

/* False if the step has no directory, as task_init has said. */
static bool set_up(helper_t *helper, const char *step, const warner_t *user)
{
    rngckpt_error_t err;
    *helper = (helper_t){.step = step, .script = strcmp(step, HELPER_SCRIPT_STEP) == 0, .user = user};
    helper->handover =
        (handover_t){helper->job_dir.text, "--rng-ckpt", job_read(), HELPER_PATIENCE, HANDOVER_IDLE_LIMIT, user};
    if (env_text("RNGCKPT_TIMEOUT"))
        text_to_seconds(env_text("RNGCKPT_TIMEOUT"), &helper->handover.patience);
    text_to_u32(env_text(HELPER_IDLE_LIMIT), &helper->handover.idle_limit);
    return !job_dir_used(&helper->dir, lookup, NULL, &err) && !job_dir_given(&helper->job_dir, lookup, NULL, &err);
}

int main(int argc, char **argv)
{
    helper_t helper;
    uint32_t duties = 0;
    uint32_t seconds = 0;
    uint32_t pid = 0;
    const warner_t direct = {print_line, "rng-ckpt: "};
    if (argc == 4 && strcmp(argv[1], HELPER_BESIDE_TASK) == 0)
        return set_up(&helper, argv[2], &direct) ? stop_beside_task(&helper, argv[3]) : BESIDE_DONE;
    if (argc == 2 && strcmp(argv[1], HELPER_BESIDE_SCRIPT) == 0)
        return set_up(&helper, HELPER_SCRIPT_STEP, &direct) ? stop_beside_script(&helper) : BESIDE_DONE;
    if (argc == 2 && strcmp(argv[1], HELPER_JOB_TIMES) == 0)
        return set_up(&helper, HELPER_SCRIPT_STEP, &direct) ? stop_write_times(&helper) : BESIDE_DONE;
    if (argc == 3 && strcmp(argv[1], HELPER_SUBMITTING) == 0 && text_to_u32(argv[2], &pid)) {
        if (set_up(&helper, HELPER_SCRIPT_STEP, &direct))
            successor_note(&helper, pid);
        return 0;
    }
    if (argc == 6 && strcmp(argv[1], HELPER_AFTER_TASKS) == 0 && text_to_u32(argv[3], &duties) &&
        text_to_u32(argv[5], &seconds)) {
        const warner_t user = {print_line, ""};
        marks_store(argv[4], &user);
        if (!duties || !set_up(&helper, argv[2], &user))
            return 0;
        helper.handover.patience = seconds / 2.0;
        after_tasks(&helper, duties, argv[4][0]);
        return 0;
    }
    (void)fputs("this program is run by the Slurm plugin rng_ckpt.so of the same release\n", stderr);
    return 2;
}
