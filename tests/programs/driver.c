/* Makes the library calls that its arguments name, so that a test is one command line.
 *
 * Each rank has one stream, seeded by its rank. A command is its words joined by commas; "2:" before it limits it to
 * rank 2, and "~2:" to the others. A failed call prints "RANK error CODE TEXT" and the program goes on. */
#include <rngckpt.h>

#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static rngckpt_t *ctx;
static rngckpt_error_t err;
static unsigned rank;
static uint64_t stream;
static int64_t step;
static int status;

static int check(int code)
{
    if (code) {
        printf("%u error %d %s\n", rank, code, err.text);
        status = 1;
    }
    return code;
}

static long number(const char *text)
{
    return text ? strtol(text, NULL, 10) : 0;
}

static void draw(long count)
{
    for (; count > 0; count--, step++)
        stream = stream * 6364136223846793005U + 1442695040888963407U;
}

/* "-" is no checkpoint. "@" in a name becomes the step. */
static const char *checkpoint_name(const char *given)
{
    static char name[4096];
    size_t before = given ? strcspn(given, "@") : 0;
    if (!given || strcmp(given, "-") == 0)
        return NULL;
    if (!given[before])
        return given;
    (void)snprintf(name, sizeof name, "%.*s%" PRId64 "%s", (int)before, given, step, given + before + 1);
    return name;
}

/* The program's own checkpoint holds the step. */
static void write_checkpoint(const char *path)
{
    char temporary[4200];
    if (rank || !path)
        return;
    (void)snprintf(temporary, sizeof temporary, "%s.new", path);
    FILE *file = fopen(temporary, "w");
    if (!file || fprintf(file, "%" PRId64 "\n", step) < 0 || fclose(file) != 0 || rename(temporary, path) != 0) {
        perror(path);
        exit(3);
    }
}

static int checkpoint(const char *given)
{
    const char *path = checkpoint_name(given);
    if (check(rngckpt_save(ctx, path, step, &err)))
        return 1;
    write_checkpoint(path);
    return 0;
}

static void resume(void)
{
    char path[4096];
    char line[32] = "";
    int64_t saved = 0;
    int code = rngckpt_latest(ctx, path, sizeof path, &saved, &err);
    if (code == RNGCKPT_NONE)
        return;
    if (check(code) || check(rngckpt_restore(ctx, path, saved, &err)))
        exit(1);
    step = saved;
    FILE *file = rank == 0 && path[0] ? fopen(path, "r") : NULL;
    if (file && (!fgets(line, sizeof line, file) || fclose(file) != 0 || number(line) != saved)) {
        printf("the checkpoint is of step %ld, but latest gave %" PRId64 "\n", number(line), saved);
        exit(4);
    }
    if (rank == 0)
        printf("resumed at %" PRId64 "\n", step);
}

/* A job: checkpoints at each multiple of `every` (never, for 0) and on a stop signal. */
static void loop(const char *name, long steps, long every, long pause_ms, int ask)
{
    resume();
    for (int stop = 0; step < steps;) {
        draw(1);
        usleep((useconds_t)pause_ms * 1000);
        if (ask && check(rngckpt_should_stop(ctx, &stop, &err)))
            exit(1);
        if ((stop || (every && step % every == 0)) && checkpoint(name))
            exit(1);
        if (ask && step == 1 && rank == 0)
            printf("listening\n");
        if (stop) {
            printf("%u stopped at %" PRId64 "\n", rank, step);
            rngckpt_close(ctx);
            exit(0);
        }
    }
}

/* Never resumes. Its first step takes `first_ms`. */
static void run_until_stop(const char *name, long first_ms)
{
    for (int stop = 0; !check(rngckpt_should_stop(ctx, &stop, &err)) && !stop; draw(1)) {
        if (step == 1)
            printf("listening\n");
        usleep((useconds_t)(step ? 20 : first_ms) * 1000);
    }
    if (!checkpoint(name))
        printf("%u stopped at %" PRId64 "\n", rank, step);
}

/* A simulation whose result also depends on `hidden`, which is not saved. With "noisy" that is its process id. */
static void simulate(const char *name, long steps, long every, const char *fault)
{
    uint64_t hidden = 0;
    resume();
    while (step < steps) {
        draw(1);
        hidden += !fault ? 0 : !strcmp(fault, "noisy") ? (uint64_t)getpid() : 1;
        uint64_t result = stream + hidden;
        if (check(rngckpt_fingerprint(ctx, step, "result", &result, sizeof result, &err)) ||
            (every && step % every == 0 && checkpoint(name)))
            exit(1);
    }
}

static void wait_for_file(const char *path)
{
    for (int tries = 0; access(path, F_OK) != 0 && tries < 6000; tries++)
        usleep(20000);
}

