/* The verdict on a resume: a first run saves and goes on, and a second repeats those steps. */
#include "support.h"

#include "base/path.h"
#include "base/text.h"
#include "check/step_file.h"
#include "store/file.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    RANKS = 3,
    SAVED = 10
};

/* What the next run does. A spoilt step is 0 for none. */
static struct plan {
    int64_t last;
    int64_t first_shown; /* the step at which fingerprints begin, counted from the save */
    uint32_t silent;     /* one more than a rank that makes no fingerprints */
    uint32_t names;
    int64_t spoilt;
    uint32_t spoilt_rank;
    int spoilt_name; /* -1 for the registered state */
} plan;

static void work(rank_t *rank)
{
    for (int64_t step = SAVED + plan.first_shown; step <= plan.last && !rank->err.code; step++) {
        bool spoilt = step == plan.spoilt && rank->rank == plan.spoilt_rank;
        rank->value += (step > SAVED) * rank->value * 2 + (spoilt && plan.spoilt_name < 0);
        for (uint32_t i = 0; i < plan.names && rank->rank + 1 != plan.silent && !rank->err.code; i++) {
            char name[32];
            uint64_t data = (uint64_t)step * 1000 + rank->rank + (spoilt && plan.spoilt_name == (int)i);
            text_format(name, sizeof name, "field %u", i);
            rngckpt_fingerprint(rank->ctx, step, name, &data, sizeof data, &rank->err);
        }
    }
}

static void first(rank_t *rank)
{
    if (!rngckpt_save(rank->ctx, NULL, SAVED, &rank->err))
        work(rank);
}

static void second(rank_t *rank)
{
    if (!rngckpt_restore(rank->ctx, NULL, SAVED, &rank->err))
        work(rank);
}

static const char *verdict_of(const struct plan *then, const struct plan *now, int code)
{
    static rank_t ranks[RANKS];
    if (then) {
        plan = *then;
        ranks_run(ranks, RANKS, first);
    }
    plan = *now;
    ranks_run(ranks, RANKS, second);
    for (uint32_t i = 0; i < RANKS; i++) {
        assert_int_equal(ranks[i].err.code, code);
        assert_int_equal(ranks[i].verdicts, i == 0);
    }
    return ranks[0].verdict;
}

static const struct plan usual = {.last = 20, .first_shown = 1, .names = 2};

static void each_kind_of_run_gets_its_verdict(void **state)
{
    (void)state;
    static const struct {
        struct plan then, now;
        const char *verdict;
    } cases[] = {
        {{20, 1, 0, 2, 0, 0, 0},
         {20, 1, 0, 2, 0, 0, 0},
         "resumed from step 10: verified (the state matches, and 5 repeated steps are identical on 3 ranks)"},
        {{12, 1, 0, 2, 0, 0, 0}, {12, 1, 0, 2, 0, 0, 0}, "and 2 repeated steps are"},
        {{20, 1, 0, 2, 0, 0, 0}, {11, 1, 0, 2, 0, 0, 0}, "and 1 repeated step is"},
        {{20, 0, 0, 2, 0, 0, 0}, {20, 1, 0, 2, 0, 0, 0}, "and 5 repeated steps are"},
        {{20, 1, 0, 200, 0, 0, 0}, {20, 1, 0, 200, 0, 0, 0}, "and 5 repeated steps are"},
        {{20, 1, 0, 200, 0, 0, 0}, {20, 1, 0, 200, 12, 1, 199}, "not exact: step 12, rank 1"},
        {{10, 1, 0, 2, 0, 0, 0},
         {20, 1, 0, 2, 0, 0, 0},
         "resumed from step 10: unchecked (the state matches; no step was repeated)"},
        {{20, 1, 0, 2, 0, 0, 0}, {10, 1, 0, 2, 0, 0, 0}, "unchecked (the state matches; no step was repeated)"},
        {{20, 1, 0, 2, 0, 0, 0}, {40, 20, 0, 2, 0, 0, 0}, "unchecked (the state matches; no step was repeated)"},
        {{20, 1, 2, 2, 0, 0, 0}, {20, 1, 2, 2, 0, 0, 0}, "unchecked (the state matches; the ranks did not"},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        const char *verdict = verdict_of(&cases[i].then, &cases[i].now, 0);
        assert_says(verdict, cases[i].verdict);
    }
}

static void whatever_is_spoilt_is_named_with_its_step_and_rank(void **state)
{
    (void)state;
    verdict_of(&usual, &usual, 0);
    for (unsigned i = 0; i < 5 * RANKS * 3; i++) {
        char expected[128];
        struct plan now = usual;
        now.spoilt = SAVED + 1 + i % 5;
        now.spoilt_rank = i / 5 % RANKS;
        now.spoilt_name = (int)(i / 5 / RANKS) - 1;
        text_format(expected, sizeof expected, "resumed from step 10: not exact: step %d, rank %u: \"%s\" differs; ",
                    (int)now.spoilt, now.spoilt_rank,
                    (const char *[]){"value", "field 0", "field 1"}[now.spoilt_name + 1]);
        const char *verdict = verdict_of(NULL, &now, 0);
        assert_says(verdict, expected);
    }
}

