/* Each allocation fails in turn, the library's own (the linker sends them here) and jansson's. A call then does its
 * whole job or reports that memory ran out, on every rank, and what was stored before still restores. */
#include "support.h"

#include <errno.h>
#include <jansson.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker's names */
void *__real_malloc(size_t size);
void *__real_calloc(size_t count, size_t size);
void *__real_realloc(void *old, size_t size);
json_t *__real_json_loadb(const char *text, size_t size, size_t flags, json_error_t *cause);
json_t *__wrap_json_loadb(const char *text, size_t size, size_t flags, json_error_t *cause);
void *__wrap_malloc(size_t size);
void *__wrap_calloc(size_t count, size_t size);
void *__wrap_realloc(void *old, size_t size);

static _Thread_local long countdown = -1;
static atomic_bool struck;

static bool fails(void)
{
    if (countdown < 0 || countdown-- > 0)
        return false;
    struck = true;
    errno = ENOMEM;
    return true;
}

void *__wrap_malloc(size_t size)
{
    return fails() ? NULL : __real_malloc(size);
}

void *__wrap_calloc(size_t count, size_t size)
{
    return fails() ? NULL : __real_calloc(count, size);
}

void *__wrap_realloc(void *old, size_t size)
{
    return fails() ? NULL : __real_realloc(old, size);
}

/* jansson's parser does not survive a failure at every point, so it fails as a whole. */
json_t *__wrap_json_loadb(const char *text, size_t size, size_t flags, json_error_t *cause)
{
    if (fails())
        return NULL;
    long paused = countdown;
    countdown = -1;
    json_t *root = __real_json_loadb(text, size, flags, cause);
    countdown = paused;
    return root;
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

static rank_t ranks[2];
static uint32_t victim;
static long turn;
static int64_t step; /* the value saved at a step is 1000 * step + rank */
static const char *name;

static void arm(const rank_t *rank)
{
    countdown = rank->rank == victim ? turn : -1;
}

static void save(rank_t *rank)
{
    rank->value = 1000 * (uint64_t)step + rank->rank;
    arm(rank);
    rngckpt_save(rank->ctx, name, step, &rank->err);
}

static void resume(rank_t *rank)
{
    char path[4096];
    int64_t found = 0;
    arm(rank);
    if (rngckpt_latest(rank->ctx, path, sizeof path, &found, &rank->err) == 0)
        rngckpt_restore(rank->ctx, path, found, &rank->err);
}

static void run_without_faults(void (*body)(rank_t *rank))
{
    long armed = turn;
    turn = -1;
    ranks_run(ranks, 2, body);
    turn = armed;
    assert_string_equal(ranks[0].err.text, "");
}

static bool succeeded(void)
{
    assert_int_equal(ranks[1].err.code, ranks[0].err.code);
    if (ranks[0].err.code && ranks[0].err.code != RNGCKPT_ERR_MEMORY)
        fail_msg("allocation %ld of rank %u: %s", turn, victim, ranks[0].err.text);
    return ranks[0].err.code == 0;
}

static void expect_values(int64_t of_step)
{
    for (uint32_t i = 0; i < 2; i++)
        assert_int_equal(ranks[i].value, (of_step < 0 ? 100 : 1000 * (uint64_t)of_step) + i);
}

static void save_once(void)
{
    ranks_run(ranks, 2, save);
    bool saved = succeeded();
    if (saved && name)
        put_checkpoint(name, "");
    run_without_faults(resume);
    expect_values(step - !saved);
    step += saved;
}

static void resume_once(void)
{
    ranks_run(ranks, 2, resume);
    expect_values(succeeded() ? step - 1 : -1);
    assert_int_equal(ranks[0].warnings, 0);
}

static void sweep(void (*once)(void))
{
    for (victim = 0; victim < 2; victim++) {
        struck = true;
        for (turn = 0; atomic_exchange(&struck, false); turn++)
            once();
        assert_true(turn > 2);
    }
}

static void start(const char *checkpoint)
{
    name = checkpoint;
    step = 1;
    run_without_faults(save);
    if (name)
        put_checkpoint(name, "");
    step++;
}

static void saving_and_resuming(void **state)
{
    (void)state;
    for (int named = 0; named < 2; named++) {
        start(named ? "ck" : NULL);
        sweep(resume_once);
        sweep(save_once);
    }
}

static void resuming_from_a_reformatted_manifest(void **state)
{
    (void)state;
    start("ck");
    edit_text("ck.rng.json", "{", "{\n");
    sweep(resume_once);
}

static void alone_with_marks(void **state)
{
    (void)state;
    struck = true;
    for (turn = 0; atomic_exchange(&struck, false); turn++) {
        rngckpt_error_t err;
        rank_t quiet;
        rngckpt_buffer_t manifest;
        uint64_t value = (uint64_t)turn;
        rank_open(&quiet);
        countdown = turn;
        rngckpt_t *ctx = rngckpt_open(NULL, &err);
        rngckpt_close(ctx);
        bool failed = !ctx || rngckpt_add_bytes(quiet.ctx, "more", &value, sizeof value, &err) ||
                      rngckpt_add_random(quiet.ctx, &err) || rngckpt_save_memory(quiet.ctx, 1, &manifest, &err) ||
                      rngckpt_restore_memory(quiet.ctx, manifest.data, manifest.size, 1, &err) ||
                      rngckpt_mark(quiet.ctx, 1, &err) || !++value || rngckpt_restore_mark(quiet.ctx, NULL, &err);
        countdown = -1;
        assert_int_equal(err.code, failed ? RNGCKPT_ERR_MEMORY : 0);
        assert_true(failed || value == (uint64_t)turn);
        rngckpt_close(quiet.ctx);
    }
}

static void talk(rank_t *rank)
{
    rngckpt_buffer_t first;
    uint32_t from = 0;
    int all = 0;
    arm(rank);
    rngckpt_send(rank->ctx, "hello", 5);
    if (rngckpt_all(rank->ctx, 1, &all, &rank->err) || rngckpt_broadcast(rank->ctx, "abc", 3, &first, &rank->err))
        return;
    rank->value = all && first.size == 3 && memcmp(first.data, "abc", 3) == 0;
    while (rngckpt_receive(rank->ctx, &from, &first))
        rank->value += first.size == 5 ? 10U : 0U;
}

static void talk_once(void)
{
    ranks_run(ranks, 2, talk);
    if (succeeded())
        assert_true(ranks[0].value == 21 && ranks[1].value == 1);
}

static void votes_broadcasts_and_messages(void **state)
{
    (void)state;
    sweep(talk_once);
}

/* A rank without the memory to take a message hangs up, so its peer sees a failed exchange. */
static void talk_once_over_tcp(void)
{
    ranks_run(ranks, 2, talk);
    assert_true(ranks[victim].err.code == 0 || ranks[victim].err.code == RNGCKPT_ERR_MEMORY);
    assert_int_not_equal(ranks[!victim].err.code, RNGCKPT_ERR_TIMEOUT);
    for (uint32_t i = 0; i < 2; i++)
        assert_true(ranks[i].err.code || ranks[i].value == (i ? 1 : 21));
}

static void connecting_over_the_callers_exchange(void **state)
{
    (void)state;
    ranks_flags = RNGCKPT_TRY_DIRECT;
    sweep(talk_once_over_tcp);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(saving_and_resuming),           TEST(resuming_from_a_reformatted_manifest), TEST(alone_with_marks),
        TEST(votes_broadcasts_and_messages), TEST(connecting_over_the_callers_exchange),
    };
    json_set_alloc_funcs(__wrap_malloc, free);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
