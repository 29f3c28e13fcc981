/* The ready-made generators for C: random(), drand48() and GSL.
 *
 *   generators STEPS     runs until step STEPS, from the last save if there is one */
#include <gsl/gsl_randist.h>
#include <rngckpt_gsl.h>

#include <stdlib.h>

int main(int argc, char **argv)
{
    rngckpt_error_t err;
    double sum = 0;
    int64_t step = 0;
    rngckpt_t *ctx = rngckpt_open(NULL, &err);
    if (!ctx)
        return fprintf(stderr, "%s\n", err.text) != 0;
    const unsigned rank = rngckpt_info(ctx)->rank;
    gsl_rng *rng = gsl_rng_alloc(gsl_rng_env_setup());
    gsl_rng_set(rng, 1 + rank);
    srandom(1 + rank);
    srand48(1 + rank);

    int failed = rngckpt_add_random(ctx, &err) || rngckpt_add_drand48(ctx, &err) ||
                 rngckpt_add_gsl(ctx, "gauss", rng, &err) || rngckpt_add_bytes(ctx, "sum", &sum, sizeof sum, &err) ||
                 rngckpt_latest(ctx, NULL, 0, &step, &err) || rngckpt_restore(ctx, NULL, step, &err);
    if (!failed || err.code == RNGCKPT_NONE) {
        for (long steps = argc > 1 ? strtol(argv[1], NULL, 10) : 100; step < steps; step++)
            sum += (double)(random() % 1000) * drand48() * gsl_ran_gaussian(rng, 1);
        failed = rngckpt_save(ctx, NULL, step, &err);
    }
    if (failed)
        (void)fprintf(stderr, "%s\n", err.text);
    else
        printf("%u result %a\n", rank, sum);
    rngckpt_close(ctx);
    gsl_rng_free(rng);
    return failed != 0;
}
