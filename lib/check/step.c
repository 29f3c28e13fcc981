#include "check/step.h"

#include "base/text.h"

#include <string.h>

#define THE_REST "..."

enum {
    AT_LENGTH = 1,
    AT_PRINT = 2,
    AT_NAME = AT_PRINT + sizeof(print_t),
    NAME_MAX_BYTES = 48,
    ROOM_FOR_THE_REST = RNGCKPT_BEGINNING * (AT_NAME + sizeof THE_REST)
};

/* The size of the item at `at`, or 0 at the end. */
static size_t item_size(const prints_t *step, size_t at)
{
    size_t end = step->size < sizeof step->items ? step->size : sizeof step->items;
    size_t size = at + AT_NAME <= end ? AT_NAME + (size_t)step->items[at + AT_LENGTH] : 0;
    return at + size <= end ? size : 0;
}

/* Where the item is, or -1. */
static ptrdiff_t find(const prints_t *step, uint32_t subject, const void *name, size_t length)
{
    for (size_t at = 0, size; (size = item_size(step, at)); at += size)
        if (step->items[at] == subject && size == AT_NAME + length &&
            memcmp(step->items + at + AT_NAME, name, length) == 0)
            return (ptrdiff_t)at;
    return -1;
}

void step_add(prints_t *step, uint32_t subject, const char *name, print_t print)
{
    size_t length = strnlen(name, NAME_MAX_BYTES);
    ptrdiff_t at = find(step, subject, name, length);
    /* Of two runs only one may have noted the beginning, and the same names must find room in both. */
    size_t used = find(step, RNGCKPT_BEGINNING, "", 0) < 0 ? step->size : (size_t)step->size - AT_NAME;
    if (at < 0 && *name && used + AT_NAME + length + ROOM_FOR_THE_REST > sizeof step->items) {
        if (subject == RNGCKPT_ATTRIBUTE) /* two runs need not name the same ones */
            return;
        at = find(step, subject, name = THE_REST, length = strlen(THE_REST));
    }
    if (at >= 0) {
        print_t both[2] = {print};
        memcpy(&both[1], step->items + at + AT_PRINT, sizeof print);
        memcpy(step->items + at + AT_PRINT, print_of(both, sizeof both).bytes, sizeof print);
    } else if (step->size + AT_NAME + length <= sizeof step->items) {
        uint8_t *item = step->items + step->size;
        item[0] = (uint8_t)subject;
        item[AT_LENGTH] = (uint8_t)length;
        memcpy(mempcpy(item + AT_PRINT, print.bytes, sizeof print), name, length);
        step->size += (uint16_t)(AT_NAME + length);
    }
}

bool step_compare(const prints_t *one, const prints_t *other, uint32_t rank, difference_t *first)
{
    bool compared = false;
    uint32_t position = 0;
    for (size_t at = 0, size; (size = item_size(one, at)); at += size, position++) {
        const uint8_t *item = one->items + at;
        bool is_superseded = item[0] == RNGCKPT_BEGINNING && other->ended;
        ptrdiff_t twin = is_superseded ? -1 : find(other, item[0], item + AT_NAME, size - AT_NAME);
        compared |= twin >= 0;
        if (twin >= 0 && memcmp(item, other->items + twin, size) != 0) {
            difference_t here = {one->step, true, rank, item[0], position, ""};
            text_format(here.name, sizeof here.name, "%.*s", (int)(size - AT_NAME), (const char *)item + AT_NAME);
            difference_keep_first(first, &here);
        }
    }
    return compared;
}
