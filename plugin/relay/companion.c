#include "relay/companion.h"

#include "base/process.h"
#include "base/text.h"

#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

static void start(companion_t *companion, const relay_options_t *options, const char *const *argv)
{
    int ends[2];
    if (companion->pid || socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) != 0)
        return;
    process_t helper = {.argv = argv, .envp = options->environment, .input = ends[1], .prepare = process_block_signals};
    pid_t pid = process_start(&helper, STDERR_FILENO);
    close(ends[1]);
    if (pid > 0)
        *companion = (companion_t){pid, ends[0], companion->status};
    else
        close(ends[0]);
}

void companion_start(companion_t *companion, const relay_options_t *options)
{
    char rank[16];
    text_format(rank, sizeof rank, "%u", options->rank);
    start(companion, options, (const char *[]){options->helper, HELPER_BESIDE_TASK, options->step, rank, NULL});
}

void companion_start_for_script(companion_t *companion, const relay_options_t *options)
{
    start(companion, options, (const char *[]){options->helper, HELPER_BESIDE_SCRIPT, NULL});
}

void companion_reaped(companion_t *companion, pid_t pid, int status)
{
    if (pid != companion->pid)
        return;
    companion_tell(companion, NULL);
    companion->pid = 0;
    companion->status = WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

void companion_tell(companion_t *companion, const task_end_t *end)
{
    if (companion->input < 0)
        return;
    if (end)
        send(companion->input, end, sizeof *end, MSG_DONTWAIT | MSG_NOSIGNAL);
    close(companion->input);
    companion->input = -1;
}
