/* Which checkpoint is the latest, and which manifest belongs to it. */
#include "support.h"

#include "base/path.h"
#include "base/text.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>
#include <utime.h>

/* Each word of a history is one event. The value saved at a step is the step.
 *   a3   save step 3 for the checkpoint "a" ("-" is none)
 *   A    put the checkpoint "a" in place
 *   !    the program is killed and started again
 *   r    it tries to restore "a"
 *   xa   the manifest of "a" is damaged
 *   oa   the checkpoint "a" is made years old
 *   da   the checkpoint "a" is deleted
 *   ma   its manifests are
 *   ea   it is recorded, and is to hold its own manifest */
static const struct {
    const char *behaviour;
    const char *history;
    const char *checkpoint;
    int step; /* or minus the error */
    int warnings;
} cases[] = {
    {"a first run has none", "", "", -RNGCKPT_NONE, 0},
    {"a save whose checkpoint never came is none", "a1", "", -RNGCKPT_NONE, 0},
    {"the last written one", "a1 A b2 B c3", "b", 2, 0},
    {"one name, written", "a1 A a2 A a3 A", "a", 3, 0},
    {"one name, killed before the rename", "a1 A a2 A a3", "a", 2, 0},
    {"one name, killed there again and again", "a1 A a2 ! a3 ! a4 a5", "a", 1, 0},
    {"two names in turn, killed before the rename", "a1 A b2 B a3", "b", 2, 0},
    {"a later run at an earlier step is the latest", "a5 A ! b1 B", "b", 1, 0},
    {"a program that writes first and saves after", "A a1 A a2 ! A a3", "a", 3, 0},
    {"such a program, killed before it saves, is warned", "A a1 A a2 A", "a", 2, 1},
    {"a leftover from long ago is not taken for just written", "A oa a1 A a2", "a", 1, 0},
    {"an old checkpoint is not taken for the new save's", "A ! r a1", "", -RNGCKPT_NONE, 0},
    {"a damaged one is passed over aloud", "a1 A b2 B xb", "a", 1, 1},
    {"a deleted one is passed over", "a1 A b2 B db", "a", 1, 0},
    {"rotation is quiet", "a1 A b2 B da ma c3 C db mb a4", "c", 3, 0},
    {"a save whose checkpoint never came, again and again", "a1 ! b1 ! a1 ! eb", "", -RNGCKPT_NONE, 0},
    {"if all were deleted it is no first run", "a1 A b2 B da ma db mb", "", -RNGCKPT_NONE, 1},
    {"nor if one that held its manifest was", "ea A eb da", "", -RNGCKPT_NONE, 1},
    {"nor if the manifests without a checkpoint were", "-1 m-", "", -RNGCKPT_NONE, 1},
    {"one that lost its manifest is passed over aloud", "a1 A b2 B mb", "a", 1, 1},
    {"and is an error if it is the only one", "a1 A ma", "", -RNGCKPT_ERR_DAMAGED, 0},
    {"also under a name that was there before", "A oa a1 A a2 A ma", "", -RNGCKPT_ERR_DAMAGED, 0},
    {"one that should hold its manifest, and never did, is a warning", "ea A", "", -RNGCKPT_NONE, 1},
    {"if all are damaged it is no first run", "a1 A a2 A xa", "", -RNGCKPT_ERR_DAMAGED, 0},
    {"no checkpoint of its own", "-1 -2", "", 2, 0},
    {"no checkpoint of its own, and damaged", "-1 -2 x-", "", 1, 1},
    {"both kinds", "-1 a2 A -3 b4", "", 3, 0},
};

static void happen(rank_t *rank, const char *word)
{
    char name[64] = {word[strchr("xodme", word[0]) != NULL]};
    if (word[0] == '!') {
        rngckpt_close(rank->ctx);
        rank_open(rank);
    } else if (word[0] == 'r') {
        assert_int_equal(rngckpt_restore(rank->ctx, "a", RNGCKPT_ANY_STEP, NULL), RNGCKPT_NONE);
    } else if (word[0] == 'x') {
        text_format(name, sizeof name, "%s.rng.json", word[1] == '-' ? "state/default" : word + 1);
        edit_text(name, "\"sha256\":\"", "\"sha256\":\"0");
    } else if (word[0] == 'o') {
        assert_int_equal(utime(name, &(struct utimbuf){1000000000, 1000000000}), 0);
    } else if (word[0] == 'd') {
        assert_int_equal(unlink(name), 0);
    } else if (word[0] == 'm') {
        for (int previous = 0; previous < 2; previous++) {
            text_format(name, sizeof name, "%s.rng%s.json", word[1] == '-' ? "state/default" : word + 1,
                        previous ? ".prev" : "");
            assert_true(unlink(name) == 0 || previous);
        }
    } else if (word[0] == 'e') {
        assert_true(rngckpt_save_memory(rank->ctx, 1, NULL, NULL) == 0 && rngckpt_record(rank->ctx, name, NULL) == 0);
    } else if (word[1]) {
        rank->value = (uint64_t)(word[1] - '0');
        assert_int_equal(rngckpt_save(rank->ctx, word[0] == '-' ? NULL : name, word[1] - '0', NULL), 0);
    } else {
        name[0] += 'a' - 'A';
        put_checkpoint(name, "");
    }
}

