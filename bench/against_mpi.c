/* Under srun: runs of saves, in turn with runs of MPI_Gatherv and a durable write of as many bytes as the manifest
 * has. The first run includes connecting and the saves that go through PMIx; the totals count them. */
#include "measure.h"

#include <mpi.h>
#include <sys/stat.h>

enum {
    TURNS = 20
};

static unsigned char state[2 * STATE_SIZE];
static int rank;
static int ranks;

static double time_saves(rngckpt_t *ctx, long count)
{
    static int64_t step;
    MPI_Barrier(MPI_COMM_WORLD);
    double start = now();
    for (long save = 0; save < count; save++)
        check(rngckpt_save(ctx, "ours", step++, &err));
    return (now() - start) / (double)count;
}

/* Without `tell`, a rank goes on before its state is durable, and never learns whether it was written. */
static double time_mpi(rngckpt_t *ctx, long count, int tell)
{
    struct stat manifest;
    check(stat("ours.rng.json", &manifest));
    int size = (int)(manifest.st_size / ranks);
    char *all = malloc((size_t)ranks * (size_t)size);
    int *sizes = calloc(2 * (size_t)ranks, sizeof *sizes);
    check(!all || !sizes);
    for (int i = 0; i < ranks; i++) {
        sizes[i] = size;
        sizes[ranks + i] = i * size;
    }
    MPI_Barrier(MPI_COMM_WORLD);
    double start = now();
    for (long save = 0; save < count; save++) {
        MPI_Gatherv(state, size, MPI_BYTE, all, sizes, sizes + ranks, MPI_BYTE, 0, MPI_COMM_WORLD);
        if (rank == 0)
            write_durably(all, (size_t)ranks * (size_t)size);
        if (tell)
            MPI_Bcast(&(int){0}, 1, MPI_INT, 0, MPI_COMM_WORLD);
    }
    double time = (now() - start) / (double)count;
    /* Ranks that are done sleep here. In MPI's barrier they would spin, and slow the writer on a small machine. */
    check(rngckpt_agree(ctx, &err));
    free(sizes);
    free(all);
    return time;
}

static void report(const char *peer_name, const double *saves, double *peer, long count)
{
    char what[120];
    double ours[TURNS];
    double totals[2] = {0};
    for (int turn = 0; turn < TURNS; turn++) {
        totals[0] += ours[turn] = saves[turn];
        totals[1] += peer[turn];
    }
    (void)snprintf(what, sizeof what, "%ld saves of %d ranks against %s (%.2fx in total)", TURNS * count, ranks,
                   peer_name, totals[0] / totals[1]);
    print_ratio(what, ours, peer, TURNS, 1e3, "ms");
}

int main(int argc, char **argv)
{
    const long count = argc > 1 ? strtol(argv[1], NULL, 10) : 10;
    double times[3][TURNS];
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    rngckpt_t *ctx = rngckpt_open(NULL, &err);
    check(!ctx || rngckpt_add_bytes(ctx, "state", state, STATE_SIZE, &err));
    fill(state, sizeof state, (uint64_t)rank);
    for (int turn = 0; turn < TURNS; turn++) {
        times[0][turn] = time_saves(ctx, count);
        times[1][turn] = time_mpi(ctx, count, 0);
        times[2][turn] = time_mpi(ctx, count, 1);
    }
    if (rank == 0) {
        report("gather and write", times[0], times[1], count);
        report("gather, write and broadcast", times[0], times[2], count);
        printf("point real %d %g %g\n", ranks, median(times[0], TURNS) * 1e3, median(times[1], TURNS) * 1e3);
    }
    rngckpt_close(ctx);
    MPI_Finalize();
    return 0;
}