static void strict_makes_it_an_error_on_every_rank(void **state)
{
    (void)state;
    setenv("RNGCKPT_STRICT", "1", 1);
    verdict_of(&usual, &usual, 0);
    verdict_of(NULL, &(struct plan){20, 1, 0, 2, 13, 2, 1}, RNGCKPT_ERR_INEXACT);
}

static void no_damage_to_the_log_is_verified_or_fails_the_job(void **state)
{
    (void)state;
    glob_t files;
    plan = usual;
    ranks_run((rank_t[RANKS]){0}, RANKS, first);
    path_glob("state", "/*.checks/*.steps", &files);
    assert_int_equal(files.gl_pathc, 1);
    bytes_t log = read_text(files.gl_pathv[0]);
    for (size_t at = 1; at < log.size; at += 331)
        for (int cut = 0; cut < 2; cut++) {
            FILE *file = fopen(files.gl_pathv[0], "w");
            log.data[at] ^= 4;
            assert_int_equal(fwrite(log.data, cut ? at : log.size, 1, file), 1);
            log.data[at] ^= 4;
            assert_int_equal(fclose(file), 0);
            const char *verdict = verdict_of(NULL, &usual, 0);
            assert_says(verdict, "unchecked (the state matches; the log of fingerprints is damaged)");
        }
    bytes_free(&log);
    globfree(&files);
}

static void a_log_that_cannot_be_written_costs_only_the_check(void **state)
{
    (void)state;
    assert_int_equal(mkdir("state", 0777), 0);
    write_text("state/default.checks", "in the way");
    const char *verdict = verdict_of(&usual, &usual, 0);
    assert_says(verdict, "unchecked");
}

static int get_half(void *arg, void *state, size_t *size, rngckpt_error_t *err)
{
    (void)err;
    if (*size >= 2)
        memcpy(state, arg, 2);
    *size = 2;
    return 0;
}

static int set_half(void *arg, const void *state, size_t size, rngckpt_error_t *err)
{
    (void)size, (void)err;
    memcpy(arg, state, 1);
    return 0;
}

static void a_generator_that_takes_only_some_of_its_state_is_named(void **state)
{
    (void)state;
    rank_t rank;
    char halves[] = "ab";
    rank_open(&rank);
    rngckpt_generator_t generator = {sizeof generator, "halves", get_half, set_half, NULL};
    assert_int_equal(rngckpt_add_generator(rank.ctx, "halves", &generator, halves, NULL), 0);
    assert_int_equal(rngckpt_save(rank.ctx, NULL, 1, NULL), 0);
    halves[1] = 'c';
    assert_int_equal(rngckpt_restore(rank.ctx, NULL, 1, NULL), 0);
    assert_says(rank.verdict, "not exact: step 1, rank 0: \"halves\" differs");
    rngckpt_close(rank.ctx);
}

static void the_logs_of_a_thousand_ranks_stay_under_100_mb(void **state)
{
    (void)state;
    const uint32_t ranks = 1000;
    for (uint64_t save = 0; save < 100; save++) {
        char path[64];
        bytes_t files = {0};
        prints_t step = {.world_size = ranks};
        struct stat status;
        step_files_thin(".", ranks, save);
        text_format(path, sizeof path, "./0-%u" STEPS_SUFFIX, (unsigned)save);
        assert_int_equal(step_file_write(path, ranks - 1, 0, STEPS_PER_PAGE, &step, &(rngckpt_error_t){0}), 0);
        assert_int_equal(stat(path, &status), 0);
        assert_true(step_files_list(".", &files) * (size_t)status.st_size < 100000000);
        text_format(path, sizeof path, "0-%u" STEPS_SUFFIX, (unsigned)(save ? save - 1 : 0));
        assert_true(path_exists(path) && path_exists("0-0" STEPS_SUFFIX));
        bytes_free(&files);
    }
}

static void bad_arguments_are_refused(void **state)
{
    (void)state;
    rank_t rank;
    rank_open(&rank);
    assert_int_equal(rngckpt_fingerprint(NULL, 1, "x", "", 0, NULL), RNGCKPT_ERR_USAGE);
    assert_int_equal(rngckpt_fingerprint(rank.ctx, -1, "x", "", 0, NULL), RNGCKPT_ERR_USAGE);
    assert_int_equal(rngckpt_fingerprint(rank.ctx, 1, NULL, "", 0, NULL), RNGCKPT_ERR_USAGE);
    assert_int_equal(rngckpt_fingerprint(rank.ctx, 1, "x", NULL, 1, NULL), RNGCKPT_ERR_USAGE);
    assert_int_equal(rngckpt_check(rank.ctx, NULL, NULL), RNGCKPT_ERR_USAGE);
    rngckpt_close(rank.ctx);
}

static char reference[4096];

