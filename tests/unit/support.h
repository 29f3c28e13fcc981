/* Shared by the unit tests: a scratch directory, and a job whose ranks are threads. */
#ifndef RNGCKPT_TESTS_SUPPORT_H
#define RNGCKPT_TESTS_SUPPORT_H

#include "base/bytes.h"
#include "base/error.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))

/* A test that runs in a new empty directory, with no variable of rng-ckpt or a launcher set. */
#define TEST(function) cmocka_unit_test_setup_teardown(function, scratch_enter, scratch_leave)
int scratch_enter(void **state);
int scratch_leave(void **state);

#define assert_says(text, part)                                                                                        \
    do {                                                                                                               \
        if (!strstr(text, part))                                                                                       \
            fail_msg("no \"%s\" in \"%s\"", part, text);                                                               \
    } while (0)

void write_text(const char *path, const char *text);
bytes_t read_text(const char *path);

/* Replace the first `old` in a file. */
void edit_text(const char *path, const char *old, const char *new);

/* Write a checkpoint as a program should: aside, then by a rename. */
void put_checkpoint(const char *path, const char *text);

/* One rank, with the directory "state" and `value` registered. cmocka's assertions work only on the main thread, so a
 * rank leaves its outcome here. */
typedef struct {
    rngckpt_t *ctx;
    uint64_t value;
    uint32_t rank;
    rngckpt_error_t err;
    int warnings;
    char warning[1024];
    int verdicts;
    char verdict[1024];
} rank_t;

/* A job of one. */
void rank_open(rank_t *rank);

/* Run `body` on `count` ranks at once. Each starts with value = 100 + rank. */
void ranks_run(rank_t *ranks, uint32_t count, void (*body)(rank_t *rank));

/* The flags that ranks_run opens with; 0 at the start of a test. */
extern uint64_t ranks_flags;

#endif
