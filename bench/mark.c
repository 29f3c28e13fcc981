/* Under srun --rng-ckpt: rngckpt_mark against a memcpy of the same state. */
#include "measure.h"

enum {
    TURNS = 101,
    CALLS = 10000
};

int main(void)
{
    static _Alignas(64) unsigned char state[STATE_SIZE];
    static _Alignas(64) unsigned char copy[STATE_SIZE];
    void *(*volatile copier)(void *, const void *, size_t) = memcpy;
    double ours[TURNS];
    double peer[TURNS];
    rngckpt_t *ctx = rngckpt_open(NULL, &err);
    check(!ctx || rngckpt_add_bytes(ctx, "state", state, sizeof state, &err));
    fill(state, sizeof state, 1);
    for (int turn = 0; turn < TURNS; turn++) {
        double start = now();
        for (int call = 0; call < CALLS; call++)
            check(rngckpt_mark(ctx, call, &err));
        double middle = now();
        for (int call = 0; call < CALLS; call++)
            copier(copy, state, sizeof state);
        peer[turn] = (now() - middle) / CALLS;
        ours[turn] = (middle - start) / CALLS;
    }
    print_ratio("rngckpt_mark against memcpy", ours, peer, TURNS, 1e9, "ns");
    rngckpt_close(ctx);
    return 0;
}
