/* What is known of a resume, and the line that says it. Every rank knows the same. */
#ifndef RNGCKPT_CHECK_VERDICT_H
#define RNGCKPT_CHECK_VERDICT_H

#include "base/bytes.h"
#include "check/subject.h"

#define VERDICT_NOT_EXACT "not exact"
#define VERDICT_VERIFIED "verified"
#define VERDICT_UNCHECKED "unchecked"

/* Why less could be compared than all. A later one outweighs an earlier. */
typedef enum {
    GAP_NONE,
    GAP_UNEVEN_LOG,
    GAP_DAMAGED_LOG,
    GAP_NO_STEP,
    GAP_NO_DIGESTS,
    GAP_EXCHANGE,
    GAP_MARKS,
    GAP_COUNT
} gap_t;

typedef struct {
    int64_t step;
    uint32_t world_size;
    uint32_t identical; /* repeated steps */
    uint32_t begun;     /* the same, of which the log has only the beginning */
    uint32_t gap;
    uint32_t doubt; /* an rngckpt_doubt */
    uint32_t doubt_rank;
    uint32_t strict;
    difference_t difference;
} findings_t;

bool verdict_is_bad(const findings_t *findings);

/* Append the line, without its "rng-ckpt: ". `reason` explains the doubt. */
void verdict_line(const findings_t *findings, const char *reason, bytes_t *line);

/* The members of the journal's event. */
json_t *verdict_json(const findings_t *findings, const char *reason);

#endif
