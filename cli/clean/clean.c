#include "clean.h"

#include "../cli.h"
#include "base/text.h"
#include "store/record.h"

#include <dirent.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    SECONDS_IN_A_DAY = 86400
};

typedef struct {
    bool delete;
    double days;
    queue_t queue;
    json_t *rows; /* NULL unless the output is JSON */
    size_t listed;
    size_t removable;
    int status;
} cleaning_t;

/* Returns 0 if no job can still need the directory. */
static int check_ended(cleaning_t *cleaning, const inventory_t *inventory, rngckpt_error_t *err)
{
    if (inventory->locked)
        return error_set(err, RNGCKPT_ERR_BUSY, "a live program holds its lock");
    for (size_t at = 0; at < inventory->jobs.size; at += sizeof(uint32_t)) {
        uint32_t id = 0;
        memcpy(&id, inventory->jobs.data + at, sizeof id);
        if (queue_check(&cleaning->queue, id, err))
            return err->code;
    }
    return 0;
}

static int remove_listed(const inventory_t *inventory, bool records, rngckpt_error_t *err)
{
    const char *end = inventory->paths.data + inventory->paths.size;
    for (const char *path = inventory->paths.data; path < end; path += strlen(path) + 1)
        if (text_ends_with(path, RECORD_SUFFIX) == records && remove(path) != 0 && errno != ENOENT &&
            errno != ENOTEMPTY)
            return error_errno(err, "cannot remove %s", path);
    return 0;
}

/* The records go last, so that after a failure the directory is still known for a job's. */
static int remove_ours(const char *dir, const inventory_t *inventory, rngckpt_error_t *err)
{
    if (remove_listed(inventory, false, err) || remove_listed(inventory, true, err))
        return err->code;
    if (!path_same_file(dir, "."))
        rmdir(dir);
    return 0;
}

static void report(cleaning_t *cleaning, const char *dir, const inventory_t *inventory, double days, const char *state,
                   const char *reason)
{
    if (cleaning->rows) {
        json_array_append_new(cleaning->rows,
                              json_pack("{so sI sI ss so}", "dir", jsonx_lossy(dir), "days", (json_int_t)days, "bytes",
                                        (json_int_t)inventory->bytes, "state", state, "reason",
                                        *reason ? jsonx_lossy(reason) : json_null()));
        return;
    }
    if (!cleaning->listed++)
        print_line("%5s %12s  %-8s %s", "DAYS", "BYTES", "STATE", "DIRECTORY");
    print_line("%5lld %12llu  %-8s %s%s%s%s", (long long)days, (unsigned long long)inventory->bytes, state, dir,
               *reason ? " (" : "", reason, *reason ? ")" : "");
}

static void treat(cleaning_t *cleaning, const char *dir, const inventory_t *inventory)
{
    rngckpt_error_t err;
    double days = difftime(time(NULL), inventory->changed) / SECONDS_IN_A_DAY;
    if (cleaning->days > 0 && days < cleaning->days)
        return;
    int code = check_ended(cleaning, inventory, &err);
    if (!code && cleaning->delete)
        code = remove_ours(dir, inventory, &err);
    if (code && code != RNGCKPT_ERR_BUSY)
        cleaning->status = EXIT_FAULT;
    cleaning->removable += !code;
    if (code)
        report(cleaning, dir, inventory, days, "kept", err.text);
    else if (cleaning->delete)
        report(cleaning, dir, inventory, days, "removed", path_exists(dir) ? "other files stay" : "");
    else
        report(cleaning, dir, inventory, days, "old", "");
}

/* Returns whether `dir` could be read. One that was not named, and is closed to this user, is someone else's. */
static bool visit(cleaning_t *cleaning, const char *dir, bool named)
{
    rngckpt_error_t err;
    inventory_t inventory;
    int code = inventory_take(&inventory, dir, &err);
    if (code && (named || inventory.paths.size))
        cleaning->status = print_error(&err);
    else if (inventory.paths.size)
        treat(cleaning, dir, &inventory);
    inventory_free(&inventory);
    return code == 0;
}

static void visit_with_children(cleaning_t *cleaning, const char *dir)
{
    struct dirent **children = NULL;
    int count = visit(cleaning, dir, true) ? scandir(dir, &children, NULL, versionsort) : 0;
    for (int i = 0; i < count; i++) {
        const char *name = children[i]->d_name;
        path_t path;
        struct stat status;
        if (strcmp(name, ".") != 0 && strcmp(name, "..") != 0 &&
            text_format(path.text, sizeof path.text, "%s/%s", dir, name) && lstat(path.text, &status) == 0 &&
            S_ISDIR(status.st_mode))
            visit(cleaning, path.text, false);
        free(children[i]);
    }
    free(children);
}

int command_clean(const request_t *request)
{
    rngckpt_error_t err;
    cleaning_t cleaning = {.delete = request->delete};
    const char *days = request->older_than ? request->older_than : "30";
    if (strcmp(days, "0") != 0 && !text_to_seconds(days, &cleaning.days)) {
        error_format(&err, RNGCKPT_ERR_USAGE, "--older-than is \"%s\"; give a number of days, such as 30, 0.5 or 0",
                     days);
        print_error(&err);
        return EXIT_MISUSE;
    }
    cleaning.rows = request->json ? json_array() : NULL;
    for (int i = 0; i == 0 || i < request->path_count; i++) {
        const char *given = request->path_count ? request->paths[i] : ".";
        path_t dir;
        if (*given ? path_absolute(&dir, given, &err) : error_set(&err, RNGCKPT_ERR_USAGE, "the path is empty"))
            cleaning.status = print_error(&err);
        else
            visit_with_children(&cleaning, dir.text);
    }
    if (request->json)
        print_json(cleaning.rows);
    else if (!cleaning.listed && !cleaning.status)
        print_line("no job directory here has been unchanged for %s days", days);
    else if (cleaning.removable && !cleaning.delete)
        print_line("nothing was removed; with --delete, these jobs can no longer be resumed from their directories");
    queue_free(&cleaning.queue);
    return cleaning.status;
}
