#include "run/run.h"

#include "base/text.h"
#include "run/traits.h"
#include "store/file.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define FORMAT_RUN "rng-ckpt-run"

static const char *const stages[] = {"working", "idle", "ended"};

static int parse(bytes_t *text, run_file_t *file, rngckpt_error_t *err)
{
    if (jsonx_decode(text, err) || !(file->root = jsonx_parse(text->data, text->size, NULL, err)) ||
        jsonx_check_format(file->root, FORMAT_RUN, err))
        return err->code;
    const char *stage = jsonx_text(file->root, "stage");
    while (stage && file->stage <= RNGCKPT_ENDED && strcmp(stage, stages[file->stage]) != 0)
        file->stage++;
    file->traits = json_object_get(file->root, "traits");
    file->id = jsonx_text(file->root, "id");
    file->job = jsonx_text(file->root, "job");
    file->start = jsonx_text(file->root, "start");
    file->host = jsonx_text(file->root, "host");
    file->used = json_is_true(json_object_get(file->root, "used"));
    file->saved = json_is_true(json_object_get(file->root, "saved"));
    file->since = json_number_value(json_object_get(file->root, "since"));
    traits_upgrade(json_object_get(file->root, "traits"));
    if (!stage || file->stage > RNGCKPT_ENDED || !json_is_object(file->traits) || !file->job || !file->start ||
        !file->host || !file->id || strlen(file->id) != RUN_ID_SIZE - 1 ||
        strspn(file->id, "0123456789abcdef") != RUN_ID_SIZE - 1)
        return error_set(err, RNGCKPT_ERR_DAMAGED, "a key is missing or has a wrong value");
    return 0;
}

int run_file_read(const char *path, run_file_t *file, rngckpt_error_t *err)
{
    bytes_t text = {0};
    *file = (run_file_t){0};
    int code = file_read(path, &text, err);
    if (!code && !text.size)
        code = error_set(err, RNGCKPT_NONE, "%s is empty", path);
    if (!code && parse(&text, file, err))
        code = error_prefix(err, "cannot use %s: ", path);
    bytes_free(&text);
    return code;
}

int run_file_put(const settings_t *settings, json_t *root, rngckpt_error_t *err)
{
    bytes_t text = {0};
    path_t path;
    jsonx_add(&text, root);
    bytes_add_text(&text, "\n");
    rngckpt_buffer_t piece = bytes_view(&text);
    int code = text.failed ? error_memory(err)
                           : path_format(&path, err, "%s/%s" RUN_SUFFIX, settings->dir.text, settings->name);
    if (!code)
        code = file_replace(path.text, NULL, &piece, 1, err);
    bytes_free(&text);
    return code;
}

int run_file_write(const rngckpt_run_t *run, rngckpt_error_t *err)
{
    const settings_t *settings = &run->settings;
    json_t *root = json_pack("{ss si s[] ss ss sb sb sf so so so sO}", "format", FORMAT_RUN, "version", 1, "requires",
                             "id", run->id, "stage", stages[run->stage], "used", run->used, "saved", run->saved,
                             "since", run->info.since, "job", jsonx_lossy(settings->job.id), "start",
                             jsonx_lossy(run->start), "host", jsonx_lossy(settings->host), "traits", run->traits);
    return run_file_put(settings, root, err);
}

int run_enter(const rngckpt_run_t *run, rngckpt_error_t *err)
{
    error_clear(err);
    if (!run || run->owner != getpid())
        return error_set(err, RNGCKPT_ERR_USAGE, "the run is NULL, or was claimed by another process");
    return 0;
}

const rngckpt_run_info_t *rngckpt_run_info(const rngckpt_run_t *run)
{
    return run ? &run->info : NULL;
}

int rngckpt_run_update(rngckpt_run_t *run, uint32_t stage, const rngckpt_traits_t *more, rngckpt_error_t *out)
{
    rngckpt_error_t err;
    traits_t traits = {0};
    if (run_enter(run, &err))
        return error_deliver(&err, out);
    size_t count = json_object_size(run->traits);
    if (stage > RNGCKPT_ENDED)
        error_format(&err, RNGCKPT_ERR_USAGE, "there is no stage %u", stage);
    else if (more && !traits_make(&traits, more, &err) && !traits_store(&traits, run->traits))
        error_format(&err, RNGCKPT_ERR_MEMORY, "out of memory");
    if (!err.code && (stage != run->stage || json_object_size(run->traits) != count)) {
        run->stage = stage;
        run_file_write(run, &err);
    }
    traits_free(&traits);
    return error_deliver(&err, out);
}

void rngckpt_run_close(rngckpt_run_t *run)
{
    if (!run)
        return;
    recorder_close(&run->recorder, run->owner == getpid());
    if (run->lock >= 0)
        close(run->lock);
    json_decref(run->traits);
    free(run);
}
