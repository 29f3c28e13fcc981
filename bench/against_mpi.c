/* Under srun: runs of saves, in turn with runs of MPI_Gatherv and a durable write of as many bytes as the manifest
 * has. The first run includes connecting and the saves that go through PMIx; the last row counts them. */
#include "measure.h"

#include <mpi.h>
#include <sys/stat.h>

enum {
    TURNS = 20
};

int main(int argc, char **argv)
{
    static unsigned char state[2 * STATE_SIZE];
    const long run = argc > 1 ? strtol(argv[1], NULL, 10) : 10;
    double ours[TURNS];
    double peer[TURNS];
    double totals[2] = {0};
    int rank = 0;
    int ranks = 0;
    int size = 0;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    char *all = malloc((size_t)ranks * sizeof state);
    int *sizes = calloc(2 * (size_t)ranks, sizeof *sizes);
    rngckpt_t *ctx = rngckpt_open(NULL, &err);
    check(!all || !sizes || !ctx || rngckpt_add_bytes(ctx, "state", state, STATE_SIZE, &err));
    fill(state, sizeof state, (uint64_t)rank);

    for (int turn = 0; turn < TURNS; turn++) {
        struct stat manifest = {0};
        MPI_Barrier(MPI_COMM_WORLD);
        double start = now();
        for (long save = 0; save < run; save++)
            check(rngckpt_save(ctx, "ours", turn * run + save, &err));
        totals[0] += ours[turn] = (now() - start) / (double)run;

        check(stat("ours.rng.json", &manifest));
        size = (int)(manifest.st_size / ranks);
        for (int i = 0; i < ranks; i++) {
            sizes[i] = size;
            sizes[ranks + i] = i * size;
        }
        MPI_Barrier(MPI_COMM_WORLD);
        start = now();
        for (long save = 0; save < run; save++) {
            MPI_Gatherv(state, size, MPI_BYTE, all, sizes, sizes + ranks, MPI_BYTE, 0, MPI_COMM_WORLD);
            if (rank == 0)
                write_durably(all, (size_t)ranks * (size_t)size);
        }
        totals[1] += peer[turn] = (now() - start) / (double)run;
        /* Ranks that are done sleep here. In MPI's barrier they would spin, and slow the writer on a small machine. */
        check(rngckpt_agree(ctx, &err));
    }
    if (rank == 0) {
        char what[80];
        (void)snprintf(what, sizeof what, "save against MPI_Gatherv and a write, %d ranks", ranks);
        print_ratio(what, "1.5x", ours, peer, TURNS, 1e3, "ms");
        printf("| the same, mean of all %ld saves | %.3g ms | %.3g ms | %.2fx | 1.5x |\n", TURNS * run,
               totals[0] / TURNS * 1e3, totals[1] / TURNS * 1e3, totals[0] / totals[1]);
        printf("point real %d %g %g\n", ranks, median(ours, TURNS) * 1e3, median(peer, TURNS) * 1e3);
    }
    rngckpt_close(ctx);
    MPI_Finalize();
    free(sizes);
    free(all);
    return 0;
}
