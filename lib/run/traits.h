/* What tells one run from another: a JSON object of [digest, masked digest] by name. No value is stored, since
 * variables may hold secrets. */
#ifndef RNGCKPT_RUN_TRAITS_H
#define RNGCKPT_RUN_TRAITS_H

#include "manifest/json.h"

/* The traits of the run that starts. */
typedef struct {
    json_t *given;  /* each with its kind and its time after the digests */
    json_t *probed; /* the same, or null for one that cannot be known yet */
    rngckpt_probe_f *probe;
} traits_t;

int traits_make(traits_t *traits, const rngckpt_traits_t *given, rngckpt_error_t *err);
void traits_free(traits_t *traits);

/* Add to a record's traits those that it lacks. False if memory ran out. */
bool traits_store(const traits_t *traits, json_t *stored);

/* Release 0.1.0 put a weight before the digests. Keep the traits that told its runs apart, in today's form. */
void traits_upgrade(json_t *stored);

typedef enum {
    TRAIT_SAME,
    TRAIT_UNKNOWN,
    TRAIT_MASKED, /* only what the masks leave out differs */
    TRAIT_OTHER,
    TRAIT_ADDED, /* the record lacks it */
    TRAIT_GONE
} likeness_t;

typedef struct {
    const char *name;
    likeness_t likeness;
    uint32_t kind;
    double made;
} comparison_t;

typedef void comparison_f(void *arg, const comparison_t *comparison);

void traits_compare(traits_t *traits, const json_t *stored, comparison_f *note, void *arg);

/* Whether the record has this run's value of the trait. */
bool traits_share(traits_t *traits, const json_t *stored, const char *name);

#endif
