#include "relay/relay.h"

#include "base/deadline.h"
#include "base/stop_signals.h"
#include "relay/clients.h"
#include "relay/companion.h"
#include "relay/proc.h"
#include "relay/witness.h"

#include <signal.h>
#include <sys/signalfd.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <sysexits.h>
#include <unistd.h>

#define SECONDS_FOR_OWN_SIGNAL 0.2 /* Slurm may signal the child before the relay */
#define SECONDS_BLOCKED 0.3        /* a signal that is blocked for less is only blocked around a fork */

enum {
    MILLISECONDS_PER_LOOK = 50,
    SECONDS_FOR_TRAPS = 2,        /* for a script that we end */
    SECONDS_FOR_OWN_HANDLER = 60, /* how long a requeue waits for a program that handles the signal without us */
    SECONDS_FOR_COMPANION = 3600,
    SECONDS_FOR_SIGTERM = 30,
    SECONDS_FOR_ORPHANS = 2,
    SECONDS_FOR_SCRIPT = 1 /* to get its own SIGTERM, before its srun returns */
};

typedef struct {
    const relay_options_t *options;
    clients_t clients;
    companion_t companion;
    int companion_status;
    int witness;
    int witness_apart; /* -1 unless the relay leads its process group */

    pid_t child;
    bool ended;
    int status;

    uint64_t held;        /* stop signals that the child has no handler for yet */
    double blocked_since; /* it has had one of those blocked, or 0 */
    bool terminated;      /* SIGTERM has come */
    bool term_for_all;    /* and every process has it */
    double own_handler_until;

    bool frozen;      /* the child is a script whose program has stopped, and is kept from going on */
    double dismissed; /* when we then told it to end, or 0 */
} relay_t;

/* A signal that asks for the end is never held, even if it is a stop signal. */
static bool may_hold(int number)
{
    return number != SIGTERM && number != SIGINT && number != SIGHUP;
}

static void send_to_child(const relay_t *relay, int number)
{
    if (!relay->ended && !(relay->frozen && number == SIGCONT))
        kill(relay->child, number);
}

static bool handles(const relay_t *relay, const proc_status_t *child, int number)
{
    return child->caught & signal_bit(number) || proc_system_call(relay->child) == SYS_rt_sigtimedwait;
}

static void deliver_held(relay_t *relay)
{
    if (!relay->held)
        return;
    proc_status_t child = proc_status(relay->child);
    if (!(child.blocked & relay->held))
        relay->blocked_since = 0;
    else if (relay->blocked_since == 0)
        relay->blocked_since = clock_seconds();
    bool awaited = relay->blocked_since != 0 && clock_seconds() - relay->blocked_since > SECONDS_BLOCKED;
    for (int number = 1; number < NSIG; number++) {
        uint64_t bit = signal_bit(number);
        if (relay->held & bit && (!child.known || handles(relay, &child, number) || (awaited && child.blocked & bit))) {
            relay->held &= ~bit;
            send_to_child(relay, number);
        }
    }
}

/* A child that makes itself a group's leader, as timeout does, would have stayed in the task's group had it been the
 * task's top process. So what is sent to that group goes to the child's too. */
static void pass_to_own_group(const relay_t *relay, int number, bool for_all)
{
    bool missed = for_all && !relay->ended && getpgid(relay->child) == relay->child;
    if (relay->witness_apart >= 0 && !witness_has_had(relay->witness_apart, number, missed) && missed)
        killpg(relay->child, number);
}

static void take_signal(relay_t *relay, int number)
{
    uint64_t bit = signal_bit(number);
    bool stop = relay->options->stop_signals & bit;
    if (stop)
        clients_stop(&relay->clients);
    proc_status_t child = relay->ended ? (proc_status_t){0} : proc_status(relay->child);
    bool handled = !relay->ended && handles(relay, &child, number);
    bool for_all = witness_has_had(relay->witness, number, handled || child.blocked & bit);
    pass_to_own_group(relay, number, for_all);
    if (number == SIGTERM) {
        relay->terminated = true;
        relay->term_for_all = for_all;
    }
    if (stop && handled && relay->options->rank == 0 && !relay->options->script && !relay->clients.used)
        relay->own_handler_until = clock_seconds() + SECONDS_FOR_OWN_HANDLER;
    if (for_all)
        return;
    if (stop && may_hold(number) && child.known && !handled && !(child.ignored & bit)) {
        relay->held |= bit;
        clients_unhandled(&relay->clients);
    } else {
        send_to_child(relay, number);
    }
}

