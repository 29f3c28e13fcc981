/* Which run on record is taken for the one that starts. */
#include "support.h"

#include "base/path.h"
#include "base/text.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

enum {
    MOST = 8
};

/* Each word of a history is a process that claims a run and trains: its traits, then "." if it gets to its end, or "&"
 * if it stays alive. A trait is a letter and a digit: b is binding, v and w vary, d is drawn, and l varies and is known
 * only once the set-up is done. ~ is a value whose mask hides it. "|" is a requeue, and "/" a new job. The outcome has
 * a letter for each process, the same for those that got the same run. */
static const struct {
    const char *behaviour;
    const char *history;
    const char *outcome;
} cases[] = {
    {"a run is found again", "b1 | b1 / b1", "aaa"},
    {"in whatever order they come", "v1. v2. v3 | v3 v1 v2", "abccab"},
    {"like ones are taken in turn", "b1. b1. b1 | b1. b1. b1. b1", "abcabcd"},
    {"like ones that run at once are two", "b1& b1& | b1& b1&", "abab"},
    {"one that died at work is taken again in the same start", "b1 b1 b1. b1", "aaab"},
    {"but only by its very like", "b1v1 b1v2", "ab"},
    {"a binding trait never gives way", "b1 | b2 | b1", "aba"},
    {"in a requeued job a name may vary", "v1 | v2 | v3w1", "aaa"},
    {"in a new job it may not", "v1 / v2 / v1w1", "abc"},
    {"the record keeps the first start's values", "v1 | v2. / v2 / v1", "aaba"},
    {"runs with varying names are known by their position", "v1. v2. v3 | v4. v5. v6", "abcabc"},
    {"a sweep may skip what has finished", "v1w1. v2w2 | v2w3", "abb"},
    {"and may have been stopped between two values", "v1. | v2", "ab"},
    {"a value of another run is no varying name", "v1w1. v2w2 | v2w1", "abc"},
    {"but what is drawn may be another run's", "b1d1. b2d2 | b2d1", "abb"},
    {"runs that went on at once have no position", "v1& v2& | v3", "abc"},
    {"unless something tells them apart", "b1v1& b2v2& | b2v3& b1v4&", "abba"},
    {"a requeued job prefers its own run", "v2. / v1 | v2", "abb"},
    {"what a mask hides does not count", "b~ / b~. | b~", "aaa"},
    {"except against a run that another job has finished", "b~. / b~", "ab"},
    {"what the set-up reads makes another run, and the first is left as it was", "l1. / l2 / l1. / l2", "abab"},
    {"unless the job is requeued", "l1 | l2", "aa"},
};

typedef struct {
    rngckpt_trait_t items[3];
    char names[3][2];
    char values[3][16];
    size_t early;
    size_t count;
} word_t;

static void read_traits(const char *text, word_t *word)
{
    static int clock;
    for (; *text && strchr("bvwdl", *text); text += 2, word->count++) {
        size_t i = word->count;
        uint32_t kind = *text == 'b' ? RNGCKPT_BINDING : *text == 'd' ? RNGCKPT_DRAWN : RNGCKPT_VARYING;
        word->names[i][0] = *text;
        text_format(word->values[i], sizeof *word->values, "%d", text[1] == '~' ? ++clock : text[1]);
        word->items[i] = (rngckpt_trait_t){word->names[i], word->values[i], text[1] == '~' ? "" : NULL, kind, INFINITY};
        word->early += *text != 'l';
    }
}

static int probe(const char *name, rngckpt_trait_t *trait)
{
    *trait = (rngckpt_trait_t){name, "none", NULL, RNGCKPT_VARYING, 0};
    return *name != 'l';
}

static rngckpt_run_t *train(const char *text)
{
    word_t word = {0};
    read_traits(text, &word);
    rngckpt_runs_t *runs = rngckpt_runs_open(NULL, "0", NULL);
    rngckpt_run_t *run = rngckpt_run_claim(runs, &(rngckpt_traits_t){word.items, word.early, probe}, NULL);
    run = rngckpt_run_settle(runs, run, &(rngckpt_traits_t){word.items, word.count, probe}, NULL);
    rngckpt_runs_close(runs);
    assert_non_null(run);
    return run;
}

static void set_number(const char *variable, int number)
{
    char text[16];
    text_format(text, sizeof text, "%d", number);
    setenv(variable, text, 1);
}

static char letter_of(const char *id, char (*ids)[40])
{
    int index = 0;
    while (ids[index][0] && strcmp(ids[index], id) != 0)
        index++;
    text_format(ids[index], sizeof *ids, "%s", id);
    return (char)('a' + index);
}

static void play(const char *history, char *outcome)
{
    char words[64];
    char ids[MOST][40] = {0};
    rngckpt_run_t *alive[MOST] = {0};
    int job = 1;
    int restart = 0;
    size_t count = 0;
    text_format(words, sizeof words, "%s |", history);
    for (char *rest = words, *word; (word = strsep(&rest, " "));) {
        if (strchr("|/", *word)) {
            job += *word == '/';
            restart = *word == '/' ? 0 : restart + 1;
            for (size_t i = 0; i < count; alive[i++] = NULL)
                rngckpt_run_close(alive[i]);
            continue;
        }
        set_number("SLURM_JOB_ID", job);
        set_number("SLURM_RESTART_COUNT", restart);
        rngckpt_run_t *run = train(word);
        outcome[count] = letter_of(path_name(rngckpt_run_info(run)->checkpoint), ids);
        if (strchr(word, '.'))
            assert_int_equal(rngckpt_run_update(run, RNGCKPT_ENDED, NULL, NULL), 0);
        alive[count++] = strchr(word, '&') ? run : NULL;
        if (!strchr(word, '&'))
            rngckpt_run_close(run);
    }
}

