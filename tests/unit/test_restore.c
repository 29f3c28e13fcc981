/* The collective calls, on several ranks. */
#include "support.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static rank_t ranks[5];

static void save_three(rank_t *rank)
{
    rank->value *= 7;
    rngckpt_save(rank->ctx, "ck", 3, &rank->err);
}

static void restore_three(rank_t *rank)
{
    rngckpt_restore(rank->ctx, "ck", 3, &rank->err);
}

static void expect_all(uint32_t count, int code, const char *text, uint64_t factor)
{
    for (uint32_t i = 0; i < count; i++) {
        assert_int_equal(ranks[i].err.code, code);
        assert_says(ranks[i].err.text, text);
        assert_int_equal(ranks[i].value, (100 + i) * factor);
    }
}

static void each_rank_gets_its_own_state(void **state)
{
    (void)state;
    ranks_run(ranks, 3, save_three);
    ranks_run(ranks, 3, restore_three);
    expect_all(3, 0, "", 7);
}

static void damage_to_one_rank_fails_all_and_changes_none(void **state)
{
    (void)state;
    ranks_run(ranks, 3, save_three);
    edit_text("ck.rng.json", "ygIAAAAAAAA=", "ygIAAAAAAAE=");
    ranks_run(ranks, 3, restore_three);
    expect_all(3, RNGCKPT_ERR_DAMAGED, "the entry of rank 2 is damaged (its checksum differs)", 1);
    assert_int_equal(ranks[0].err.rank, 2);

    setenv("RNGCKPT_ON_MISMATCH", "warn", 1);
    ranks_run(ranks, 3, restore_three);
    expect_all(3, 0, "", 1);
    assert_int_equal(ranks[0].warnings + ranks[1].warnings + ranks[2].warnings, 1);
    assert_says(ranks[0].warning, "not exact");
}

static int get_byte(void *arg, void *data, size_t *size, rngckpt_error_t *err)
{
    (void)arg, (void)err;
    if (*size)
        *(char *)data = 'x';
    *size = 1;
    return 0;
}

static int refuse_on_rank_one(void *arg, const void *data, size_t size, rngckpt_error_t *err)
{
    (void)data, (void)size;
    return ((rank_t *)arg)->rank == 1 ? error_set(err, 99, "not today") : 0;
}

static void save_and_restore_a_refuser(rank_t *rank)
{
    rngckpt_generator_t refuser = {sizeof refuser, "refuser", get_byte, refuse_on_rank_one, NULL};
    rngckpt_add_generator(rank->ctx, "z", &refuser, rank, NULL);
    save_three(rank);
    rank->value *= 2;
    restore_three(rank);
}

static void a_generator_that_refuses_its_state_undoes_the_others(void **state)
{
    (void)state;
    ranks_run(ranks, 3, save_and_restore_a_refuser);
    expect_all(3, RNGCKPT_ERR_GENERATOR, "rank 1: cannot set \"z\": not today", 14);
}

static void through_memory(rank_t *rank)
{
    rngckpt_buffer_t manifest;
    bytes_t copy = {0};
    rngckpt_save_memory(rank->ctx, 5, &manifest, &rank->err);
    bytes_add(&copy, manifest.data, manifest.size);
    rank->value = 0;
    if ((manifest.data != NULL) == (rank->rank == 0))
        rngckpt_restore_memory(rank->ctx, copy.data, copy.size, 5, &rank->err);
    bytes_free(&copy);
}

static void a_manifest_in_memory_restores(void **state)
{
    (void)state;
    ranks_run(ranks, 4, through_memory);
    expect_all(4, 0, "", 1);
}

static void put_and_fetch(rank_t *rank)
{
    const rngckpt_entry_t *entry = NULL;
    uint64_t doubled = rank->value * 2;
    rngckpt_put(rank->ctx, &(rngckpt_state_t){"a \"quoted\" näme\n", "own", &doubled, sizeof doubled}, NULL);
    rngckpt_put(rank->ctx, &(rngckpt_state_t){"empty", "own", NULL, 0}, NULL);
    rngckpt_save(rank->ctx, "ck", 1, NULL);
    if (rngckpt_fetch(rank->ctx, "ck", RNGCKPT_ANY_STEP, &entry, &rank->err) == 0 && entry->count == 3 &&
        entry->step == 1 && strcmp(entry->states[0].name, "a \"quoted\" näme\n") == 0 && entry->states[1].size == 0)
        memcpy(&rank->value, entry->states[0].data, sizeof rank->value);
}

static void states_that_were_put_are_fetched(void **state)
{
    (void)state;
    ranks_run(ranks, 2, put_and_fetch);
    expect_all(2, 0, "", 2);
}

static void fail_once(rank_t *rank)
{
    if (rank->rank == 2)
        rngckpt_fail(rank->ctx, "100%s broken");
    rngckpt_save(rank->ctx, "ck", 1, &rank->err);
    rank->value *= rngckpt_agree(rank->ctx, NULL) == 0;
}

static void one_rank_can_fail_the_next_call_only(void **state)
{
    (void)state;
    ranks_run(ranks, 3, fail_once);
    expect_all(3, RNGCKPT_ERR_GENERATOR, "rank 2: 100%s broken", 1);
}

/* Leaves one digit of `value` for each answer. */
static void vote_and_broadcast(rank_t *rank)
{
    int all = 0;
    int most = 1;
    rngckpt_buffer_t first = {0};
    rngckpt_all(rank->ctx, 1, &all, &rank->err);
    rngckpt_all(rank->ctx, rank->rank != 2, &most, &rank->err);
    rngckpt_broadcast(rank->ctx, rank->rank ? "other" : "7", rank->rank ? 5 : 1, &first, &rank->err);
    int digits = 100 * all + 10 * most + (first.size == 1 ? *(const char *)first.data - '0' : 0);
    rank->value = (uint64_t)digits;
}

