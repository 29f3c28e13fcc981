/* What tells one run from another. Traits are a JSON object of [weight, digest, masked digest] by name; no value is
 * stored, since variables may hold secrets. */
#ifndef RNGCKPT_RUN_TRAITS_H
#define RNGCKPT_RUN_TRAITS_H

#include "manifest/json.h"

/* NULL on failure. */
json_t *traits_make(const rngckpt_trait_t *traits, size_t count, rngckpt_error_t *err);

/* Give each of `traits` its weight in `earlier`, if that is greater. False if memory ran out. */
bool traits_keep_weights(json_t *traits, const json_t *earlier);

typedef struct {
    const char *name;
    uint32_t weight; /* the greater of the two */
    bool one_sided;  /* only one of the runs has the trait */
    bool masked;     /* only what the masks leave out differs */
} difference_t;

typedef void difference_f(void *arg, const difference_t *difference);

void traits_compare(const json_t *one, const json_t *other, difference_f *note, void *arg);

#endif
