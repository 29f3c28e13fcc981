/* Launchers start one another, and the ranks inherit the variables of all: mpirun and MPICH's mpiexec start their
 * daemons with srun, and a rank may call srun. The innermost launcher is the one that counts. */
#include "exchange/launcher.h"

#include "base/text.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

typedef enum {
    UNKNOWN,
    INSIDE_STEP, /* set by a launcher that runs in Slurm's task */
    OUTSIDE_STEP /* the task already had it */
} origin_t;

static bool read_pair(launcher_t *launcher, const char *rank, const char *size)
{
    if (text_to_u32(env_text(rank), &launcher->rank) && text_to_u32(env_text(size), &launcher->world_size) &&
        launcher->rank < launcher->world_size)
        return true;
    launcher->rank = launcher->world_size = 0;
    return false;
}

static bool is_own_setting(const char *setting, const char *name)
{
    const char *value = env_text(name);
    size_t size = strlen(name);
    return value && strncmp(setting, name, size) == 0 && setting[size] == '=' && strcmp(setting + size + 1, value) == 0;
}

/* Compares two variables with those that the task started with. In a container its pid may be another process's. */
static origin_t origin_of(const char *first, const char *second)
{
    char path[40];
    uint32_t pid = 0;
    if (!text_to_u32(env_text("SLURM_TASK_PID"), &pid) || !text_format(path, sizeof path, "/proc/%u/environ", pid))
        return UNKNOWN;
    FILE *file = fopen(path, "re");
    if (!file)
        return UNKNOWN;
    char *setting = NULL;
    size_t room = 0;
    bool is_task = false;
    int same = 0;
    while (getdelim(&setting, &room, '\0', file) > 0) {
        is_task |= is_own_setting(setting, "SLURM_TASK_PID");
        same += is_own_setting(setting, first) || is_own_setting(setting, second);
    }
    bool complete = feof(file);
    free(setting);
    (void)fclose(file);
    return !is_task || !complete ? UNKNOWN : same >= 2 ? OUTSIDE_STEP : INSIDE_STEP;
}

/* A launcher that speaks PMI hands its own ranks a socket, which does not pass through another launcher. */
static bool has_pmi_socket(void)
{
    uint32_t fd = 0;
    struct stat status;
    return text_to_u32(env_text("PMI_FD"), &fd) && fstat((int)fd, &status) == 0 && S_ISSOCK(status.st_mode);
}

/* Slurm's task, or a rank of a launcher with a PMIx server of its own. True in the second case. */
static bool read_without_pmi(launcher_t *launcher)
{
    const char *space = env_text("PMIX_RANK") ? env_text("PMIX_NAMESPACE") : NULL;
    bool in_step = read_pair(launcher, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS");
    bool slurms = space && text_starts_with(space, "slurm.pmix.");
    if (!space || (!slurms && in_step && origin_of("PMIX_NAMESPACE", "PMIX_RANK") == OUTSIDE_STEP))
        return false;
    launcher->has_pmix = true;
    read_pair(launcher, "PMIX_RANK", slurms ? "SLURM_STEP_NUM_TASKS" : "OMPI_COMM_WORLD_SIZE");
    return !slurms;
}

static int choose(launcher_t *launcher, rngckpt_error_t *err)
{
    launcher_t pmi = {.step = launcher->step};
    bool own_server = read_without_pmi(launcher);
    bool alone = !launcher->has_pmix && !launcher->world_size;
    bool hydra = env_text("MPI_LOCALNRANKS");
    if (!read_pair(&pmi, "PMI_RANK", "PMI_SIZE")) {
        if (hydra && env_text("PMI_PORT") && origin_of("PMI_PORT", "PMI_ID") != OUTSIDE_STEP)
            return error_set(err, RNGCKPT_ERR_USAGE, "mpiexec -pmi-port does not tell a process the number of ranks");
        launcher->world_size += alone;
        return 0;
    }
    bool same = pmi.rank == launcher->rank && pmi.world_size == launcher->world_size;
    if (same && !hydra)
        return 0;
    origin_t origin = origin_of("PMI_RANK", "PMI_SIZE");
    if (origin == OUTSIDE_STEP && !alone)
        return 0;
    if (alone || same || (!own_server && (origin == INSIDE_STEP || has_pmi_socket()))) {
        *launcher = pmi;
        return 0;
    }
    if (own_server && !hydra) /* what Slurm's pmi2 told mpirun's daemon */
        return 0;
    return error_set(err, RNGCKPT_ERR_USAGE,
                     "the launchers disagree: this is rank %u of %u by PMI_RANK and PMI_SIZE, but rank %u of %u by %s",
                     pmi.rank, pmi.world_size, launcher->rank, launcher->world_size,
                     launcher->has_pmix ? "PMIX_RANK" : "SLURM_PROCID");
}

int launcher_read(launcher_t *launcher, rngckpt_error_t *err)
{
    *launcher = (launcher_t){.step = UINT32_MAX};
    text_to_u32(env_text("SLURM_STEP_ID"), &launcher->step);
    if (!choose(launcher, err))
        return 0;
    *launcher = (launcher_t){0};
    return error_set(err, err->code,
                     "%s; start the program with one launcher and unset the other's variables, or pass an exchange to "
                     "rngckpt_open",
                     err->text);
}
