#include "check/journal.h"

#include "check/step_file.h"
#include "manifest/head.h"
#include "store/file.h"

#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#define FORMAT "rng-ckpt-journal"

enum {
    PROGRESS_SIZE = 512
};

static void add_event(const journal_t *journal, const char *event, json_t *members, bytes_t *line)
{
    head_t clock;
    head_set_time(&clock);
    json_t *all = json_pack("{ss ss ss}", "event", event, "start", journal->start.text, "time", clock.time);
    json_object_update(all, members);
    json_decref(members);
    jsonx_add(line, all);
    bytes_add_text(line, "\n");
}

static void append(const journal_t *journal, const char *before, const char *event, json_t *members)
{
    bytes_t line = {0};
    bytes_add_text(&line, before);
    add_event(journal, event, members, &line);
    if (!line.failed)
        file_append_unsynced(journal->path.text, bytes_view(&line), &(rngckpt_error_t){0});
    bytes_free(&line);
}

static void open_progress(journal_t *journal, const char *folder)
{
    rngckpt_error_t ignored;
    path_t path;
    char last[PROGRESS_SIZE + 2] = "\n";
    journal->progress = path_format(&path, &ignored, "%s/" PROGRESS_NAME, folder)
                            ? -1
                            : open(path.text, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK, 0666);
    if (journal->progress < 0 || read(journal->progress, last + 1, PROGRESS_SIZE) <= 0 || last[1] != '{')
        return;
    file_append_unsynced(journal->path.text, (rngckpt_buffer_t){last, 1 + strcspn(last + 1, "\n")}, &ignored);
    memset(last, ' ', PROGRESS_SIZE);
    ssize_t written = pwrite(journal->progress, last, PROGRESS_SIZE, 0);
    (void)written; /* it would only be read twice */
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
    open_progress(journal, folder);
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

/* It keeps its size, so that one write replaces it. */
void journal_set_progress(const journal_t *journal, json_t *members)
{
    bytes_t line = {0};
    char padded[PROGRESS_SIZE];
    add_event(journal, "progress", members, &line);
    if (journal->path.text[0] && !line.failed && line.size <= sizeof padded) {
        memset(padded, ' ', sizeof padded);
        memcpy(padded, line.data, line.size);
        ssize_t ignored = pwrite(journal->progress, padded, sizeof padded, 0);
        (void)ignored;
    }
    bytes_free(&line);
}

void journal_close(journal_t *journal)
{
    if (journal->path.text[0] && journal->progress >= 0)
        close(journal->progress);
    journal->progress = -1;
}

static void read_events(const char *folder, const char *name, json_t *events)
{
    const size_t longest = 1 << 16;
    rngckpt_error_t ignored;
    path_t path;
    bytes_t text = {0};
    bool read = !path_format(&path, &ignored, "%s/%s", folder, name) && !file_read(path.text, &text, &ignored) &&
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
}

json_t *journal_read(const char *folder)
{
    json_t *events = json_array();
    read_events(folder, JOURNAL_NAME, events);
    read_events(folder, PROGRESS_NAME, events);
    return events;
}

void journal_folders(const char *dir, glob_t *folders)
{
    path_glob(dir, "/*" CHECKS_SUFFIX, folders);
}
