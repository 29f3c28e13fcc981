/* The digests of a rank's state: a JSON object by subject and name, kept among the states of its entry. */
#ifndef RNGCKPT_CHECK_DIGESTS_H
#define RNGCKPT_CHECK_DIGESTS_H

#include "check/subject.h"
#include "generators/states.h"

#define DIGESTS_NAME "rngckpt.digests"
#define DIGESTS_KIND "rngckpt.digests.1"

/* NULL if memory runs out. */
json_t *digests_make(const rngckpt_digest_t *items, size_t count);

/* NULL if the states have none that can be read. */
json_t *digests_read(const states_t *states);

/* Remove from `saved` what `present` has alike, and put `present`'s value beside each of the rest. */
void digests_subtract(json_t *saved, const json_t *present);

/* After digests_subtract: whether all that differs may still be loaded before the first step. */
bool digests_can_wait(json_t *differing);

/* After that: take one more look at an item. */
void digests_look_again(json_t *differing, const rngckpt_digest_t *item);

/* Call `found` for each item, the likeliest cause first. */
void digests_each(const json_t *digests, void (*found)(void *arg, uint32_t subject, const char *name), void *arg);
difference_t digests_first(const json_t *differing, int64_t step, uint32_t rank);

#endif
