#include "check/digests.h"

#include "base/text.h"
#include "manifest/digest.h"
#include "manifest/json.h"

#include <string.h>

static json_t *value_of(const rngckpt_digest_t *item)
{
    return json_stringn(digest_hex(digest_of(item->data ? item->data : "", item->data ? item->size : 0)).text,
                        2 * sizeof(print_t));
}

json_t *digests_make(const rngckpt_digest_t *items, size_t count)
{
    json_t *digests = json_object();
    for (size_t i = 0; digests && i < count; i++) {
        const char *word = subject_word(items[i].subject);
        json_t *name = jsonx_lossy(items[i].name ? items[i].name : "");
        if (!name || (!json_object_get(digests, word) && json_object_set_new(digests, word, json_object())) ||
            json_object_set_new(json_object_get(digests, word), json_string_value(name), value_of(&items[i]))) {
            json_decref(digests);
            digests = NULL;
        }
        json_decref(name);
    }
    return digests;
}

json_t *digests_read(const states_t *states)
{
    const rngckpt_state_t *state = states_find(states, DIGESTS_NAME);
    if (!state || strcmp(state->kind, DIGESTS_KIND) != 0)
        return NULL;
    return jsonx_parse(state->data, state->size, NULL, &(rngckpt_error_t){0});
}

static json_t *of_subject(const json_t *digests, uint32_t subject)
{
    return json_object_get(digests, subject_word(subject));
}

void digests_subtract(json_t *saved, const json_t *present)
{
    for (uint32_t subject = 0; subject < SUBJECT_COUNT; subject++) {
        json_t *items = of_subject(saved, subject);
        for (void *at = json_object_iter(items), *next; at; at = next) {
            json_t *then = json_object_iter_value(at);
            json_t *now = json_object_get(of_subject(present, subject), json_object_iter_key(at));
            next = json_object_iter_next(items, at);
            if (json_equal(then, now))
                json_object_del(items, json_object_iter_key(at));
            else
                json_object_iter_set_new(items, at, json_pack("[O O?]", then, now));
        }
    }
}

/* The next look comes after a forward pass, which may have moved the buffers. So they count only if the weights show
 * that the model has been loaded. */
bool digests_can_wait(json_t *differing)
{
    if (json_object_size(of_subject(differing, RNGCKPT_WEIGHTS)))
        json_object_clear(of_subject(differing, RNGCKPT_BUFFERS));
    return !json_object_size(of_subject(differing, RNGCKPT_BUFFERS)) &&
           !json_object_size(of_subject(differing, RNGCKPT_ATTRIBUTE));
}

/* A rate that has moved since the first look is set by the program at each step. */
void digests_look_again(json_t *differing, const rngckpt_digest_t *item)
{
    json_t *items = of_subject(differing, item->subject);
    const json_t *pair = json_object_get(items, item->name);
    json_t *now = pair ? value_of(item) : NULL;
    if (now && (json_equal(now, json_array_get(pair, 0)) ||
                (item->subject == RNGCKPT_RATES && !json_equal(now, json_array_get(pair, 1)))))
        json_object_del(items, item->name);
    json_decref(now);
}

void digests_each(const json_t *digests, void (*found)(void *arg, uint32_t subject, const char *name), void *arg)
{
    for (uint32_t subject = 0; subject < SUBJECT_COUNT; subject++) {
        json_t *items = of_subject(digests, subject);
        for (void *at = json_object_iter(items); at; at = json_object_iter_next(items, at))
            found(arg, subject, json_object_iter_key(at));
    }
}

static void keep_first(void *arg, uint32_t subject, const char *name)
{
    difference_t *first = arg;
    if (first->found)
        return;
    first->found = true;
    first->subject = subject;
    text_format(first->name, sizeof first->name, "%s", name);
}

difference_t digests_first(const json_t *differing, int64_t step, uint32_t rank)
{
    difference_t first = {.step = step, .rank = rank};
    digests_each(differing, keep_first, &first);
    return first;
}
