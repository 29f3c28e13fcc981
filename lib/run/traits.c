#include "run/traits.h"

#include "manifest/digest.h"

#include <float.h>
#include <string.h>

enum {
    VALUE,
    MASKED,
    KIND,
    MADE
};

enum {
    DIGITS_KEPT = 16,
    MOST_TRAITS = 65536,
    LEAST_OLD_WEIGHT = 2
};

static json_t *digest_text(const char *text)
{
    return json_stringn(digest_hex(digest_of(text, strlen(text))).text, DIGITS_KEPT);
}

static json_t *pack(const rngckpt_trait_t *trait)
{
    return json_pack("[ooif]", digest_text(trait->value), digest_text(trait->masked ? trait->masked : trait->value),
                     (int)trait->kind, trait->made < DBL_MAX ? trait->made : DBL_MAX);
}

static int add(json_t *object, const rngckpt_trait_t *trait, rngckpt_error_t *err)
{
    if (!trait->name || !trait->value || trait->kind > RNGCKPT_DRAWN)
        return error_set(err, RNGCKPT_ERR_USAGE, "a trait needs a name, a value and a kind");
    json_t *name = jsonx_lossy(trait->name);
    int failed = json_object_set_new(object, json_string_value(name), pack(trait));
    json_decref(name);
    return failed ? error_memory(err) : 0;
}

int traits_make(traits_t *traits, const rngckpt_traits_t *given, rngckpt_error_t *err)
{
    if (!given || given->count > MOST_TRAITS || (given->count && !given->items))
        return error_set(err, RNGCKPT_ERR_USAGE, "a run takes a list of at most %d traits", MOST_TRAITS);
    *traits = (traits_t){json_object(), json_object(), given->probe};
    int code = traits->given && traits->probed ? 0 : error_memory(err);
    for (size_t i = 0; !code && i < given->count; i++)
        code = add(traits->given, &given->items[i], err);
    return code;
}

void traits_free(traits_t *traits)
{
    json_decref(traits->given);
    json_decref(traits->probed);
    *traits = (traits_t){0};
}

bool traits_store(const traits_t *traits, json_t *stored)
{
    const char *name = NULL;
    const json_t *own = NULL;
    json_object_foreach(traits->given, name, own)
    {
        if (!json_object_get(stored, name) &&
            json_object_set_new(stored, name,
                                json_pack("[OO]", json_array_get(own, VALUE), json_array_get(own, MASKED))))
            return false;
    }
    return stored != NULL;
}

void traits_upgrade(json_t *stored)
{
    const char *name = NULL;
    json_t *trait = NULL;
    void *next = NULL;
    json_object_foreach_safe(stored, next, name, trait)
    {
        const json_t *weight = json_array_get(trait, 0);
        if (json_number_value(weight) >= LEAST_OLD_WEIGHT)
            json_array_remove(trait, 0);
        else if (json_is_number(weight))
            json_object_del(stored, name);
    }
}

/* NULL if the run has no such trait, and JSON's null if that is not known. */
static const json_t *own_trait(traits_t *traits, const char *name)
{
    const json_t *given = json_object_get(traits->given, name);
    if (given || !traits->probe)
        return given;
    if (!json_object_get(traits->probed, name)) {
        rngckpt_trait_t trait = {0};
        bool known = traits->probe(name, &trait) && trait.value;
        json_object_set_new(traits->probed, name, known ? pack(&trait) : json_null());
    }
    return json_object_get(traits->probed, name);
}

static bool agree(const json_t *one, const json_t *other, size_t part)
{
    return json_equal(json_array_get(one, part), json_array_get(other, part));
}

static comparison_t compare(const char *name, const json_t *own, const json_t *stored)
{
    if (!own || json_is_null(own))
        return (comparison_t){name, own ? TRAIT_UNKNOWN : TRAIT_GONE, RNGCKPT_VARYING, 0};
    likeness_t likeness = TRAIT_ADDED;
    if (stored)
        likeness = agree(own, stored, VALUE) ? TRAIT_SAME : agree(own, stored, MASKED) ? TRAIT_MASKED : TRAIT_OTHER;
    return (comparison_t){name, likeness, (uint32_t)json_integer_value(json_array_get(own, KIND)),
                          json_real_value(json_array_get(own, MADE))};
}

void traits_compare(traits_t *traits, const json_t *stored, comparison_f *note, void *arg)
{
    const char *name = NULL;
    const json_t *trait = NULL;
    json_object_foreach(traits->given, name, trait)
    {
        comparison_t comparison = compare(name, trait, json_object_get(stored, name));
        note(arg, &comparison);
    }
    json_object_foreach((json_t *)stored, name, trait)
    {
        if (json_object_get(traits->given, name))
            continue;
        comparison_t comparison = compare(name, own_trait(traits, name), trait);
        note(arg, &comparison);
    }
}

bool traits_share(traits_t *traits, const json_t *stored, const char *name)
{
    return agree(own_trait(traits, name), json_object_get(stored, name), MASKED);
}
