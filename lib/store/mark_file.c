#include "store/mark_file.h"

#include "store/file.h"

#include <unistd.h>

int mark_file_write(const char *path, int64_t step, uint32_t rank, uint32_t world_size, const states_t *states,
                    rngckpt_error_t *err)
{
    head_t head = {.save = {.id = "mark", .step = step, .world_size = world_size}, .exchange = "none"};
    char host[256] = "";
    bytes_t out = {0};
    gethostname(host, sizeof host - 1);
    head_set_time(&head);
    head_write(&head, FORMAT_MARK, &out);
    int code = entry_write(&head.save, rank, host, states, &out, err);
    if (!code)
        code = file_replace(path, NULL, (rngckpt_buffer_t[]){bytes_view(&out), {MANIFEST_END, sizeof MANIFEST_END - 1}},
                            2, err);
    bytes_free(&out);
    return code;
}

static int parse(bytes_t *text, uint32_t rank, save_t *save, entry_t *entry, rngckpt_error_t *err)
{
    head_t head;
    json_t *root = jsonx_decode(text, err) ? NULL : jsonx_parse(text->data, text->size, NULL, err);
    int code = root ? head_read(root, FORMAT_MARK, &head, err) : err->code;
    if (root && !code) {
        *save = head.save;
        code = entry_read_parsed(save, rank, json_array_get(json_object_get(root, "ranks"), 0), entry, err);
    }
    json_decref(root);
    return code;
}

int mark_file_read(const char *path, uint32_t rank, save_t *save, entry_t *entry, rngckpt_error_t *err)
{
    bytes_t text = {0};
    int code = file_read(path, &text, err);
    if (!code && parse(&text, rank, save, entry, err))
        code = error_set(err, err->code, "cannot use the mark %s: %s; remove it to start this rank again", path,
                         err->text);
    bytes_free(&text);
    return code;
}
