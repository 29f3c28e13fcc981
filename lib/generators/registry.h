/* The generators that a program has registered, and how to read and set them together. */
#ifndef RNGCKPT_GENERATORS_REGISTRY_H
#define RNGCKPT_GENERATORS_REGISTRY_H

#include "base/limits.h"
#include "generators/states.h"

typedef struct {
    char name[LIMIT_NAME + 1];
    char kind[LIMIT_NAME + 1];
    size_t name_size; /* both count the NUL */
    size_t kind_size;
    rngckpt_generator_t functions; /* all NULL for plain bytes */
    void *arg;                     /* the functions' argument, or the bytes */
    size_t size;                   /* of the bytes */
} generator_t;

typedef struct {
    generator_t *items;
    size_t count;
    bytes_t scratch;
} registry_t;

/* Register `functions`, or if that is NULL, `size` bytes at `arg`. */
int registry_add(registry_t *registry, const char *name, const rngckpt_generator_t *functions, void *arg, size_t size,
                 rngckpt_error_t *err);

/* Read one state into `*size` bytes of room, if it fits. `*size` becomes the state's size either way. */
int generator_get(const generator_t *generator, void *state, size_t *size, rngckpt_error_t *err);

/* Add every generator's state to `states`, and sort them. */
int registry_read(registry_t *registry, states_t *states, rngckpt_error_t *err);

/* Check that `states` are those of exactly the registered generators. */
int registry_match(const registry_t *registry, const states_t *states, rngckpt_error_t *err);

/* Set every generator from states that match. After a failure the caller undoes it with registry_undo. */
int registry_write(const registry_t *registry, const states_t *states, rngckpt_error_t *err);
void registry_undo(const registry_t *registry, const states_t *before);

/* Give each generator that can be seeded a stream of its own, derived from `seed` and its name. */
int registry_seed(const registry_t *registry, const uint8_t *seed, rngckpt_error_t *err);

void registry_free(registry_t *registry);

#endif
