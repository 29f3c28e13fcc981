/* Making a relay of the task's process. */
#include "relay/relay.h"

#include "base/process.h"
#include "base/relay_protocol.h"
#include "base/text.h"
#include "relay/clients.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/signalfd.h>
#include <unistd.h>

/* It keeps nothing of slurmstepd's open, and nothing of its memory can be read or dumped. proctrack/linuxproc signals
 * no process that is named slurmstepd. */
static void become_relay(int listener, int signals)
{
    void (*set_title)(const char *, ...) = NULL;
    void *symbol = dlsym(RTLD_DEFAULT, "setproctitle");
    prctl(PR_SET_DUMPABLE, 0);
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    memcpy(&set_title, &symbol, sizeof set_title);
    if (set_title)
        set_title("rng-ckpt relay");
    prctl(PR_SET_NAME, RELAY_PROCESS_NAME);
    listener = fcntl(listener, F_DUPFD, RELAY_SIGNALS_FD + 1);
    signals = fcntl(signals, F_DUPFD, RELAY_SIGNALS_FD + 1);
    dup2(listener, RELAY_LISTENER_FD);
    dup2(signals, RELAY_SIGNALS_FD);
    int null = open("/dev/null", O_RDWR);
    dup2(null, STDIN_FILENO);
    dup2(null, STDOUT_FILENO);
    process_close_from(RELAY_SIGNALS_FD + 1);
}

static int open_listener(char name[RELAY_NAME_SIZE])
{
    struct sockaddr_un address;
    uint64_t random = 0;
    ssize_t ignored = getrandom(&random, sizeof random, GRND_NONBLOCK);
    (void)ignored;
    text_format(name, RELAY_NAME_SIZE, RELAY_SOCKET_START "%d.%016" PRIx64, getpid(), random);
    socklen_t size = relay_address(name, &address);
    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd >= 0 && (bind(fd, (struct sockaddr *)&address, size) != 0 || listen(fd, CLIENTS_MAX) != 0)) {
        close(fd);
        return -1;
    }
    return fd;
}

int relay_start(const relay_options_t *options, char name[RELAY_NAME_SIZE], rngckpt_error_t *err)
{
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, &before);
    int listener = open_listener(name);
    int signals = listener < 0 ? -1 : signalfd(-1, &all, SFD_CLOEXEC | SFD_NONBLOCK);
    pid_t child = signals < 0 ? -1 : fork();
    if (child >= 0 && options->own_group) /* in both, since either may run first */
        setpgid(child, child);
    if (child > 0) {
        become_relay(listener, signals);
        relay_run(options, child);
    }
    int code = child < 0 ? error_errno(err, "cannot start the relay") : 0;
    if (child == 0)
        prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (listener >= 0)
        close(listener);
    if (signals >= 0)
        close(signals);
    sigprocmask(SIG_SETMASK, &before, NULL);
    return code;
}
