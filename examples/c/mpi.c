/* An MPI program with a checkpoint file of its own, which stops and is requeued on the stop signal.
 *
 *   mpi STEPS [MILLISECONDS_PER_STEP]     sbatch --rng-ckpt ... */
#include <mpi.h>
#include <rngckpt.h>

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static struct {
    int64_t step;
    double energy;
} model;

static rngckpt_error_t err;

static void require(int holds, const char *cause)
{
    if (holds)
        return;
    (void)fprintf(stderr, "mpi: %s\n", cause);
    MPI_Abort(MPI_COMM_WORLD, 1);
    exit(1);
}

static void resume(rngckpt_t *ctx)
{
    char path[4096];
    int code = rngckpt_latest(ctx, path, sizeof path, NULL, &err);
    if (code == RNGCKPT_NONE)
        return;
    require(code == 0, err.text);
    FILE *file = fopen(path, "rb");
    require(file && fread(&model, sizeof model, 1, file) == 1 && fclose(file) == 0, "cannot read the checkpoint");
    require(rngckpt_restore(ctx, path, model.step, &err) == 0, err.text);
}

/* The states first, then the rename: a kill between the two leaves the last checkpoint with its own states. */
static void checkpoint(rngckpt_t *ctx, int rank)
{
    require(rngckpt_save(ctx, "model.bin", model.step, &err) == 0, err.text);
    if (rank)
        return;
    FILE *file = fopen("model.new", "wb");
    require(file && fwrite(&model, sizeof model, 1, file) == 1 && fflush(file) == 0 && fsync(fileno(file)) == 0 &&
                fclose(file) == 0 && rename("model.new", "model.bin") == 0,
            "cannot write the checkpoint");
}

int main(int argc, char **argv)
{
    int rank = 0;
    int stop = 0;
    long steps = argc > 1 ? strtol(argv[1], NULL, 10) : 100;
    long pause = argc > 2 ? strtol(argv[2], NULL, 10) : 0;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    srand48(1 + rank);
    rngckpt_t *ctx = rngckpt_open(NULL, &err);
    require(ctx && rngckpt_add_drand48(ctx, &err) == 0, err.text);
    resume(ctx);

    while (model.step < steps && !stop) {
        double kick = drand48();
        MPI_Allreduce(MPI_IN_PLACE, &kick, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
        model.energy = 0.99 * model.energy + kick;
        model.step++;
        usleep((useconds_t)pause * 1000);
        require(rngckpt_should_stop(ctx, &stop, &err) == 0, err.text);
        if (stop || model.step % 50 == 0)
            checkpoint(ctx, rank);
    }
    if (!stop)
        printf("%d result %a %a\n", rank, model.energy, drand48());
    rngckpt_close(ctx);
    MPI_Finalize();
    return 0;
}
