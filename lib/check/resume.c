#include "check/resume.h"

#include "check/digests.h"

#include <string.h>

typedef struct {
    int64_t step;
    uint32_t collectives;
    uint32_t calls;
    uint64_t ended;
} outline_t;

/* A request, cut after its last step. The reply has no steps, and is followed by the reason. */
typedef struct {
    findings_t findings;
    uint32_t may_wait;
    uint32_t count;
    outline_t steps[STEPS_MAX];
} opening_t;

#define OPENING_SIZE offsetof(opening_t, steps)

typedef struct {
    difference_t difference;
    uint32_t compared;
    uint32_t whole;
} report_t;

typedef struct {
    const resume_t *resume;
    uint32_t world_size;
    bytes_t reply;
} meeting_t;

static bool is_alike(const outline_t *one, const outline_t *other)
{
    return one->step == other->step && one->collectives == other->collectives &&
           (one->calls == other->calls || (one->ended && other->ended));
}

static int reply_all(meeting_t *meeting, rngckpt_buffer_t *replies, rngckpt_error_t *err)
{
    round_reply_all(replies, meeting->world_size, meeting->reply.data, meeting->reply.size);
    return meeting->reply.failed ? error_memory(err) : 0;
}

static int join_openings(void *arg, const rngckpt_buffer_t *requests, rngckpt_buffer_t *replies, rngckpt_error_t *err)
{
    meeting_t *meeting = arg;
    opening_t all = {0};
    bool any_steps = false;
    for (uint32_t rank = 0; rank < meeting->world_size; rank++) {
        opening_t one = {0};
        uint32_t alike = 0;
        if (requests[rank].size < OPENING_SIZE || requests[rank].size > sizeof one)
            return round_malformed(err);
        memcpy(&one, requests[rank].data, requests[rank].size);
        all = rank ? all : one;
        while (alike < all.count && alike < one.count && is_alike(&all.steps[alike], &one.steps[alike]))
            alike++;
        all.count = alike;
        any_steps |= one.count > 1; /* a kill can come between two ranks' first steps */
        all.may_wait &= one.may_wait;
        all.findings.gap = one.findings.gap > all.findings.gap ? one.findings.gap : all.findings.gap;
        difference_keep_first(&all.findings.difference, &one.findings.difference);
    }
    if (any_steps && !all.count && !all.findings.gap)
        all.findings.gap = GAP_UNEVEN_LOG;
    bytes_add(&meeting->reply, &all, OPENING_SIZE);
    bytes_add(&meeting->reply, meeting->resume->reason.data, meeting->resume->reason.size);
    return reply_all(meeting, replies, err);
}

/* A failure costs the check, and nothing else. `reply` gets at least `size` bytes. */
static bool meet(resume_t *resume, group_t *group, round_t *round, size_t size)
{
    rngckpt_error_t err;
    meeting_t meeting = {resume, resume->findings.world_size, {0}};
    error_clear(&err);
    round->purpose = PURPOSE_CHECK;
    round->arg = &meeting;
    bool met = !group_round(group, round, &err) && round->reply.size >= size;
    round->arg = NULL;
    bytes_free(&meeting.reply);
    if (!met)
        resume->findings.gap = GAP_EXCHANGE;
    return met;
}

bool resume_begin(resume_t *resume, group_t *group, bool may_wait)
{
    findings_t *findings = &resume->findings;
    opening_t opening = {.findings = *findings, .count = resume->logged.count};
    opening.may_wait = may_wait && digests_can_wait(resume->differing);
    if (resume->differing)
        opening.findings.difference = digests_first(resume->differing, findings->step, group->channel.exchange.rank);
    for (uint32_t i = 0; i < opening.count; i++) {
        const prints_t *step = &resume->logged.steps[i];
        opening.steps[i] = (outline_t){step->step, step->collectives, step->calls, step->ended};
    }
    round_t round = {.request = {&opening, OPENING_SIZE + opening.count * sizeof(outline_t)}, .decide = join_openings};
    if (!meet(resume, group, &round, OPENING_SIZE))
        return false;
    memcpy(&opening, round.reply.data, OPENING_SIZE);
    *findings = opening.findings;
    findings->difference.name[sizeof findings->difference.name - 1] = '\0';
    bytes_cut(&resume->reason, 0);
    bytes_add(&resume->reason, (const char *)round.reply.data + OPENING_SIZE, round.reply.size - OPENING_SIZE);
    resume->logged.count = findings->gap || opening.count > resume->logged.count ? 0 : opening.count;
    if (findings->doubt == RNGCKPT_CERTAIN) /* it names the cause, and a difference would only be its effect */
        findings->difference.found = false;
    if (findings->difference.found && opening.may_wait) {
        findings->difference.found = false;
        resume->gap_if_loaded = findings->gap;
        findings->gap = GAP_NO_STEP;
    }
    return !findings->difference.found && findings->doubt != RNGCKPT_CERTAIN &&
           (resume->logged.count || findings->gap == GAP_NO_STEP);
}

bool resume_is_due(const resume_t *resume)
{
    const prints_t *logged = &resume->logged.steps[resume->next];
    const prints_t *now = &resume->window.now;
    return resume->next < resume->logged.count && logged->step == now->step && logged->calls == now->calls;
}

static int join_reports(void *arg, const rngckpt_buffer_t *requests, rngckpt_buffer_t *replies, rngckpt_error_t *err)
{
    meeting_t *meeting = arg;
    report_t all = {.compared = true, .whole = true};
    for (uint32_t rank = 0; rank < meeting->world_size; rank++) {
        report_t one;
        if (requests[rank].size != sizeof one)
            return round_malformed(err);
        memcpy(&one, requests[rank].data, sizeof one);
        all.compared &= one.compared;
        all.whole &= one.whole;
        difference_keep_first(&all.difference, &one.difference);
    }
    bytes_add(&meeting->reply, &all, sizeof all);
    return reply_all(meeting, replies, err);
}

static bool compare_one(resume_t *resume, group_t *group, const prints_t *logged)
{
    findings_t *findings = &resume->findings;
    uint32_t rank = group->channel.exchange.rank;
    report_t report = {.whole = logged && (logged->ended || logged->calls)};
    if (findings->gap == GAP_NO_STEP) {
        report.difference = digests_first(resume->differing, findings->step, rank);
        findings->gap = resume->gap_if_loaded;
    }
    if (logged && logged->step == resume->window.now.step)
        report.compared = step_compare(&resume->window.now, logged, rank, &report.difference);
    round_t round = {.request = {&report, sizeof report}, .decide = join_reports};
    if (!meet(resume, group, &round, sizeof report))
        return false;
    memcpy(&report, round.reply.data, sizeof report);
    difference_keep_first(&findings->difference, &report.difference);
    *(report.whole ? &findings->identical : &findings->begun) += report.compared && !report.difference.found;
    return !findings->difference.found && findings->identical < resume->wanted && resume->next < resume->logged.count;
}

bool resume_compare(resume_t *resume, group_t *group, int64_t step)
{
    bool more = true;
    if (!resume->logged.count)
        return compare_one(resume, group, NULL);
    while (more && resume->logged.steps[resume->next].step <= step)
        more = compare_one(resume, group, &resume->logged.steps[resume->next++]);
    return more;
}

void resume_free(resume_t *resume)
{
    bytes_free(&resume->reason);
    json_decref(resume->differing);
}
