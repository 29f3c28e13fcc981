/* The calls that bindings decide things with, over the caller's exchange and over the connections that it sets up. */
#include "support.h"

#include "base/text.h"
#include "context.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>

enum {
    RANKS = 3
};

static rank_t ranks[RANKS];
static char heard[RANKS][256];

static void note(const rank_t *rank, rngckpt_buffer_t text)
{
    char *end = strchr(heard[rank->rank], '\0');
    text_format(end, 64, "%.*s;", (int)text.size, text.size ? (const char *)text.data : "");
}

static void note_text(const rank_t *rank, const char *text)
{
    note(rank, (rngckpt_buffer_t){text, strlen(text)});
}

static void expect_heard(void (*body)(rank_t *rank), const char *first, const char *others)
{
    memset(heard, 0, sizeof heard);
    ranks_run(ranks, RANKS, body);
    for (uint32_t rank = 0; rank < RANKS; rank++)
        assert_string_equal(heard[rank], rank ? others : first);
}

static void expect_on_both_exchanges(void (*body)(rank_t *rank), const char *first, const char *others)
{
    expect_heard(body, first, others);
    ranks_flags = RNGCKPT_TRY_DIRECT;
    expect_heard(body, first, others);
}

static void vote(rank_t *rank)
{
    for (uint32_t objector = 0; objector <= RANKS + 1; objector++) {
        int all = -1;
        if (objector > RANKS && rank->rank == 1)
            rngckpt_fail(rank->ctx, "no");
        int code = rngckpt_all(rank->ctx, rank->rank == objector ? 0 : 256, &all, NULL);
        note_text(rank, all ? "yes" : code ? "failed" : "no");
    }
}

static void one_objection_or_failure_is_every_ranks(void **state)
{
    (void)state;
    expect_on_both_exchanges(vote, "no;no;no;yes;failed;", "no;no;no;yes;failed;");
}

static void broadcast(rank_t *rank)
{
    rngckpt_buffer_t got;
    rngckpt_broadcast(rank->ctx, rank->rank ? NULL : "first", 5, &got, NULL);
    note(rank, got);
    rngckpt_broadcast(rank->ctx, got.data, got.size, &got, NULL);
    note(rank, got);
    rngckpt_save_memory(rank->ctx, 1, &got, NULL);
    rngckpt_broadcast(rank->ctx, got.data, 9, &got, NULL);
    note(rank, got);
    note_text(rank, rngckpt_broadcast(rank->ctx, "x", 1, rank->rank == 2 ? NULL : &got, NULL) ? "failed" : "sent");
    rngckpt_broadcast(rank->ctx, NULL, 0, &got, NULL);
    note(rank, got);
}

static void a_broadcast_may_pass_on_what_the_last_call_gave(void **state)
{
    (void)state;
    const char *all = "first;first;{\"format\";failed;;";
    expect_on_both_exchanges(broadcast, all, all);
}

static void send_messages(rank_t *rank)
{
    uint32_t from = 0;
    rngckpt_buffer_t message;
    rngckpt_send(rank->ctx, &"abc"[rank->rank], 1);
    if (rank->rank == 1)
        rngckpt_send(rank->ctx, "again", 5);
    rngckpt_save(rank->ctx, NULL, 1, NULL);
    rngckpt_send(rank->ctx, "dropped", 7);
    if (rank->rank == 2)
        rngckpt_fail(rank->ctx, "no");
    rngckpt_agree(rank->ctx, NULL);
    rngckpt_send(rank->ctx, "kept", rank->rank == 2 ? 4 : 0);
    rngckpt_save(rank->ctx, "/dev/null/ck", 2, NULL);
    while (rngckpt_receive(rank->ctx, &from, &message)) {
        note(rank, (rngckpt_buffer_t){&"012"[from], 1});
        note(rank, message);
    }
}

static void messages_come_in_order_unless_a_rank_failed(void **state)
{
    (void)state;
    expect_on_both_exchanges(send_messages, "0;a;1;b;1;again;2;c;2;kept;", "");
}

static void tell_exchange(rank_t *rank)
{
    note_text(rank, rngckpt_save(rank->ctx, NULL, 1, NULL) ? "failed" : rngckpt_info(rank->ctx)->exchange);
    note_text(rank, group_is_slow(&rank->ctx->group) ? "slow" : "quick");
}

static void a_slow_exchange_only_sets_up_connections(void **state)
{
    (void)state;
    expect_heard(tell_exchange, "threads;quick;", "threads;quick;");
    ranks_flags = RNGCKPT_TRY_DIRECT | RNGCKPT_TRY_PMIX;
    expect_heard(tell_exchange, "direct;quick;", "direct;quick;");
    assert_int_equal(ranks[0].warnings, 0);
    setenv("RNGCKPT_EXCHANGE", "caller", 1);
    expect_heard(tell_exchange, "threads;quick;", "threads;quick;");
}

/* A name with an empty label fails before any name server is asked. */
static void a_bad_address_costs_one_warning(void **state)
{
    (void)state;
    ranks_flags = RNGCKPT_TRY_DIRECT;
    setenv("RNGCKPT_ADDRESS", "no..name", 1);
    setenv("RNGCKPT_TIMEOUT", "0.4", 1);
    for (int demanded = 0; demanded < 2; demanded++) {
        setenv("RNGCKPT_EXCHANGE", demanded ? "direct" : "auto", 1);
        expect_heard(tell_exchange, "threads;slow;", "threads;slow;");
        assert_int_equal(ranks[0].warnings + ranks[1].warnings + ranks[2].warnings, 1);
        assert_says(ranks[0].warning, "set RNGCKPT_ADDRESS");
    }
}

static void warn_forgives_mismatches_and_no_fault_of_the_machine(void **state)
{
    (void)state;
    for (int lenient = 0; lenient < 2; lenient++) {
        rank_t rank;
        char forgiven[RNGCKPT_ERR_BUSY + 2] = "";
        setenv("RNGCKPT_ON_MISMATCH", lenient ? "warn" : "error", 1);
        rank_open(&rank);
        for (int code = 0; code <= RNGCKPT_ERR_BUSY; code++)
            forgiven[code] = rngckpt_forgives(rank.ctx, code) ? 'y' : '-';
        assert_string_equal(forgiven, lenient ? "-y---yyyyyy---" : "--------------");
        rngckpt_close(rank.ctx);
    }
    assert_false(rngckpt_forgives(NULL, RNGCKPT_NONE));
}

static void the_stop_signals_are_those_of_the_variable(void **state)
{
    (void)state;
    uint64_t signals = 0;
    assert_int_equal(rngckpt_stop_signals(&signals, NULL), 0);
    assert_int_equal(signals, 1U << (SIGUSR1 - 1));
    setenv("RNGCKPT_SIGNAL", "SIGTERM,USR2", 1);
    assert_int_equal(rngckpt_stop_signals(&signals, NULL), 0);
    assert_int_equal(signals, 1U << (SIGTERM - 1) | 1U << (SIGUSR2 - 1));
    setenv("RNGCKPT_SIGNAL", "KILL", 1);
    assert_int_equal(rngckpt_stop_signals(&signals, NULL), RNGCKPT_ERR_USAGE);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(one_objection_or_failure_is_every_ranks),
        TEST(a_broadcast_may_pass_on_what_the_last_call_gave),
        TEST(messages_come_in_order_unless_a_rank_failed),
        TEST(a_slow_exchange_only_sets_up_connections),
        TEST(a_bad_address_costs_one_warning),
        TEST(warn_forgives_mismatches_and_no_fault_of_the_machine),
        TEST(the_stop_signals_are_those_of_the_variable),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
