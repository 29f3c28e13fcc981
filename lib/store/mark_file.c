#include "store/mark_file.h"

#include "base/text.h"
#include "store/file.h"
#include "store/temporary.h"

#include <stdatomic.h>
#include <string.h>
#include <unistd.h>

int mark_file_write_as(const char *path, const head_t *head, uint32_t rank, const states_t *states,
                       rngckpt_error_t *err)
{
    char host[256] = "";
    bytes_t out = {0};
    static atomic_flag swept = ATOMIC_FLAG_INIT; /* one listing of the folder serves all ranks and marks */
    if (rank == 0 && !atomic_flag_test_and_set(&swept))
        temporary_sweep(path);
    gethostname(host, sizeof host - 1);
    head_write(head, FORMAT_MARK, &out);
    int code = entry_write(&head->save, rank, host, states, &out, err);
    if (!code)
        code = file_replace(path, NULL, (rngckpt_buffer_t[]){bytes_view(&out), {MANIFEST_END, sizeof MANIFEST_END - 1}},
                            2, err);
    bytes_free(&out);
    return code;
}

int mark_file_write(const char *path, int64_t step, uint32_t rank, uint32_t world_size, const states_t *states,
                    rngckpt_error_t *err)
{
    head_t head = {.save = {.id = "mark", .step = step, .world_size = world_size}, .exchange = "none"};
    head_set_time(&head);
    return mark_file_write_as(path, &head, rank, states, err);
}

/* With `any_rank`, `*rank` becomes the one that the file names. */
static int parse(bytes_t *text, bool any_rank, uint32_t *rank, head_t *head, entry_t *entry, rngckpt_error_t *err)
{
    json_t *root = jsonx_decode(text, err) ? NULL : jsonx_parse(text->data, text->size, NULL, err);
    int code = root ? head_read(root, FORMAT_MARK, head, err) : err->code;
    if (root && !code) {
        const json_t *only = json_array_get(json_object_get(root, "ranks"), 0);
        int64_t named = 0;
        if (any_rank && jsonx_whole(only, "rank", head->save.world_size - 1, &named))
            *rank = (uint32_t)named;
        code = entry_read_parsed(&head->save, *rank, only, entry, err);
    }
    json_decref(root);
    return code;
}

static int load(const char *path, bool any_rank, uint32_t *rank, head_t *head, entry_t *entry, rngckpt_error_t *err)
{
    bytes_t text = {0};
    int code = file_read(path, &text, err);
    if (!code && parse(&text, any_rank, rank, head, entry, err))
        code = error_set(err, err->code, "cannot use the mark %s: %s; remove it to start this rank again", path,
                         err->text);
    bytes_free(&text);
    return code;
}

int mark_file_read(const char *path, uint32_t rank, save_t *save, entry_t *entry, rngckpt_error_t *err)
{
    head_t head = {0};
    int code = load(path, false, &rank, &head, entry, err);
    *save = head.save;
    return code;
}

int mark_file_inspect(const char *path, uint32_t *rank, head_t *head, entry_t *entry, rngckpt_error_t *err)
{
    *rank = 0;
    bool named = mark_file_rank(path_name(path), ".json", rank);
    return load(path, !named, rank, head, entry, err);
}

bool mark_file_rank(const char *name, const char *suffix, uint32_t *rank)
{
    static const char prefix[] = "rank-";
    char digits[16];
    return text_starts_with(name, prefix) && text_ends_with(name + strlen(prefix), suffix) &&
           text_format(digits, sizeof digits, "%.*s", (int)(strlen(name) - strlen(prefix) - strlen(suffix)),
                       name + strlen(prefix)) &&
           text_to_u32(digits, rank);
}
