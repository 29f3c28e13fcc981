#ifndef RNGCKPT_BASE_ERROR_H
#define RNGCKPT_BASE_ERROR_H

#include "rngckpt_private.h"

#define PRINTF_LIKE(position) __attribute__((format(printf, position, (position) + 1)))

/* Where warnings go. */
typedef struct {
    void (*function)(void *arg, const char *text);
    void *arg;
} warner_t;

void error_clear(rngckpt_error_t *err);
void error_format(rngckpt_error_t *err, int code, const char *format, ...) PRINTF_LIKE(3);
void error_format_errno(rngckpt_error_t *err, const char *format, ...) PRINTF_LIKE(2);

/* Each fills `err`, which is never NULL inside the library, and gives the code. They are macros so that static
 * analysis sees that the result is not 0. error_errno adds errno's text. */
#define error_set(err, code, ...) (error_format(err, code, __VA_ARGS__), (int)(code))
#define error_errno(err, ...) (error_format_errno(err, __VA_ARGS__), (int)RNGCKPT_ERR_IO)
#define error_memory(err) error_set(err, RNGCKPT_ERR_MEMORY, "out of memory")

/* Put text before the message, and give its code. */
int error_prefix(rngckpt_error_t *err, const char *format, ...) PRINTF_LIKE(2);

/* End a public call: copy `err` to the caller's struct, if there is one, and give its code. */
int error_deliver(const rngckpt_error_t *err, rngckpt_error_t *out);

void warner_say(const warner_t *warner, const char *format, ...) PRINTF_LIKE(2);

#endif
