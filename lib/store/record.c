#include "store/record.h"

#include "base/text.h"
#include "store/file.h"
#include "store/temporary.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#define FORMAT_RECORD "rng-ckpt-saves"

enum {
    ITEMS_KEPT = 100,
    SIZE_TO_TRIM = 256 * 1024
};

static const char *const places[] = {"", "first", "beside", "embedded"};

/* A path is bytes. One that is not UTF-8 is stored as {"base64": ...}. */
static void add_path(bytes_t *out, const char *path)
{
    json_t *text = json_string(path);
    if (text) {
        jsonx_add(out, text);
        return;
    }
    bytes_add_text(out, "{\"base64\":\"");
    jsonx_add_base64(out, path, strlen(path));
    bytes_add_text(out, "\"}");
}

static int read_path(const json_t *item, const char *key, path_t *path, rngckpt_error_t *err)
{
    const char *text = jsonx_text(item, key);
    const char *encoded = jsonx_text(json_object_get(item, key), "base64");
    bytes_t decoded = {0};
    if (encoded && jsonx_read_base64(&decoded, encoded, strlen(encoded)))
        text = decoded.data;
    int code = decoded.failed ? error_memory(err) : path_format(path, err, "%s", text ? text : "");
    bytes_free(&decoded);
    return code;
}

/* Returns false if memory ran out. */
static bool take_line(json_t *items, json_t *line)
{
    json_t *last = json_array_get(items, json_array_size(items) - 1);
    const char *confirmed = jsonx_text(line, "confirms");
    if (jsonx_text(line, "save_id"))
        return json_array_append(items, line) == 0;
    const json_t *retracted = json_object_get(line, "retracts");
    for (size_t i = retracted ? json_array_size(items) : 0; i-- > 0;)
        if (json_equal(json_object_get(json_array_get(items, i), "checkpoint"), retracted))
            json_array_remove(items, i);
    return !last || !confirmed || strcmp(confirmed, jsonx_text(last, "save_id")) != 0 ||
           json_object_set_new(last, "written", json_true()) == 0;
}

/* A kill can cut the last line, and the next writer starts a new one: what does not parse is skipped. */
static int parse_items(const bytes_t *text, json_t *items, rngckpt_error_t *err)
{
    bool headed = false;
    for (size_t at = 0; (at += strspn(text->data + at, " \t\r\n")) < text->size;) {
        size_t used = 0;
        rngckpt_error_t cause;
        json_t *item = jsonx_parse(text->data + at, text->size - at, &used, &cause);
        bool starved = item ? headed && !take_line(items, item) : cause.code == RNGCKPT_ERR_MEMORY;
        int code = starved ? error_memory(err) : 0;
        if (!code && !headed)
            code = jsonx_check_format(item, FORMAT_RECORD, err);
        at += item ? used : 1 + strcspn(text->data + at + 1, "\n");
        at = at < text->size ? at : text->size;
        headed = true;
        json_decref(item);
        if (code)
            return code;
    }
    return headed ? 0 : error_set(err, RNGCKPT_ERR_DAMAGED, "it is empty");
}

int record_path(path_t *path, const char *dir, const char *name, rngckpt_error_t *err)
{
    return path_format(path, err, "%s/%s" RECORD_SUFFIX, dir, name);
}

json_t *record_read(const char *path, rngckpt_error_t *err)
{
    bytes_t text = {0};
    json_t *items = json_array();
    int code = items ? file_read(path, &text, err) : error_memory(err);
    if (!code && (jsonx_decode(&text, err) || parse_items(&text, items, err)))
        code = error_prefix(err, "cannot use the record of saves %s: ", path);
    bytes_free(&text);
    if (code && code != RNGCKPT_NONE) {
        json_decref(items);
        return NULL;
    }
    error_clear(err);
    return items;
}

/* A damaged record gives no items, and `damage` says why. */
static int start_anew(const char *path, bytes_t *out, rngckpt_error_t *damage, rngckpt_error_t *err)
{
    json_t *items = record_read(path, damage);
    if (!items && damage->code != RNGCKPT_ERR_DAMAGED)
        return (*err = *damage).code;
    size_t count = json_array_size(items);
    bytes_add_text(out, "{\"format\":\"" FORMAT_RECORD "\",\"version\":1,\"requires\":[]}");
    for (size_t i = count > ITEMS_KEPT ? count - ITEMS_KEPT : 0; i < count; i++) {
        bytes_add_text(out, "\n");
        jsonx_add(out, json_incref(json_array_get(items, i)));
    }
    json_decref(items);
    bytes_add_text(out, "\n");
    return 0;
}