static void histories(void **state)
{
    (void)state;
    for (size_t i = 0; i < COUNT(cases); i++) {
        char outcome[MOST + 1] = "";
        set_number("RNGCKPT_DIR", (int)i);
        play(cases[i].history, outcome);
        if (strcmp(outcome, cases[i].outcome) != 0)
            fail_msg("%s: %s gives %s, not %s", cases[i].behaviour, cases[i].history, outcome, cases[i].outcome);
    }
}

static void a_run_on_another_node_is_not_taken_for_dead(void **state)
{
    (void)state;
    setenv("RNGCKPT_DIR", "state", 1);
    setenv("SLURM_JOB_ID", "1", 1);
    setenv("SLURMD_NODENAME", "n1", 1);
    rngckpt_run_close(train("b1"));
    setenv("SLURMD_NODENAME", "n2", 1);
    rngckpt_run_t *run = train("b1");
    assert_false(rngckpt_run_info(run)->known);
    assert_says(rngckpt_run_info(run)->passed_over, "may still be going on n1");
    rngckpt_run_close(run);
}

static void a_lost_record_is_named_and_its_folder_is_not_used_again(void **state)
{
    (void)state;
    setenv("RNGCKPT_DIR", ".", 1);
    rngckpt_run_t *run = train("b1");
    assert_true(mkdir("periodic", 0777) == 0 && mkdir(rngckpt_run_info(run)->checkpoint, 0777) == 0);
    rngckpt_run_close(run);
    assert_true(path_remove_all("runs"));
    run = train("b1");
    assert_says(rngckpt_run_info(run)->passed_over, "runs/default-0/1.json, is empty or missing");
    assert_false(path_exists(rngckpt_run_info(run)->checkpoint));
    rngckpt_run_close(run);
}

static void the_golden_file_is_found(void **state)
{
    (void)state;
    const rngckpt_trait_t traits[] = {{"argument 1", "1", NULL, RNGCKPT_BINDING, INFINITY},
                                      {"./train.py", "source", NULL, RNGCKPT_VARYING, 2e9}};
    bytes_t golden = read_text(GOLDEN_RUN);
    setenv("RNGCKPT_DIR", ".", 1);
    assert_true(mkdir("runs", 0777) == 0 && mkdir("runs/default-0", 0777) == 0);
    write_text("runs/default-0/1.json", golden.data);
    bytes_free(&golden);
    for (int start = 0; start < 2; start++) {
        rngckpt_runs_t *runs = rngckpt_runs_open(NULL, "0", NULL);
        rngckpt_run_t *run = rngckpt_run_claim(runs, &(rngckpt_traits_t){traits, 1 + (size_t)start, NULL}, NULL);
        run = rngckpt_run_settle(runs, run, &(rngckpt_traits_t){traits, 2, NULL}, NULL);
        assert_string_equal(rngckpt_run_info(run)->id, "419207bd1a489762ee15e793117ceec6");
        rngckpt_run_close(run);
        rngckpt_runs_close(runs);
    }
}

static void misuse_is_refused(void **state)
{
    (void)state;
    rngckpt_error_t err;
    assert_null(rngckpt_runs_open(NULL, "0", &err));
    assert_says(err.text, "set RNGCKPT_DIR");
    setenv("RNGCKPT_DIR", "state", 1);
    const char *const places[][2] = {{NULL, NULL}, {NULL, "../0"}, {"", NULL}, {"0123456789abcdef+runs/../..", NULL}};
    for (size_t i = 0; i < COUNT(places); i++) {
        assert_null(rngckpt_runs_open(places[i][0], places[i][1], &err));
        assert_int_equal(err.code, RNGCKPT_ERR_USAGE);
    }
    rngckpt_runs_t *runs = rngckpt_runs_open(NULL, "0", NULL);
    assert_null(rngckpt_run_claim(runs, &(rngckpt_traits_t){&(rngckpt_trait_t){.name = "a"}, 1, NULL}, &err));
    assert_null(rngckpt_run_claim(runs, NULL, &err));
    assert_null(rngckpt_run_claim(NULL, &(rngckpt_traits_t){0}, &err));
    assert_null(rngckpt_run_settle(runs, NULL, &(rngckpt_traits_t){0}, &err));
    rngckpt_runs_close(runs);
    assert_int_equal(rngckpt_run_update(NULL, RNGCKPT_ENDED, NULL, NULL), RNGCKPT_ERR_USAGE);
    assert_int_equal(rngckpt_run_latest(NULL, NULL, NULL, NULL, NULL, 0, NULL, NULL), RNGCKPT_ERR_USAGE);
    assert_false(rngckpt_has_run("missing"));
}

int main(void)
{
    const struct CMUnitTest tests[] = {TEST(histories), TEST(a_run_on_another_node_is_not_taken_for_dead),
                                       TEST(a_lost_record_is_named_and_its_folder_is_not_used_again),
                                       TEST(the_golden_file_is_found), TEST(misuse_is_refused)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
