#include "relay/relay.h"

#include "base/deadline.h"
#include "base/stop_signals.h"
#include "relay/clients.h"
#include "relay/companion.h"
#include "relay/hold.h"
#include "relay/proc.h"
#include "relay/witness.h"

#include <signal.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <sysexits.h>
#include <unistd.h>

#define SECONDS_FOR_OWN_SIGNAL 0.2 /* Slurm may signal the child before the relay */
#define SECONDS_BLOCKED 0.3        /* a signal that is blocked for less is only blocked around a fork */

enum {
    MILLISECONDS_PER_LOOK = 50,
    MILLISECONDS_PER_GLANCE = 1000, /* at the time limit */
    SECONDS_FOR_TRAPS = 2,          /* for a script that handles the SIGTERM by which we end it */
    SECONDS_OF_SLACK = 90,          /* Slurm sends the job's --signal up to a minute early */
    SECONDS_FOR_OWN_HANDLER = 60,   /* how long a requeue waits for a program that handles the signal without us */
    SECONDS_FOR_COMPANION = 3600,
    SECONDS_FOR_SIGTERM = 30,
    SECONDS_FOR_ORPHANS = 2,
    SECONDS_FOR_SCRIPT = 1 /* to get its own SIGTERM, before its srun returns */
};

typedef struct {
    const relay_options_t *options;
    clients_t clients;
    companion_t companion;
    companion_t script_companion;
    limit_t limit;
    hold_t hold;
    int witness;
    int witness_apart; /* -1 unless the relay leads its process group */

    pid_t child;
    bool ended;
    int status;

    uint64_t held;        /* stop signals that the child has no handler for yet */
    double blocked_since; /* it has had one of those blocked, or 0 */
    double terminated;    /* when SIGTERM first came, or 0 */
    bool term_for_all;    /* and every process has it */
    double own_handler_until;
    double doubted;  /* when a stop signal came that may be the script's own, or 0 */
    bool not_a_stop; /* it was */
    bool near_limit;
    double stopped; /* when the programs were found to have stopped and ended, or 0 */
} relay_t;

/* A signal that asks for the end is never held, even if it is a stop signal. */
static bool may_hold(int number)
{
    return number != SIGTERM && number != SIGINT && number != SIGHUP;
}

static void send_to_child(const relay_t *relay, int number)
{
    if (!relay->ended && !(number == SIGCONT && hold_is_frozen(&relay->hold, relay->child)))
        kill(relay->child, number);
}

/* A stop signal to a step that the script may have signalled itself, and in which nothing has used the library, counts
 * only if the job's own --signal is due. */
static void settle_doubt(relay_t *relay)
{
    if (relay->doubted == 0 || (!relay->clients.used && !limit_knows(&relay->limit, relay->doubted)))
        return;
    uint32_t warning = relay->options->warning;
    relay->not_a_stop = !relay->clients.used && !relay->limit.shared->times.preempted &&
                        !(warning && limit_is_within(&relay->limit, warning + (double)SECONDS_OF_SLACK));
    relay->doubted = 0;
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
        if (relay->held & bit && (!child.known || (relay->not_a_stop && !relay->clients.used) ||
                                  proc_handles(relay->child, &child, number) || (awaited && child.blocked & bit))) {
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
    bool handled = !relay->ended && proc_handles(relay->child, &child, number);
    bool for_all = witness_has_had(relay->witness, number, handled || child.blocked & bit);
    pass_to_own_group(relay, number, for_all);
    if (number == SIGCONT)
        relay->limit.moved = relay->clients.continued = clock_seconds();
    if (stop || number == SIGTERM) {
        relay->hold.signals |= bit;
        relay->hold.for_all |= for_all ? bit : 0;
    }
    if (stop && relay->options->steered && !relay->clients.used) {
        relay->doubted = clock_seconds();
        relay->not_a_stop = false;
    }
    if (stop && handled && relay->options->script)
        companion_start_for_script(&relay->script_companion, relay->options);
    if (number == SIGTERM) {
        relay->terminated = relay->terminated != 0 ? relay->terminated : clock_seconds();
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
        } else if (pid == relay->limit.pid) {
            limit_take_answer(&relay->limit);
        }
        companion_reaped(&relay->companion, pid, status);
        companion_reaped(&relay->script_companion, pid, status);
    }
}

