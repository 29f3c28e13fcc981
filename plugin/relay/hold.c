#include "relay/hold.h"

#include "base/deadline.h"
#include "base/process.h"
#include "base/stop_signals.h"
#include "relay/proc.h"

#include <signal.h>
#include <unistd.h>

enum {
    DEPTH_MAX = 64
};

static size_t find(const hold_t *hold, pid_t pid)
{
    size_t index = 0;
    while (index < hold->count && hold->scripts[index] != pid)
        index++;
    return index;
}

static bool handles_any(pid_t pid, uint64_t signals)
{
    proc_status_t status = proc_status(pid);
    for (int number = 1; number < NSIG; number++)
        if (signals & signal_bit(number) && proc_handles(pid, &status, number))
            return true;
    return false;
}

static bool is_script(pid_t pid, pid_t program)
{
    return proc_is_shell(pid) || proc_waits_for_child(pid) || !proc_was_given_rank(program, pid);
}

/* Lists the processes between the program and the relay, from below. One that has lost its parent still has the top. */
static size_t list_ancestors(pid_t program, pid_t top, pid_t ancestors[DEPTH_MAX])
{
    char name[16];
    size_t count = 0;
    for (pid_t pid = process_parent(program, name); pid != getpid(); pid = process_parent(pid, name)) {
        if (pid <= 1 || count == DEPTH_MAX - 1) {
            count = 0;
            break;
        }
        ancestors[count++] = pid;
    }
    if (top && top != program && (!count || ancestors[count - 1] != top))
        ancestors[count++] = top;
    return count;
}

/* A signal gets no further down than the first process that does not handle it. */
static void freeze_above(hold_t *hold, const clients_t *clients, pid_t program, pid_t top)
{
    pid_t ancestors[DEPTH_MAX];
    uint64_t signals = hold->signals;
    for (size_t i = list_ancestors(program, top, ancestors); i-- && hold->count < HOLD_MAX;) {
        pid_t pid = ancestors[i];
        if (handles_any(pid, signals))
            continue;
        signals = hold->for_all;
        if (find(hold, pid) == hold->count && !clients_is_asking(clients, pid) && is_script(pid, program) &&
            kill(pid, SIGSTOP) == 0)
            hold->scripts[hold->count++] = pid;
    }
}

void hold_freeze(hold_t *hold, const clients_t *clients, pid_t top)
{
    for (size_t i = 0; i < clients->count; i++)
        if (clients->items[i].closing)
            freeze_above(hold, clients, clients->items[i].pid, top);
}

bool hold_is_frozen(const hold_t *hold, pid_t pid)
{
    size_t index = find(hold, pid);
    return index >= hold->ending && index < hold->count;
}

/* All get SIGTERM before any can see that another has ended. */
void hold_dismiss(hold_t *hold)
{
    if (hold->dismissed == 0 && hold->count)
        hold->dismissed = clock_seconds();
    for (size_t i = hold->ending; i < hold->count; i++) {
        hold->may_go_on |= handles_any(hold->scripts[i], signal_bit(SIGTERM));
        kill(hold->scripts[i], SIGTERM);
    }
    for (; hold->ending < hold->count; hold->ending++)
        kill(hold->scripts[hold->ending], SIGCONT);
}

bool hold_has_scripts(const hold_t *hold)
{
    for (size_t i = 0; i < hold->count; i++)
        if (proc_status(hold->scripts[i]).alive)
            return true;
    return false;
}