static void all_ranks_learn_a_vote_and_what_rank_0_has(void **state)
{
    (void)state;
    ranks_run(ranks, 3, vote_and_broadcast);
    for (int rank = 0; rank < 3; rank++)
        assert_int_equal(ranks[rank].value, 107);
}

static void send_with_a_save(rank_t *rank)
{
    uint32_t from = 0;
    rngckpt_buffer_t message;
    for (uint32_t i = 0; i < rank->rank; i++)
        rngckpt_send(rank->ctx, i ? "bb" : "a", 1 + i);
    rngckpt_save(rank->ctx, "ck", 1, &rank->err);
    rngckpt_agree(rank->ctx, &rank->err);
    for (char *at = rank->warning; rngckpt_receive(rank->ctx, &from, &message);)
        at += sprintf(at, "%u%.*s ", from, (int)message.size, (const char *)message.data);
}

static void rank_0_gets_every_message_once(void **state)
{
    (void)state;
    ranks_run(ranks, 3, send_with_a_save);
    assert_string_equal(ranks[0].warning, "1a 2a 2bb ");
    assert_string_equal(ranks[1].warning, "");
}

static void restore_unseeded(rank_t *rank)
{
    rank->value = 1;
    restore_three(rank);
}

static void restore_and_take_seed(rank_t *rank)
{
    restore_three(rank);
    if (rngckpt_new_rank_seed(rank->ctx))
        memcpy(&rank->value, rngckpt_new_rank_seed(rank->ctx), sizeof rank->value);
}

static void resizing_needs_asking_and_distinct_new_ranks(void **state)
{
    (void)state;
    ranks_run(ranks, 3, save_three);
    ranks_run(ranks, 5, restore_three);
    expect_all(5, RNGCKPT_ERR_WORLD_SIZE, "saved by 3 ranks, but this job has 5", 1);
    setenv("RNGCKPT_RESIZE", "1", 1);
    ranks_run(ranks, 5, restore_unseeded);
    assert_says(ranks[4].err.text, "two new ranks would start with the same states");
    assert_int_equal(ranks[0].value, 1);
    ranks_run(ranks, 5, restore_and_take_seed);
    expect_all(3, 0, "", 7);
    assert_says(ranks[0].warning, "no longer the same run");
    assert_true(ranks[3].value != 103 && ranks[4].value != 104 && ranks[3].value != ranks[4].value);
}

static void stop_when_rank_one_asks(rank_t *rank)
{
    int stop = 0;
    for (rank->value = 0; !stop && !rngckpt_should_stop(rank->ctx, &stop, &rank->err); rank->value++)
        if (rank->rank == 1 && rank->value == 1000)
            rngckpt_request_stop(rank->ctx);
}

static void all_ranks_stop_in_the_same_turn(void **state)
{
    (void)state;
    ranks_run(ranks, 3, stop_when_rank_one_asks);
    assert_int_equal(ranks[0].err.code, 0);
    assert_in_range(ranks[0].value, 1001, 2100);
    assert_int_equal(ranks[1].value, ranks[0].value);
    assert_int_equal(ranks[2].value, ranks[0].value);
}

static void look_alone_and_then_meet(rank_t *rank)
{
    int stop = 0;
    rank->value = (uint64_t)rngckpt_wants_stop(rank->ctx);
    if (rank->rank == 1)
        rngckpt_request_stop(rank->ctx);
    rank->value = rank->value * 10 + (uint64_t)rngckpt_wants_stop(rank->ctx);
    rngckpt_poll(rank->ctx, RNGCKPT_POLL_STOP | RNGCKPT_POLL_NOW, &(uint64_t){0}, &stop, &rank->err);
    rank->value = rank->value * 10 + (uint64_t)stop;
}

static void a_rank_knows_of_its_own_stop_before_the_ranks_meet(void **state)
{
    (void)state;
    ranks_run(ranks, 2, look_alone_and_then_meet);
    assert_int_equal(ranks[0].value, 1);
    assert_int_equal(ranks[1].value, 11);
}

static void the_interval_sets_how_soon_they_stop(void **state)
{
    (void)state;
    static const struct {
        const char *seconds;
        uint64_t turns;
    } cases[] = {{"0.000000001", 1002}, {"100000", 1024}};
    for (size_t i = 0; i < COUNT(cases); i++) {
        setenv("RNGCKPT_STOP_INTERVAL", cases[i].seconds, 1);
        ranks_run(ranks, 3, stop_when_rank_one_asks);
        unsetenv("RNGCKPT_STOP_INTERVAL");
        assert_int_equal(ranks[0].value, cases[i].turns);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(each_rank_gets_its_own_state),
        TEST(damage_to_one_rank_fails_all_and_changes_none),
        TEST(a_generator_that_refuses_its_state_undoes_the_others),
        TEST(a_manifest_in_memory_restores),
        TEST(states_that_were_put_are_fetched),
        TEST(one_rank_can_fail_the_next_call_only),
        TEST(all_ranks_learn_a_vote_and_what_rank_0_has),
        TEST(rank_0_gets_every_message_once),
        TEST(resizing_needs_asking_and_distinct_new_ranks),
        TEST(all_ranks_stop_in_the_same_turn),
        TEST(a_rank_knows_of_its_own_stop_before_the_ranks_meet),
        TEST(the_interval_sets_how_soon_they_stop),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
