/* The SPANK entry points. None ever fails: a failure in slurmstepd can drain the node. */
#include "plugin.h"

SPANK_PLUGIN(rng_ckpt, 1)

static config_t config;
static step_t step = {.marks = -1};

static void complain(void *arg, const char *text)
{
    (void)arg;
    slurm_error("rng-ckpt: %s", text);
}

int slurm_spank_init(spank_t spank, int argc, char *argv[])
{
    /* slurmd comes here once, at its start. */
    bool daemon = spank_context() == S_CTX_SLURMD;
    config = config_parse(argc, argv, daemon ? &(warner_t){complain, NULL} : NULL);
    if (!daemon && spank_context() != S_CTX_JOB_SCRIPT)
        submit_init(spank, &config);
    return 0;
}

int slurm_spank_init_post_opt(spank_t spank, int argc, char *argv[])
{
    (void)argc, (void)argv;
    if (spank_remote(spank))
        step_begin(spank, &step);
    else
        submit_options_done();
    return 0;
}

int slurm_spank_task_init(spank_t spank, int argc, char *argv[])
{
    (void)argc, (void)argv;
    if (step.on)
        task_init(spank, &config, &step);
    return 0;
}

int slurm_spank_task_exit(spank_t spank, int argc, char *argv[])
{
    (void)argc, (void)argv;
    if (step.on)
        task_exit(spank, &config, &step);
    return 0;
}

int slurm_spank_exit(spank_t spank, int argc, char *argv[])
{
    (void)spank, (void)argc, (void)argv;
    step_end(&step);
    return 0;
}