static void live(rank_t *rank, const char *history)
{
    char words[64];
    char *rest = NULL;
    text_format(words, sizeof words, "%s !", history);
    rank_open(rank);
    for (const char *word = strtok_r(words, " ", &rest); word; word = strtok_r(NULL, " ", &rest))
        happen(rank, word);
}

static void expect_latest(rank_t *rank, const char *checkpoint, int step)
{
    path_t found;
    path_t expected = {""};
    int64_t found_step = -1;
    assert_int_equal(rngckpt_latest(rank->ctx, found.text, sizeof found.text, &found_step, &rank->err),
                     step < 0 ? -step : 0);
    if (step >= 0) {
        assert_true(!*checkpoint || path_absolute(&expected, checkpoint, &rank->err) == 0);
        assert_string_equal(found.text, expected.text);
        assert_int_equal(found_step, step);
        assert_int_equal(rngckpt_restore(rank->ctx, found.text, step, NULL), 0);
        assert_int_equal(rank->value, step);
    }
    rngckpt_close(rank->ctx);
}

static void histories(void **state)
{
    (void)state;
    for (size_t i = 0; i < COUNT(cases); i++) {
        rank_t rank;
        print_message("%s\n", cases[i].behaviour);
        assert_true(mkdir(cases[i].behaviour, 0777) == 0 && chdir(cases[i].behaviour) == 0);
        live(&rank, cases[i].history);
        expect_latest(&rank, cases[i].checkpoint, cases[i].step);
        assert_int_equal(rank.warnings, cases[i].warnings);
        assert_int_equal(chdir(".."), 0);
    }
}

static void restore_chooses_by_step_and_never_falls_back(void **state)
{
    (void)state;
    rank_t rank;
    live(&rank, "a1 A a2 A a3");
    const int64_t asked[] = {3, 2, RNGCKPT_ANY_STEP};
    for (size_t i = 0; i < COUNT(asked); i++) {
        assert_int_equal(rngckpt_restore(rank.ctx, "a", asked[i], NULL), 0);
        assert_int_equal(rank.value, i ? 2 : 3);
    }
    assert_int_equal(rngckpt_restore(rank.ctx, "a", 1, &rank.err), RNGCKPT_ERR_STEP);
    assert_says(rank.err.text, "has the states of step 2, not of step 1");
    rngckpt_close(rank.ctx);
}

static void a_moved_or_copied_tree_is_followed(void **state)
{
    (void)state;
    rank_t rank;
    assert_true(mkdir("old \xff", 0777) == 0 && chdir("old \xff") == 0);
    live(&rank, "a1 A b2 B");
    rngckpt_close(rank.ctx);
    assert_true(chdir("..") == 0 && rename("old \xff", "new") == 0 && chdir("new") == 0);
    rank_open(&rank);
    expect_latest(&rank, "b", 2);
}

static void a_directory_holds_its_manifest_unless_it_came_by_a_rename(void **state)
{
    (void)state;
    rank_t rank;
    rank_open(&rank);
    assert_int_equal(mkdir("in", 0777), 0);
    assert_int_equal(rngckpt_save(rank.ctx, "in/", 1, NULL), 0);
    assert_true(path_exists("in/rng.json"));
    for (rank.value = 2; rank.value < 4; rank.value++) {
        assert_int_equal(mkdir("aside", 0777), 0);
        assert_int_equal(rngckpt_save(rank.ctx, "renamed", (int64_t)rank.value, NULL), 0);
        assert_int_equal(rename("aside", "renamed"), 0);
    }
    expect_latest(&rank, "renamed", 3);
}

