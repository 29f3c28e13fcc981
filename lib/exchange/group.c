#include "exchange/group.h"

#include "base/limits.h"
#include "base/text.h"
#include "exchange/pmix/link.h"
#include "exchange/route.h"

#include <nettle/base16.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/random.h>
#include <sys/syscall.h>
#include <unistd.h>

static int single_gather(void *arg, const rngckpt_buffer_t *mine, rngckpt_buffer_t *all, rngckpt_error_t *err)
{
    (void)arg, (void)err;
    *all = *mine;
    return 0;
}

static int single_scatter(void *arg, const rngckpt_buffer_t *all, rngckpt_buffer_t *mine, rngckpt_error_t *err)
{
    (void)arg, (void)err;
    *mine = *all;
    return 0;
}

static const rngckpt_exchange_t single = {sizeof single, "single", NULL, 0, 1, single_gather, single_scatter};

static int adopt_caller(group_t *group, const rngckpt_exchange_t *given, rngckpt_error_t *err)
{
    if (given->size < sizeof *given || !given->gather || !given->scatter || given->rank >= given->world_size)
        return error_set(err, RNGCKPT_ERR_USAGE,
                         "an exchange needs its size, gather, scatter, and a rank below its world_size");
    group->caller = *given;
    text_format(group->caller_name, sizeof group->caller_name, "%s", given->name ? given->name : "caller");
    group->caller.name = group->caller_name;
    return 0;
}

static int apply_choice(group_t *group, const char *choice, bool *alone, rngckpt_error_t *err)
{
    if (strcmp(choice, "pmix") == 0)
        group->pinned = group->try_pmix = true;
    else if (strcmp(choice, "direct") == 0)
        group->leave_early = group->try_pmix = true;
    else if (strcmp(choice, "files") == 0)
        group->no_sockets = group->leave_early = group->try_pmix = true;
    else if (strcmp(choice, "single") == 0)
        *alone = true;
    else if (strcmp(choice, "caller") == 0 || strcmp(choice, "torch") == 0 || strcmp(choice, "torch.distributed") == 0)
        group->try_direct = group->try_pmix = false;
    else if (strcmp(choice, "auto") != 0)
        return error_set(err, RNGCKPT_ERR_USAGE,
                         "RNGCKPT_EXCHANGE is \"%s\"; use auto, pmix, direct, files, caller or single", choice);
    return 0;
}

int group_open(group_t *group, const settings_t *settings, rngckpt_error_t *err)
{
    const rngckpt_options_t *opts = &settings->options;
    const char *choice = env_text("RNGCKPT_EXCHANGE");
    rngckpt_error_t unknown_rank;
    bool alone = opts->flags & RNGCKPT_SINGLE;
    *group = (group_t){.settings = settings, .try_pmix = opts->flags & RNGCKPT_TRY_PMIX};
    group->try_direct = opts->flags & RNGCKPT_TRY_DIRECT;
    group->direct.parent.fd = -1;
    if ((opts->exchange && adopt_caller(group, opts->exchange, err)) ||
        (choice && apply_choice(group, choice, &alone, err)))
        return err->code;
    if (launcher_read(&group->launcher, &unknown_rank) && !alone && !opts->exchange)
        return (*err = unknown_rank).code;
    launcher_t place = group->launcher;
    if (alone)
        place = (launcher_t){.world_size = 1};
    else if (opts->exchange)
        place = (launcher_t){.rank = group->caller.rank, .world_size = group->caller.world_size};
    else if (!place.world_size && pmix_link_connect(&place.rank, &place.world_size, err))
        return err->code;
    if (place.world_size > LIMIT_RANKS)
        return error_set(err, RNGCKPT_ERR_LIMIT, "%u ranks are past the limit of %u", place.world_size, LIMIT_RANKS);
    if (channel_init(&group->channel, place.rank, place.world_size, err))
        return err->code;
    group->fence = (fence_t){.rank = place.rank, .world_size = place.world_size, .timeout = opts->timeout};
    group->mailbox = (mailbox_t){.rank = place.rank, .world_size = place.world_size, .timeout = opts->timeout};
    direct_init(&group->direct, place.rank, place.world_size, opts->timeout);
    group->channel.exchange = place.world_size == 1 ? single
                              : opts->exchange      ? group->caller
                                                    : fence_exchange(&group->fence);
    return 0;
}

/* A request to join is one byte, 't' if a thread other than the main one sends it over PMIx, and the context's name.
 * Threads that reach PMIx in different orders on different ranks would join each other's contexts. */
static int refuse_crossed(const group_t *group, const rngckpt_buffer_t *requests, rngckpt_error_t *err)
{
    for (uint32_t rank = 0; rank < group->fence.world_size; rank++) {
        const char *first = requests[0].data;
        const char *other = requests[rank].data;
        size_t size = requests[rank].size;
        if (!size)
            return round_malformed(err);
        if ((*first == 't' || *other == 't') &&
            (size != requests[0].size || memcmp(first + 1, other + 1, size - 1) != 0))
            return error_set(
                err, RNGCKPT_ERR_USAGE,
                "rank %u calls with the context \"%.*s\" while rank 0 calls with \"%s\"; " ROUND_THREADS_REMEDY, rank,
                (int)size - 1, other + 1, group->settings->name);
    }
    return 0;
}

