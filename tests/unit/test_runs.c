/* Which run on record is taken for the one that starts. */
#include "support.h"

#include "base/text.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

enum {
    MOST = 8
};

/* Each word of a history is a process that claims a run: its traits, then "." if it gets to its end, or "&" if it stays
 * alive. A trait is a weight (h, d, s or D) and a digit; ~ is a value whose mask hides it. "|" is a requeue, and "/" a
 * new job. The outcome has a letter for each process, the same for those that got the same run. */
static const struct {
    const char *behaviour;
    const char *history;
    const char *outcome;
} cases[] = {
    {"a run is found again", "D1 | D1 / D1", "aaa"},
    {"in whatever order they come", "D1. D2. D3 | D3 D1 D2", "abccab"},
    {"like ones are taken in turn", "D1. D1. D1 | D1. D1. D1. D1", "abcabcd"},
    {"like ones that run at once are two", "D1& D1& | D1& D1&", "abab"},
    {"one that died at work is taken again in the same start", "D1 D1 D1. D1", "aaab"},
    {"but only by its very like", "D1h1 D1h2", "ab"},
    {"a decisive trait never gives way", "D1 | D2 | s1", "abc"},
    {"a setting may come or go while the run is unfinished", "D1 | D1s1 | D1. | D1s1", "aaab"},
    {"but may not change", "s1 | s2", "ab"},
    {"a detail may change while the run is unfinished", "d1 | d2. | d3", "aab"},
    {"a hint may also change in the job that finished it", "h1. | h2. / h3", "aab"},
    {"a trait that alone told two runs apart counts", "h1. h2 | h3 | h2", "abcb"},
    {"one that differed beside a weightier one does not", "D1h1. D2h2 | D2h3", "abb"},
    {"a weight is remembered", "s1 | h1 | h2", "aab"},
    {"what a mask hides does not count", "D~. / D~", "aa"},
};

static size_t read_traits(const char *word, rngckpt_trait_t *traits, char (*values)[16])
{
    static const char weights[] = "hdsD";
    static int clock;
    size_t count = 0;
    for (; *word && strchr(weights, *word); word += 2, count++) {
        text_format(values[count], sizeof *values, "%d", word[1] == '~' ? ++clock : word[1]);
        traits[count] = (rngckpt_trait_t){*word == 'D' ? "decisive" : "other", values[count],
                                          word[1] == '~' ? "" : NULL, (uint32_t)(strchr(weights, *word) - weights)};
    }
    return count;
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
        rngckpt_trait_t traits[2];
        char values[2][16];
        set_number("SLURM_JOB_ID", job);
        set_number("SLURM_RESTART_COUNT", restart);
        rngckpt_run_t *run = rngckpt_run_claim(NULL, "0", traits, read_traits(word, traits, values), NULL);
        assert_non_null(run);
        outcome[count] = letter_of(rngckpt_run_info(run)->id, ids);
        if (strchr(word, '.'))
            assert_int_equal(rngckpt_run_update(run, RNGCKPT_ENDED, NULL, 0, NULL), 0);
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
    const rngckpt_trait_t trait = {"a", "1", NULL, RNGCKPT_DECISIVE};
    setenv("RNGCKPT_DIR", "state", 1);
    setenv("SLURM_JOB_ID", "1", 1);
    setenv("SLURMD_NODENAME", "n1", 1);
    rngckpt_run_t *run = rngckpt_run_claim(NULL, "0", &trait, 1, NULL);
    assert_int_equal(rngckpt_run_update(run, RNGCKPT_WORKING, &trait, 1, NULL), 0);
    rngckpt_run_close(run);
    setenv("SLURMD_NODENAME", "n2", 1);
    run = rngckpt_run_claim(NULL, "0", &trait, 1, NULL);
    assert_false(rngckpt_run_info(run)->known);
    assert_says(rngckpt_run_info(run)->passed_over, "may still be going on n1");
    rngckpt_run_close(run);
}

static void the_golden_file_is_found(void **state)
{
    (void)state;
    bytes_t golden = read_text(GOLDEN_RUN);
    setenv("RNGCKPT_DIR", ".", 1);
    assert_true(mkdir("runs", 0777) == 0 && mkdir("runs/default-0", 0777) == 0);
    write_text("runs/default-0/1.json", golden.data);
    bytes_free(&golden);
    rngckpt_run_t *run = rngckpt_run_claim(NULL, "0", &(rngckpt_trait_t){"argument 1", "1", NULL, 0}, 1, NULL);
    assert_string_equal(rngckpt_run_info(run)->id, "419207bd1a489762ee15e793117ceec6");
    rngckpt_run_close(run);
}

static void misuse_is_refused(void **state)
{
    (void)state;
    rngckpt_error_t err;
    assert_null(rngckpt_run_claim(NULL, "0", NULL, 0, &err));
    assert_says(err.text, "set RNGCKPT_DIR");
    setenv("RNGCKPT_DIR", "state", 1);
    const char *const places[][2] = {{NULL, NULL}, {NULL, "../0"}, {"", NULL}, {"0123456789abcdef+runs/../..", NULL}};
    for (size_t i = 0; i < COUNT(places); i++) {
        assert_null(rngckpt_run_claim(places[i][0], places[i][1], NULL, 0, &err));
        assert_int_equal(err.code, RNGCKPT_ERR_USAGE);
    }
    assert_null(rngckpt_run_claim(NULL, "0", &(rngckpt_trait_t){"a", NULL, NULL, 0}, 1, &err));
    assert_int_equal(rngckpt_run_update(NULL, RNGCKPT_ENDED, NULL, 0, NULL), RNGCKPT_ERR_USAGE);
    assert_int_equal(rngckpt_run_latest(NULL, NULL, NULL, NULL, NULL, 0, NULL, NULL), RNGCKPT_ERR_USAGE);
    assert_false(rngckpt_has_run("missing"));
}

int main(void)
{
    const struct CMUnitTest tests[] = {TEST(histories), TEST(a_run_on_another_node_is_not_taken_for_dead),
                                       TEST(the_golden_file_is_found), TEST(misuse_is_refused)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
