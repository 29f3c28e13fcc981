#include "exchange/route.h"

#include "base/text.h"
#include "exchange/files/meeting.h"
#include "exchange/pmix/link.h"
#include "exchange/tcp/rendezvous.h"
#include "store/flag_files.h"

enum {
    SECONDS_TO_CONNECT = 10,
    SECONDS_TO_CONNECT_AT_START = 4 /* a job with a bad address must still start promptly */
};

bool route_on_pmix(const group_t *group)
{
    return group->channel.exchange.arg == &group->fence;
}

static int check_pmix(const group_t *group, rngckpt_error_t *err)
{
    const launcher_t place = group->launcher;
    if (!place.has_pmix)
        return error_set(err, RNGCKPT_ERR_EXCHANGE,
                         "the %u ranks have no PMIx to reach each other; launch with --rng-ckpt or --mpi=pmix, set "
                         "RNGCKPT_DIR to a shared directory, pass an exchange to rngckpt_open, or set "
                         "RNGCKPT_EXCHANGE=single if they are independent",
                         group->fence.world_size);
    if (group->caller.gather && (place.rank != group->fence.rank || place.world_size != group->fence.world_size))
        return error_set(err, RNGCKPT_ERR_EXCHANGE, "PMIx has other ranks than the program; unset RNGCKPT_EXCHANGE");
    return pmix_link_load(err);
}

static int agree(group_t *group, rngckpt_error_t *err)
{
    return round_run(&group->channel, &(round_t){.purpose = PURPOSE_JOIN}, err);
}

/* Over the exchange aside. No rank connects unless all can: a stray connection can get the step killed. */
static int negotiate_pmix(group_t *group, rngckpt_error_t *err)
{
    bool carries = false;
    check_pmix(group, err);
    if (agree(group, err))
        return err->code;
    fence_connect(&group->fence, err);
    if (agree(group, err))
        return err->code;
    if (!fence_probe(&group->fence, &carries, err) && !carries)
        error_format(err, RNGCKPT_ERR_EXCHANGE, "this site's PMIx fences carry no data; unset RNGCKPT_EXCHANGE");
    if (!agree(group, err))
        group->channel.exchange = fence_exchange(&group->fence);
    return err->code;
}

static int create_mailbox(group_t *group, rngckpt_error_t *err)
{
    const settings_t *settings = group->settings;
    char token[128];
    path_t prefix;
    if (!settings->dir.text[0])
        return error_set(err, RNGCKPT_ERR_EXCHANGE, "the job has no directory");
    pmix_link_token(token, sizeof token);
    if (flag_path(&prefix, settings->dir.text, &settings->job, token, err))
        return err->code;
    return mailbox_create(&group->mailbox, prefix.text, err);
}

static int check_mailbox(void *arg, const rngckpt_buffer_t *requests, rngckpt_buffer_t *replies, rngckpt_error_t *err)
{
    (void)requests, (void)replies;
    return mailbox_check(arg, err);
}

/* Uses the present exchange to set up the next. On failure `obstacle` says why, unless sockets were not wanted. */
static bool go_direct(group_t *group, double seconds, rngckpt_error_t *obstacle)
{
    error_clear(obstacle);
    if (group->no_sockets || rendezvous(&group->channel, &group->direct, seconds, obstacle))
        return false;
    group->channel.exchange = direct_exchange(&group->direct);
    return true;
}

static void explain_detour(const group_t *group, const rngckpt_error_t *obstacle)
{
    if (group->fence.rank == 0 && obstacle->code)
        warner_say(&group->settings->warner,
                   "exchanging through %s, which is slower, because the ranks cannot connect (%s); allow TCP between "
                   "the nodes, or set RNGCKPT_ADDRESS",
                   group->channel.exchange.name, obstacle->text);
}

static void go_on_from_files(group_t *group)
{
    rngckpt_error_t obstacle;
    group->channel.exchange = mailbox_exchange(&group->mailbox);
    if (go_direct(group, SECONDS_TO_CONNECT, &obstacle))
        mailbox_close(&group->mailbox, true);
    else if (!group->channel.broken.code)
        explain_detour(group, &obstacle);
}

