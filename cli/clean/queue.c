#include "base/process.h"
#include "base/text.h"
#include "clean.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    LISTING_SIZE = 64 << 20,
    SECONDS_TO_ASK = 60
};

/* SQUEUE_PARTITION and its kin would hide jobs. */
static void unset_filters(void)
{
    for (char **variable = environ; *variable;) {
        char name[256];
        bool filter = text_starts_with(*variable, "SQUEUE_") && strchr(*variable, '=') &&
                      text_format(name, sizeof name, "%.*s", (int)strcspn(*variable, "="), *variable);
        variable = filter && unsetenv(name) == 0 ? environ : variable + 1;
    }
}

static void ask(queue_t *queue)
{
    queue->asked = true;
    queue->listing = malloc(LISTING_SIZE);
    error_clear(&queue->failure);
    unset_filters();
    if (!queue->listing)
        (void)error_memory(&queue->failure);
    else if (!process_ask((const char *[]){"squeue", "--all", "-h", "-o", " %A %F ", NULL}, SECONDS_TO_ASK,
                          queue->listing, LISTING_SIZE, &queue->failure) &&
             strlen(queue->listing) >= LISTING_SIZE - 1)
        error_format(&queue->failure, RNGCKPT_ERR_LIMIT, "squeue lists too many jobs");
}

int queue_check(queue_t *queue, uint32_t id, rngckpt_error_t *err)
{
    char word[16];
    if (!queue->asked)
        ask(queue);
    if (queue->failure.code)
        return error_set(err, RNGCKPT_ERR_IO, "cannot tell whether job %u has ended: %s", id, queue->failure.text);
    text_format(word, sizeof word, " %u ", id);
    return strstr(queue->listing, word) ? error_set(err, RNGCKPT_ERR_BUSY, "job %u is still in the queue", id) : 0;
}

void queue_free(queue_t *queue)
{
    free(queue->listing);
}
