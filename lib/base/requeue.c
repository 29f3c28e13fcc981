#include "base/requeue.h"

#include "base/process.h"

#include <stdlib.h>
#include <string.h>

enum {
    OUTPUT_SIZE = 4 << 20 /* a line for each running task of an array */
};

static int ask(const char *const *argv, char *output, rngckpt_error_t *err)
{
    return process_ask(argv, 20, output, OUTPUT_SIZE, err);
}

/* The last task of an array has the array's own id, so the job is named as squeue names it: "<array>_<task>". Only a
 * running job is listed, since scontrol would also bring back one that its owner has cancelled. */
static int find_name(const char *id, char *output, const char **name, rngckpt_error_t *err)
{
    char *rest = NULL;
    if (ask((const char *[]){"squeue", "-h", "-t", "RUNNING", "-o", "%A %i", "-j", id, NULL}, output, err))
        return err->code;
    for (char *line = strtok_r(output, "\n", &rest); line; line = strtok_r(NULL, "\n", &rest)) {
        if (strncmp(line, id, strlen(id)) == 0 && line[strlen(id)] == ' ') {
            line[strcspn(line, "+")] = '\0'; /* a heterogeneous job is requeued whole */
            *name = line + strlen(id) + 1;
            return 0;
        }
    }
    return error_set(err, RNGCKPT_NONE, "job %s is already ending", id);
}

int requeue_job(const char *id, rngckpt_error_t *err)
{
    const char *name = NULL;
    char *output = malloc(2 * (size_t)OUTPUT_SIZE);
    int code = output ? find_name(id, output, &name, err) : error_memory(err);
    if (!code)
        code = ask((const char *[]){"scontrol", "requeue", name, NULL}, output + OUTPUT_SIZE, err);
    free(output);
    if (code && code != RNGCKPT_NONE)
        error_format(err, code, "job %s stopped on notice but was not requeued (%s); submit it again", id, err->text);
    return code;
}
