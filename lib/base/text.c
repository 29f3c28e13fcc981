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

/* The size of the UTF-8 character at `text`. A byte that starts none stands for itself. */
static size_t decode(const unsigned char *text, uint32_t *point)
{
    size_t size = *text < 0xc2 || *text > 0xf4 ? 1 : *text < 0xe0 ? 2 : *text < 0xf0 ? 3 : 4;
    uint32_t value = *text & (0x7fU >> size);
    *point = *text;
    for (size_t i = 1; i < size; i++) {
        if ((text[i] & 0xc0) != 0x80)
            return 1;
        value = value << 6 | (text[i] & 0x3fU);
    }
    if (size > 1)
        *point = value;
    return size;
}

/* C0 and C1, line separators, and what changes the direction of text. */
static bool is_control(uint32_t point)
{
    return point < ' ' || (point >= 0x7f && point <= 0x9f) || point == 0x61c || point == 0x200e || point == 0x200f ||
           (point >= 0x2028 && point <= 0x202e) || (point >= 0x2066 && point <= 0x2069);
}

void text_make_printable(char *text)
{
    char *out = text;
    for (size_t size; *text; text += size) {
        uint32_t point = 0;
        size = decode((const unsigned char *)text, &point);
        if (is_control(point))
            *out++ = '?';
        else
            out = (char *)memmove(out, text, size) + size;
    }
    *out = '\0';
}

const char *env_text(const char *name)
{
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}
