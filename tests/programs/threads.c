/* Two contexts, "a" and "b", each save and restore their own letter from a thread of their own. The argument is:
 *   in-turn        a, then b
 *   at-once        both together
 *   crossed        in turn, but rank 1 starts with b
 *   crossed-later  the same, after both have made a first call in the right order
 *   nested         on rank 0, b makes a call while a is inside one
 *   marks          both make their first mark together, and restore it */
#include <rngckpt.h>

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static struct user {
    const char *name;
    rngckpt_t *ctx;
    char letter;
    int failed;
} users[] = {{.name = "a"}, {.name = "b"}};

static void *work(void *arg)
{
    struct user *user = arg;
    rngckpt_error_t err;
    unsigned rank = rngckpt_info(user->ctx)->rank;
    user->letter = user->name[0];
    user->failed = rngckpt_save(user->ctx, NULL, 1, &err);
    user->letter = '?';
    user->failed = user->failed || rngckpt_restore(user->ctx, NULL, 1, &err);
    if (user->failed)
        printf("%u %s: %s\n", rank, user->name, err.text);
    else
        printf("%u %s restored %c\n", rank, user->name, user->letter);
    return NULL;
}

static pthread_barrier_t both;

static void *mark(void *arg)
{
    struct user *user = arg;
    user->letter = user->name[0];
    pthread_barrier_wait(&both);
    user->failed = rngckpt_mark(user->ctx, 1, NULL);
    user->letter = '?';
    pthread_barrier_wait(&both);
    user->failed = user->failed || rngckpt_restore_mark(user->ctx, NULL, NULL);
    printf("%s restored %c\n", user->name, user->letter);
    return NULL;
}

static int mark_together(void)
{
    pthread_t thread;
    if (pthread_barrier_init(&both, NULL, 2) != 0 || pthread_create(&thread, NULL, mark, &users[1]) != 0)
        abort();
    mark(&users[0]);
    pthread_join(thread, NULL);
    return users[0].failed || users[1].failed;
}

static pthread_t start(struct user *user)
{
    pthread_t thread;
    if (pthread_create(&thread, NULL, work, user) != 0)
        abort();
    return thread;
}

/* With RNGCKPT_DIR hidden, rank 0 warns from inside rngckpt_latest. */
static void work_inside_call(void *arg, const char *text)
{
    (void)text;
    pthread_join(start(arg), NULL);
}

static int nest(void)
{
    rngckpt_options_t options = {.size = sizeof options, .warn = work_inside_call, .warn_arg = &users[1]};
    unsetenv("RNGCKPT_DIR");
    rngckpt_t *ctx = rngckpt_open(&options, NULL);
    int code = rngckpt_latest(ctx, NULL, 0, NULL, NULL);
    rngckpt_close(ctx);
    work(&users[0]);
    return code != RNGCKPT_NONE ? 2 : users[1].failed != 0;
}

int main(int argc, char **argv)
{
    const char *order = argc > 1 ? argv[1] : "";
    for (int i = 0; i < 2; i++) {
        users[i].ctx =
            rngckpt_open(&(rngckpt_options_t){.size = sizeof(rngckpt_options_t), .name = users[i].name}, NULL);
        if (rngckpt_add_bytes(users[i].ctx, "letter", &users[i].letter, 1, NULL) ||
            (!strcmp(order, "crossed-later") && rngckpt_all(users[i].ctx, 1, &(int){0}, NULL)))
            return 2;
    }
    if (!strcmp(order, "nested"))
        return nest();
    if (!strcmp(order, "marks"))
        return mark_together();
    int first = !strncmp(order, "crossed", 7) && rngckpt_info(users[0].ctx)->rank == 1;
    int together = !strcmp(order, "at-once");
    pthread_t thread = start(&users[first]);
    if (!together)
        pthread_join(thread, NULL);
    pthread_join(start(&users[!first]), NULL);
    if (together)
        pthread_join(thread, NULL);
    for (int i = 0; i < 2; i++)
        rngckpt_close(users[i].ctx);
    return users[0].failed || users[1].failed;
}
