/* What Slurm's commands say of the site. They are run, not linked, so that one rng-ckpt serves every release. */
#include "base/process.h"
#include "base/text.h"
#include "doctor.h"
#include "exchange/pmix/link.h"

#include <stdlib.h>
#include <string.h>

typedef struct {
    char text[1 << 16];
} answer_t;

static int ask(const char *const *argv, answer_t *answer, rngckpt_error_t *err)
{
    return process_ask(argv, DOCTOR_PATIENCE, answer->text, sizeof answer->text, err);
}

/* The value on the line "key   = value" of `scontrol show config`; "" if there is none. */
static void read_setting(const answer_t *config, const char *key, char *value, size_t size)
{
    value[0] = '\0';
    for (const char *line = config->text; line; line = strchr(line, '\n'), line += line != NULL) {
        if (!text_starts_with(line, key))
            continue;
        const char *at = line + strlen(key) + strspn(line + strlen(key), " ");
        if (text_starts_with(at, "= ") && !text_starts_with(at, "= (null)"))
            text_format(value, size, "%.*s", (int)strcspn(at + 2, "\n"), at + 2);
    }
}

/* By default it lies beside slurm.conf. A configless node has both in slurmd's cache. */
static void find_plugstack(const answer_t *config, path_t *plugstack)
{
    rngckpt_error_t ignored;
    path_t conf;
    read_setting(config, "PlugStackConfig", plugstack->text, sizeof plugstack->text);
    if (plugstack->text[0])
        return;
    read_setting(config, "SLURM_CONF", conf.text, sizeof conf.text);
    const char *chosen = env_text("SLURM_CONF");
    if (!chosen)
        chosen = path_exists(conf.text) || !path_is_dir("/run/slurm/conf") ? conf.text : "/run/slurm/conf/slurm.conf";
    const char *slash = strrchr(chosen, '/');
    path_format(plugstack, &ignored, "%.*splugstack.conf", slash ? (int)(slash - chosen) + 1 : 0, chosen);
}

/* From a line such as "slurm-wlm 24.11.5". */
static unsigned read_release(const char *text)
{
    char *end = NULL;
    const char *number = strrchr(text, ' ');
    unsigned long major = number ? strtoul(number, &end, 10) : 0;
    return major && *end == '.' ? (unsigned)(major << 8 | strtoul(end + 1, NULL, 10)) : 0;
}

bool check_slurm(report_t *report, site_t *site)
{
    rngckpt_error_t err;
    answer_t answer;
    char *mpi = site->other_mpi;
    if (ask((const char *[]){"scontrol", "show", "config", NULL}, &answer, &err)) {
        report_add(report, "slurm", VERDICT_FAIL, "run doctor on a login or compute node where sinfo works", "%s",
                   err.text);
        return false;
    }
    find_plugstack(&answer, &site->plugstack);
    read_setting(&answer, "PluginDir", site->plugin_dirs, sizeof site->plugin_dirs);
    read_setting(&answer, "MpiDefault", mpi, sizeof site->other_mpi);
    if (strcmp(mpi, "none") == 0 || text_starts_with(mpi, "pmix"))
        mpi[0] = '\0';

    /* A required plugin that does not load stops sbatch before it prints its version, but not scontrol. */
    if (!ask((const char *[]){"scontrol", "--version", NULL}, &answer, &err))
        site->release = read_release(answer.text);
    if (!site->release) {
        report_add(report, "slurm", VERDICT_FAIL, "put Slurm's own scontrol first on PATH",
                   "scontrol --version gives no release");
        return false;
    }
    report_add(report, "slurm", VERDICT_OK, NULL, "release %u.%02u", site->release >> 8, site->release & 0xff);
    site->has_option =
        !ask((const char *[]){"sbatch", "--help", NULL}, &answer, &err) && strstr(answer.text, " --rng-ckpt");
    return true;
}

void check_option(report_t *report, const site_t *site)
{
    if (site->has_option)
        report_add(report, "option", VERDICT_OK, NULL, "sbatch has --rng-ckpt");
    else
        report_add(report, "option", VERDICT_FAIL, "run sbatch --help, and mend the plugin that it complains of",
                   "sbatch does not have --rng-ckpt");
}

void check_pmix(report_t *report, const site_t *site)
{
    rngckpt_error_t err;
    answer_t answer;
    /* srun loads its MPI plugin while it reads its options; --test-only then starts nothing. --mpi=list would also name
     * a plugin whose libpmix is missing. */
    if (ask((const char *[]){"srun", "--mpi=pmix", "--test-only", "true", NULL}, &answer, &err) && !answer.text[0])
        report_add(report, "pmix", VERDICT_WARN, "run doctor where srun works", "not checked: %s", err.text);
    else if (strcasestr(answer.text, "invalid MPI type"))
        report_add(report, "pmix", VERDICT_FAIL,
                   "install Slurm's mpi_pmix.so and the libpmix that it was built with (Debian: libpmix-dev); "
                   "or set pmix=off in plugstack.conf, and ranks meet through the job's directory",
                   "srun cannot load its pmix plugin");
    else if (pmix_link_load(&err))
        report_add(report, "pmix", VERDICT_FAIL, "give rng-ckpt the PMIx that Slurm uses", "%s", err.text);
    else if (site->other_mpi[0])
        report_add(report, "pmix", VERDICT_WARN, "give srun --mpi=pmix for a program that has no exchange of its own",
                   "MpiDefault is %s, so --rng-ckpt does not turn PMIx on", site->other_mpi);
    else
        report_add(report, "pmix", VERDICT_OK, NULL, "srun and rng-ckpt both load it");
}
