/* Ranks that run at their own pace and never talk. Each marks its state after every walk, so it can be killed at any
 * moment and loses at most one walk.
 *
 *   marks [WALKS [MICROSECONDS_PER_WALK]] */
#include <rngckpt.h>

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static rngckpt_error_t err;

static void check(int code)
{
    if (code == 0)
        return;
    (void)fprintf(stderr, "marks: %s\n", err.text);
    exit(1);
}

/* How long a random walk stays within 10 of its start. */
static int64_t walk(void)
{
    int64_t length = 0;
    for (int place = 0; abs(place) < 10; length++)
        place += random() & 1 ? 1 : -1;
    return length;
}

int main(int argc, char **argv)
{
    long walks = argc > 1 ? strtol(argv[1], NULL, 10) : 1000000;
    long pause = argc > 2 ? strtol(argv[2], NULL, 10) : 0;
    int64_t done = 0;
    int64_t total = 0;
    rngckpt_t *ctx = rngckpt_open(NULL, &err);
    check(err.code);
    const unsigned rank = rngckpt_info(ctx)->rank;

    srandom(1 + rank);
    check(rngckpt_add_random(ctx, &err));
    check(rngckpt_add_bytes(ctx, "total", &total, sizeof total, &err));
    int code = rngckpt_restore_mark(ctx, &done, &err);
    check(code == RNGCKPT_NONE ? 0 : code);
    (void)fprintf(stderr, "%u starts at %" PRId64 "\n", rank, done);

    while (done < walks) {
        total += walk();
        check(rngckpt_mark(ctx, ++done, &err));
        if (done % 10000000 == 0) /* what survives the loss of the node */
            check(rngckpt_store_mark(ctx, &err));
        if (pause)
            usleep((useconds_t)pause);
    }
    printf("%u result %" PRId64 " %.3f\n", rank, total, (double)total / (double)done);
    rngckpt_close(ctx);
    return 0;
}