/* Only a file that ends in a complete line of plain text can be added to. */
static bool can_append(const char *path)
{
    file_t file;
    rngckpt_error_t ignored;
    char end[2] = "";
    if (file_open(&file, path, &ignored))
        return false;
    if (file.size >= sizeof end && file.size < SIZE_TO_TRIM)
        file_read_at(&file, file.size - sizeof end, end, sizeof end, &ignored);
    file_close(&file);
    return end[0] == '}' && end[1] == '\n';
}

static void add_confirmation(bytes_t *out, const char *save_id)
{
    jsonx_add(out, json_pack("{ss}", "confirms", save_id));
    bytes_add_text(out, "\n");
}

static void add_item(bytes_t *out, const record_item_t *item)
{
    bytes_add_text(out, "{\"save_id\":");
    jsonx_add(out, json_string(item->save_id));
    bytes_add_text(out, ",\"checkpoint\":");
    add_path(out, item->checkpoint.text);
    bytes_add_text(out, ",\"dir\":");
    add_path(out, item->dir.text);
    bytes_add_text(out, ",\"manifest\":\"");
    bytes_add_text(out, places[item->place]);
    bytes_add_text(out, "\"}\n");
}

static int replace(const char *path, rngckpt_buffer_t text, const rngckpt_error_t *damage, const warner_t *warner,
                   rngckpt_error_t *err)
{
    path_t aside;
    temporary_sweep(path);
    if (path_format(&aside, err, "%s" RECORD_DAMAGED_SUFFIX, path) ||
        file_replace(path, damage->code ? aside.text : NULL, &text, 1, err))
        return err->code;
    if (damage->code)
        warner_say(warner, "%s; a new one was begun, and the old one is %s", damage->text, aside.text);
    return 0;
}

int record_add(const char *path, const record_item_t *item, const char *written, const warner_t *warner,
               rngckpt_error_t *err)
{
    bytes_t out = {0};
    rngckpt_error_t damage;
    error_clear(&damage);
    bool append = can_append(path);
    int code = append ? 0 : start_anew(path, &out, &damage, err);
    if (written)
        add_confirmation(&out, written);
    add_item(&out, item);
    if (!code && out.failed)
        code = error_memory(err);
    if (!code)
        code =
            append ? file_append(path, bytes_view(&out), err) : replace(path, bytes_view(&out), &damage, warner, err);
    bytes_free(&out);
    return code;
}

int record_confirm(const char *path, const char *save_id, rngckpt_error_t *err)
{
    bytes_t out = {0};
    add_confirmation(&out, save_id);
    int code = out.failed ? error_memory(err) : file_append_unsynced(path, bytes_view(&out), err);
    bytes_free(&out);
    return code;
}

int record_retract(const char *path, const char *checkpoint, rngckpt_error_t *err)
{
    bytes_t out = {0};
    bytes_add_text(&out, "{\"retracts\":");
    add_path(&out, checkpoint);
    bytes_add_text(&out, "}\n");
    int code = out.failed ? error_memory(err) : file_append(path, bytes_view(&out), err);
    bytes_free(&out);
    return code;
}

int record_item(const json_t *items, size_t index, record_item_t *item, rngckpt_error_t *err)
{
    const json_t *object = json_array_get(items, index);
    const char *place = jsonx_text(object, "manifest");
    text_format(item->save_id, sizeof item->save_id, "%s", jsonx_text(object, "save_id"));
    item->written = json_is_true(json_object_get(object, "written"));
    item->place = MANIFEST_UNTOLD;
    for (size_t i = 0; place && i < sizeof places / sizeof *places; i++)
        if (strcmp(place, places[i]) == 0)
            item->place = (manifest_place_t)i;
    if (read_path(object, "checkpoint", &item->checkpoint, err) || read_path(object, "dir", &item->dir, err))
        return err->code;
    return 0;
}

bool record_knows_run(const json_t *items, const char *save_id)
{
    for (size_t i = 0; i < json_array_size(items); i++)
        if (strncmp(jsonx_text(json_array_get(items, i), "save_id"), save_id, strcspn(save_id, "-") + 1) == 0)
            return true;
    return false;
}

/* A save's id is the run's random name, a dash, and the number of the save. */
bool record_item_covers(const record_item_t *item, const char *save_id)
{
    size_t run = strcspn(item->save_id, "-");
    return item->save_id[run] && strncmp(item->save_id, save_id, run + 1) == 0 &&
           strtoull(save_id + run + 1, NULL, 10) >= strtoull(item->save_id + run + 1, NULL, 10);
}
