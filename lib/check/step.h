/* One rank's fingerprints of one step, as they are stored. */
#ifndef RNGCKPT_CHECK_STEP_H
#define RNGCKPT_CHECK_STEP_H

#include "check/subject.h"

typedef struct {
    print_t checksum;
    int64_t step;
    uint32_t world_size;
    uint32_t collectives; /* the program's collective calls so far */
    uint32_t calls;       /* of rngckpt_fingerprint in this step */
    uint16_t size;        /* of the items */
    uint16_t ended;       /* no more calls came in this step */
    uint8_t items[648];   /* each is a subject, the length of a name, a print_t, and the name */
} prints_t;

/* A name that the step has already is folded into its item. Those that find no room share one. */
void step_add(prints_t *step, uint32_t subject, const char *name, print_t print);

/* Compare the items that both have. Returns whether there were any. */
bool step_compare(const prints_t *one, const prints_t *other, uint32_t rank, difference_t *first);

#endif
