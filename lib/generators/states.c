#include "generators/states.h"

#include "base/limits.h"

#include <stdlib.h>
#include <string.h>

/* No overlong form, no surrogate, nothing past U+10FFFF: what a JSON string can hold. */
static bool is_utf8(const char *text)
{
    static const uint32_t least[] = {0, 0x80, 0x800, 0x10000};
    for (const unsigned char *at = (const unsigned char *)text; *at;) {
        unsigned first = *at++;
        unsigned more = (unsigned)((first >= 0xc0) + (first >= 0xe0) + (first >= 0xf0));
        uint32_t point = more ? first & (0x7fU >> more) : first;
        for (unsigned i = 0; i < more; i++) {
            if ((*at & 0xc0) != 0x80)
                return false;
            point = point << 6 | (*at++ & 0x3fU);
        }
        if ((first & 0xc0) == 0x80 || point < least[more] || point > 0x10ffff || point >> 11 == 0xd800 >> 11)
            return false;
    }
    return true;
}

int states_check_name(const char *text, const char *what, rngckpt_error_t *err)
{
    if (!text || !*text || strnlen(text, LIMIT_NAME + 1) > LIMIT_NAME)
        return error_set(err, RNGCKPT_ERR_USAGE, "a state's %s must have 1 to %d bytes", what, LIMIT_NAME);
    if (!is_utf8(text))
        return error_set(err, RNGCKPT_ERR_USAGE, "the %s \"%s\" is not UTF-8", what, text);
    return 0;
}

static void *reserve(states_t *states, const char *name, const char *kind, size_t size, rngckpt_error_t *err)
{
    if (states_check_name(name, "name", err) || states_check_name(kind, "kind", err))
        return NULL;
    if (states->count == LIMIT_STATES || size > LIMIT_RANK_BYTES - states->bytes) {
        error_format(err, RNGCKPT_ERR_LIMIT, "\"%s\" is past the limit of %d states and %d MiB for a rank", name,
                     LIMIT_STATES, (int)(LIMIT_RANK_BYTES >> 20));
        return NULL;
    }
    if (states->count == states->room) {
        size_t room = states->room * 2 + 8;
        rngckpt_state_t *items = realloc(states->items, room * sizeof *items);
        if (!items) {
            (void)error_memory(err);
            return NULL;
        }
        states->items = items;
        states->room = room;
    }
    /* One block, with the data first so that it is aligned for any type. */
    size_t name_size = strlen(name) + 1;
    size_t kind_size = strlen(kind) + 1;
    char *block = malloc(size + name_size + kind_size);
    if (!block) {
        (void)error_memory(err);
        return NULL;
    }
    states->items[states->count++] = (rngckpt_state_t){
        .name = memcpy(block + size, name, name_size),
        .kind = memcpy(block + size + name_size, kind, kind_size),
        .data = block,
        .size = size,
    };
    states->bytes += size;
    return block;
}

int states_add(states_t *states, const rngckpt_state_t *state, rngckpt_error_t *err)
{
    void *data = reserve(states, state->name, state->kind, state->size, err);
    if (!data)
        return err->code;
    if (state->size)
        memcpy(data, state->data, state->size);
    return 0;
}

static int by_name(const void *left, const void *right)
{
    return strcmp(((const rngckpt_state_t *)left)->name, ((const rngckpt_state_t *)right)->name);
}

int states_sort(states_t *states, rngckpt_error_t *err)
{
    if (states->count > 1)
        qsort(states->items, states->count, sizeof *states->items, by_name);
    for (size_t i = 1; i < states->count; i++)
        if (by_name(&states->items[i - 1], &states->items[i]) == 0)
            return error_set(err, RNGCKPT_ERR_USAGE, "two states are named \"%s\"", states->items[i].name);
    return 0;
}

const rngckpt_state_t *states_find(const states_t *states, const char *name)
{
    const rngckpt_state_t key = {.name = name};
    return states->count ? bsearch(&key, states->items, states->count, sizeof key, by_name) : NULL;
}

void states_free(states_t *states)
{
    for (size_t i = 0; i < states->count; i++)
        free((void *)states->items[i].data);
    free(states->items);
    *states = (states_t){0};
}
