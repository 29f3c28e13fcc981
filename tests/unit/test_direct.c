/* The direct exchange, over loopback, with threads as ranks. */
#include "support.h"

#include "exchange/tcp/handshake.h"
#include "exchange/tcp/socket.h"

#include <pthread.h>
#include <string.h>
#include <unistd.h>

enum {
    RANKS = 300
};

static const secret_t secret = {"the ranks' secret"};

static struct member {
    direct_t direct;
    const secret_t *secret;
    double timeout;
    int listener;
    uint16_t port;
    rngckpt_error_t err;
    uint32_t answer;
} members[RANKS];

/* Each rank sends its number, and must get back the next rank's. */
static void *take_part(void *arg)
{
    struct member *self = arg;
    direct_t *direct = &self->direct;
    rngckpt_exchange_t exchange = direct_exchange(direct);
    rngckpt_buffer_t all[RANKS];
    uint32_t numbers[RANKS];
    rngckpt_buffer_t mine = {&direct->rank, sizeof direct->rank};
    rngckpt_buffer_t *root = direct->rank ? NULL : all;
    if (handshake_run(direct, self->listener, "127.0.0.1", members[direct->parent.rank].port, self->secret,
                      self->timeout, &self->err) ||
        exchange.gather(direct, &mine, root, &self->err))
        return NULL;
    for (uint32_t rank = 0; root && rank < direct->world_size; rank++)
        memcpy(&numbers[rank], all[rank].data, sizeof *numbers);
    for (uint32_t rank = 0; root && rank < direct->world_size; rank++)
        all[rank].data = &numbers[(rank + 1) % direct->world_size];
    if (exchange.scatter(direct, root, &mine, &self->err) == 0)
        memcpy(&self->answer, mine.data, sizeof self->answer);
    return NULL;
}

static void prepare(uint32_t count, double timeout)
{
    for (uint32_t rank = 0; rank < count; rank++) {
        struct member *member = &members[rank];
        *member = (struct member){.secret = &secret, .timeout = timeout};
        direct_init(&member->direct, rank, count, timeout);
        member->listener = member->direct.child_count ? socket_listen(&member->port) : -1;
    }
}

static void run(uint32_t count)
{
    pthread_t threads[RANKS];
    for (uint32_t rank = 0; rank < count; rank++)
        assert_int_equal(pthread_create(&threads[rank], NULL, take_part, &members[rank]), 0);
    for (uint32_t rank = 0; rank < count; rank++)
        pthread_join(threads[rank], NULL);
    for (uint32_t rank = 0; rank < count; rank++) {
        direct_close(&members[rank].direct, true);
        if (members[rank].listener >= 0)
            close(members[rank].listener);
    }
}

static void run_and_expect_answers(uint32_t count)
{
    run(count);
    for (uint32_t rank = 0; rank < count; rank++) {
        assert_string_equal(members[rank].err.text, "");
        assert_int_equal(members[rank].answer, (rank + 1) % count);
    }
}

static void messages_reach_their_ranks(void **state)
{
    (void)state;
    const uint32_t counts[] = {2, 257, 258, RANKS};
    for (size_t i = 0; i < COUNT(counts); i++) {
        prepare(counts[i], 60);
        run_and_expect_answers(counts[i]);
    }
}

static void the_tree_holds_every_rank_once(void **state)
{
    (void)state;
    const uint32_t counts[] = {1, 2, 256, 65793, 65794};
    for (size_t i = 0; i < COUNT(counts); i++) {
        uint32_t children = 0;
        for (uint32_t rank = 0; rank < counts[i]; rank++) {
            direct_t direct;
            direct_init(&direct, rank, counts[i], 1);
            children += direct.child_count;
            assert_in_range(direct.child_count, 0, DIRECT_CHILDREN);
            for (uint32_t child = 0; child < direct.child_count; child++)
                assert_int_equal(direct_parent_of(direct.children[child].rank, counts[i]), rank);
        }
        assert_int_equal(children, counts[i] - 1);
    }
}

static void strangers_are_told_nothing_and_delay_no_rank(void **state)
{
    (void)state;
    int strangers[300];
    uint32_t claim[9] = {1};
    deadline_t deadline = deadline_in(60);
    prepare(3, 60);
    for (size_t i = 0; i < COUNT(strangers); i++) {
        strangers[i] = socket_connect("127.0.0.1", members[0].port, &deadline);
        size_t size = i % 30 < 3 ? i % 30 * sizeof claim / 2 : 0;
        assert_true(socket_send(strangers[i], (rngckpt_buffer_t){claim, size}, (rngckpt_buffer_t){0}, &deadline));
    }
    run_and_expect_answers(3);
    for (size_t i = 0; i < COUNT(strangers); i++) {
        assert_false(socket_receive(strangers[i], claim, 1, &deadline));
        close(strangers[i]);
    }
}

static void another_secret_is_refused_by_both_ends(void **state)
{
    (void)state;
    prepare(2, 0.5);
    members[1].secret = &(secret_t){"a guess"};
    run(2);
    assert_says(members[0].err.text, "rank 1 did not connect");
    assert_says(members[1].err.text, "is not rank 0");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(messages_reach_their_ranks),
        cmocka_unit_test(the_tree_holds_every_rank_once),
        cmocka_unit_test(strangers_are_told_nothing_and_delay_no_rank),
        cmocka_unit_test(another_secret_is_refused_by_both_ends),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
