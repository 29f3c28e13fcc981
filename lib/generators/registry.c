#include "generators/registry.h"

#include <nettle/sha2.h>
#include <stdlib.h>
#include <string.h>

static const generator_t *find(const registry_t *registry, const char *name)
{
    for (size_t i = 0; i < registry->count; i++)
        if (strcmp(registry->items[i].name, name) == 0)
            return &registry->items[i];
    return NULL;
}

int registry_add(registry_t *registry, const char *name, const rngckpt_generator_t *functions, void *arg, size_t size,
                 rngckpt_error_t *err)
{
    const char *kind = functions ? functions->kind : "bytes";
    if (states_check_name(name, "name", err) || states_check_name(kind, "kind", err))
        return err->code;
    if (find(registry, name))
        return error_set(err, RNGCKPT_ERR_USAGE, "\"%s\" is already registered; choose another name", name);
    if (size > LIMIT_RANK_BYTES)
        return error_set(err, RNGCKPT_ERR_LIMIT, "\"%s\" is past the limit of %d MiB for a rank", name,
                         (int)(LIMIT_RANK_BYTES >> 20));
    generator_t *items = realloc(registry->items, (registry->count + 1) * sizeof *items);
    if (!items)
        return error_memory(err);
    registry->items = items;
    generator_t *added = &items[registry->count++];
    *added = (generator_t){.name_size = strlen(name) + 1, .kind_size = strlen(kind) + 1, .arg = arg, .size = size};
    memcpy(added->name, name, added->name_size);
    memcpy(added->kind, kind, added->kind_size);
    if (functions)
        added->functions = *functions;
    return 0;
}

static int blame(const generator_t *generator, const char *action, rngckpt_error_t *err)
{
    err->text[sizeof err->text - 1] = '\0';
    return error_set(err, RNGCKPT_ERR_GENERATOR, "cannot %s \"%s\": %s", action, generator->name,
                     err->text[0] ? err->text : "its function failed");
}

int generator_get(const generator_t *generator, void *state, size_t *size, rngckpt_error_t *err)
{
    if (generator->functions.get)
        return generator->functions.get(generator->arg, state, size, err) ? blame(generator, "read", err) : 0;
    if (generator->size <= *size)
        memcpy(state, generator->arg, generator->size);
    *size = generator->size;
    return 0;
}

static int generator_set(const generator_t *generator, const rngckpt_state_t *state, rngckpt_error_t *err)
{
    if (generator->functions.set)
        return generator->functions.set(generator->arg, state->data, state->size, err) ? blame(generator, "set", err)
                                                                                       : 0;
    memcpy(generator->arg, state->data, state->size);
    return 0;
}

static int read_one(const generator_t *generator, bytes_t *scratch, rngckpt_state_t *state, rngckpt_error_t *err)
{
    *state = (rngckpt_state_t){generator->name, generator->kind, generator->arg, generator->size};
    if (!generator->functions.get)
        return 0;
    size_t room = scratch->size;
    for (int tries = 0; tries < 2 && room <= LIMIT_RANK_BYTES; tries++) {
        bytes_cut(scratch, 0);
        if (!bytes_extend(scratch, room))
            return error_memory(err);
        if (generator_get(generator, scratch->data, &room, err))
            return err->code;
        if (room <= scratch->size) {
            state->data = scratch->data;
            state->size = room;
            return 0;
        }
    }
    return error_set(err, RNGCKPT_ERR_LIMIT, "\"%s\" asks for %zu bytes: it keeps growing, or is past %d MiB",
                     generator->name, room, (int)(LIMIT_RANK_BYTES >> 20));
}

int registry_read(registry_t *registry, states_t *states, rngckpt_error_t *err)
{
    for (size_t i = 0; i < registry->count; i++) {
        rngckpt_state_t state;
        if (read_one(&registry->items[i], &registry->scratch, &state, err) || states_add(states, &state, err))
            return err->code;
    }
    return states_sort(states, err);
}

int registry_match(const registry_t *registry, const states_t *states, rngckpt_error_t *err)
{
    for (size_t i = 0; i < registry->count; i++) {
        const generator_t *generator = &registry->items[i];
        const rngckpt_state_t *state = states_find(states, generator->name);
        if (!state)
            return error_set(err, RNGCKPT_ERR_GENERATOR,
                             "\"%s\" is registered but was not saved; resume with the program that saved it",
                             generator->name);
        if (strcmp(state->kind, generator->kind) != 0)
            return error_set(
                err, RNGCKPT_ERR_GENERATOR,
                "\"%s\" was saved as kind \"%s\" but is now of kind \"%s\"; use the generator that was saved",
                generator->name, state->kind, generator->kind);
        if (!generator->functions.set && state->size != generator->size)
            return error_set(err, RNGCKPT_ERR_GENERATOR,
                             "\"%s\" was saved with %zu bytes but now has %zu; resume with the program that saved it",
                             generator->name, state->size, generator->size);
    }
    for (size_t i = 0; states->count > registry->count && i < states->count; i++)
        if (!find(registry, states->items[i].name))
            return error_set(err, RNGCKPT_ERR_GENERATOR,
                             "\"%s\" was saved but is not registered; register it before restoring",
                             states->items[i].name);
    return 0;
}

int registry_write(const registry_t *registry, const states_t *states, rngckpt_error_t *err)
{
    for (size_t i = 0; i < registry->count; i++)
        if (generator_set(&registry->items[i], states_find(states, registry->items[i].name), err))
            return err->code;
    return 0;
}

void registry_undo(const registry_t *registry, const states_t *before)
{
    for (size_t i = 0; i < registry->count; i++) {
        rngckpt_error_t ignored;
        error_clear(&ignored);
        generator_set(&registry->items[i], states_find(before, registry->items[i].name), &ignored);
    }
}

int registry_seed(const registry_t *registry, const uint8_t *seed, rngckpt_error_t *err)
{
    for (size_t i = 0; i < registry->count; i++) {
        const generator_t *generator = &registry->items[i];
        uint8_t own[SHA256_DIGEST_SIZE];
        struct sha256_ctx hash;
        sha256_init(&hash);
        sha256_update(&hash, RNGCKPT_SEED_SIZE, seed);
        sha256_update(&hash, generator->name_size, (const uint8_t *)generator->name);
        sha256_digest(&hash, sizeof own, own);
        if (generator->functions.seed && generator->functions.seed(generator->arg, own, err))
            return blame(generator, "seed", err);
    }
    return 0;
}

void registry_free(registry_t *registry)
{
    free(registry->items);
    bytes_free(&registry->scratch);
    *registry = (registry_t){0};
}