/* PMIx is of no use here, so the files come first. */
static int start_without_data(group_t *group, rngckpt_error_t *err)
{
    if (create_mailbox(group, err))
        return error_prefix(err, "this site's PMIx fences carry no data, and the ranks cannot use files instead: ");
    go_on_from_files(group);
    return 0;
}

/* Steps that run at once, and contexts with different names, each have a card of their own. */
static void start_without_pmix(group_t *group, rngckpt_error_t *err)
{
    const settings_t *settings = group->settings;
    char what[160];
    path_t card;
    text_format(what, sizeof what, "meet.%u.%u.%s", group->launcher.step, group->fence.world_size, settings->name);
    if (flag_path(&card, settings->dir.text, &settings->job, what, err))
        return;
    if (meeting_hold(&group->mailbox, card.text, err)) {
        error_prefix(err, "the %u ranks have no PMIx, and did not meet in %s, which they must share: ",
                     group->fence.world_size, settings->dir.text);
        err->code = err->code == RNGCKPT_ERR_IO ? RNGCKPT_ERR_EXCHANGE : err->code;
    } else {
        go_on_from_files(group);
        if (group->no_sockets)
            agree(group, err);
    }
    meeting_end(&group->mailbox, card.text);
}

static void start_with_caller(group_t *group, rngckpt_error_t *err)
{
    rngckpt_error_t obstacle;
    bool direct = group->try_direct && go_direct(group, SECONDS_TO_CONNECT_AT_START, &obstacle);
    bool demanded = group->pinned || group->leave_early;
    if (group->channel.broken.code) {
        *err = group->channel.broken;
        return;
    }
    if (group->try_direct && !direct)
        explain_detour(group, &obstacle);
    group->aside = group->channel.exchange;
    if (group->try_pmix && !(group->try_direct && group->leave_early && !group->no_sockets) &&
        negotiate_pmix(group, err) && !demanded && !group->channel.broken.code)
        error_clear(err);
}

bool route_may_use_pmix(const group_t *group)
{
    if (group->routed || group->fence.world_size == 1)
        return route_on_pmix(group);
    return group->launcher.has_pmix && (!group->caller.gather || group->try_pmix);
}

int route_start(group_t *group, rngckpt_error_t *err)
{
    bool carries = false;
    if (group->routed || group->fence.world_size == 1)
        return 0;
    group->routed = true;
    if (group->caller.gather) {
        start_with_caller(group, err);
    } else if (!group->launcher.has_pmix && !group->pinned && group->settings->dir.text[0]) {
        start_without_pmix(group, err);
    } else if (!check_pmix(group, err) && !fence_connect(&group->fence, err) &&
               !fence_probe(&group->fence, &carries, err) && !carries) {
        start_without_data(group, err);
    }
    if (err->code)
        group->channel.broken = *err;
    return err->code;
}

int route_leave_pmix(group_t *group, rngckpt_error_t *err)
{
    rngckpt_error_t obstacle;
    error_clear(&obstacle);
    if (!(group->aside.gather && group->try_direct) && go_direct(group, SECONDS_TO_CONNECT, &obstacle))
        return 0;
    if (group->aside.gather && !group->no_sockets && !group->channel.broken.code) {
        group->channel.exchange = group->aside;
        return 0;
    }
    create_mailbox(group, err);
    round_t round = {.purpose = PURPOSE_CONNECT, .decide = check_mailbox, .arg = &group->mailbox};
    if (round_run(&group->channel, &round, err) == 0) {
        group->channel.exchange = mailbox_exchange(&group->mailbox);
        explain_detour(group, &obstacle);
        return 0;
    }
    if (group->channel.broken.code)
        return err->code;
    if (group->fence.rank == 0)
        warner_say(
            &group->settings->warner,
            "staying on PMIx, where each save takes more of slurmstepd's memory than the last: the ranks can use "
            "neither connections (%s) nor files (%s); set RNGCKPT_DIR to a shared directory",
            obstacle.text, err->text);
    group->pinned = true;
    error_clear(err);
    return 0;
}
