/* What slurmstepd holds for a step that has the flag. */
#include "base/mark_memory.h"
#include "base/text.h"
#include "helper/arguments.h"
#include "plugin.h"
#include "variables.h"

#include <fcntl.h>
#include <slurm/slurm.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

/* The memory is sparse, and its pages are charged to the task that writes them. The seals keep a task from growing it.
 */
static int make_mark_memory(uint32_t tasks)
{
    off_t size = (off_t)tasks * MARK_REGION_SIZE;
    struct rlimit limit;
    if (getrlimit(RLIMIT_FSIZE, &limit) != 0 || limit.rlim_cur < (rlim_t)size) /* that would be SIGXFSZ */
        return -1;
    int fd = memfd_create(MARK_MEMORY_NAME, MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (fd >= 0 &&
        (ftruncate(fd, size) != 0 || fcntl(fd, F_ADD_SEALS, F_SEAL_GROW | F_SEAL_SHRINK | F_SEAL_SEAL) != 0)) {
        close(fd);
        return -1;
    }
    return fd;
}

static size_t shared_size(const step_t *step)
{
    return sizeof *step->shared + step->task_count * sizeof(task_t);
}

/* The partition and the account are not known at submit, so a default that is limited to some is decided here. */
static bool is_on(spank_t spank, const config_t *config)
{
    const char *pattern = step_variable(spank, VARIABLE_PATTERN);
    return pattern && pattern[0] == '/' &&
           (!step_variable(spank, VARIABLE_UNASKED) || step_variable(spank, VARIABLE_IN_BATCH) ||
            config_default_covers(config, step_variable(spank, "SLURM_JOB_PARTITION"),
                                  step_variable(spank, "SLURM_JOB_ACCOUNT")));
}

void step_begin(spank_t spank, const config_t *config, step_t *step)
{
    if (!is_on(spank, config) || spank_get_item(spank, S_JOB_LOCAL_TASK_COUNT, &step->task_count) != ESPANK_SUCCESS)
        return;
    if (step_variable(spank, "SLURM_RESTART_COUNT") && !step_is_script(spank))
        stale_pmix_clear(spank);
    void *shared = mmap(NULL, shared_size(step), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (shared == MAP_FAILED)
        return;
    step->on = true;
    step->marks = config->marks ? make_mark_memory(step->task_count) : -1;
    step->shared = shared;
    step->shared->tasks_left = step->task_count;
}

void step_end(step_t *step)
{
    if (step->marks >= 0)
        close(step->marks);
    if (step->shared)
        munmap(step->shared, shared_size(step));
    *step = (step_t){.marks = -1};
}

void step_name(spank_t spank, char name[16])
{
    uint32_t id = 0;
    spank_get_item(spank, S_JOB_STEPID, &id);
    if (step_is_script(spank))
        text_format(name, 16, HELPER_SCRIPT_STEP);
    else
        text_format(name, 16, "%u", id);
}

bool step_is_script(spank_t spank)
{
    uint32_t id = 0;
    spank_get_item(spank, S_JOB_STEPID, &id);
    return id == SLURM_BATCH_SCRIPT || id == SLURM_INTERACTIVE_STEP;
}

const char *step_variable(void *spank, const char *name)
{
    char **environment = NULL;
    size_t size = strlen(name);
    spank_get_item(spank, S_JOB_ENV, &environment);
    for (; environment && *environment; environment++)
        if (strncmp(*environment, name, size) == 0 && (*environment)[size] == '=')
            return (*environment)[size + 1] ? *environment + size + 1 : NULL;
    return NULL;
}
