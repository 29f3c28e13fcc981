#include "relay/companion.h"

#include "base/process.h"
#include "base/text.h"

#include <sys/socket.h>
#include <unistd.h>

void companion_start(companion_t *companion, const relay_options_t *options)
{
    char rank[16];
    int ends[2];
    if (companion->pid || socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) != 0)
        return;
    text_format(rank, sizeof rank, "%u", options->rank);
    const char *argv[] = {options->helper, HELPER_BESIDE_TASK, options->step, rank, NULL};
    process_t helper = {.argv = argv, .envp = options->environment, .input = ends[1], .prepare = process_block_signals};
    pid_t pid = process_start(&helper, STDERR_FILENO);
    close(ends[1]);
    if (pid > 0)
        *companion = (companion_t){pid, ends[0]};
    else
        close(ends[0]);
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
