/* What can differ between two runs, and what to say of it. */
#ifndef RNGCKPT_CHECK_SUBJECT_H
#define RNGCKPT_CHECK_SUBJECT_H

#include "rngckpt_private.h"

#include <jansson.h>
#include <stdbool.h>

#define SUBJECT_COUNT (RNGCKPT_BEGINNING + 1)

/* The first eight bytes of a SHA-256. */
typedef struct {
    uint8_t bytes[8];
} print_t;

typedef struct {
    int64_t step;
    uint32_t found;
    uint32_t rank;
    uint32_t subject;
    uint32_t position; /* among the step's fingerprints */
    char name[200];
} difference_t;

typedef struct {
    char text[400];
} phrase_t;

print_t print_of(const void *data, size_t size);

/* Its name in stored files. */
const char *subject_word(uint32_t subject);
const char *subject_remedy(uint32_t subject);

/* Whether it is part of the state between two steps. */
bool subject_is_state(uint32_t subject);

/* Keep in `first` whichever of the two is nearer to the cause. */
void difference_keep_first(difference_t *first, const difference_t *other);

/* Such as "step 12, rank 3: the batch differs". */
phrase_t difference_phrase(const difference_t *difference);
json_t *difference_json(const difference_t *difference);

#endif
