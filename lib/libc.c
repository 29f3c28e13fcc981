/* glibc's two global generators. Neither has a call that reads its state, so each is reached through the pointer that
 * a state-switching call returns. */
#include "base/error.h"

#include <stdlib.h>
#include <string.h>

/* random() keeps a word with its type and position, then as many words as that type needs. */
enum {
    RANDOM_TYPES = 5,
    RANDOM_MAX_WORDS = 64
};

static size_t random_size(int32_t first_word)
{
    static const size_t sizes[RANDOM_TYPES] = {8, 32, 64, 128, 256};
    return sizes[(uint32_t)first_word % RANDOM_TYPES];
}

/* Switch to a spare table, which makes glibc write its position into the live one. setstate() switches back. */
static int32_t *random_park(int32_t spare[2])
{
    return (int32_t *)(void *)initstate(1, (char *)spare, 2 * sizeof *spare);
}

static int random_get(void *arg, void *state, size_t *size, rngckpt_error_t *err)
{
    (void)arg, (void)err;
    int32_t spare[2];
    int32_t *live = random_park(spare);
    size_t needed = random_size(live[0]);
    if (needed <= *size)
        memcpy(state, live, needed);
    *size = needed;
    setstate((char *)live);
    return 0;
}

static int random_set(void *arg, const void *state, size_t size, rngckpt_error_t *err)
{
    (void)arg;
    int32_t spare[2];
    int32_t first = -1;
    int32_t *live = random_park(spare);
    size_t needed = random_size(live[0]);
    if (size == needed)
        memcpy(&first, state, sizeof first);
    int fits = first >= 0 && random_size(first) == size && (size_t)(first / RANDOM_TYPES) < size / sizeof first - 1;
    if (fits)
        memcpy(live, state, size);
    setstate((char *)live);
    return fits ? 0
                : error_set(err, RNGCKPT_ERR_GENERATOR,
                            "the saved table of %zu bytes does not fit the one in use, of %zu; call initstate() as the "
                            "saving program did",
                            size, needed);
}

static int random_seed(void *arg, const uint8_t *seed, rngckpt_error_t *err)
{
    int32_t words[RANDOM_MAX_WORDS] = {0};
    uint32_t seeds[RNGCKPT_SEED_SIZE / sizeof(uint32_t)];
    size_t size = sizeof words;
    memcpy(seeds, seed, sizeof seeds);
    /* srandom() has 32 bits, too few to keep thousands of ranks apart, so the rest goes into the table. */
    srandom(seeds[0]);
    random_get(arg, words, &size, err);
    for (size_t i = 1; i < sizeof seeds / sizeof *seeds && i + 1 < size / sizeof *words; i++)
        words[i + 1] ^= (int32_t)seeds[i];
    return random_set(arg, words, size, err);
}

int rngckpt_add_random(rngckpt_t *ctx, rngckpt_error_t *err)
{
    const rngckpt_generator_t generator = {sizeof generator, "glibc.random", random_get, random_set, random_seed};
    return rngckpt_add_generator(ctx, "libc.random", &generator, NULL, err);
}

/* The state is lcong48()'s argument: the value, the multiplier and the increment. */
typedef unsigned short drand48_state_t[7];

static uint64_t drand48_next(unsigned short from)
{
    unsigned short value[3] = {from, 0, 0};
    (void)nrand48(value);
    return value[0] | (uint64_t)value[1] << 16 | (uint64_t)value[2] << 32;
}

static int drand48_get(void *arg, void *state, size_t *size, rngckpt_error_t *err)
{
    (void)arg, (void)err;
    if (*size >= sizeof(drand48_state_t)) {
        /* seed48() resets the multiplier and increment, so learn them first by stepping private values. */
        uint64_t increment = drand48_next(0);
        uint64_t multiplier = drand48_next(1) - increment;
        drand48_state_t words = {0};
        memcpy(words, seed48(words), 3 * sizeof *words);
        for (int i = 0; i < 3; i++)
            words[3 + i] = (unsigned short)(multiplier >> 16 * i);
        words[6] = (unsigned short)increment;
        lcong48(words);
        memcpy(state, words, sizeof words);
    }
    *size = sizeof(drand48_state_t);
    return 0;
}

static int drand48_set(void *arg, const void *state, size_t size, rngckpt_error_t *err)
{
    (void)arg;
    drand48_state_t words;
    if (size != sizeof words)
        return error_set(err, RNGCKPT_ERR_GENERATOR, "its state has %zu bytes, not %zu", size, sizeof words);
    memcpy(words, state, size);
    lcong48(words);
    return 0;
}

static int drand48_seed(void *arg, const uint8_t *seed, rngckpt_error_t *err)
{
    drand48_state_t words;
    size_t size = sizeof words;
    drand48_get(arg, words, &size, err);
    memcpy(words, seed, 3 * sizeof *words);
    return drand48_set(arg, words, size, err);
}

int rngckpt_add_drand48(rngckpt_t *ctx, rngckpt_error_t *err)
{
    const rngckpt_generator_t generator = {sizeof generator, "posix.drand48", drand48_get, drand48_set, drand48_seed};
    return rngckpt_add_generator(ctx, "libc.drand48", &generator, NULL, err);
}
