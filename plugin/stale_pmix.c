/* What one run of a job leaves of Slurm's PMIx server. Its files and messages are named by job and step, which are the
 * same in the next run. The flag is what turned PMIx on, so we clear the way. */
#include "base/path.h"
#include "base/text.h"
#include "plugin.h"
#include "relay/proc.h"

#include <dirent.h>
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <slurm/slurm.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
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

/* A slurmstepd that dies with its node leaves its socket and directories behind, and Slurm then refuses to launch the
 * step there. The paths are the admin's; the directories are the user's, so they are renamed and never entered. */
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

static void do_nothing(int number)
{
    (void)number;
}

static void *wake_sleepers(void *unused)
{
    (void)unused;
    for (int looks = 0; looks < 1000; looks++) {
        nanosleep(&(struct timespec){.tv_nsec = 100000000}, NULL);
        DIR *threads = opendir("/proc/self/task");
        uint32_t id = 0;
        if (!threads)
            break;
        for (const struct dirent *entry; (entry = readdir(threads));) {
            if (!text_to_u32(entry->d_name, &id) || (pid_t)id == getpid())
                continue;
            long call = proc_system_call((pid_t)id);
            if (call == SYS_clock_nanosleep || call == SYS_nanosleep)
                syscall(SYS_tgkill, getpid(), id, SIGURG);
        }
        closedir(threads);
    }
    return NULL;
}

/* When a peer is dead, the server's thread tries its message six times more, and sleeps 31 s in all between the tries
 * (pmixp_p2p_send). slurmstepd waits for that only after it has reported the step's end. So the next run can start, get
 * the message, and be killed for it; and the old server then removes the new one's files. All tasks have ended by now,
 * so we cut those sleeps short for as long as the process lives. Its main thread is left alone. */
void stale_pmix_flush(void)
{
    pthread_t thread;
    struct sigaction present;
    if (sigaction(SIGURG, NULL, &present) == 0 && present.sa_handler == SIG_DFL &&
        sigaction(SIGURG, &(struct sigaction){.sa_handler = do_nothing, .sa_flags = SA_RESTART}, NULL) == 0 &&
        pthread_create(&thread, NULL, wake_sleepers, NULL) == 0)
        pthread_detach(thread);
}