static void reap(relay_t *relay)
{
    int status = 0;
    for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG)) > 0;) {
        if (pid == relay->child) {
            relay->ended = true;
            relay->status = status;
            relay->held = 0;
        } else if (pid == relay->companion.pid) {
            companion_tell(&relay->companion, NULL);
            relay->companion.pid = 0;
            relay->companion_status = WIFEXITED(status) ? WEXITSTATUS(status) : -1;
        }
    }
}

/* Wait for something to happen, and deal with it. */
static void turn(relay_t *relay, bool briefly)
{
    struct pollfd fds[CLIENTS_MAX + 2] = {{.fd = RELAY_SIGNALS_FD, .events = POLLIN}};
    struct signalfd_siginfo info;
    poll(fds, 1 + clients_list(&relay->clients, fds + 1), briefly ? MILLISECONDS_PER_LOOK : -1);
    clients_serve(&relay->clients);
    while (read(RELAY_SIGNALS_FD, &info, sizeof info) == sizeof info)
        if (info.ssi_signo != SIGCHLD && !(info.ssi_signo == SIGPIPE && (pid_t)info.ssi_pid == getpid()))
            take_signal(relay, (int)info.ssi_signo);
    reap(relay);
    if (relay->ended)
        clients_serve(&relay->clients);
    deliver_held(relay);
    relay->options->report->used = relay->clients.used;
    relay->options->report->same_dir = relay->clients.same_dir;
}

static bool expects_stop(const relay_t *relay)
{
    return relay->clients.stop || relay->terminated;
}

/* A script would take the status 0 of a program that has stopped for the end of its work. A task's script that has
 * dealt with the signal itself is left to do so. */
static void hold_script(relay_t *relay)
{
    if (clients_closing(&relay->clients) && !relay->ended && !relay->frozen && relay->dismissed == 0 &&
        (relay->options->script || relay->clients.unhandled) && proc_is_shell(relay->child))
        relay->frozen = kill(relay->child, SIGSTOP) == 0;
    clients_let_leave(&relay->clients);
    if (relay->frozen && !clients_at_work(&relay->clients, expects_stop(relay))) {
        relay->frozen = false;
        relay->dismissed = clock_seconds();
        send_to_child(relay, SIGTERM);
        send_to_child(relay, SIGCONT);
    }
}

static void keep_requeue_waiting(relay_t *relay)
{
    relay_report_t *report = relay->options->report;
    if (relay->clients.used || clock_seconds() > relay->own_handler_until)
        relay->own_handler_until = 0;
    report->saving = clients_leader_saving(&relay->clients, expects_stop(relay)) || relay->own_handler_until != 0;
    report->requeue = report->saved = relay->clients.end.kind == END_SAVED;
    if (!report->saving)
        companion_tell(&relay->companion, NULL);
    else if (relay->companion_status == BESIDE_DONE) /* one that has failed is not tried again */
        companion_start(&relay->companion, relay->options);
}

/* Programs outlive a launcher that the signal has killed, and get the SIGTERM that it did not pass on. */
static void watch_task(relay_t *relay)
{
    for (;;) {
        turn(relay,
             relay->held || relay->frozen || relay->ended || relay->dismissed != 0 || relay->own_handler_until != 0);
        keep_requeue_waiting(relay);
        hold_script(relay);
        if (relay->ended && relay->terminated && !relay->term_for_all) {
            clients_signal(&relay->clients, SIGTERM);
            relay->term_for_all = true;
        }
        bool over = relay->ended || (relay->dismissed != 0 && clock_seconds() - relay->dismissed > SECONDS_FOR_TRAPS);
        if (over && !clients_at_work(&relay->clients, expects_stop(relay)))
            return;
    }
}

/* A shell reports a signal that killed its program as 128 + N. */
static bool died_of(const relay_t *relay, uint64_t signals)
{
    int number = WIFSIGNALED(relay->status) ? WTERMSIG(relay->status) : WEXITSTATUS(relay->status) - 128;
    return relay->ended && signals & signal_bit(number);
}

/* A script that ends with 128 + N has trapped the signal, and may have seen to its own restart. */
static task_end_t judge(relay_t *relay)
{
    const relay_options_t *options = relay->options;
    task_end_t end = relay->clients.end;
    end.terminated = relay->terminated;
    bool interrupted = relay->terminated || died_of(relay, options->stop_signals);
    if (clients_leader_unsaved(&relay->clients) && (relay->status == 0 || !interrupted))
        end.kind = END_UNSAVED;
    else if (!relay->clients.saved && relay->clients.stop && WIFSIGNALED(relay->status) &&
             died_of(relay, options->stop_signals) && !atomic_flag_test_and_set(options->requeue_claimed))
        end.kind = END_KILLED;
    return end;
}