static void run_child(void)
{
    pid_t child = fork();
    if (child == 0) {
        printf("%u child save %d mark %d\n", rank, rngckpt_save(ctx, NULL, 0, &err), rngckpt_mark(ctx, 0, &err));
        rngckpt_close(ctx);
        exit(0);
    }
    waitpid(child, NULL, 0);
}

static int run_library_command(char **word)
{
    char path[4096];
    int64_t found = 0;
    if (!strcmp(word[0], "save"))
        check(rngckpt_save(ctx, checkpoint_name(word[1]), word[2] ? number(word[2]) : step, &err));
    else if (!strcmp(word[0], "checkpoint"))
        checkpoint(word[1]);
    else if (!strcmp(word[0], "restore"))
        check(rngckpt_restore(ctx, checkpoint_name(word[1]), word[2] ? number(word[2]) : RNGCKPT_ANY_STEP, &err));
    else if (!strcmp(word[0], "latest") && !check(rngckpt_latest(ctx, path, sizeof path, &found, &err)))
        printf("%u latest %s %" PRId64 "\n", rank, path, found);
    else if (!strcmp(word[0], "resume"))
        resume();
    else if (!strcmp(word[0], "loop") || !strcmp(word[0], "listen"))
        loop(word[1], number(word[2]), number(word[3]), number(word[4]), word[0][1] == 'i');
    else if (!strcmp(word[0], "stop"))
        run_until_stop(word[1], number(word[2]));
    else if (!strcmp(word[0], "simulate"))
        simulate(word[1], number(word[2]), number(word[3]), word[4]);
    else if (!strcmp(word[0], "mark"))
        check(rngckpt_mark(ctx, step, &err));
    else if (!strcmp(word[0], "store"))
        check(rngckpt_store_mark(ctx, &err));
    else if (!strcmp(word[0], "unmark"))
        check(rngckpt_restore_mark(ctx, &step, &err));
    else if (!strcmp(word[0], "agree"))
        check(rngckpt_all(ctx, 1, &(int){0}, &err));
    else if (!strcmp(word[0], "random"))
        check(rngckpt_add_random(ctx, &err));
    else if (!strcmp(word[0], "ballast"))
        check(rngckpt_add_bytes(ctx, "ballast", calloc(1, (size_t)number(word[1]) + 1), (size_t)number(word[1]), &err));
    else if (!strcmp(word[0], "exchange"))
        printf("%u exchange %s connected %u\n", rank, rngckpt_info(ctx)->exchange, rngckpt_info(ctx)->connected);
    else
        return !strcmp(word[0], "latest");
    return 1;
}

static void run(char **word)
{
    if (run_library_command(word))
        return;
    if (!strcmp(word[0], "draw"))
        draw(number(word[1]));
    else if (!strcmp(word[0], "seed"))
        stream = (uint64_t)number(word[1]);
    else if (!strcmp(word[0], "print"))
        printf("%u result %016" PRIx64 "\n", rank, stream);
    else if (!strcmp(word[0], "print-random"))
        printf("%u result %ld\n", rank, random());
    else if (!strcmp(word[0], "say"))
        printf("%u %s\n", rank, word[1]);
    else if (!strcmp(word[0], "write"))
        write_checkpoint(checkpoint_name(word[1]));
    else if (!strcmp(word[0], "sleep"))
        usleep((useconds_t)number(word[1]) * 1000);
    else if (!strcmp(word[0], "await"))
        wait_for_file(word[1]);
    else if (!strcmp(word[0], "fork"))
        run_child();
    else if (!strcmp(word[0], "kill"))
        (void)raise(SIGKILL);
    else if (!strcmp(word[0], "exit"))
        exit((int)number(word[1]));
    else
        abort();
}

int main(int argc, char **argv)
{
    (void)setvbuf(stdout, NULL, _IOLBF, 0);
    ctx = rngckpt_open(NULL, &err);
    if (!ctx)
        return check(err.code) != 0;
    rank = rngckpt_info(ctx)->rank;
    stream = 1000 + rank;
    check(rngckpt_add_bytes(ctx, "stream", &stream, sizeof stream, &err));
    for (int i = 1; i < argc; i++) {
        char *word[6] = {0};
        char *command = argv[i];
        int others = command[0] == '~';
        if (others || (command[0] >= '0' && command[0] <= '9')) {
            if ((strtoul(command + others, &command, 10) == rank) == others)
                continue;
            command++;
        }
        for (size_t n = 0; n < 5; n++)
            word[n] = strsep(&command, ",");
        if (word[0])
            run(word);
    }
    rngckpt_close(ctx);
    return status;
}