/* Only the leader of a group is told, and its ranks then stop with it. One that has done no work yet goes on. */
static bool watches_limit(const relay_t *relay)
{
    return relay->options->watches && !relay->clients.stop && !relay->clients.stray &&
           clients_leader_working(&relay->clients);
}

static void watch_limit(relay_t *relay)
{
    clients_t *clients = &relay->clients;
    relay->near_limit = watches_limit(relay) && limit_is_near(&relay->limit);
    if (watches_limit(relay) && limit_is_due(&relay->limit, clients->slowest_step, clients->slowest_save))
        clients_stop(clients);
}

/* Wait for something to happen, and deal with it. */
static void turn(relay_t *relay, bool briefly)
{
    struct pollfd fds[CLIENTS_MAX + 2] = {{.fd = RELAY_SIGNALS_FD, .events = POLLIN}};
    struct signalfd_siginfo info;
    int long_wait = watches_limit(relay) ? MILLISECONDS_PER_GLANCE : -1;
    poll(fds, 1 + clients_list(&relay->clients, fds + 1), briefly ? MILLISECONDS_PER_LOOK : long_wait);
    clients_serve(&relay->clients);
    while (read(RELAY_SIGNALS_FD, &info, sizeof info) == sizeof info)
        if (info.ssi_signo != SIGCHLD && !(info.ssi_signo == SIGPIPE && (pid_t)info.ssi_pid == getpid()))
            take_signal(relay, (int)info.ssi_signo);
    reap(relay);
    if (relay->ended)
        clients_serve(&relay->clients);
    settle_doubt(relay);
    deliver_held(relay);
    relay->options->report->used = relay->clients.used && !relay->clients.stray;
    relay->options->report->resumed = relay->clients.resumed;
    relay->options->report->same_dir = relay->clients.same_dir;
}

static bool expects_stop(const relay_t *relay)
{
    return relay->clients.stop || relay->terminated != 0;
}

static void hold_scripts(relay_t *relay)
{
    hold_freeze(&relay->hold, &relay->clients, relay->ended ? 0 : relay->child);
    clients_let_leave(&relay->clients);
    if (clients_at_work(&relay->clients, expects_stop(relay)))
        return;
    hold_dismiss(&relay->hold);
    if (relay->stopped == 0 && (relay->clients.saved || relay->script_companion.status == BESIDE_STOPPED))
        relay->stopped = clock_seconds();
}

/* After a stop, scripts get time to end by themselves, as long as the requeue can wait. */
static bool scripts_are_done(relay_t *relay)
{
    const hold_t *hold = &relay->hold;
    if (relay->ended && !hold_has_scripts(hold))
        return true;
    if (hold->may_go_on && clock_seconds() - hold->dismissed > SECONDS_FOR_TRAPS)
        return true;
    bool may_requeue = relay->stopped != 0 && (relay->options->script || relay->clients.led);
    return may_requeue && (clock_seconds() - relay->stopped > relay->options->patience ||
                           limit_is_within(&relay->limit, HANDOVER_SECONDS));
}

static void keep_requeue_waiting(relay_t *relay)
{
    relay_report_t *report = relay->options->report;
    if (relay->clients.used || clock_seconds() > relay->own_handler_until)
        relay->own_handler_until = 0;
    report->saving = clients_leader_saving(&relay->clients, expects_stop(relay) || relay->near_limit) ||
                     relay->own_handler_until != 0;
    report->requeue = report->saved = relay->clients.end.kind == END_SAVED;
    if (!report->saving)
        companion_tell(&relay->companion, NULL);
    else if (relay->companion.status == BESIDE_DONE) /* one that has failed is not tried again */
        companion_start(&relay->companion, relay->options);
}