static void await_companion(relay_t *relay)
{
    deadline_t deadline = deadline_in(SECONDS_FOR_COMPANION);
    while (relay->companion.pid && deadline_slice(&deadline))
        turn(relay, true);
}

/* Gives one of the BESIDE_ values, or another if the helper has failed. */
static int hand_over(relay_t *relay, const task_end_t *end)
{
    relay_report_t *report = relay->options->report;
    report->requeue = end->kind == END_SAVED || end->kind == END_KILLED;
    if (relay->companion.input < 0) /* it may still be leaving */
        await_companion(relay);
    if (end->kind != END_PLAIN || relay->options->script) {
        relay->companion_status = -1;
        companion_start(&relay->companion, relay->options);
    }
    companion_tell(&relay->companion, end);
    await_companion(relay);
    int result = relay->companion_status;
    if (result == BESIDE_DONE || result == BESIDE_JOB_ENDS || result == BESIDE_UNFINISHED)
        *report = (relay_report_t){.used = report->used, .same_dir = report->same_dir};
    return result;
}

static void await_end_of_job(relay_t *relay)
{
    deadline_t deadline = deadline_in(SECONDS_FOR_SIGTERM);
    while (!relay->terminated && deadline_slice(&deadline))
        turn(relay, true);
    deadline = deadline_in(relay->options->script ? 0 : SECONDS_FOR_SCRIPT);
    deadline_poll(&deadline, NULL, 0);
}

/* proctrack/linuxproc loses the processes that a killed script leaves. An srun among them that waits for a dead node
 * would later kill the step with its number, which by then belongs to the job's next run. */
static void end_orphans(relay_t *relay)
{
    deadline_t deadline = deadline_in(SECONDS_FOR_ORPHANS);
    close(relay->witness);
    if (relay->witness_apart >= 0)
        close(relay->witness_apart);
    while (waitpid(-1, NULL, WNOHANG) >= 0 && deadline_slice(&deadline))
        poll(NULL, 0, 10);
    deadline = deadline_in(1);
    while (proc_kill_children() && deadline_slice(&deadline))
        while (poll(NULL, 0, 1) == 0 && waitpid(-1, NULL, WNOHANG) > 0)
            continue;
}

__attribute__((noreturn)) static void end_as(int status)
{
    if (WIFSIGNALED(status)) {
        sigset_t one;
        sigemptyset(&one);
        sigaddset(&one, WTERMSIG(status));
        (void)signal(WTERMSIG(status), SIG_DFL);
        sigprocmask(SIG_UNBLOCK, &one, NULL);
        kill(getpid(), WTERMSIG(status));
    }
    _exit(WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status));
}

__attribute__((noreturn)) static void run(relay_t *relay)
{
    const uint64_t endings = relay->options->stop_signals | signal_bit(SIGTERM);
    watch_task(relay);
    deadline_t deadline = deadline_in(died_of(relay, endings) ? SECONDS_FOR_OWN_SIGNAL : 0);
    while (!expects_stop(relay) && relay->dismissed == 0 && deadline_slice(&deadline))
        turn(relay, true);
    if (clients_at_work(&relay->clients, expects_stop(relay)))
        watch_task(relay);
    task_end_t end = judge(relay);
    /* What counts is the program that has saved, not a launcher that the stop has ended. */
    if (relay->clients.saved && (relay->dismissed != 0 || died_of(relay, endings)))
        relay->status = 0;
    int result = hand_over(relay, &end);
    if (result == BESIDE_JOB_ENDS)
        await_end_of_job(relay);
    if (relay->options->script && relay->terminated)
        end_orphans(relay);
    if (relay->status == 0 &&
        (result == BESIDE_UNFINISHED || (relay->options->script && relay->options->report->requeue)))
        _exit(EX_TEMPFAIL);
    end_as(relay->status);
}

void relay_run(const relay_options_t *options, pid_t child)
{
    run(&(relay_t){.options = options,
                   .clients = {.listener = RELAY_LISTENER_FD},
                   .companion = {.input = -1},
                   .witness = witness_start(false),
                   .witness_apart = getpgrp() == getpid() ? witness_start(true) : -1,
                   .child = child});
}
