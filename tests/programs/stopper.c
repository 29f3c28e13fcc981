/* Stops as a binding for another language does: the library installs no handler, the context is closed and opened again
 * before the loop, and the loop's own handler for SIGTERM requests a stop.
 *
 *   stopper [WORD...]
 *
 * Its first run waits for the stop; a later one draws up to step 2000, and prints what `driver draw,2000 print` does.
 *   gate     before it opens a context, it waits for the file "go"
 *   slow     between its save and its end, it waits for the file "written"
 *   unsaved  it stops without saving
 *   reopen   it saves through a new context
 *   marks    it makes marks, and no save
 *   term     after SIGTERM it saves and exits with 143, as a framework does; every run is slow until "quick" exists
 *   stuck    each run requests a stop itself, before it has done anything */
#include <rngckpt.h>

#include <inttypes.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static rngckpt_t *ctx;
static rngckpt_error_t err;
static char **words;
static bool saves_on_term;
static volatile sig_atomic_t terminated;

static bool has(const char *word)
{
    for (char **each = words; *each; each++)
        if (strcmp(*each, word) == 0)
            return true;
    return false;
}

static void check(int code)
{
    if (code && code != RNGCKPT_NONE) {
        printf("error %d %s\n", code, err.text);
        exit(1);
    }
}

static void wait_for_file(const char *path)
{
    for (int tries = 0; access(path, F_OK) != 0 && tries < 6000; tries++)
        usleep(20000);
}

static void on_term(int number)
{
    terminated = number;
    if (!saves_on_term)
        rngckpt_request_stop(ctx); /* NOLINT(bugprone-signal-handler,cert-sig30-c): its contract allows this */
}

static void open_context(void)
{
    rngckpt_close(ctx);
    ctx = rngckpt_open(&(rngckpt_options_t){.size = sizeof(rngckpt_options_t), .flags = RNGCKPT_NO_SIGNALS}, &err);
    check(ctx ? 0 : err.code);
}

static int64_t resume(void)
{
    int64_t step = 0;
    int code = has("marks") ? rngckpt_restore_mark(ctx, &step, &err) : rngckpt_latest(ctx, NULL, 0, &step, &err);
    check(code || has("marks") ? code : rngckpt_restore(ctx, NULL, step, &err));
    if (!code && rngckpt_info(ctx)->rank == 0)
        printf("resumed at %" PRId64 "\n", step);
    return step;
}

int main(int argc, char **argv)
{
    (void)argc;
    words = argv + 1;
    (void)setvbuf(stdout, NULL, _IOLBF, 0);
    if (has("gate")) {
        puts("starting");
        wait_for_file("go");
    }
    open_context();
    open_context();
    unsigned rank = rngckpt_info(ctx)->rank;
    uint64_t stream = 1000 + rank;
    int stop = 0;
    check(rngckpt_add_bytes(ctx, "stream", &stream, sizeof stream, &err));
    int64_t step = resume();
    saves_on_term = has("term");
    (void)signal(SIGTERM, on_term);
    if (has("stuck"))
        rngckpt_request_stop(ctx);
    int64_t first = step + 1;
    bool quick = saves_on_term ? access("quick", F_OK) == 0 : rngckpt_info(ctx)->restart;
    while (step < 2000 && !stop) {
        stream = stream * 6364136223846793005U + 1442695040888963407U;
        step++;
        usleep(quick ? 0 : 50000);
        check(has("marks") ? rngckpt_mark(ctx, step, &err) : 0);
        check(rngckpt_should_stop(ctx, &stop, &err));
        if (saves_on_term && !stop)
            check(rngckpt_all(ctx, terminated, &stop, &err));
        if (step == (saves_on_term ? first : 1) && rank == 0)
            puts("listening");
    }
    if (stop && has("reopen")) {
        open_context();
        check(rngckpt_add_bytes(ctx, "stream", &stream, sizeof stream, &err));
    }
    check(stop && !has("unsaved") && !has("marks") ? rngckpt_save(ctx, NULL, step, &err) : 0);
    if (stop && has("slow"))
        wait_for_file("written");
    if (stop)
        printf("%u stopped at %" PRId64 "\n", rank, step);
    else
        printf("%u result %016" PRIx64 "\n", rank, stream);
    (void)signal(SIGTERM, SIG_IGN);
    rngckpt_close(ctx);
    return saves_on_term && stop ? 128 + SIGTERM : 0;
}
