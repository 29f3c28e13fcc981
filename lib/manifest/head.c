#include "manifest/head.h"

#include "base/limits.h"
#include "base/text.h"

#include <time.h>

void head_set_time(head_t *head)
{
    struct timespec now;
    struct tm fields;
    char seconds[24] = "";
    clock_gettime(CLOCK_REALTIME, &now);
    if (gmtime_r(&now.tv_sec, &fields))
        (void)strftime(seconds, sizeof seconds, "%Y-%m-%dT%H:%M:%S", &fields);
    text_format(head->time, sizeof head->time, "%s.%06ldZ", seconds, now.tv_nsec / 1000);
}

/* Append an object without its closing brace. */
static void add_open(bytes_t *out, json_t *object)
{
    jsonx_add(out, object);
    if (!out->failed)
        bytes_cut(out, out->size - 1);
}

static void write_members(const head_t *head, const char *format, bytes_t *out)
{
    add_open(out, json_pack("{ss si s[] ss so sI sI s{so sI} ss}", "format", format, "version", 1, "requires",
                            "save_id", head->save.id, "exchange", jsonx_lossy(head->exchange), "step",
                            (json_int_t)head->save.step, "world_size", (json_int_t)head->save.world_size, "job", "id",
                            jsonx_lossy(head->job.id), "restart", (json_int_t)head->job.restart, "time", head->time));
    if (head->replaces.text[0] || head->follows.text[0]) {
        bytes_add_text(out, head->follows.text[0] ? ",\"follows\":" : ",\"replaces\":");
        jsonx_add(out, json_string(head->follows.text[0] ? head->follows.text : head->replaces.text));
    }
    if (head->run[0]) {
        bytes_add_text(out, ",\"run\":");
        jsonx_add(out, json_string(head->run));
    }
    if (head->checks[0]) {
        bytes_add_text(out, ",\"checks\":");
        jsonx_add(out, jsonx_lossy(head->checks));
    }
}

void head_write(const head_t *head, const char *format, bytes_t *out)
{
    write_members(head, format, out);
    bytes_add_text(out, ",\"ranks\":[\n");
}

void head_write_reference(const head_t *head, const char *reason, bytes_t *out)
{
    write_members(head, FORMAT_MANIFEST, out);
    bytes_add_text(out, ",\"unsaved\":");
    jsonx_add(out, jsonx_lossy(reason));
    bytes_add_text(out, "}");
}

bool head_read_reference(const bytes_t *text, head_t *head)
{
    rngckpt_error_t ignored;
    json_t *root = jsonx_parse(text->data, text->size, NULL, &ignored);
    bool read = root && json_object_del(root, "unsaved") == 0 && !head_read(root, FORMAT_MANIFEST, head, &ignored);
    json_decref(root);
    return read;
}

void head_write_placeholder(const char *reason, bytes_t *out)
{
    jsonx_add(out, json_pack("{ss si s[] so}", "format", FORMAT_MANIFEST, "version", 1, "requires", "unsaved",
                             jsonx_lossy(reason)));
}

static void copy_text(char *out, size_t size, const json_t *object, const char *key)
{
    const char *text = jsonx_text(object, key);
    text_format(out, size, "%s", text ? text : "");
}

int head_read(const json_t *root, const char *format, head_t *head, rngckpt_error_t *err)
{
    *head = (head_t){0};
    if (jsonx_check_format(root, format, err))
        return err->code;
    if (jsonx_text(root, "unsaved") && !json_object_get(root, "ranks"))
        return error_set(err, RNGCKPT_NONE, "it holds no random states: %s", jsonx_text(root, "unsaved"));

    const char *id = jsonx_text(root, "save_id");
    int64_t number = 0;
    if (!id || !text_format(head->save.id, sizeof head->save.id, "%s", id))
        return error_set(err, RNGCKPT_ERR_DAMAGED, "its \"save_id\" is missing or too long");
    if (!jsonx_whole(root, "step", LIMIT_STEP, &head->save.step))
        return error_set(err, RNGCKPT_ERR_DAMAGED, "its \"step\" is not a whole number from 0 to 2^53");
    if (json_number_value(json_object_get(root, "world_size")) > LIMIT_RANKS)
        return error_set(err, RNGCKPT_ERR_LIMIT, "its \"world_size\" is past the limit of %u ranks", LIMIT_RANKS);
    if (!jsonx_whole(root, "world_size", LIMIT_RANKS, &number) || number == 0)
        return error_set(err, RNGCKPT_ERR_DAMAGED, "its \"world_size\" is not a positive whole number");
    head->save.world_size = (uint32_t)number;

    const json_t *job = json_object_get(root, "job");
    copy_text(head->job.id, sizeof head->job.id, job, "id");
    if (jsonx_whole(job, "restart", UINT32_MAX, &number))
        head->job.restart = (uint32_t)number;
    copy_text(head->exchange, sizeof head->exchange, root, "exchange");
    copy_text(head->run, sizeof head->run, root, "run");
    copy_text(head->checks, sizeof head->checks, root, "checks");
    copy_text(head->time, sizeof head->time, root, "time");
    copy_text(head->replaces.text, sizeof head->replaces.text, root, "replaces");
    copy_text(head->follows.text, sizeof head->follows.text, root, "follows");
    return 0;
}
