#ifndef RNGCKPT_BASE_TEXT_H
#define RNGCKPT_BASE_TEXT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* snprintf that says whether all of it fitted. */
bool text_format(char *out, size_t size, const char *format, ...) __attribute__((format(printf, 3, 4)));

bool text_starts_with(const char *text, const char *start);
bool text_ends_with(const char *text, const char *end);

/* Decimal digits and nothing else. `text` may be NULL. */
bool text_to_u32(const char *text, uint32_t *value);

/* A positive number of seconds such as 30 or 0.5, whatever the locale. */
bool text_to_seconds(const char *text, double *seconds);

/* Replace control characters, so that a name from a user cannot forge a line in a log or steer a terminal. */
void text_make_printable(char *text);

/* A variable's value, or NULL if it is unset or empty. */
const char *env_text(const char *name);

#endif