/* Programs outlive a launcher that the signal has killed, and get the SIGTERM that it did not pass on. */
static void watch_task(relay_t *relay)
{
    for (;;) {
        turn(relay, relay->held || relay->hold.count || relay->ended || relay->stopped != 0 || relay->doubted != 0 ||
                        relay->own_handler_until != 0);
        watch_limit(relay);
        keep_requeue_waiting(relay);
        hold_scripts(relay);
        if (relay->ended && relay->terminated != 0 && !relay->term_for_all) {
            clients_signal(&relay->clients, SIGTERM);
            relay->term_for_all = true;
        }
        if (!clients_at_work(&relay->clients, expects_stop(relay)) && scripts_are_done(relay))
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
    const clients_t *clients = &relay->clients;
    end.warned = relay->hold.signals != 0;
    bool interrupted = relay->terminated != 0 || died_of(relay, options->stop_signals);
    if (clients_leader_unsaved(clients) && (relay->status == 0 || !interrupted)) {
        end.kind = END_UNSAVED;
    } else if (!clients->saved && clients->stop && (clients->used || !relay->not_a_stop) &&
               WIFSIGNALED(relay->status) && died_of(relay, options->stop_signals) &&
               !atomic_flag_test_and_set(options->requeue_claimed)) {
        end.kind = END_KILLED;
    } else if (end.kind == END_PLAIN && relay->terminated != 0 && !options->script &&
               (clients->led || (options->rank == 0 && (clients->used || died_of(relay, signal_bit(SIGTERM)))))) {
        end.kind = END_SIGTERM;
        end.program = (stopped_t){.saved = clients->saved_at > relay->terminated, .step = -1};
    }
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
    limit_close(&relay->limit);
    companion_tell(&relay->script_companion, NULL);
    report->requeue = end->kind == END_SAVED || end->kind == END_KILLED;
    if (relay->companion.input < 0) /* it may still be leaving */
        await_companion(relay);
    if (end->kind != END_PLAIN || relay->options->script) {
        relay->companion.status = -1;
        companion_start(&relay->companion, relay->options);
    }
    companion_tell(&relay->companion, end);
    await_companion(relay);
    int result = relay->companion.status;
    if (result == BESIDE_DONE || result == BESIDE_JOB_ENDS || result == BESIDE_UNFINISHED)
        *report = (relay_report_t){
            .used = report->used, .same_dir = report->same_dir, .resumed = report->resumed, .judged = true};
    return result;
}

static void await_end_of_job(relay_t *relay)
{
    deadline_t deadline = deadline_in(SECONDS_FOR_SIGTERM);
    while (relay->terminated == 0 && deadline_slice(&deadline))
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
    while (!expects_stop(relay) && relay->hold.dismissed == 0 && deadline_slice(&deadline))
        turn(relay, true);
    if (clients_at_work(&relay->clients, expects_stop(relay)))
        watch_task(relay);
    while (relay->doubted != 0 && relay->terminated == 0 && died_of(relay, relay->options->stop_signals))
        turn(relay, true);
    task_end_t end = judge(relay);
    /* What counts is the program that has saved, not a launcher that the stop has ended. */
    if (relay->clients.saved && (relay->hold.dismissed != 0 || died_of(relay, endings)))
        relay->status = 0;
    /* Rank 0's status speaks for a save on SIGTERM. Under --kill-on-bad-exit another's would cut that save short. */
    if (end.kind == END_PLAIN && relay->options->rank != 0 && relay->terminated != 0 &&
        relay->clients.saved_at > relay->terminated && died_of(relay, signal_bit(SIGTERM)))
        relay->status = 0;
    int result = hand_over(relay, &end);
    if (result == BESIDE_JOB_ENDS)
        await_end_of_job(relay);
    if (relay->options->script && relay->terminated != 0)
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
                   .script_companion = {.input = -1},
                   .limit = {.shared = options->limit, .helper = options->helper, .environment = options->environment},
                   .witness = witness_start(false),
                   .witness_apart = getpgrp() == getpid() ? witness_start(true) : -1,
                   .child = child});
}
