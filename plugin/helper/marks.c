/* Storing the last marks of tasks that have ended. Each costs several waits for the file system, so they are stored at
 * once, by a child each. A cancelled job's SIGKILL hits the helper every second, so each new one skips what is done. */
#include "base/mark_memory.h"
#include "helper/helper.h"
#include "store/mark_slots.h"

#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    CHILDREN_MAX = 128,
    BYTES_AT_ONCE = 128 << 20 /* the helper's memory may count against the job's limit */
};

typedef struct {
    pid_t pid;
    int64_t offset;
} child_t;

static void store(int64_t offset, const warner_t *user)
{
    rngckpt_error_t err;
    error_clear(&err);
    if (mark_slots_retire(STDIN_FILENO, offset, &err))
        warner_say(user, "a task's last mark is lost: %s", err.text);
}

static void await(const child_t *children, size_t count, const warner_t *user)
{
    for (size_t i = 0; i < count; i++) {
        int status = 0;
        if (children[i].pid < 0 || (waitpid(children[i].pid, &status, 0) > 0 && status != 0))
            store(children[i].offset, user);
    }
}

void marks_store(const char *tasks, const warner_t *user)
{
    child_t children[CHILDREN_MAX];
    size_t count = 0;
    uint64_t bytes = 0;
    for (char *end = NULL; *tasks; tasks = end + 1) {
        int64_t offset = (uint32_t)strtoul(tasks, &end, 10) * MARK_REGION_SIZE;
        if (*end != ',')
            break;
        uint64_t size = 0;
        if (!mark_slots_due(STDIN_FILENO, offset, &size))
            continue;
        if (count == CHILDREN_MAX || bytes >= BYTES_AT_ONCE) {
            await(children, count, user);
            count = 0;
            bytes = 0;
        }
        bytes += size;
        pid_t pid = fork();
        if (pid == 0) {
            store(offset, user);
            _exit(0);
        }
        children[count++] = (child_t){pid, offset};
    }
    await(children, count, user);
}
