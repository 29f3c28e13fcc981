/* GSL's generators for librngckpt. Header only, so that the library does not need GSL. */
#ifndef RNGCKPT_GSL_H
#define RNGCKPT_GSL_H

#include <gsl/gsl_rng.h>
#include <rngckpt.h>
#include <stdio.h>
#include <string.h>

static inline int rngckpt_gsl_get_(void *arg, void *state, size_t *size, rngckpt_error_t *err)
{
    const gsl_rng *rng = (const gsl_rng *)arg;
    (void)err;
    if (gsl_rng_size(rng) <= *size)
        memcpy(state, gsl_rng_state(rng), gsl_rng_size(rng));
    *size = gsl_rng_size(rng);
    return 0;
}

static inline int rngckpt_gsl_set_(void *arg, const void *state, size_t size, rngckpt_error_t *err)
{
    const gsl_rng *rng = (const gsl_rng *)arg;
    if (size != gsl_rng_size(rng)) {
        (void)snprintf(err->text, sizeof err->text, "it was saved with %zu bytes, but has %zu in this build of GSL",
                       size, gsl_rng_size(rng));
        return 1;
    }
    memcpy(gsl_rng_state(rng), state, size);
    return 0;
}

static inline int rngckpt_gsl_seed_(void *arg, const uint8_t *seed, rngckpt_error_t *err)
{
    uint32_t value = 0;
    (void)err;
    memcpy(&value, seed, sizeof value);
    gsl_rng_set((const gsl_rng *)arg, value >> 1); /* some generators refuse more than 31 bits */
    return 0;
}

/* Register `rng`, which is borrowed until rngckpt_close. A restore refuses the state of another gsl_rng_type. */
static inline int rngckpt_add_gsl(rngckpt_t *ctx, const char *name, gsl_rng *rng, rngckpt_error_t *err)
{
    char kind[128];
    const rngckpt_generator_t generator = {sizeof generator, kind, rngckpt_gsl_get_, rngckpt_gsl_set_,
                                           rngckpt_gsl_seed_};
    (void)snprintf(kind, sizeof kind, "gsl.%s", rng ? gsl_rng_name(rng) : "");
    return rngckpt_add_generator(ctx, name, rng ? &generator : NULL, rng, err);
}

#endif
