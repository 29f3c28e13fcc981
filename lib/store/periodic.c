#include "store/periodic.h"

#include "base/text.h"
#include "store/record.h"
#include "store/search.h"
#include "store/temporary.h"

#include <dirent.h>
#include <string.h>

/* The directory may have been moved since the save, or have been named through a link. */
static bool is_periodic(const char *dir, const record_item_t *item)
{
    path_t folder = item->checkpoint;
    path_flatten(&folder);
    path_up(&folder);
    if (strcmp(path_name(folder.text), PERIODIC_FOLDER) != 0)
        return false;
    path_up(&folder);
    return strcmp(folder.text, item->dir.text) == 0 || path_same_file(folder.text, dir);
}

static void list_record(const char *dir, const char *record, bytes_t *names)
{
    rngckpt_error_t ignored;
    path_t path;
    record_item_t item;
    json_t *items = path_format(&path, &ignored, "%s/%s", dir, record) ? NULL : record_read(path.text, &ignored);
    for (size_t i = 0; i < json_array_size(items); i++) {
        if (record_item(items, i, &item, &ignored) || item.checkpoint.text[0] != '/' || !is_periodic(dir, &item))
            continue;
        const char *name = path_name(item.checkpoint.text);
        bytes_add(names, name, strlen(name) + 1);
    }
    json_decref(items);
}

void periodic_list(const char *dir, bytes_t *names)
{
    DIR *listing = opendir(dir);
    if (!listing)
        return;
    for (const struct dirent *file; (file = readdir(listing));)
        if (text_ends_with(file->d_name, RECORD_SUFFIX))
            list_record(dir, file->d_name, names);
    closedir(listing);
}

bool periodic_owns(const bytes_t *names, const char *name)
{
    for (size_t at = 0; !names->failed && at < names->size; at += strlen(names->data + at) + 1) {
        size_t size = strlen(names->data + at);
        if (size && text_starts_with(name, names->data + at) && (name[size] == '\0' || name[size] == '.'))
            return true;
    }
    return temporary_is(name);
}
