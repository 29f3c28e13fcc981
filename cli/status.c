/* rng-ckpt status: a job's life, from the journals in its directory. */
#include "base/text.h"
#include "check/journal.h"
#include "check/step_file.h"
#include "check/verdict.h"
#include "cli.h"
#include "store/lock.h"
#include "store/search.h"

#include <stdlib.h>
#include <string.h>

enum {
    SAVES_SHOWN = 8
};

static int64_t whole(const json_t *object, const char *key)
{
    int64_t value = 0;
    jsonx_whole(object, key, INT64_C(1) << 53, &value);
    return value;
}

static const char *text_of(const json_t *object, const char *key)
{
    return jsonx_text(object, key) ? jsonx_text(object, key) : "";
}

static json_t *new_start(const char *name, const json_t *event)
{
    const json_t *job = json_object_get(event, "job");
    return json_pack("{so s{ss sI} ss sI s[] s[] ss}", "name", jsonx_lossy(name), "job", "id", text_of(job, "id"),
                     "restart", (json_int_t)whole(job, "restart"), "time", text_of(event, "time"), "world_size",
                     (json_int_t)whole(event, "world_size"), "resumes", "saves", "end", "killed");
}

static void take_resume(json_t *resumes, const json_t *event)
{
    const json_t *first = json_object_get(event, "first_difference");
    json_t *resume = json_pack("{sI ss ss}", "step", (json_int_t)whole(event, "step"), "verdict",
                               text_of(event, "verdict"), "text", text_of(event, "text"));
    if (first)
        json_object_set_new(resume, "first_difference",
                            json_pack("{sI sI ss ss}", "step", (json_int_t)whole(first, "step"), "rank",
                                      (json_int_t)whole(first, "rank"), "what", text_of(first, "what"), "name",
                                      text_of(first, "name")));
    if (json_array_set(resumes, (size_t)whole(event, "number") - 1, resume) != 0)
        json_array_append(resumes, resume);
    json_decref(resume);
}

/* The journal lists only a start's first saves. */
static void take_progress(json_t *start, const json_t *event)
{
    json_t *saves = json_object_get(start, "saves");
    if (whole(event, "saves") > (int64_t)json_array_size(saves) && !json_object_get(start, "save_count"))
        json_array_append_new(saves, json_integer(whole(event, "saved")));
    json_object_set_new(start, "save_count", json_integer(whole(event, "saves")));
    if (json_object_get(event, "reached"))
        json_object_set_new(start, "reached", json_integer(whole(event, "reached")));
    if (whole(event, "total_ms") && whole(event, "saves"))
        json_object_set_new(start, "saving_share",
                            json_real((double)whole(event, "saving_ms") / (double)whole(event, "total_ms")));
}

static void count_repeated_steps(const json_t *before, json_t *start)
{
    json_t *resume = json_array_get(json_object_get(start, "resumes"), 0);
    int64_t repeated = whole(before, "reached") - whole(resume, "step");
    if (resume && json_object_get(before, "reached"))
        json_object_set_new(resume, "repeated", json_integer(repeated > 0 ? repeated : 0));
}

static void take_event(json_t *start, const json_t *event)
{
    const char *kind = text_of(event, "event");
    if (strcmp(kind, "resume") == 0) {
        take_resume(json_object_get(start, "resumes"), event);
    } else if (strcmp(kind, "save") == 0) {
        json_array_append_new(json_object_get(start, "saves"), json_integer(whole(event, "step")));
    } else if (strcmp(kind, "progress") == 0) {
        take_progress(start, event);
    } else if (strcmp(kind, "end") == 0) {
        json_object_set_new(start, "end", json_string(text_of(event, "how")));
        json_object_set_new(start, "cause", json_string(text_of(event, "text")));
    }
}

/* Only a program that has saved holds its lock. */
static void read_program(const char *folder, json_t *starts)
{
    path_t stem;
    path_t lock;
    job_t holder;
    json_t *events = journal_read(folder);
    json_t *by_token = json_object();
    json_t *last = NULL;
    size_t first = json_array_size(starts);
    text_format(stem.text, sizeof stem.text, "%.*s", (int)(strlen(folder) - strlen(CHECKS_SUFFIX)), folder);
    for (size_t i = 0; i < json_array_size(events); i++) {
        const json_t *event = json_array_get(events, i);
        const char *token = text_of(event, "start");
        if (!json_object_get(by_token, token)) {
            json_object_set_new(by_token, token, last = new_start(path_name(stem.text), event));
            json_array_append(starts, last);
        }
        take_event(json_object_get(by_token, token), event);
    }
    for (size_t i = first + 1; i < json_array_size(starts); i++)
        count_repeated_steps(json_array_get(starts, i - 1), json_array_get(starts, i));
    if (strcmp(text_of(last, "end"), "killed") == 0 &&
        text_format(lock.text, sizeof lock.text, "%s" LOCK_SUFFIX, stem.text) && lock_inspect(lock.text, &holder))
        json_object_set_new(last, "end", json_string("running"));
    json_decref(by_token);
    json_decref(events);
}

