#include "check/verdict.h"

#include "base/text.h"
#include "manifest/json.h"

static const char *const gaps[GAP_COUNT] = {
    [GAP_NONE] = "the state matches; no step was repeated",
    [GAP_UNEVEN_LOG] = "the state matches; the ranks did not fingerprint the same steps",
    [GAP_DAMAGED_LOG] = "the state matches; the log of fingerprints is damaged",
    [GAP_NO_STEP] = "no step was made, before which the state would have been compared",
    [GAP_NO_DIGESTS] = "the checkpoint has no digests of its state",
    [GAP_EXCHANGE] = "the ranks could not reach each other",
    [GAP_MARKS] = "each rank went on from a mark of its own",
};

bool verdict_is_bad(const findings_t *findings)
{
    bool is_likely = findings->doubt == RNGCKPT_LIKELY || (findings->doubt == RNGCKPT_INTENDED && findings->strict);
    return findings->difference.found || findings->doubt == RNGCKPT_CERTAIN || (is_likely && !findings->identical);
}

static bool is_verified(const findings_t *findings)
{
    return (findings->identical || findings->begun) && findings->gap == GAP_NONE && findings->doubt <= RNGCKPT_POSSIBLE;
}

void verdict_line(const findings_t *findings, const char *reason, bytes_t *line)
{
    const difference_t *difference = &findings->difference;
    bool by_doubt = verdict_is_bad(findings) && !difference->found;
    char text[1024];
    text_format(text, sizeof text, "resumed from step %lld: ", (long long)findings->step);
    bytes_add_text(line, text);
    if (difference->found)
        text_format(text, sizeof text, VERDICT_NOT_EXACT ": %s; %s", difference_phrase(difference).text,
                    subject_remedy(difference->subject));
    else if (by_doubt)
        text_format(text, sizeof text, VERDICT_NOT_EXACT ": step %lld, rank %u: ", (long long)findings->step,
                    findings->doubt_rank);
    else if (is_verified(findings) && !findings->identical)
        text_format(text, sizeof text,
                    VERDICT_VERIFIED " (the state matches, and the interrupted step begins with the same batch and "
                                     "generators on %u rank%s)",
                    findings->world_size, findings->world_size == 1 ? "" : "s");
    else if (is_verified(findings))
        text_format(text, sizeof text,
                    VERDICT_VERIFIED " (the state matches, and %u repeated %s identical on %u rank%s)",
                    findings->identical, findings->identical == 1 ? "step is" : "steps are", findings->world_size,
                    findings->world_size == 1 ? "" : "s");
    else if (findings->identical && findings->gap == GAP_NONE)
        text_format(text, sizeof text,
                    VERDICT_UNCHECKED " (the repeated steps are identical, but later ones may not be)");
    else
        text_format(text, sizeof text, VERDICT_UNCHECKED " (%s)", gaps[findings->gap % GAP_COUNT]);
    bytes_add_text(line, text);
    bytes_add_text(line, *reason && !by_doubt ? ". Note: " : "");
    bytes_add_text(line, reason);
    if (!line->failed)
        text_make_printable(line->data);
}

json_t *verdict_json(const findings_t *findings, const char *reason)
{
    bytes_t line = {0};
    bool bad = verdict_is_bad(findings);
    const char *word = bad ? VERDICT_NOT_EXACT : is_verified(findings) ? VERDICT_VERIFIED : VERDICT_UNCHECKED;
    verdict_line(findings, reason, &line);
    json_t *members = json_pack("{sI ss so}", "step", (json_int_t)findings->step, "verdict", word, "text",
                                jsonx_lossy(line.failed ? "" : line.data));
    if (findings->difference.found)
        json_object_set_new(members, "first_difference", difference_json(&findings->difference));
    else if (bad)
        json_object_set_new(members, "first_difference",
                            json_pack("{sI sI so}", "step", (json_int_t)findings->step, "rank",
                                      (json_int_t)findings->doubt_rank, "what", jsonx_lossy(reason)));
    bytes_free(&line);
    return members;
}
