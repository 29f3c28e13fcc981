/* A random name that no other process picks. It comes from the system, so no generator of the program moves. */
#ifndef RNGCKPT_BASE_TOKEN_H
#define RNGCKPT_BASE_TOKEN_H

#include "base/error.h"

#include <stdbool.h>

#define TOKEN_DIGITS 16

typedef struct {
    char text[TOKEN_DIGITS + 1];
} token_t;

int token_draw(token_t *token, rngckpt_error_t *err);

/* Whether `text` starts with a token. */
bool token_starts(const char *text);

#endif
