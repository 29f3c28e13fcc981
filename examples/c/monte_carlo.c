/* Each rank estimates pi from its own stream, and the job can be stopped and started again.
 *
 *   monte_carlo [STEPS [MILLISECONDS_PER_STEP]]
 *
 * Under --rng-ckpt the tally and the generator are saved together. Without it the program does what most do: it saves
 * its tally, and seeds again when it restarts. */
#include <rngckpt.h>

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum {
    DARTS = 10000,
    STEPS_PER_SAVE = 10
};

static struct {
    int64_t step;
    int64_t hits;
    double sum;
} tally;

static rngckpt_error_t err;

static void check(int code)
{
    if (code == 0)
        return;
    (void)fprintf(stderr, "monte_carlo: %s\n", err.text);
    exit(1);
}

static void resume(rngckpt_t *ctx)
{
    int64_t step = 0;
    check(rngckpt_add_drand48(ctx, &err));
    check(rngckpt_add_bytes(ctx, "tally", &tally, sizeof tally, &err));
    int code = rngckpt_latest(ctx, NULL, 0, &step, &err);
    if (code == RNGCKPT_NONE)
        return;
    check(code);
    check(rngckpt_restore(ctx, NULL, step, &err));
}

static void load_tally(const char *path)
{
    FILE *file = fopen(path, "rb");
    if (file && (fread(&tally, sizeof tally, 1, file) != 1 || fclose(file) != 0))
        exit(1);
}

static void save_tally(const char *path)
{
    char temporary[64];
    (void)snprintf(temporary, sizeof temporary, "%s.new", path);
    FILE *file = fopen(temporary, "wb");
    if (!file || fwrite(&tally, sizeof tally, 1, file) != 1 || fclose(file) != 0 || rename(temporary, path) != 0)
        exit(1);
}

static void throw_darts(void)
{
    for (int dart = 0; dart < DARTS; dart++) {
        double x = drand48();
        double y = drand48();
        tally.hits += x * x + y * y < 1;
        tally.sum += x;
    }
    tally.step++;
}

int main(int argc, char **argv)
{
    long steps = argc > 1 ? strtol(argv[1], NULL, 10) : 100;
    long pause = argc > 2 ? strtol(argv[2], NULL, 10) : 0;
    rngckpt_t *ctx = rngckpt_open(NULL, &err);
    check(err.code);
    const unsigned rank = rngckpt_info(ctx)->rank;
    const int exact = rngckpt_info(ctx)->dir != NULL;
    char own_file[32];
    (void)snprintf(own_file, sizeof own_file, "tally.%u", rank);

    srand48(1 + rank);
    if (exact)
        resume(ctx);
    else
        load_tally(own_file);
    if (rank == 0 && tally.step)
        (void)fprintf(stderr, "resumed at step %" PRId64 "\n", tally.step);

    while (tally.step < steps) {
        throw_darts();
        check(rngckpt_fingerprint(ctx, tally.step, "sum", &tally.sum, sizeof tally.sum, &err));
        usleep((useconds_t)pause * 1000);
        if (tally.step % STEPS_PER_SAVE == 0 && exact)
            check(rngckpt_save(ctx, NULL, tally.step, &err));
        else if (tally.step % STEPS_PER_SAVE == 0)
            save_tally(own_file);
    }
    printf("%u result %.6f %a\n", rank, 4.0 * (double)tally.hits / (double)(tally.step * DARTS), tally.sum);
    rngckpt_close(ctx);
    return 0;
}
