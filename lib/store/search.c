#include "store/search.h"

#include "base/text.h"
#include "store/relocation.h"
#include "store/sidecar.h"

#include <dirent.h>
#include <errno.h>
#include <string.h>

typedef struct {
    const char *dir;
    const char *name;
    const search_filter_t *filter; /* or NULL */
    json_t *items;
    found_t *found;
    bool any; /* `found` holds a complete checkpoint, if perhaps not the newest */
} search_t;

static void note_loss(found_t *found, loss_t loss, const rngckpt_error_t *cause)
{
    if (loss <= found->loss)
        return;
    found->loss = loss;
    found->cause = *cause;
}

/* Only a fault of the file itself allows going further back. After any other, the newest may still be good. */
static bool pass_over(search_t *search, const rngckpt_error_t *cause)
{
    if (cause->code == RNGCKPT_ERR_DAMAGED)
        note_loss(search->found, LOSS_DAMAGE, cause);
    return cause->code == RNGCKPT_ERR_DAMAGED || cause->code == RNGCKPT_NONE;
}

static bool is_periodic(const search_t *search, const record_item_t *item)
{
    path_t folder;
    path_t checkpoint = item->checkpoint;
    const char *dirs[] = {search->dir, item->dir.text};
    path_flatten(&checkpoint);
    for (size_t i = 0; i < sizeof dirs / sizeof *dirs; i++) {
        text_format(folder.text, sizeof folder.text, "%s/" PERIODIC_FOLDER, dirs[i]);
        path_flatten(&folder);
        if (path_is_below(checkpoint.text, folder.text))
            return true;
    }
    return false;
}

/* A checkpoint that was never seen may never have come: the program was killed after its item was recorded. */
static int lacks_checkpoint(search_t *search, const record_item_t *item, rngckpt_error_t *err)
{
    path_t folder = item->checkpoint;
    path_up(&folder);
    bool no_folder = !path_is_dir(folder.text);
    bool had_folder = item->written || item->place != MANIFEST_EMBEDDED;
    if (no_folder)
        error_format(err, RNGCKPT_NONE, "the folder of %s is gone, or is not mounted", item->checkpoint.text);
    else
        error_format(err, RNGCKPT_NONE, "%s was saved, but is gone", item->checkpoint.text);
    if (!is_periodic(search, item))
        note_loss(search->found, no_folder && had_folder ? LOSS_FOLDER : item->written ? LOSS_DELETED : LOSS_NONE, err);
    return RNGCKPT_NONE;
}

static int lacks_manifest(search_t *search, const record_item_t *item, const sidecar_t *sidecar, rngckpt_error_t *err)
{
    loss_t loss = LOSS_UNSURE;
    if (sidecar_exists(sidecar)) /* the checkpoint is from before the save */
        return RNGCKPT_NONE;
    if (!item->checkpoint.text[0]) {
        loss = item->written ? LOSS_DELETED : LOSS_NONE;
        error_format(err, RNGCKPT_NONE, "%s was saved, but is gone", sidecar->current.text);
    } else if (item->place == MANIFEST_FIRST || (item->place == MANIFEST_BESIDE && item->written)) {
        loss = LOSS_STATES;
        error_format(err, RNGCKPT_NONE, "%s is there, but its manifest %s is gone", item->checkpoint.text,
                     sidecar->current.text);
    }
    note_loss(search->found, loss, err);
    return RNGCKPT_NONE;
}

static int load_complete(search_t *search, const record_item_t *item, manifest_t *manifest, rngckpt_error_t *err)
{
    const char *checkpoint = item->checkpoint.text;
    sidecar_t sidecar;
    if (*checkpoint && !path_exists(checkpoint))
        return errno == ENOENT || errno == ENOTDIR ? lacks_checkpoint(search, item, err)
                                                   : error_errno(err, "cannot reach %s", checkpoint);
    if (*checkpoint ? sidecar_find(&sidecar, checkpoint, err)
                    : sidecar_in_dir(&sidecar, search->dir, search->name, err))
        return err->code;
    if (!sidecar_load(&sidecar, RNGCKPT_ANY_STEP, manifest, err) && !manifest_verify(manifest, err))
        return 0;
    if (err->code == RNGCKPT_NONE)
        return lacks_manifest(search, item, &sidecar, err);
    /* A manifest with no checkpoint is complete in itself, so the one before it will do. */
    if (*checkpoint || !pass_over(search, err))
        return err->code;
    return sidecar_load_file(sidecar.previous.text, manifest, err) ? err->code : manifest_verify(manifest, err);
}

static int apply_filter(search_t *search, const record_item_t *item, const head_t *head, rngckpt_error_t *err)
{
    const search_filter_t *filter = search->filter;
    if (strcmp(head->run, filter->run) != 0) {
        error_format(err, RNGCKPT_NONE, "%s has been overwritten by another run", item->checkpoint.text);
        note_loss(search->found, item->written ? LOSS_DELETED : LOSS_NONE, err);
        return RNGCKPT_NONE;
    }
    if (filter->check && !filter->check(filter->arg, item->checkpoint.text))
        return error_set(err, RNGCKPT_ERR_DAMAGED, "%s is damaged", item->checkpoint.text);
    return 0;
}

