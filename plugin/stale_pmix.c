/* A slurmstepd that dies with its node leaves Slurm's PMIx socket and directories behind. They are named by job and
 * step, so Slurm's pmix plugin refuses to launch the requeued job on that node. The flag is what turned PMIx on, so we
 * clear the way. The paths are the admin's; the directories are the user's, so they are renamed and never entered. */
#include "base/path.h"
#include "base/text.h"
#include "plugin.h"

#include <dlfcn.h>
#include <slurm/slurm.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

/* `dir` is a path from slurm.conf, where %n is the node's name. */
static void move_aside(const char *dir, const char *node, const char *name)
{
    rngckpt_error_t ignored;
    path_t path;
    path_t aside;
    const char *code = dir ? strstr(dir, "%n") : NULL;
    if (!dir || (code ? path_format(&path, &ignored, "%.*s%s%s/%s", (int)(code - dir), dir, node, code + 2, name)
                      : path_format(&path, &ignored, "%s/%s", dir, name)))
        return;
    if (unlink(path.text) != 0 &&
        !path_format(&aside, &ignored, "%s.stale.%lld.%d", path.text, (long long)time(NULL), getpid()))
        (void)rename(path.text, aside.text);
}

void stale_pmix_clear(spank_t spank)
{
    const slurm_conf_t *conf = dlsym(RTLD_DEFAULT, "slurm_conf");
    const char *node = env_text("SLURMD_NODENAME"); /* slurmstepd's own, not the job's */
    uint32_t job = 0;
    uint32_t step = 0;
    uid_t uid = 0;
    char name[96];
    if (!conf || !node || spank_get_item(spank, S_JOB_ID, &job) || spank_get_item(spank, S_JOB_STEPID, &step) ||
        spank_get_item(spank, S_JOB_UID, &uid))
        return;
    text_format(name, sizeof name, "stepd.slurm.pmix.%u.%u", job, step);
    move_aside(conf->slurmd_spooldir, node, name);
    text_format(name, sizeof name, "pmix.%u.%u", job, step);
    move_aside(conf->slurmd_spooldir, node, name);
    text_format(name, sizeof name, "spmix_appdir_%u_%u.%u", uid, job, step);
    move_aside(conf->tmp_fs, node, name);
}
