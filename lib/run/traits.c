#include "run/traits.h"

#include "manifest/digest.h"

#include <string.h>

enum {
    WEIGHT,
    VALUE,
    MASKED
};

enum {
    DIGITS_KEPT = 16,
    MOST_TRAITS = 65536
};

static json_t *digest_text(const char *text)
{
    return json_stringn(digest_hex(digest_of(text, strlen(text))).text, DIGITS_KEPT);
}

static int add(json_t *object, const rngckpt_trait_t *trait, rngckpt_error_t *err)
{
    if (!trait->name || !trait->value || trait->weight > RNGCKPT_DECISIVE)
        return error_set(err, RNGCKPT_ERR_USAGE, "a trait needs a name, a value and a weight");
    json_t *name = jsonx_lossy(trait->name);
    json_t *triple = json_pack("[ioo]", (int)trait->weight, digest_text(trait->value),
                               digest_text(trait->masked ? trait->masked : trait->value));
    int failed = json_object_set_new(object, json_string_value(name), triple);
    json_decref(name);
    return failed ? error_memory(err) : 0;
}

json_t *traits_make(const rngckpt_trait_t *traits, size_t count, rngckpt_error_t *err)
{
    json_t *object = json_object();
    int code = object ? 0 : error_memory(err);
    if (count > MOST_TRAITS || (count && !traits))
        code = error_set(err, RNGCKPT_ERR_USAGE, "a run takes a list of at most %d traits", MOST_TRAITS);
    for (size_t i = 0; !code && i < count; i++)
        code = add(object, &traits[i], err);
    if (!code)
        return object;
    json_decref(object);
    return NULL;
}

static uint32_t weight_of(const json_t *triple)
{
    double weight = json_number_value(json_array_get(triple, WEIGHT));
    return weight >= 0 && weight < RNGCKPT_DECISIVE ? (uint32_t)weight : RNGCKPT_DECISIVE;
}

bool traits_keep_weights(json_t *traits, const json_t *earlier)
{
    const char *name = NULL;
    json_t *triple = NULL;
    json_object_foreach(traits, name, triple)
    {
        uint32_t weight = weight_of(json_object_get(earlier, name));
        if (weight > weight_of(triple) && json_array_set_new(triple, WEIGHT, json_integer(weight)))
            return false;
    }
    return true;
}

static bool agree(const json_t *one, const json_t *other, size_t part)
{
    return json_equal(json_array_get(one, part), json_array_get(other, part));
}

void traits_compare(const json_t *one, const json_t *other, difference_f *note, void *arg)
{
    const char *name = NULL;
    const json_t *mine = NULL;
    json_object_foreach((json_t *)one, name, mine)
    {
        const json_t *theirs = json_object_get(other, name);
        uint32_t weight = weight_of(mine) > weight_of(theirs) ? weight_of(mine) : weight_of(theirs);
        if (!agree(mine, theirs, VALUE))
            note(arg, &(difference_t){name, weight, !theirs, agree(mine, theirs, MASKED)});
    }
    json_object_foreach((json_t *)other, name, mine)
    {
        if (!json_object_get(one, name))
            note(arg, &(difference_t){name, weight_of(mine), true, false});
    }
}
