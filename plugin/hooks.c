/* The SPANK entry points. None ever fails: a failure in slurmstepd can drain the node. */
#include "base/text.h"
#include "plugin.h"

SPANK_PLUGIN(rng_ckpt, 1)

static config_t config;
static step_t step = {.marks = -1};

static void complain(void *arg, const char *text)
{
    (void)arg;
    slurm_error("rng-ckpt: %s", text);
}

static void tell_user(void *arg, const char *text)
{
    (void)arg;
    char line[sizeof((rngckpt_error_t){0}.text)];
    text_format(line, sizeof line, "%s", text);
    text_make_printable(line);
    slurm_spank_log("rng-ckpt: %s", line);
}

const warner_t user_warner = {tell_user, NULL};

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
        step_begin(spank, &config, &step);
    else
        submit_options_done();
    return 0;
}

int slurm_spank_local_user_init(spank_t spank, int argc, char *argv[])
{
    (void)argc, (void)argv;
    submit_before_launch(spank);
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
    (void)argc, (void)argv;
    if (step.on && step.shared->task_failed && !step_is_script(spank))
        stale_pmix_flush();
    step_end(&step);
    return 0;
}