static int name_run(void *arg, const rngckpt_buffer_t *requests, rngckpt_buffer_t *replies, rngckpt_error_t *err)
{
    group_t *group = arg;
    if (refuse_crossed(group, requests, err))
        return err->code;
    uint8_t random[sizeof group->run / 2];
    if (getrandom(random, sizeof random, 0) != sizeof random)
        return error_errno(err, "cannot get random bytes from the system");
    base16_encode_update(group->run, sizeof random, random);
    round_reply_all(replies, group->fence.world_size, group->run, sizeof group->run);
    return 0;
}

/* Peers learn of a failure at once when the connections end, so a broken group hangs up. */
static int run(group_t *group, round_t *round, rngckpt_error_t *err)
{
    int code = round_run(&group->channel, round, err);
    if (group->channel.broken.code)
        direct_close(&group->direct, true);
    return code;
}

static int join(group_t *group, rngckpt_error_t *err)
{
    char request[sizeof group->settings->name + 1];
    if (group->joined)
        return 0;
    if (route_start(group, err))
        return err->code;
    bool threaded = group->channel.pmix && syscall(SYS_gettid) != getpid();
    text_format(request, sizeof request, "%c%s", threaded ? 't' : '-', group->settings->name);
    round_t round = {.purpose = PURPOSE_JOIN, .request = {request, strlen(request)}, .decide = name_run, .arg = group};
    if (run(group, &round, err)) {
        if (err->code == RNGCKPT_ERR_USAGE) /* the exchange may lead to another context */
            group->channel.broken = *err;
        return err->code;
    }
    text_format(group->run, sizeof group->run, "%.*s", (int)round.reply.size, (const char *)round.reply.data);
    memcpy(&group->channel.tag, group->run, sizeof group->channel.tag);
    group->joined = true;
    return 0;
}

bool group_is_slow(const group_t *group)
{
    const rngckpt_exchange_t *usual =
        route_on_pmix(group) && group->aside.gather ? &group->aside : &group->channel.exchange;
    return usual->arg == &group->mailbox || (group->try_direct && usual->gather == group->caller.gather) ||
           (route_on_pmix(group) && group->pinned);
}

static int run_aside(group_t *group, round_t *round, rngckpt_error_t *err)
{
    rngckpt_exchange_t usual = group->channel.exchange;
    group->channel.exchange = group->aside;
    int code = run(group, round, err);
    group->channel.exchange = usual;
    return code;
}

static int join_and_run(group_t *group, round_t *round, rngckpt_error_t *err)
{
    rngckpt_error_t own = *err;
    error_clear(err);
    if (join(group, err) || !round)
        return err->code;
    *err = own;
    if (group->aside.gather && route_on_pmix(group)) {
        /* Each fence costs slurmstepd memory, so PMIx carries only the states. */
        if (round->purpose != PURPOSE_SAVE && round->purpose != PURPOSE_RESTORE && !group->pinned)
            return run_aside(group, round, err);
        /* Slurm gives up on a fence after 300 s, so the wait for a late rank happens here. */
        if (run_aside(group, &(round_t){.purpose = round->purpose, .step = round->step}, err))
            return err->code;
    }
    size_t weight = round->request.size + round->messages.size;
    weight = weight > round->weight ? weight : round->weight;
    round->hold = route_on_pmix(group) && !group->pinned && (group->leave_early || weight >= group->channel.allowance);
    if (run(group, round, err) || !round->held)
        return err->code;
    round->hold = false;
    return route_leave_pmix(group, err) ? err->code : run(group, round, err);
}

/* PMIx pairs the ranks' fences by their order alone, so it serves one call of a process at a time. */
int group_round(group_t *group, round_t *round, rngckpt_error_t *err)
{
    static atomic_flag pmix_in_use = ATOMIC_FLAG_INIT;
    group->channel.pmix = !group->channel.broken.code && route_may_use_pmix(group);
    if (group->channel.pmix && atomic_flag_test_and_set(&pmix_in_use))
        error_format(&group->channel.broken, RNGCKPT_ERR_USAGE,
                     "another thread of this process is in a collective call; " ROUND_THREADS_REMEDY);
    if (group->channel.broken.code)
        return (*err = group->channel.broken).code;
    int code = join_and_run(group, round, err);
    if (group->channel.pmix)
        atomic_flag_clear(&pmix_in_use);
    return code;
}

int group_join(group_t *group, rngckpt_error_t *err)
{
    return group->joined ? 0 : group_round(group, NULL, err);
}

void group_close(group_t *group, bool hang_up)
{
    direct_close(&group->direct, hang_up);
    mailbox_close(&group->mailbox, hang_up);
    bytes_free(&group->fence.buffer);
    channel_free(&group->channel);
}
