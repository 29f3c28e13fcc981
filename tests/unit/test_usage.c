/* Bad arguments and variables, and the libc generators. */
#include "support.h"

#include <stdlib.h>
#include <string.h>

static void bad_variables_are_named(void **state)
{
    (void)state;
    static const char *const cases[][2] = {
        {"RNGCKPT_TIMEOUT", "0"},          {"RNGCKPT_TIMEOUT", "5s"},      {"RNGCKPT_TIMEOUT", "-1"},
        {"RNGCKPT_EXCHANGE", "smoke"},     {"RNGCKPT_ON_MISMATCH", "yes"}, {"RNGCKPT_RESIZE", "true"},
        {"RNGCKPT_SIGNAL", "KILL"},        {"RNGCKPT_SIGNAL", "USR1,,"},   {"RNGCKPT_NAME", "../up"},
        {"RNGCKPT_STOP_INTERVAL", "soon"},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        rngckpt_error_t err;
        setenv(cases[i][0], cases[i][1], 1);
        assert_null(rngckpt_open(NULL, &err));
        assert_int_equal(err.code, RNGCKPT_ERR_USAGE);
        assert_says(err.text, cases[i][1]);
        unsetenv(cases[i][0]);
    }
}

static void options_of_an_older_or_newer_header_work(void **state)
{
    (void)state;
    struct {
        rngckpt_options_t known;
        uint64_t later;
    } options = {{.size = offsetof(rngckpt_options_t, name), .dir = "/d", .name = "unseen"}, 0};
    rngckpt_t *ctx = rngckpt_open(&options.known, NULL);
    assert_string_equal(rngckpt_info(ctx)->dir, "/d");
    assert_string_equal(rngckpt_info(ctx)->name, "default");
    rngckpt_close(ctx);
    options.known.size = sizeof options;
    ctx = rngckpt_open(&options.known, NULL);
    assert_string_equal(rngckpt_info(ctx)->name, "unseen");
    rngckpt_close(ctx);
    options.later = 1;
    assert_null(rngckpt_open(&options.known, NULL));
    assert_null(rngckpt_open(&(rngckpt_options_t){0}, NULL));
}

static void bad_arguments_are_refused(void **state)
{
    (void)state;
    rank_t rank;
    char small[4];
    char long_text[6000] = "";
    memset(long_text, 'n', sizeof long_text - 1);
    rank_open(&rank);
    assert_int_equal(rngckpt_save(rank.ctx, "ck", 1, NULL), 0);
    put_checkpoint("ck", "");
    const int codes[] = {
        rngckpt_save(NULL, "ck", 0, NULL),
        rngckpt_mark(NULL, 0, NULL),
        rngckpt_add_bytes(rank.ctx, "value", small, 1, NULL),
        rngckpt_add_bytes(rank.ctx, "", small, 1, NULL),
        rngckpt_add_bytes(rank.ctx, NULL, small, 1, NULL),
        rngckpt_add_bytes(rank.ctx, long_text, small, 1, NULL),
        rngckpt_add_bytes(rank.ctx, "not UTF-8 \xff", small, 1, NULL),
        rngckpt_add_bytes(rank.ctx, "null", NULL, 1, NULL),
        rngckpt_add_generator(rank.ctx, "empty", &(rngckpt_generator_t){0}, NULL, NULL),
        rngckpt_save(rank.ctx, "ck", -1, NULL),
        rngckpt_save(rank.ctx, "ck", INT64_MAX, NULL),
        rngckpt_restore(rank.ctx, "ck", -2, NULL),
        rngckpt_restore_memory(rank.ctx, NULL, 0, 0, NULL),
        rngckpt_latest(rank.ctx, small, sizeof small, NULL, NULL),
    };
    for (size_t i = 0; i < COUNT(codes); i++)
        assert_int_equal(codes[i], RNGCKPT_ERR_USAGE);
    assert_int_equal(rngckpt_add_bytes(rank.ctx, "huge", small, (size_t)1 << 30, NULL), RNGCKPT_ERR_LIMIT);
    assert_int_equal(rngckpt_save(rank.ctx, long_text, 0, &rank.err), RNGCKPT_ERR_LIMIT);
    assert_int_equal(rngckpt_restore(rank.ctx, "ck", 1, NULL), 0);
    rngckpt_close(rank.ctx);
}

static void a_placeholder_restores_as_none_with_its_reason(void **state)
{
    (void)state;
    rank_t rank;
    rngckpt_buffer_t text;
    rank_open(&rank);
    assert_int_equal(rngckpt_placeholder(rank.ctx, "a rank saved alone", &text, NULL), 0);
    assert_int_equal(rngckpt_restore_memory(rank.ctx, text.data, text.size, 0, &rank.err), RNGCKPT_NONE);
    assert_says(rank.err.text, "a rank saved alone");
    rngckpt_close(rank.ctx);
}

static uint64_t draw_from_both(void)
{
    uint64_t mix = 0;
    for (int i = 0; i < 77; i++)
        mix = mix * 31 + (uint64_t)random() + (uint64_t)lrand48();
    return mix;
}

static void seed_both(char *table, size_t size)
{
    initstate(5, table, size);
    lcong48((unsigned short[]){1, 2, 3, 0x1235, 0x4567, 9, 77});
    draw_from_both();
}

static void libc_generators_are_read_without_a_trace_and_set_exactly(void **state)
{
    (void)state;
    static int32_t table[64];
    for (size_t size = 8; size <= sizeof table; size *= 2) {
        rank_t rank;
        rank_open(&rank);
        assert_true(rngckpt_add_random(rank.ctx, NULL) == 0 && rngckpt_add_drand48(rank.ctx, NULL) == 0);
        seed_both((char *)table, size);
        uint64_t undisturbed = draw_from_both();
        seed_both((char *)table, size);
        assert_int_equal(rngckpt_save(rank.ctx, NULL, 0, NULL), 0);
        assert_int_equal(draw_from_both(), undisturbed);
        srand48(1);
        assert_int_equal(rngckpt_restore(rank.ctx, NULL, 0, NULL), 0);
        assert_int_equal(draw_from_both(), undisturbed);
        initstate(5, (char *)table, size == 128 ? 64 : 128);
        assert_int_equal(rngckpt_restore(rank.ctx, NULL, 0, &rank.err), RNGCKPT_ERR_GENERATOR);
        assert_says(rank.err.text, "call initstate()");
        rngckpt_close(rank.ctx);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(bad_variables_are_named),
        TEST(options_of_an_older_or_newer_header_work),
        TEST(bad_arguments_are_refused),
        TEST(a_placeholder_restores_as_none_with_its_reason),
        TEST(libc_generators_are_read_without_a_trace_and_set_exactly),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