json_t *status_read(const char *dir)
{
    glob_t folders;
    json_t *starts = json_array();
    journal_folders(dir, &folders);
    for (size_t i = 0; i < folders.gl_pathc; i++)
        read_program(folders.gl_pathv[i], starts);
    globfree(&folders);
    return starts;
}

static void print_saves(const json_t *start)
{
    const json_t *saves = json_object_get(start, "saves");
    const json_t *share = json_object_get(start, "saving_share");
    char list[SAVES_SHOWN * 24] = "";
    size_t count = json_array_size(saves);
    size_t tail = whole(start, "save_count") > (int64_t)count ? 1 : SAVES_SHOWN / 2;
    for (size_t i = 0; i < count; i++) {
        size_t used = strlen(list);
        if (i == SAVES_SHOWN / 2 && count > SAVES_SHOWN) {
            text_format(list + used, sizeof list - used, ", ...");
            i = count - tail - 1;
        } else {
            text_format(list + used, sizeof list - used, "%s%lld", i ? ", " : "",
                        (long long)json_integer_value(json_array_get(saves, i)));
        }
    }
    if (count)
        print_line("  saved at step%s %s", count > 1 ? "s" : "", list);
    if (share)
        print_line("  saving took %.1f%% of the time", 100 * json_real_value(share));
}

static void print_start(const json_t *start)
{
    const json_t *job = json_object_get(start, "job");
    const json_t *resumes = json_object_get(start, "resumes");
    const char *end = text_of(start, "end");
    char where[96] = "outside Slurm";
    if (*text_of(job, "id"))
        text_format(where, sizeof where, "job %s, restart %lld", text_of(job, "id"), (long long)whole(job, "restart"));
    print_line("%.19sZ  %s: %s, %lld rank%s", text_of(start, "time"), text_of(start, "name"), where,
               (long long)whole(start, "world_size"), whole(start, "world_size") == 1 ? "" : "s");
    for (size_t i = 0; i < json_array_size(resumes); i++)
        print_line("  %s", text_of(json_array_get(resumes, i), "text"));
    long long repeated = whole(json_array_get(resumes, 0), "repeated");
    if (repeated)
        print_line("  repeated about %lld step%s of the start before", repeated, repeated == 1 ? "" : "s");
    print_saves(start);
    if (strcmp(end, "killed") == 0)
        end = "left no word of its end: it was killed, or has not saved yet";
    else if (strcmp(end, "stopped") == 0)
        end = "stopped on the stop signal";
    print_line("  %s%s%s", end, *text_of(start, "cause") ? ": " : "", text_of(start, "cause"));
}

int command_status(const request_t *request)
{
    rngckpt_error_t err;
    path_t dir;
    found_t found;
    const char *given = request->path_count ? request->paths[0] : env_text("RNGCKPT_DIR");
    if (!given || !path_is_dir(given) || path_absolute(&dir, given, &err)) {
        error_format(&err, RNGCKPT_ERR_USAGE, "%s%s; name a job's directory, or set RNGCKPT_DIR", given ? given : "",
                     given ? " is not a directory" : "status needs a directory");
        print_error(&err);
        return EXIT_MISUSE;
    }
    json_t *starts = status_read(dir.text);
    json_t *resumes = json_array();
    bool has_latest = !search_dir(dir.text, &print_warning, &found, &err);
    int status = EXIT_FINE;
    for (size_t i = 0; i < json_array_size(starts); i++) {
        json_array_extend(resumes, json_object_get(json_array_get(starts, i), "resumes"));
        if (!request->json)
            print_start(json_array_get(starts, i));
    }
    for (size_t i = 0; i < json_array_size(resumes); i++)
        status |= strcmp(text_of(json_array_get(resumes, i), "verdict"), VERDICT_NOT_EXACT) == 0 ? EXIT_FAULT : 0;
    if (request->json)
        print_json(json_pack("{sO sO so?}", "starts", starts, "resumes", resumes, "latest",
                             has_latest ? jsonx_lossy(found_path(&found)) : NULL));
    else if (!json_array_size(starts))
        print_line("no start is on record in %s", dir.text);
    if (!request->json && has_latest)
        print_line("newest checkpoint: %s (step %lld)", found_path(&found), (long long)found.head.save.step);
    json_decref(resumes);
    json_decref(starts);
    return status;
}
