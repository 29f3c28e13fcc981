/* Under srun: many saves in a row. Each node's first task prints how much its slurmstepd and the PMIx server's files
 * have grown by the middle and by the end, and rank 0 how the last saves compare with the first. */
#include "measure.h"

#include <ftw.h>

static double file_megabytes;

static int add_file(const char *path, const struct stat *status, int type, struct FTW *place)
{
    (void)path, (void)type, (void)place;
    file_megabytes += (double)status->st_blocks * 512 / 1e6;
    return 0;
}

/* The task's parent may be the relay. */
static int slurmstepd(void)
{
    int pid = getppid();
    while (strcmp(status_field(pid, "Name:\t"), "slurmstepd\n") != 0)
        pid = (int)strtol(status_field(pid, "PPid:"), NULL, 10);
    return pid;
}

static double footprint(void)
{
    const char *files = getenv("PMIX_SERVER_TMPDIR");
    file_megabytes = 0;
    check(!files || nftw(files, add_file, 8, FTW_PHYS));
    return megabytes(slurmstepd(), "VmRSS:") + file_megabytes;
}

int main(int argc, char **argv)
{
    static unsigned char state[STATE_SIZE];
    const char *local = getenv("SLURM_LOCALID");
    const int watcher = local && strcmp(local, "0") == 0;
    const size_t saves = argc > 1 ? strtoul(argv[1], NULL, 10) : 200;
    double *times = calloc(saves, sizeof *times);
    double start = watcher ? footprint() : 0;
    double middle = 0;
    rngckpt_t *ctx = rngckpt_open(NULL, &err);
    check(saves < 200 || !times || !ctx || rngckpt_add_bytes(ctx, "state", state, sizeof state, &err));
    const rngckpt_info_t *info = rngckpt_info(ctx);
    fill(state, sizeof state, info->rank);
    for (size_t save = 0; save < saves; save++) {
        double before = now();
        check(rngckpt_save(ctx, NULL, (int64_t)save, &err));
        times[save] = now() - before;
        if (watcher && save == saves / 2)
            middle = footprint();
    }
    if (watcher)
        printf("growth %.0f %.0f\n", middle - start, footprint() - start);
    if (info->rank == 0) {
        char what[80];
        (void)snprintf(what, sizeof what, "last 100 of %zu saves against the first 100, %u ranks", saves,
                       info->world_size);
        print_ratio(what, times + saves - 100, times, 100, 1e3, "ms");
    }
    rngckpt_close(ctx);
    free(times);
    return 0;
}
