#include "store/search.h"

#include "base/text.h"
#include "store/record.h"
#include "store/sidecar.h"

#include <dirent.h>
#include <errno.h>
#include <string.h>

typedef struct {
    const char *dir;
    const char *name;
    rngckpt_error_t damage; /* the newest that was met */
    found_t *found;
    bool any; /* `found` holds a whole checkpoint, if perhaps not the newest */
} search_t;

/* Only a fault of the file itself allows going further back. After any other, the newest may still be good. */
static bool pass_over(search_t *search, const rngckpt_error_t *cause)
{
    if (cause->code != RNGCKPT_ERR_DAMAGED)
        return cause->code == RNGCKPT_NONE;
    if (!search->damage.code)
        search->damage = *cause;
    return true;
}

static int load_whole(search_t *search, const char *checkpoint, manifest_t *manifest, rngckpt_error_t *err)
{
    sidecar_t sidecar;
    if (*checkpoint && !path_exists(checkpoint))
        return errno == ENOENT || errno == ENOTDIR ? error_set(err, RNGCKPT_NONE, "%s is gone", checkpoint)
                                                   : error_errno(err, "cannot reach %s", checkpoint);
    if (*checkpoint ? sidecar_of_checkpoint(&sidecar, checkpoint, err)
                    : sidecar_in_dir(&sidecar, search->dir, search->name, err))
        return err->code;
    if (!sidecar_load(&sidecar, RNGCKPT_ANY_STEP, manifest, err) && !manifest_verify(manifest, err))
        return 0;
    /* A manifest with no checkpoint is complete in itself, so the one before it will do. */
    if (*checkpoint || err->code == RNGCKPT_NONE || !pass_over(search, err))
        return err->code;
    return sidecar_load_file(sidecar.previous.text, manifest, err) ? err->code : manifest_verify(manifest, err);
}

/* Returns RNGCKPT_NONE to go on. A whole checkpoint that is older than the item, because the save was cut off, stays
 * in reserve: one under another name may lie between the two. */
static int try_item(search_t *search, const record_item_t *item, rngckpt_error_t *err)
{
    manifest_t manifest = {0};
    int code = load_whole(search, item->checkpoint.text, &manifest, err);
    bool covered = !code && record_item_covers(item, manifest.head.save.id);
    if (!code && (covered || !search->any)) {
        *search->found = (found_t){item->checkpoint, manifest.source, manifest.head};
        search->any = true;
    }
    manifest_free(&manifest);
    if (covered)
        return 0;
    return !code || pass_over(search, err) ? RNGCKPT_NONE : code;
}

int search_name(const char *dir, const char *name, const warner_t *warner, found_t *found, rngckpt_error_t *err)
{
    search_t search = {.dir = dir, .name = name, .found = found};
    json_t *items = record_read(dir, name, err);
    if (!items)
        return err->code;
    int code = RNGCKPT_NONE;
    for (size_t i = json_array_size(items); code == RNGCKPT_NONE && i-- > 0;) {
        record_item_t item;
        code = record_item(items, i, dir, &item, err) ? err->code : try_item(&search, &item, err);
    }
    json_decref(items);
    if (code == RNGCKPT_NONE && !search.any) /* the record may be lost */
        code = try_item(&search, &(record_item_t){0}, err);
    if (code && code != RNGCKPT_NONE)
        return code;
    if (!search.any && search.damage.code)
        return error_set(err, RNGCKPT_ERR_DAMAGED,
                         "no checkpoint recorded in %s is whole (remove it to start again): %s", dir,
                         search.damage.text);
    if (!search.any)
        return error_set(err, RNGCKPT_NONE, "no checkpoint is recorded in %s", dir);
    if (search.damage.code)
        warner_say(warner, "going back to step %lld, because %s", (long long)found->head.save.step, search.damage.text);
    sidecar_t sidecar = {.checkpoint = found->checkpoint};
    sidecar_warn_if_changed(&sidecar, &found->head, warner);
    error_clear(err);
    return 0;
}

int search_dir(const char *dir, const warner_t *warner, found_t *found, rngckpt_error_t *err)
{
    DIR *listing = opendir(dir);
    if (!listing && errno != ENOENT)
        return error_errno(err, "cannot read the directory %s", dir);
    bool any = false;
    error_format(err, RNGCKPT_NONE, "no checkpoint is recorded in %s", dir);
    for (const struct dirent *file; listing && (file = readdir(listing));) {
        char name[sizeof file->d_name];
        found_t candidate;
        rngckpt_error_t cause;
        if (!text_ends_with(file->d_name, RECORD_SUFFIX))
            continue;
        text_format(name, sizeof name, "%.*s", (int)(strlen(file->d_name) - strlen(RECORD_SUFFIX)), file->d_name);
        int code = search_name(dir, name, warner, &candidate, &cause);
        if (code && code != RNGCKPT_NONE)
            *err = cause;
        if (!code && (!any || strcmp(candidate.head.time, found->head.time) > 0)) {
            *found = candidate;
            any = true;
        }
    }
    if (listing)
        closedir(listing);
    if (any && err->code != RNGCKPT_NONE)
        warner_say(warner, "%s", err->text);
    if (any)
        error_clear(err);
    return err->code;
}