/* Returns RNGCKPT_NONE to go on. A complete checkpoint that is older than the item, because the save was cut off, stays
 * in reserve: one under another name may lie between the two. */
static int try_item(search_t *search, record_item_t *item, rngckpt_error_t *err)
{
    manifest_t manifest = {0};
    relocation_t relocation = relocate(item, search->dir, search->name);
    if (relocation == RELOCATION_FOREIGN) {
        error_format(err, RNGCKPT_NONE, "%s belongs to %s, of which this directory is a copy", item->checkpoint.text,
                     item->dir.text);
        note_loss(search->found, LOSS_STATES, err);
        return RNGCKPT_NONE;
    }
    int code = load_complete(search, item, &manifest, err);
    if (!code && search->filter)
        code = apply_filter(search, item, &manifest.head, err);
    bool covered = !code && record_item_covers(item, manifest.head.save.id);
    if (!code && relocation == RELOCATION_CARRIED && !record_knows_run(search->items, manifest.head.save.id)) {
        code = error_set(err, RNGCKPT_NONE, "%s was saved by another run", item->checkpoint.text);
        note_loss(search->found, LOSS_STATES, err);
    }
    if (!code && (covered || !search->any)) {
        search->found->checkpoint = item->checkpoint;
        search->found->manifest = manifest.source;
        search->found->head = manifest.head;
        search->any = true;
    }
    manifest_free(&manifest);
    if (covered)
        return 0;
    return !code || pass_over(search, err) ? RNGCKPT_NONE : code;
}

static int try_all(search_t *search, rngckpt_error_t *err)
{
    path_t path;
    if (record_path(&path, search->dir, search->name, err))
        return err->code;
    search->items = record_read(path.text, err);
    if (!search->items && !pass_over(search, err))
        return err->code;
    int code = RNGCKPT_NONE;
    for (size_t i = json_array_size(search->items); code == RNGCKPT_NONE && i-- > 0;) {
        record_item_t item;
        code = record_item(search->items, i, &item, err) ? err->code : try_item(search, &item, err);
    }
    if (code == RNGCKPT_NONE && !search->any && !search->filter) /* the record may be lost */
        code = try_item(search, &(record_item_t){0}, err);
    json_decref(search->items);
    return code == RNGCKPT_NONE ? 0 : code;
}

static int explain_none(const char *dir, const found_t *found, rngckpt_error_t *err)
{
    if (found->loss >= LOSS_STATES)
        return error_set(err, RNGCKPT_ERR_DAMAGED,
                         "no checkpoint recorded in %s is complete (remove it to start again): %s", dir,
                         found->cause.text);
    if (found->loss)
        return error_set(err, RNGCKPT_NONE, "no checkpoint recorded in %s is left: %s", dir, found->cause.text);
    return error_set(err, RNGCKPT_NONE, "no checkpoint is recorded in %s", dir);
}

int search_name(const char *dir, const char *name, const warner_t *warner, found_t *found, rngckpt_error_t *err)
{
    return search_filtered(dir, name, NULL, warner, found, err);
}

int search_filtered(const char *dir, const char *name, const search_filter_t *filter, const warner_t *warner,
                    found_t *found, rngckpt_error_t *err)
{
    search_t search = {.dir = dir, .name = name, .filter = filter, .found = found};
    found->loss = LOSS_NONE;
    error_clear(&found->cause);
    if (try_all(&search, err))
        return err->code;
    if (!search.any)
        return explain_none(dir, found, err);
    if (found->loss == LOSS_UNSURE || found->loss >= LOSS_FOLDER)
        warner_say(warner, "going back to step %lld, because %s", (long long)found->head.save.step, found->cause.text);
    sidecar_t sidecar = {.checkpoint = found->checkpoint};
    sidecar_warn_if_changed(&sidecar, &found->head, warner);
    error_clear(err);
    return 0;
}

int search_dir(const char *dir, const warner_t *warner, found_t *found, rngckpt_error_t *err)
{
    found->loss = LOSS_NONE;
    error_clear(&found->cause);
    DIR *listing = opendir(dir);
    if (!listing && errno != ENOENT)
        return error_errno(err, "cannot read the directory %s", dir);
    bool any = false;
    error_clear(err);
    for (const struct dirent *file; listing && (file = readdir(listing));) {
        char name[sizeof file->d_name];
        found_t candidate;
        rngckpt_error_t cause;
        if (!text_ends_with(file->d_name, RECORD_SUFFIX))
            continue;
        text_format(name, sizeof name, "%.*s", (int)(strlen(file->d_name) - strlen(RECORD_SUFFIX)), file->d_name);
        int code = search_name(dir, name, warner, &candidate, &cause);
        note_loss(found, candidate.loss, &candidate.cause);
        if (code && code != RNGCKPT_NONE) {
            *err = cause;
            note_loss(found, LOSS_DAMAGE, &cause);
        }
        if (!code && (!any || strcmp(candidate.head.time, found->head.time) > 0)) {
            found->checkpoint = candidate.checkpoint;
            found->manifest = candidate.manifest;
            found->head = candidate.head;
            any = true;
        }
    }
    if (listing)
        closedir(listing);
    if (!any)
        return err->code ? err->code : explain_none(dir, found, err);
    if (err->code)
        warner_say(warner, "%s", err->text);
    error_clear(err);
    return 0;
}
