#include "check/journal.h"

#include "check/step_file.h"
#include "manifest/head.h"
#include "store/file.h"

#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#define FORMAT "rng-ckpt-journal"

static void append(const journal_t *journal, const char *before, const char *event, json_t *members)
{
    head_t clock;
    bytes_t line = {0};
    head_set_time(&clock);
    json_t *all = json_pack("{ss ss ss}", "event", event, "start", journal->start.text, "time", clock.time);
    json_object_update(all, members);
    json_decref(members);
    bytes_add_text(&line, before);
    jsonx_add(&line, all);
    bytes_add_text(&line, "\n");
    if (!line.failed)
        file_append_unsynced(journal->path.text, bytes_view(&line), &(rngckpt_error_t){0});
    bytes_free(&line);
}

void journal_start(journal_t *journal, const char *folder, const job_t *job, uint32_t world_size)
{
    rngckpt_error_t ignored;
    path_t path;
    if (journal->start.text[0] || token_draw(&journal->start, &ignored) ||
        path_format(&path, &ignored, "%s/" JOURNAL_NAME, folder) || file_make_parent(path.text, &ignored))
        return;
    int fd = open(path.text, O_WRONLY | O_CREAT | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK, 0666);
    if (fd < 0)
        return;
    close(fd);
    journal->path = path;
    /* A crash may have left half a line. */
    append(journal, "\n", "start",
           json_pack("{ss si s{so sI} sI}", "format", FORMAT, "version", 1, "job", "id", jsonx_lossy(job->id),
                     "restart", (json_int_t)job->restart, "world_size", (json_int_t)world_size));
}

void journal_add(const journal_t *journal, const char *event, json_t *members)
{
    if (journal->path.text[0])
        append(journal, "", event, members);
    else
        json_decref(members);
}

json_t *journal_read(const char *folder)
{
    const size_t longest = 1 << 16;
    rngckpt_error_t ignored;
    path_t path;
    bytes_t text = {0};
    json_t *events = json_array();
    bool read = !path_format(&path, &ignored, "%s/" JOURNAL_NAME, folder) && !file_read(path.text, &text, &ignored) &&
                !jsonx_decode(&text, &ignored);
    for (size_t at = 0, used = 0; read && (at += strspn(text.data + at, " \t\r\n")) < text.size; at += used) {
        json_t *event =
            jsonx_parse(text.data + at, text.size - at < longest ? text.size - at : longest, &used, &ignored);
        if (!event || !used)
            used = 1 + strcspn(text.data + at + 1, "\n");
        if (jsonx_text(event, "event") && jsonx_text(event, "start") && jsonx_text(event, "time"))
            json_array_append(events, event);
        json_decref(event);
    }
    bytes_free(&text);
    return events;
}

void journal_folders(const char *dir, glob_t *folders)
{
    path_glob(dir, "/*" CHECKS_SUFFIX, folders);
}
