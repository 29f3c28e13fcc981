/* Turning PMIx on for a step.
 *
 * srun reads SLURM_MPI_TYPE after slurm_spank_init and before it parses its options. Inside a job that has the flag,
 * init is in time. A flag on srun's own command line is known too late, and only srun can tell it from an argument of
 * the user's program, so srun is started again with the answer. Nothing has been allocated or launched by then. */
#include "base/bytes.h"
#include "base/text.h"
#include "plugin.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <slurm/slurm.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define VARIABLE_ANSWER "SLURM_RNGCKPT_PMIX"

static struct {
    bool open;    /* nobody has chosen a plugin, and srun has not been started again */
    bool applied; /* we have set SLURM_MPI_TYPE */
    bytes_t arguments;
} mpi;

static bool is_none(const char *type)
{
    return !type || !*type || strcmp(type, "none") == 0;
}

/* srun passes its own type down to its tasks, so inside a step "none" is nobody's choice. */
static bool nobody_has_chosen(void)
{
    const char *type = env_text("SLURM_MPI_TYPE");
    const slurm_conf_t *conf = dlsym(RTLD_DEFAULT, "slurm_conf");
    return conf && is_none(conf->mpi_default) && (!type || (is_none(type) && env_text("SLURM_STEP_ID")));
}

/* Slurm's pmix plugin can be installed without the library that it needs, and srun then exits. The only sure test is
 * to load it as srun does, in a child. */
static bool pmix_loads(void)
{
    int (*load)(char **) = NULL;
    void *symbol = dlsym(RTLD_DEFAULT, "mpi_g_client_init");
    int ends[2];
    char answer = 0;
    if (!symbol || pipe2(ends, O_CLOEXEC) != 0)
        return false;
    memcpy(&load, &symbol, sizeof load);
    pid_t child = fork();
    if (child == 0) {
        char *type = "pmix";
        dup2(open("/dev/null", O_WRONLY | O_CLOEXEC), STDERR_FILENO);
        _exit(load(&type) && write(ends[1], "y", 1) == 1 ? 0 : 1);
    }
    close(ends[1]);
    while (child > 0 && read(ends[0], &answer, 1) < 0 && errno == EINTR)
        continue;
    close(ends[0]);
    if (child > 0)
        waitpid(child, NULL, 0);
    return answer == 'y';
}

static void read_proc(const char *path, bytes_t *out)
{
    char chunk[4096];
    ssize_t got = -1;
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    while (fd >= 0 && (got = read(fd, chunk, sizeof chunk)) > 0)
        bytes_add(out, chunk, (size_t)got);
    out->failed |= got < 0;
    if (fd >= 0)
        close(fd);
}

/* Before Slurm 24.11, an srun with PMIx now and then never ends if its step has several components: each of them joins
 * the same thread. The ranks then meet through files, which is why erring towards true does no harm. */
static bool pmix_may_hang(const bytes_t *arguments)
{
    static const char separator[] = {'\0', ':', '\0'};
    return SLURM_VERSION_NUMBER < SLURM_VERSION_NUM(24, 11, 0) &&
           (env_text("SLURM_HET_SIZE") ||
            (arguments->size && memmem(arguments->data, arguments->size, separator, sizeof separator)));
}

void mpi_init(bool wanted)
{
    const char *answer = env_text(VARIABLE_ANSWER);
    bool restarted = answer != NULL;
    wanted = restarted ? strcmp(answer, "1") == 0 : wanted;
    unsetenv(VARIABLE_ANSWER);
    if (!nobody_has_chosen())
        return;
    /* Now, before parsing can write into them. */
    read_proc("/proc/self/cmdline", &mpi.arguments);
    if (pmix_may_hang(&mpi.arguments))
        return;
    mpi.open = !restarted;
    mpi.applied = wanted && (restarted || pmix_loads());
    if (mpi.applied)
        setenv("SLURM_MPI_TYPE", "pmix", 1);
}

/* The NUL-separated strings of `text` as an array that ends with NULL. */
static char **split(const bytes_t *text)
{
    size_t count = 0;
    char **strings = text->failed ? NULL : calloc(text->size + 1, sizeof *strings);
    for (size_t at = 0; strings && at < text->size; at += strlen(text->data + at) + 1)
        strings[count++] = text->data + at;
    return strings;
}

/* A parallel debugger says so through the MPIR interface. */
bool mpi_is_debugged(void)
{
    const int *debugged = dlsym(RTLD_DEFAULT, "MPIR_being_debugged");
    return debugged && *debugged;
}

/* Starting again would undo what a debugger has set up in srun. */
void mpi_change(bool wanted)
{
    if (!mpi.open || mpi_is_debugged() || wanted == mpi.applied || (wanted && !pmix_loads()))
        return;
    /* The environment as it was at the start, so that no other plugin makes its changes twice. */
    bytes_t environment = {0};
    bytes_add(&environment, wanted ? VARIABLE_ANSWER "=1" : VARIABLE_ANSWER "=0", sizeof VARIABLE_ANSWER "=1");
    read_proc("/proc/self/environ", &environment);
    char **argv = split(&mpi.arguments);
    char **envp = split(&environment);
    char program[PATH_MAX] = "";
    if (argv && envp && readlink("/proc/self/exe", program, sizeof program - 1) > 0)
        execve(program, argv, envp);
    slurm_error("rng-ckpt: cannot switch PMIx for this step; add --mpi=%s", wanted ? "pmix" : "none");
    free(argv);
    free(envp);
    bytes_free(&environment);
}
