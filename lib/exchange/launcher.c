#include "exchange/launcher.h"

#include "base/text.h"

static bool read_pair(launcher_t *launcher, const char *rank, const char *size)
{
    return text_to_u32(env_text(rank), &launcher->rank) && text_to_u32(env_text(size), &launcher->world_size) &&
           launcher->rank < launcher->world_size;
}

/* mpirun starts its daemons with srun, so its ranks inherit Slurm's variables and must not go by them. */
launcher_t launcher_read(void)
{
    const char *space = env_text("PMIX_NAMESPACE");
    launcher_t launcher = {.has_pmix = space && env_text("PMIX_RANK")};
    if (launcher.has_pmix) {
        bool slurm = text_starts_with(space, "slurm.pmix.");
        if (!read_pair(&launcher, "PMIX_RANK", slurm ? "SLURM_STEP_NUM_TASKS" : "OMPI_COMM_WORLD_SIZE"))
            launcher.world_size = 0;
        return launcher;
    }
    if (read_pair(&launcher, "PMI_RANK", "PMI_SIZE") || read_pair(&launcher, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"))
        return launcher;
    return (launcher_t){.world_size = 1};
}
