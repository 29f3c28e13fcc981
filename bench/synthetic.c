/* Jobs too large to run here. One process plays each rank in turn through the public calls, over an exchange that
 * records what rank 0 answers and replays it to the others. So it times every rank's own work, and no network. */
#include "measure.h"

#include <malloc.h>
#include <sys/stat.h>

enum {
    TURNS = 7,
    ROUNDS = 8,
    RESTORES = 300
};

static unsigned char state[STATE_SIZE];

static struct {
    uint32_t ranks;
    uint32_t playing;
    rngckpt_buffer_t *entries;        /* if not NULL, where ranks leave their requests and rank 0 finds them */
    rngckpt_buffer_t answers[ROUNDS]; /* to the last rank */
    size_t round;
} stage;

static void keep(rngckpt_buffer_t *place, const rngckpt_buffer_t *message)
{
    void *copy = realloc((void *)place->data, message->size);
    check(!copy);
    *place = (rngckpt_buffer_t){memcpy(copy, message->data, message->size), message->size};
}

static int gather(void *arg, const rngckpt_buffer_t *mine, rngckpt_buffer_t *all, rngckpt_error_t *cause)
{
    (void)arg, (void)cause;
    if (stage.entries)
        keep(&stage.entries[stage.playing], mine);
    for (uint32_t rank = 0; all && rank < stage.ranks; rank++)
        all[rank] = stage.entries ? stage.entries[rank] : *mine;
    return 0;
}

static int scatter(void *arg, const rngckpt_buffer_t *all, rngckpt_buffer_t *mine, rngckpt_error_t *cause)
{
    (void)arg, (void)cause;
    if (all)
        keep(&stage.answers[stage.round], &all[stage.ranks - 1]);
    *mine = all ? all[0] : stage.answers[stage.round];
    stage.round++;
    return 0;
}

/* Rounds 0 and 1 are the joining and an agreement, whose answer is also that to a save. */
static rngckpt_t *enter(uint32_t rank)
{
    rngckpt_exchange_t exchange = {sizeof exchange, "replay", NULL, rank, stage.ranks, gather, scatter};
    rngckpt_t *ctx = rngckpt_open(&(rngckpt_options_t){sizeof(rngckpt_options_t), .exchange = &exchange}, &err);
    stage.entries = NULL;
    stage.round = 0;
    check(!ctx || rngckpt_add_bytes(ctx, "state", state, sizeof state, &err) || rngckpt_agree(ctx, &err));
    return ctx;
}

static double save_as(rngckpt_t *ctx, uint32_t rank, rngckpt_buffer_t *entries)
{
    fill(state, sizeof state, rank);
    stage.entries = entries;
    stage.playing = rank;
    stage.round = 1;
    double start = now();
    check(rngckpt_save(ctx, "ours", 1, &err));
    double time = now() - start;
    rngckpt_close(ctx);
    return time;
}

static double time_plain_write(size_t size)
{
    char *bytes = malloc(size);
    check(!bytes);
    memset(bytes, 'x', size);
    double start = now();
    write_durably(bytes, size);
    double time = now() - start;
    free(bytes);
    return time;
}

static void forget_peak_memory(void)
{
    FILE *file = fopen("/proc/self/clear_refs", "w");
    check(!file || fputs("5", file) < 0 || fclose(file));
}

/* Returns the median time. Rank 0's memory includes the entries that it has received. */
static double build(uint32_t ranks, int report)
{
    double ours[TURNS];
    double peer[TURNS];
    double memory = 0;
    struct stat manifest = {0};
    rngckpt_buffer_t *entries = calloc(ranks, sizeof *entries);
    malloc_trim(0);
    double base = megabytes(getpid(), "VmRSS:");
    check(!entries);
    stage.ranks = ranks;
    for (int turn = 0; turn < TURNS; turn++) {
        forget_peak_memory();
        rngckpt_t *root = enter(0);
        for (uint32_t rank = 1; rank < ranks; rank++)
            save_as(enter(rank), rank, entries);
        unlink("ours.rng.json"), unlink("ours.rng.prev.json"), unlink("peer");
        sync();
        ours[turn] = save_as(root, 0, entries);
        memory = turn ? memory : megabytes(getpid(), "VmHWM:") - base;
        check(stat("ours.rng.json", &manifest));
        peer[turn] = time_plain_write((size_t)manifest.st_size);
    }
    if (report) {
        char what[80];
        double size = (double)manifest.st_size / 1e6;
        (void)snprintf(what, sizeof what, "building and writing a manifest against writing it, %u ranks", ranks);
        print_ratio(what, ours, peer, TURNS, 1e3, "ms");
        printf("| rank 0's memory for it against its size | %.0f MB | %.0f MB | %.2fx |\n", memory, size,
               memory / size);
    }
    for (uint32_t rank = 0; rank < ranks; rank++)
        free((void *)entries[rank].data);
    free(entries);
    return median(ours, TURNS);
}

/* Fills `times` for the last rank, and returns rank 0's. */
static double restore(double *times)
{
    static unsigned char expected[STATE_SIZE];
    rngckpt_t *ctx = enter(0);
    double start = now();
    check(rngckpt_restore(ctx, "ours", 1, &err));
    double root = now() - start;
    rngckpt_close(ctx);
    ctx = enter(stage.ranks - 1);
    for (int i = 0; i < RESTORES; i++) {
        stage.round = 2;
        start = now();
        check(rngckpt_restore(ctx, "ours", 1, &err));
        times[i] = now() - start;
    }
    rngckpt_close(ctx);
    fill(expected, sizeof expected, stage.ranks - 1);
    check(memcmp(expected, state, sizeof state) != 0);
    return root;
}

int main(void)
{
    static double few[RESTORES];
    static double many[RESTORES];
    for (uint32_t ranks = 16; ranks <= 65536; ranks *= 4) {
        double saving = build(ranks, ranks >= 16384);
        double restoring = restore(ranks == 16 ? few : many);
        if (ranks == 16384)
            print_ratio("a rank's restore at 16384 ranks against 16", many, few, RESTORES, 1e6, "us");
        printf("point synthetic %u %g %g %g\n", ranks, saving * 1e3, restoring * 1e3,
               median(ranks == 16 ? few : many, RESTORES) * 1e3);
    }
    return 0;
}
