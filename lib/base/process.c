#include "base/process.h"

#include "base/deadline.h"
#include "base/text.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

void process_close_from(int first)
{
#ifdef SYS_close_range
    if (syscall(SYS_close_range, first, ~0U, 0) == 0)
        return;
#endif
    struct rlimit limit = {0};
    getrlimit(RLIMIT_NOFILE, &limit);
    for (rlim_t fd = (rlim_t)first; fd < limit.rlim_cur; fd++)
        close((int)fd);
}

__attribute__((noreturn)) static void become(const process_t *process, int output)
{
    /* Both go above 2 first: a daemon may have had its standard descriptors closed. */
    int input = fcntl(process->input > 0 ? process->input : open("/dev/null", O_RDONLY | O_CLOEXEC), F_DUPFD, 3);
    output = fcntl(output, F_DUPFD, 3);
    if (dup2(input, 0) < 0 || dup2(output, 1) < 0 || dup2(output, 2) < 0)
        _exit(127);
    process_close_from(3);
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    setpgid(0, 0);
    if (!process->prepare || process->prepare(process->arg))
        execvpe(process->argv[0], (char *const *)process->argv, process->envp ? (char *const *)process->envp : environ);
    _exit(127);
}

pid_t process_start(const process_t *process, int output)
{
    pid_t child = fork();
    if (child == 0)
        become(process, output);
    return child;
}

bool process_block_signals(const void *unused)
{
    (void)unused;
    sigset_t all;
    sigfillset(&all);
    return sigprocmask(SIG_SETMASK, &all, NULL) == 0;
}

static void read_output(int fd, char *output, size_t size, deadline_t *deadline)
{
    size_t used = 0;
    struct pollfd pipe_end = {.fd = fd, .events = POLLIN};
    while (deadline_poll(deadline, &pipe_end, 1) > 0) {
        char chunk[4096];
        ssize_t got = read(fd, chunk, sizeof chunk);
        if (got == 0 || (got < 0 && errno != EINTR))
            break;
        size_t kept = got < 0 ? 0 : (size_t)got;
        kept = kept < size - 1 - used ? kept : size - 1 - used;
        memcpy(output + used, chunk, kept);
        used += kept;
    }
    output[used] = '\0';
}

static bool reap(pid_t child, int *status, deadline_t *deadline)
{
    for (long pause = 20000;; pause += pause < 10000000 ? pause : 0) {
        pid_t ended = waitpid(child, status, WNOHANG);
        if (ended == child || (ended < 0 && errno != EINTR)) /* with SIGCHLD ignored there is no status to have */
            return true;
        if (!deadline_slice(deadline))
            return false;
        nanosleep(&(struct timespec){.tv_nsec = pause}, NULL);
    }
}

int process_run(const process_t *process, char *output, size_t size, rngckpt_error_t *err)
{
    int ends[2] = {-1, -1};
    int status = 0;
    output[0] = '\0';
    pid_t child = pipe2(ends, O_CLOEXEC) == 0 ? process_start(process, ends[1]) : -1;
    if (child < 0) {
        error_format_errno(err, "cannot start %s", process->argv[0]);
        close(ends[0]);
        close(ends[1]);
        return -1;
    }
    close(ends[1]);
    deadline_t deadline = deadline_in(process->timeout);
    read_output(ends[0], output, size, &deadline);
    bool ended = reap(child, &status, &deadline);
    close(ends[0]);
    if (ended)
        return WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
    kill(-child, SIGKILL);
    kill(child, SIGKILL);
    deadline = deadline_in(1);
    reap(child, &status, &deadline);
    error_format(err, RNGCKPT_ERR_TIMEOUT, "%s did not end within %g s", process->argv[0], process->timeout);
    return -1;
}

int process_ask(const char *const *argv, double timeout, char *output, size_t size, rngckpt_error_t *err)
{
    return process_check(&(process_t){.argv = argv, .timeout = timeout}, output, size, err);
}

int process_check(const process_t *process, char *output, size_t size, rngckpt_error_t *err)
{
    const char *const *argv = process->argv;
    int status = process_run(process, output, size, err);
    if (status == 127)
        return error_set(err, RNGCKPT_ERR_IO, "%s cannot be run", argv[0]);
    if (status > 0)
        return error_set(err, RNGCKPT_ERR_IO, "%s says: %.*s", argv[0], (int)strcspn(output, "\n"), output);
    return status ? err->code : 0;
}

double process_age(void)
{
    char text[1024] = "";
    struct timespec now;
    int fd = open("/proc/self/stat", O_RDONLY | O_CLOEXEC);
    const char *field = fd >= 0 && read(fd, text, sizeof text - 1) > 0 ? strrchr(text, ')') : NULL;
    if (fd >= 0)
        close(fd);
    for (int number = 2; field && number < 22; number++) /* field 22 is the start, in ticks since boot */
        field = strchr(field + 1, ' ');
    if (!field || clock_gettime(CLOCK_BOOTTIME, &now) != 0)
        return 365 * 86400.0;
    return (double)now.tv_sec - (double)strtoull(field, NULL, 10) / (double)sysconf(_SC_CLK_TCK);
}

pid_t process_parent(pid_t pid, char name[16])
{
    char text[256];
    text_format(text, sizeof text, "/proc/%d/stat", pid);
    int fd = open(text, O_RDONLY | O_CLOEXEC);
    ssize_t got = fd < 0 ? -1 : read(fd, text, sizeof text - 1);
    if (fd >= 0)
        close(fd);
    text[got > 0 ? got : 0] = name[0] = '\0';
    const char *start = strchr(text, '(');
    const char *end = strrchr(text, ')');
    if (!start || !end || strlen(end) < sizeof ") S ")
        return 0;
    text_format(name, 16, "%.*s", (int)(end - start - 1), start + 1);
    return (pid_t)strtol(end + strlen(") S "), NULL, 10);
}
