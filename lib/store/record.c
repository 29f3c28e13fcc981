#include "store/record.h"

#include "base/text.h"
#include "store/file.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#define FORMAT_RECORD "rng-ckpt-saves"

enum {
    ITEMS_KEPT = 100,
    SIZE_TO_TRIM = 256 * 1024
};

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

/* A kill can cut the last line, and the next writer starts a new one: what does not parse is skipped. */
static int parse_items(const bytes_t *text, json_t *items, rngckpt_error_t *err)
{
    bool headed = false;
    for (size_t at = 0; (at += strspn(text->data + at, " \t\r\n")) < text->size;) {
        size_t used = 0;
        rngckpt_error_t cause;
        json_t *item = jsonx_parse(text->data + at, text->size - at, &used, &cause);
        bool starved = item ? headed && jsonx_text(item, "save_id") && json_array_append(items, item) != 0
                            : cause.code == RNGCKPT_ERR_MEMORY;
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
    return 0;
}

json_t *record_read(const char *dir, const char *name, rngckpt_error_t *err)
{
    path_t path;
    bytes_t text = {0};
    json_t *items = json_array();
    int code = items ? path_format(&path, err, "%s/%s" RECORD_SUFFIX, dir, name) : error_memory(err);
    if (!code)
        code = file_read(path.text, &text, err);
    if (!code && (jsonx_decode(&text, err) || parse_items(&text, items, err)))
        code = error_prefix(err, "cannot use the record of saves %s: ", path.text);
    bytes_free(&text);
    if (code && code != RNGCKPT_NONE) {
        json_decref(items);
        return NULL;
    }
    error_clear(err);
    return items;
}

static int start_anew(const char *dir, const char *name, bytes_t *out, rngckpt_error_t *err)
{
    json_t *items = record_read(dir, name, err);
    if (!items)
        return err->code;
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

/* Only a file that ends in a whole line of plain text can be added to. */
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

int record_add(const char *dir, const char *name, const char *checkpoint, const char *save_id, rngckpt_error_t *err)
{
    path_t path;
    bytes_t out = {0};
    if (path_format(&path, err, "%s/%s" RECORD_SUFFIX, dir, name))
        return err->code;
    bool append = can_append(path.text);
    int code = append ? 0 : start_anew(dir, name, &out, err);
    bytes_add_text(&out, "{\"save_id\":");
    jsonx_add(&out, json_string(save_id));
    bytes_add_text(&out, ",\"checkpoint\":");
    add_path(&out, checkpoint);
    bytes_add_text(&out, ",\"dir\":");
    add_path(&out, dir);
    bytes_add_text(&out, "}\n");
    rngckpt_buffer_t text = bytes_view(&out);
    if (!code && out.failed)
        code = error_memory(err);
    if (!code)
        code = append ? file_append(path.text, text, err) : file_replace(path.text, NULL, &text, 1, err);
    bytes_free(&out);
    return code;
}

/* Without the components at their ends that they share, the old and new directory show what was moved where. */
static void follow_move(path_t *checkpoint, path_t *from, const char *dir)
{
    path_t to;
    path_t moved;
    text_format(to.text, sizeof to.text, "%s", dir);
    if (strcmp(from->text, dir) == 0)
        return;
    for (;;) {
        size_t size = strlen(from->text);
        if (text_starts_with(checkpoint->text, from->text) && checkpoint->text[size] == '/') {
            if (text_format(moved.text, sizeof moved.text, "%s%s", to.text, checkpoint->text + size) &&
                path_exists(moved.text))
                *checkpoint = moved;
            return;
        }
        char *old_end = strrchr(from->text, '/');
        char *new_end = strrchr(to.text, '/');
        if (!old_end || !new_end || strcmp(old_end, new_end) != 0)
            return;
        *old_end = *new_end = '\0';
    }
}

int record_item(const json_t *items, size_t index, const char *dir, record_item_t *item, rngckpt_error_t *err)
{
    const json_t *object = json_array_get(items, index);
    path_t old_dir;
    text_format(item->save_id, sizeof item->save_id, "%s", jsonx_text(object, "save_id"));
    if (read_path(object, "checkpoint", &item->checkpoint, err) || read_path(object, "dir", &old_dir, err))
        return err->code;
    follow_move(&item->checkpoint, &old_dir, dir);
    return 0;
}

/* A save's id is the run's random name, a dash, and the number of the save. */
bool record_item_covers(const record_item_t *item, const char *save_id)
{
    size_t run = strcspn(item->save_id, "-");
    return item->save_id[run] && strncmp(item->save_id, save_id, run + 1) == 0 &&
           strtoull(save_id + run + 1, NULL, 10) >= strtoull(item->save_id + run + 1, NULL, 10);
}
