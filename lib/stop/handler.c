#include "stop/handler.h"

#include "base/stop_signals.h"

#include <signal.h>
#include <unistd.h>

enum {
    SIGNALS = 32
};

/* A signal handler has no argument to reach a context by. */
static volatile sig_atomic_t signalled;
static volatile sig_atomic_t chaining[SIGNALS];
static struct sigaction earlier[SIGNALS];

/* A handler that the program installed between two of our installations may call us in turn. */
static void on_signal(int number, siginfo_t *info, void *context)
{
    const struct sigaction *next = &earlier[number];
    signalled = 1;
    if (next->sa_handler == SIG_DFL || next->sa_handler == SIG_IGN || chaining[number])
        return;
    chaining[number] = 1;
    if (next->sa_flags & SA_SIGINFO)
        next->sa_sigaction(number, info, context);
    else
        next->sa_handler(number);
    chaining[number] = 0;
}

void stop_handler_install(uint64_t signals, bool only_unhandled)
{
    struct sigaction ours = {.sa_sigaction = on_signal, .sa_flags = SA_SIGINFO | SA_RESTART};
    for (int number = 1; number < SIGNALS; number++) {
        struct sigaction present;
        if (!(signals & signal_bit(number)) || sigaction(number, NULL, &present) || present.sa_sigaction == on_signal ||
            (only_unhandled && present.sa_handler != SIG_DFL))
            continue;
        earlier[number] = present;
        sigaction(number, &ours, NULL);
    }
}

static pid_t sole_sender;

static void on_sigterm(int number, siginfo_t *info, void *context)
{
    (void)number;
    (void)context;
    if (info->si_pid == sole_sender && info->si_code == SI_QUEUE)
        _exit(0);
}

void rngckpt_shield(int owner)
{
    sole_sender = owner;
    sigaction(SIGTERM, &(struct sigaction){.sa_sigaction = on_sigterm, .sa_flags = SA_SIGINFO | SA_RESTART}, NULL);
}

bool stop_handler_has_run(void)
{
    return signalled;
}
