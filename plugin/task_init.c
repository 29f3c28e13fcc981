/* Preparing a task: all that it gets is variables and one descriptor. */
#include "base/bytes.h"
#include "base/mark_memory.h"
#include "base/text.h"
#include "pattern.h"
#include "plugin.h"
#include "variables.h"

#include <fcntl.h>
#include <string.h>

enum {
    FIRST_SPARE_FD = 100 /* shell scripts redirect the low ones */
};

static void add_shim(spank_t spank, const char *shim)
{
    const char *present = step_variable(spank, "PYTHONPATH");
    bytes_t path = {0};
    for (const char *at = present; at; at = strchr(at, ':'), at += at != NULL)
        if (text_starts_with(at, shim) && strcspn(at + strlen(shim), ":") == 0)
            return;
    bytes_add_text(&path, present ? present : "");
    bytes_add_text(&path, present ? ":" : "");
    bytes_add_text(&path, shim);
    if (!path.failed)
        spank_setenv(spank, "PYTHONPATH", path.data, 1);
    bytes_free(&path);
}

static void pass_mark_memory(spank_t spank, const step_t *step)
{
    char value[32] = "none"; /* the variable also tells the library that task_exit will run */
    int index = 0;
    int fd = step->marks < 0 ? -1 : fcntl(step->marks, F_DUPFD, FIRST_SPARE_FD);
    if (fd >= 0 && spank_get_item(spank, S_TASK_ID, &index) == ESPANK_SUCCESS)
        text_format(value, sizeof value, "%d:%d", fd, index);
    spank_setenv(spank, MARK_VARIABLE, value, 1);
}

void task_init(spank_t spank, const config_t *config, const step_t *step)
{
    rngckpt_error_t err;
    path_t dir;
    uint32_t count = 0;
    char restart[16];
    if (pattern_job_dir(&dir, step_variable, spank, &err)) {
        text_make_printable(err.text);
        slurm_error("rng-ckpt: is off for this task, so a restart will not be exact: %s", err.text);
        return;
    }
    /* S_SLURM_RESTART_COUNT stays 0 in the steps of srun. */
    text_to_u32(step_variable(spank, "SLURM_RESTART_COUNT"), &count);
    text_format(restart, sizeof restart, "%u", count);
    spank_setenv(spank, "RNGCKPT_DIR", dir.text, 1);
    spank_setenv(spank, "RNGCKPT_RESTART", restart, 1);
    if (step_is_script(spank))
        spank_setenv(spank, VARIABLE_IN_BATCH, "1", 1);
    if (step_variable(spank, VARIABLE_UNASKED))
        spank_setenv(spank, "RNGCKPT_ON_MISMATCH", "warn", 0);
    if (config->timeout)
        spank_setenv(spank, "RNGCKPT_TIMEOUT", config->timeout, 0);
    if (config->python)
        add_shim(spank, config->shim);
    pass_mark_memory(spank, step);
}
