#include "store/shares.h"

#include "base/text.h"
#include "store/file.h"
#include "store/mark_file.h"
#include "store/sidecar.h"

#include <string.h>
#include <unistd.h>

int shares_stem(path_t *stem, const char *checks, const char *id, rngckpt_error_t *err)
{
    if (!text_ends_with(checks, CHECKS_SUFFIX))
        return error_set(err, RNGCKPT_NONE, "the save names no directory");
    return path_format(stem, err, "%.*s" SHARES_SUFFIX "/%s", (int)(strlen(checks) - strlen(CHECKS_SUFFIX)), checks,
                       id);
}

static int share_path(path_t *path, const char *checks, const char *id, uint32_t rank, rngckpt_error_t *err)
{
    path_t stem;
    return shares_stem(&stem, checks, id, err) ? err->code : path_format(path, err, "%s.rank-%u.json", stem.text, rank);
}

int shares_joined_path(path_t *path, const char *checks, const char *id, rngckpt_error_t *err)
{
    path_t stem;
    return shares_stem(&stem, checks, id, err) ? err->code : path_format(path, err, "%s.rng.json", stem.text);
}

int share_write(const head_t *head, uint32_t rank, const states_t *states, rngckpt_error_t *err)
{
    path_t path;
    if (share_path(&path, head->checks, head->save.id, rank, err) || file_make_parent(path.text, err))
        return err->code;
    return mark_file_write_as(path.text, head, rank, states, err);
}

static int read_own(const char *checks, const char *id, uint32_t rank, head_t *head, entry_t *entry,
                    rngckpt_error_t *err)
{
    path_t path;
    uint32_t found = 0;
    if (share_path(&path, checks, id, rank, err))
        return err->code;
    int code = mark_file_inspect(path.text, &found, head, entry, err);
    if (!code && (found != rank || strcmp(head->save.id, id) != 0)) {
        states_free(&entry->states);
        code = RNGCKPT_ERR_DAMAGED;
    }
    return code == RNGCKPT_ERR_DAMAGED ? error_set(err, code, "%s is damaged", path.text) : code;
}

int share_read(const char *checks, const save_t *save, uint32_t rank, entry_t *entry, rngckpt_error_t *err)
{
    path_t path;
    head_t head;
    manifest_t joined = {0};
    int code = read_own(checks, save->id, rank, &head, entry, err);
    if (code != RNGCKPT_NONE)
        return code;
    error_clear(err);
    if (!shares_joined_path(&path, checks, save->id, err) && !sidecar_load_file(path.text, &joined, err)) {
        if (strcmp(joined.head.save.id, save->id) != 0 || rank >= joined.head.save.world_size)
            error_format(err, RNGCKPT_ERR_DAMAGED, "%s is of another save", path.text);
        else
            manifest_entry(&joined, rank, entry, err);
    }
    manifest_free(&joined);
    return err->code;
}

void share_remove(const char *checks, const char *id, uint32_t rank)
{
    path_t path;
    if (!share_path(&path, checks, id, rank, &(rngckpt_error_t){0}))
        unlink(path.text);
}

int shares_join(const char *checks, const char *id, rngckpt_error_t *err)
{
    head_t first = {.save.world_size = 1};
    bytes_t text = {0};
    path_t path;
    for (uint32_t rank = 0; rank < first.save.world_size && !err->code; rank++) {
        head_t other;
        entry_t entry = {0};
        if (read_own(checks, id, rank, rank ? &other : &first, &entry, err))
            break;
        if (rank)
            bytes_add_text(&text, ",\n");
        else
            head_write(&first, FORMAT_MANIFEST, &text);
        entry_write(&first.save, rank, entry.host, &entry.states, &text, err);
        states_free(&entry.states);
    }
    if (!err->code && !shares_joined_path(&path, checks, id, err))
        file_replace(path.text, NULL, (rngckpt_buffer_t[]){bytes_view(&text), {MANIFEST_END, sizeof MANIFEST_END - 1}},
                     2, err);
    bytes_free(&text);
    for (uint32_t rank = 0; rank < first.save.world_size && !err->code; rank++)
        share_remove(checks, id, rank);
    return err->code;
}