static void share(rank_t *rank)
{
    rngckpt_buffer_t text;
    if (rank->rank + 1 == plan.silent || rngckpt_save_apart(rank->ctx, "ab-1", SAVED, 0, &rank->err))
        return;
    if (!rank->rank && !rngckpt_confirm_apart(rank->ctx, &text, &rank->err))
        text_format(reference, sizeof reference, "%.*s", (int)text.size, (const char *)text.data);
}

static void join(rank_t *rank)
{
    rngckpt_settle_apart(rank->ctx, "ab-1", 1, &rank->err);
}

static void fetch_share(rank_t *rank)
{
    const rngckpt_entry_t *entry = NULL;
    rank->value = 0;
    if (!rngckpt_fetch_apart(rank->ctx, reference, strlen(reference), &entry, &rank->err) && entry->step == SAVED)
        memcpy(&rank->value, entry->states[0].data, sizeof rank->value);
}

/* A checkpoint that is a directory, with its reference in it. */
static void save_into(rank_t *rank, unsigned number, const char *folder, bool placed)
{
    char id[32];
    char path[128];
    rngckpt_buffer_t text;
    text_format(id, sizeof id, "ab-%u", number);
    text_format(path, sizeof path, "%s/rng.json", folder);
    assert_int_equal(rngckpt_save_apart(rank->ctx, id, number, 0, NULL), 0);
    assert_int_equal(rngckpt_confirm_apart(rank->ctx, &text, NULL), 0);
    assert_int_equal(rngckpt_place_apart(rank->ctx, text.data, text.size, placed ? folder : NULL, NULL), 0);
    assert_int_equal(file_make_parent(path, &rank->err) || file_replace(path, NULL, &text, 1, &rank->err), 0);
}

static void shares_go_with_their_last_checkpoint(void **state)
{
    (void)state;
    enum {
        RENAMED = 3,
        COPIED = 5,
        UNPLACED = 7,
        SAVES = 200
    };
    rank_t rank;
    glob_t left;
    rank_open(&rank);
    for (unsigned number = 1; number <= SAVES; number++) {
        save_into(&rank, number, "out/last", number != UNPLACED);
        if (number == RENAMED)
            assert_int_equal(rename("out/last", "out/best"), 0);
        if (number == COPIED)
            assert_int_equal(link("out/last/rng.json", "out/copy.rng.json"), 0);
    }
    rngckpt_close(rank.ctx);
    path_glob("state/default.states", "/*.json", &left);
    assert_in_range(left.gl_pathc, 8, 20);
    globfree(&left);
    const unsigned needed[] = {RENAMED, COPIED, UNPLACED, SAVES};
    for (size_t i = 0; i < COUNT(needed); i++) {
        char path[64];
        text_format(path, sizeof path, "state/default.states/ab-%u.rank-0.json", needed[i]);
        assert_true(path_exists(path));
    }
}

static void each_rank_finds_its_share_before_and_after_they_are_joined(void **state)
{
    (void)state;
    static rank_t ranks[RANKS];
    plan = (struct plan){0};
    ranks_run(ranks, RANKS, share);
    for (int joined = 0; joined < 2; joined++) {
        assert_int_equal(access("state/default.states/ab-1.rng.json", F_OK) == 0, joined);
        assert_int_equal(access("state/default.states/ab-1.rank-1.json", F_OK) == 0, !joined);
        ranks_run(ranks, RANKS, fetch_share);
        for (uint32_t rank = 0; rank < RANKS; rank++)
            assert_int_equal(ranks[rank].value, 100 + rank);
        ranks_run(ranks, RANKS, join);
    }
}

static void a_share_that_is_missing_or_damaged_fails_only_its_rank(void **state)
{
    (void)state;
    static rank_t ranks[RANKS];
    plan = (struct plan){.silent = 3};
    ranks_run(ranks, RANKS, share);
    edit_text("state/default.states/ab-1.rank-1.json", "\"step\":10", "\"step\":11");
    ranks_run(ranks, RANKS, join);
    assert_int_not_equal(ranks[0].err.code, 0);
    ranks_run(ranks, RANKS, fetch_share);
    assert_int_equal(ranks[0].value, 100);
    assert_int_equal(ranks[1].err.code, RNGCKPT_ERR_DAMAGED);
    assert_int_equal(ranks[2].err.code, RNGCKPT_NONE);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(each_kind_of_run_gets_its_verdict),
        TEST(whatever_is_spoilt_is_named_with_its_step_and_rank),
        TEST(strict_makes_it_an_error_on_every_rank),
        TEST(no_damage_to_the_log_is_verified_or_fails_the_job),
        TEST(a_log_that_cannot_be_written_costs_only_the_check),
        TEST(a_generator_that_takes_only_some_of_its_state_is_named),
        TEST(the_logs_of_a_thousand_ranks_stay_under_100_mb),
        TEST(bad_arguments_are_refused),
        TEST(shares_go_with_their_last_checkpoint),
        TEST(each_rank_finds_its_share_before_and_after_they_are_joined),
        TEST(a_share_that_is_missing_or_damaged_fails_only_its_rank),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
