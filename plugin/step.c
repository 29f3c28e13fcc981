/* What slurmstepd holds for a step that has the flag. */
#include "base/mark_memory.h"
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

void step_begin(spank_t spank, step_t *step)
{
    const char *pattern = step_variable(spank, VARIABLE_PATTERN);
    uint32_t tasks = 0;
    if (!pattern || pattern[0] != '/' || spank_get_item(spank, S_JOB_LOCAL_TASK_COUNT, &tasks) != ESPANK_SUCCESS)
        return;
    if (step_variable(spank, "SLURM_RESTART_COUNT") && !step_is_script(spank))
        stale_pmix_clear(spank);
    void *shared = mmap(NULL, sizeof *step->progress, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (shared == MAP_FAILED)
        return;
    *step = (step_t){.on = true, .marks = make_mark_memory(tasks), .progress = shared};
    step->progress->tasks_left = tasks;
}

void step_end(step_t *step)
{
    if (step->marks >= 0)
        close(step->marks);
    if (step->progress)
        munmap(step->progress, sizeof *step->progress);
    *step = (step_t){.marks = -1};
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
