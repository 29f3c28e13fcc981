#include "base/error.h"

#include "base/text.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

void error_clear(rngckpt_error_t *err)
{
    err->code = RNGCKPT_OK;
    err->rank = -1;
    err->text[0] = '\0';
}

/* Builds the text aside, because the arguments may point into it. */
__attribute__((format(printf, 2, 0))) static void compose(rngckpt_error_t *err, const char *format, va_list args,
                                                          const char *tail)
{
    char text[2 * 4096 + sizeof err->text];
    int length = vsnprintf(text, sizeof text - sizeof err->text, format, args);
    size_t size = length < 0 ? 0 : strlen(text);
    size_t tail_size = strnlen(tail, sizeof err->text - 1);
    memcpy(text + size, tail, tail_size);
    size += tail_size;
    if (size >= sizeof err->text) {
        /* A long path sits in the middle; the cause and the remedy come last. */
        const size_t half = sizeof err->text / 2 - 2;
        memset(text + half, '.', 3);
        memmove(text + half + 3, text + size - half, half);
        size = 2 * half + 3;
    }
    memcpy(err->text, text, size);
    err->text[size] = '\0';
}

void error_format(rngckpt_error_t *err, int code, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    compose(err, format, args, "");
    va_end(args);
    err->code = code;
    err->rank = -1;
}

void error_format_errno(rngckpt_error_t *err, const char *format, ...)
{
    char cause[128];
    char tail[sizeof cause + 2];
    (void)snprintf(tail, sizeof tail, ": %s", strerror_r(errno, cause, sizeof cause));
    va_list args;
    va_start(args, format);
    compose(err, format, args, tail);
    va_end(args);
    err->code = RNGCKPT_ERR_IO;
    err->rank = -1;
}

int error_prefix(rngckpt_error_t *err, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    compose(err, format, args, err->text);
    va_end(args);
    return err->code;
}

int error_deliver(const rngckpt_error_t *err, rngckpt_error_t *out)
{
    if (out && err->code)
        *out = *err;
    else if (out)
        error_clear(out);
    /* A generator's failure is the program's own text, which may have several lines. */
    if (out && err->code && err->code != RNGCKPT_ERR_GENERATOR)
        text_make_printable(out->text);
    return err->code;
}

void warner_say(const warner_t *warner, const char *format, ...)
{
    rngckpt_error_t message;
    va_list args;
    va_start(args, format);
    compose(&message, format, args, "");
    va_end(args);
    text_make_printable(message.text);
    if (warner && warner->function)
        warner->function(warner->arg, message.text);
    else
        (void)fprintf(stderr, "rng-ckpt: warning: %s\n", message.text);
}
