#include "store/relocation.h"

#include "base/text.h"

#include <stdlib.h>
#include <string.h>

/* Go from `to` as one went from the old directory to the checkpoint. False if that leads nowhere new, or through the
 * root, which does not move. */
static bool carry(const record_item_t *item, path_t to, path_t *carried)
{
    path_t from = item->dir;
    path_t checkpoint = item->checkpoint;
    path_flatten(&from);
    path_flatten(&checkpoint);
    path_flatten(&to);
    if (from.text[0] != '/')
        return false;
    while (from.text[1] && !path_is_below(checkpoint.text, from.text) && strcmp(checkpoint.text, from.text) != 0) {
        path_up(&from);
        path_up(&to);
    }
    return from.text[1] && to.text[1] && !path_same_file(from.text, to.text) && strcmp(from.text, to.text) != 0 &&
           text_format(carried->text, sizeof carried->text, "%s%s", to.text, checkpoint.text + strlen(from.text));
}

/* `dir` may be a link that moved with the tree, or one that leads into it. */
static bool carry_either_way(const record_item_t *item, const char *dir, path_t *carried)
{
    path_t to;
    path_t other;
    text_format(to.text, sizeof to.text, "%s", dir);
    bool found = carry(item, to, carried);
    if ((found && path_exists(carried->text)) || !realpath(dir, to.text) || !carry(item, to, &other) ||
        !path_exists(other.text))
        return found;
    *carried = other;
    return true;
}

relocation_t relocate(record_item_t *item, const char *dir, const char *name)
{
    path_t carried;
    path_t original;
    if (!item->checkpoint.text[0] || !item->dir.text[0] || strcmp(item->dir.text, dir) == 0)
        return RELOCATION_NONE;
    bool same = path_same_file(item->dir.text, dir);
    bool in_place = path_exists(item->checkpoint.text);
    if (same && in_place)
        return RELOCATION_NONE;
    bool copied =
        !same && !record_path(&original, item->dir.text, name, &(rngckpt_error_t){0}) && path_exists(original.text);
    if (!carry_either_way(item, dir, &carried))
        return copied && in_place ? RELOCATION_FOREIGN : RELOCATION_NONE;
    if (copied && path_same_file(carried.text, item->checkpoint.text)) {
        /* Hard links make a copy of its own, but a folder that both trees link to does not. */
        path_t folders[] = {carried, item->checkpoint};
        path_up(&folders[0]);
        path_up(&folders[1]);
        if (path_same_file(folders[0].text, folders[1].text))
            return RELOCATION_FOREIGN;
    }
    if (!copied && in_place && !path_exists(carried.text))
        return RELOCATION_NONE;
    item->checkpoint = carried;
    return RELOCATION_CARRIED;
}