static void the_record_stays_small_and_survives_a_cut_line(void **state)
{
    (void)state;
    rank_t rank;
    char names[2][201] = {""};
    memset(names[0], 'a', 200);
    memset(names[1], 'b', 200);
    rank_open(&rank);
    assert_int_equal(rngckpt_save_memory(rank.ctx, 0, NULL, NULL), 0);
    for (int i = 0; i < 1000; i++)
        assert_int_equal(rngckpt_record(rank.ctx, names[i % 2], NULL), 0);
    bytes_t text = read_text("state/default.saves");
    assert_in_range(text.size, 1, 257 * 1024);
    bytes_cut(&text, text.size - 30);
    write_text("state/default.saves", text.data);
    bytes_free(&text);
    rngckpt_close(rank.ctx);
    live(&rank, "a1 A");
    expect_latest(&rank, "a", 1);
}

static void without_a_directory_there_is_none_and_a_warning(void **state)
{
    (void)state;
    rngckpt_error_t err;
    rngckpt_t *ctx = rngckpt_open(NULL, &err);
    assert_int_equal(rngckpt_latest(ctx, NULL, 0, NULL, &err), RNGCKPT_NONE);
    assert_says(err.text, "set RNGCKPT_DIR");
    assert_int_equal(rngckpt_save(ctx, NULL, 0, &err), RNGCKPT_ERR_USAGE);
    assert_int_equal(rngckpt_save(ctx, "new/folders/ck", 0, &err), 0);
    rngckpt_close(ctx);
}

static void *save_under_the_usual_name(void *arg)
{
    rank_t *rank = arg;
    rngckpt_save(rank->ctx, NULL, 1, &rank->err);
    return NULL;
}

static void one_context_of_a_process_holds_a_name(void **state)
{
    (void)state;
    rank_t users[4];
    pthread_t threads[COUNT(users)];
    size_t busy = 0;
    for (size_t i = 0; i < COUNT(users); i++)
        rank_open(&users[i]);
    for (size_t i = 0; i < COUNT(users); i++)
        assert_int_equal(pthread_create(&threads[i], NULL, save_under_the_usual_name, &users[i]), 0);
    for (size_t i = 0; i < COUNT(users); i++) {
        pthread_join(threads[i], NULL);
        busy += users[i].err.code == RNGCKPT_ERR_BUSY;
    }
    assert_int_equal(busy, COUNT(users) - 1);

    int status = 0;
    pid_t child = fork();
    if (child == 0) /* the refusals have not released the lock */
        _exit(rngckpt_save(rngckpt_open(&(rngckpt_options_t){sizeof(rngckpt_options_t), .dir = "state"}, NULL), NULL, 2,
                           NULL));
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(WEXITSTATUS(status), RNGCKPT_ERR_BUSY);

    for (size_t i = 0; i < COUNT(users); i++)
        rngckpt_close(users[i].ctx);
    live(&users[0], "-3");
    expect_latest(&users[0], "", 3);
}

/* With no directory there is no lock, as on a file system whose locks are local to a node. */
static void *save_again_and_again(void *arg)
{
    rank_t *rank = arg;
    for (int64_t step = 0; step < 20 && !rank->err.code; step++) {
        rngckpt_t *ctx = rngckpt_open(NULL, &rank->err);
        if (!rngckpt_add_bytes(ctx, "ballast", rank->warning, rank->value, &rank->err) &&
            !rngckpt_save(ctx, rank->rank ? "other" : "shared", step, &rank->err))
            rngckpt_restore(ctx, rank->rank ? "other" : "shared", RNGCKPT_ANY_STEP, &rank->err);
        if (!rank->rank && (rank->err.code == RNGCKPT_NONE || rank->err.code == RNGCKPT_ERR_GENERATOR))
            rank->err.code = 0; /* the other writer was between its renames, or came after */
        rngckpt_close(ctx);
    }
    return NULL;
}

static void writers_of_one_path_never_mix_their_bytes(void **state)
{
    (void)state;
    static rank_t writers[] = {{.value = 10}, {.value = 1000}, {.value = 500, .rank = 1}};
    pthread_t threads[COUNT(writers)];
    for (size_t i = 0; i < COUNT(writers); i++)
        assert_int_equal(pthread_create(&threads[i], NULL, save_again_and_again, &writers[i]), 0);
    for (size_t i = 0; i < COUNT(writers); i++)
        pthread_join(threads[i], NULL);
    for (size_t i = 0; i < COUNT(writers); i++)
        if (writers[i].err.code)
            fail_msg("%s", writers[i].err.text);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(histories),
        TEST(restore_chooses_by_step_and_never_falls_back),
        TEST(a_moved_or_copied_tree_is_followed),
        TEST(a_directory_holds_its_manifest_unless_it_came_by_a_rename),
        TEST(the_record_stays_small_and_survives_a_cut_line),
        TEST(one_context_of_a_process_holds_a_name),
        TEST(writers_of_one_path_never_mix_their_bytes),
        TEST(without_a_directory_there_is_none_and_a_warning),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
