#include "support.h"

#include "base/text.h"
#include "store/file.h"

#include <ftw.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    RANKS_MAX = 8
};

uint64_t ranks_flags;

int scratch_enter(void **state)
{
    static char dir[PATH_MAX];
    ranks_flags = 0;
    for (char **variable = environ; *variable;) {
        char name[128];
        text_format(name, sizeof name, "%.*s", (int)strcspn(*variable, "="), *variable);
        if (text_starts_with(name, "RNGCKPT_") || text_starts_with(name, "SLURM") || text_starts_with(name, "PMI")) {
            unsetenv(name);
            variable = environ;
        } else {
            variable++;
        }
    }
    text_format(dir, sizeof dir, "%s/rng-ckpt-test.XXXXXX", env_text("TMPDIR") ? env_text("TMPDIR") : "/tmp");
    *state = mkdtemp(dir);
    return *state ? chdir(dir) : -1;
}

static int remove_one(const char *path, const struct stat *status, int type, struct FTW *place)
{
    (void)status, (void)type, (void)place;
    return remove(path);
}

int scratch_leave(void **state)
{
    return chdir("/") || nftw(*state, remove_one, 16, FTW_DEPTH | FTW_PHYS);
}

void write_text(const char *path, const char *text)
{
    FILE *file = fopen(path, "w");
    assert_non_null(file);
    assert_true(fputs(text, file) >= 0);
    assert_int_equal(fclose(file), 0);
}

bytes_t read_text(const char *path)
{
    bytes_t text = {0};
    assert_int_equal(file_read(path, &text, &(rngckpt_error_t){0}), 0);
    return text;
}

void edit_text(const char *path, const char *old, const char *new)
{
    bytes_t text = read_text(path);
    bytes_t edited = {0};
    const char *at = strstr(text.data, old);
    assert_non_null(at);
    bytes_add(&edited, text.data, (size_t)(at - text.data));
    bytes_add_text(&edited, new);
    bytes_add_text(&edited, at + strlen(old));
    write_text(path, edited.data);
    bytes_free(&text);
    bytes_free(&edited);
}

void put_checkpoint(const char *path, const char *text)
{
    write_text("aside", text);
    assert_int_equal(rename("aside", path), 0);
}

static void keep_warning(void *arg, const char *text)
{
    rank_t *rank = arg;
    rank->warnings++;
    text_format(rank->warning, sizeof rank->warning, "%s", text);
}

static void keep_verdict(void *arg, int fine, const char *text)
{
    rank_t *rank = arg;
    (void)fine;
    rank->verdicts++;
    text_format(rank->verdict, sizeof rank->verdict, "%s", text);
}

static void open_with(rank_t *rank, uint32_t number, const rngckpt_exchange_t *exchange)
{
    rngckpt_options_t options = {sizeof options, "state", .exchange = exchange, .warn = keep_warning, .warn_arg = rank};
    options.verdict = keep_verdict;
    options.flags = exchange ? ranks_flags : 0;
    *rank = (rank_t){.rank = number, .value = 100 + number};
    rank->ctx = rngckpt_open(&options, &rank->err);
    rngckpt_add_bytes(rank->ctx, "value", &rank->value, sizeof rank->value, &rank->err);
}

void rank_open(rank_t *rank)
{
    open_with(rank, 0, NULL);
    assert_int_equal(rank->err.code, 0);
}

static struct {
    pthread_barrier_t barrier;
    uint32_t count;
    void (*body)(rank_t *rank);
    struct {
        char data[1 << 16];
        size_t size;
    } up[RANKS_MAX], down[RANKS_MAX];
} job;

static int gather(void *arg, const rngckpt_buffer_t *mine, rngckpt_buffer_t *all, rngckpt_error_t *err)
{
    (void)err;
    const rank_t *self = arg;
    memcpy(job.up[self->rank].data, mine->data, job.up[self->rank].size = mine->size);
    pthread_barrier_wait(&job.barrier);
    for (uint32_t rank = 0; all && rank < job.count; rank++)
        all[rank] = (rngckpt_buffer_t){job.up[rank].data, job.up[rank].size};
    return 0;
}

static int scatter(void *arg, const rngckpt_buffer_t *all, rngckpt_buffer_t *mine, rngckpt_error_t *err)
{
    (void)err;
    const rank_t *self = arg;
    for (uint32_t rank = 0; all && rank < job.count; rank++)
        memcpy(job.down[rank].data, all[rank].data, job.down[rank].size = all[rank].size);
    pthread_barrier_wait(&job.barrier);
    *mine = (rngckpt_buffer_t){job.down[self->rank].data, job.down[self->rank].size};
    return 0;
}

static void *run_rank(void *arg)
{
    rank_t *rank = arg;
    job.body(rank);
    return NULL;
}

void ranks_run(rank_t *ranks, uint32_t count, void (*body)(rank_t *rank))
{
    pthread_t threads[RANKS_MAX];
    job.count = count;
    job.body = body;
    pthread_barrier_init(&job.barrier, NULL, count);
    for (uint32_t i = 0; i < count; i++) {
        rngckpt_exchange_t exchange = {sizeof exchange, "threads", &ranks[i], i, count, gather, scatter};
        open_with(&ranks[i], i, &exchange);
        assert_int_equal(ranks[i].err.code, 0);
    }
    for (uint32_t i = 0; i < count; i++)
        assert_int_equal(pthread_create(&threads[i], NULL, run_rank, &ranks[i]), 0);
    for (uint32_t i = 0; i < count; i++)
        pthread_join(threads[i], NULL);
    for (uint32_t i = 0; i < count; i++)
        rngckpt_close(ranks[i].ctx);
    pthread_barrier_destroy(&job.barrier);
}
