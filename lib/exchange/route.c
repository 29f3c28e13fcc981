#include "exchange/route.h"

#include "exchange/launcher.h"
#include "exchange/pmix_link.h"
#include "exchange/rendezvous.h"
#include "store/notes.h"

bool route_on_pmix(const group_t *group)
{
    return group->channel.exchange.arg == &group->fence;
}

static int check_pmix(const group_t *group, rngckpt_error_t *err)
{
    launcher_t place = launcher_read();
    if (!place.has_pmix)
        return error_set(err, RNGCKPT_ERR_EXCHANGE,
                         "the %u ranks have no PMIx to reach each other; launch with --rng-ckpt or --mpi=pmix, pass an "
                         "exchange to rngckpt_open, or set RNGCKPT_EXCHANGE=single if they are independent",
                         group->fence.world_size);
    if (group->caller.gather && (place.rank != group->fence.rank || place.world_size != group->fence.world_size))
        return error_set(err, RNGCKPT_ERR_EXCHANGE, "PMIx has other ranks than the program; unset RNGCKPT_EXCHANGE");
    return pmix_link_load(err);
}

static int agree(group_t *group, rngckpt_error_t *err)
{
    return round_run(&group->channel, &(round_t){.purpose = PURPOSE_JOIN}, err);
}

/* Over the caller's exchange. No rank connects unless all can: a stray connection can get the step killed. */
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
    const fence_t *fence = &group->fence;
    char token[128];
    path_t prefix;
    group->mailbox = (mailbox_t){.rank = fence->rank, .world_size = fence->world_size, .timeout = fence->timeout};
    if (!settings->dir.text[0])
        return error_set(err, RNGCKPT_ERR_EXCHANGE, "the job has no directory");
    pmix_link_token(token, sizeof token);
    if (note_path(&prefix, settings->dir.text, &settings->job, token, err))
        return err->code;
    return mailbox_create(&group->mailbox, prefix.text, err);
}

static int check_mailbox(void *arg, const rngckpt_buffer_t *requests, rngckpt_buffer_t *replies, rngckpt_error_t *err)
{
    (void)requests, (void)replies;
    return mailbox_check(arg, err);
}

/* Uses the present exchange to set up the next. On failure `obstacle` says why, unless sockets were not wanted. */
static bool go_direct(group_t *group, rngckpt_error_t *obstacle)
{
    error_clear(obstacle);
    if (group->no_sockets || rendezvous(&group->channel, &group->direct, obstacle))
        return false;
    group->channel.exchange = direct_exchange(&group->direct);
    return true;
}

static void explain_files(const group_t *group, const rngckpt_error_t *obstacle)
{
    if (group->fence.rank == 0 && obstacle->code)
        warner_say(
            &group->settings->warner,
            "exchanging through files, which is slower, because the ranks cannot connect (%s); allow TCP between "
            "the nodes, or set RNGCKPT_ADDRESS",
            obstacle->text);
}

/* PMIx is of no use here, so the files come first. */
static int start_without_data(group_t *group, rngckpt_error_t *err)
{
    rngckpt_error_t other;
    if (create_mailbox(group, err))
        return error_prefix(err, "this site's PMIx fences carry no data, and the ranks cannot use files instead: ");
    group->channel.exchange = mailbox_exchange(&group->mailbox);
    if (!go_direct(group, &other) && !group->channel.broken.code)
        explain_files(group, &other);
    return 0;
}

int route_start(group_t *group, rngckpt_error_t *err)
{
    bool carries = false;
    if (group->routed || group->fence.world_size == 1)
        return 0;
    group->routed = true;
    if (group->caller.gather) {
        bool demanded = group->pinned || group->leave_early;
        if (group->try_pmix && negotiate_pmix(group, err) && !demanded && !group->channel.broken.code)
            error_clear(err);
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
    if (go_direct(group, &obstacle))
        return 0;
    if (group->caller.gather && !group->no_sockets && !group->channel.broken.code) {
        group->channel.exchange = group->caller;
        return 0;
    }
    create_mailbox(group, err);
    round_t round = {.purpose = PURPOSE_CONNECT, .decide = check_mailbox, .arg = &group->mailbox};
    if (round_run(&group->channel, &round, err) == 0) {
        group->channel.exchange = mailbox_exchange(&group->mailbox);
        explain_files(group, &obstacle);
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
