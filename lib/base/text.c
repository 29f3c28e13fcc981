#include "base/text.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

bool text_format(char *out, size_t size, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    int length = vsnprintf(out, size, format, args);
    va_end(args);
    return length >= 0 && (size_t)length < size;
}

bool text_starts_with(const char *text, const char *start)
{
    return strncmp(text, start, strlen(start)) == 0;
}

bool text_ends_with(const char *text, const char *end)
{
    size_t length = strlen(text);
    return length >= strlen(end) && strcmp(text + length - strlen(end), end) == 0;
}

bool text_to_u32(const char *text, uint32_t *value)
{
    if (!text || !*text || strlen(text) > 10 || text[strspn(text, "0123456789")])
        return false;
    unsigned long long number = strtoull(text, NULL, 10);
    if (number > UINT32_MAX)
        return false;
    *value = (uint32_t)number;
    return true;
}

bool text_to_seconds(const char *text, double *seconds)
{
    double value = 0;
    double scale = 0;
    for (; *text; text++) {
        if (*text == '.' && scale == 0) {
            scale = 1;
        } else if (*text >= '0' && *text <= '9') {
            value = value * 10 + (*text - '0');
            scale *= 10;
        } else {
            return false;
        }
    }
    value /= scale > 0 ? scale : 1;
    if (!(value > 0 && value < 1e9))
        return false;
    *seconds = value;
    return true;
}

void text_make_printable(char *text)
{
    for (; *text; text++)
        if ((unsigned char)*text < ' ' || *text == '\x7f')
            *text = '?';
}

const char *env_text(const char *name)
{
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}
