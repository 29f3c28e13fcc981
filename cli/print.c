#include "base/text.h"
#include "cli.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

void print_line(const char *format, ...)
{
    char line[3 * PATH_MAX];
    va_list args;
    va_start(args, format);
    (void)vsnprintf(line, sizeof line, format, args);
    va_end(args);
    text_make_printable(line);
    (void)puts(line);
}

void print_json(json_t *value)
{
    if (!value) {
        (void)fputs("rng-ckpt: out of memory\n", stderr);
        exit(EXIT_FAULT);
    }
    json_dumpf(value, stdout, JSON_INDENT(2));
    (void)putchar('\n');
    json_decref(value);
}

static void print_message(void *label, const char *text)
{
    char line[sizeof((rngckpt_error_t){0}.text)];
    text_format(line, sizeof line, "%s", text);
    text_make_printable(line);
    (void)fflush(stdout);
    (void)fprintf(stderr, "rng-ckpt: %s%s\n", (const char *)label, line);
}

const warner_t print_warning = {print_message, "warning: "};

int print_error(const rngckpt_error_t *err)
{
    print_message("", err->text);
    return EXIT_FAULT;
}
