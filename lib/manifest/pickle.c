#include "manifest/pickle.h"

#include <stdbool.h>
#include <string.h>

/* What follows each opcode of protocols 0 to 5, as Python's pickletools lists them. */
static const struct {
    const char *opcodes;
    unsigned fixed;   /* so many bytes */
    unsigned counted; /* a length of so many bytes, then that much data */
    unsigned lines;
    bool text;
} operands[] = {
    {.opcodes = "N]ael)t}dsu02(1RboQ\x81\x85\x86\x87\x88\x89\x8f\x90\x91\x92\x93\x94\x97\x98"},
    {.opcodes = "Khq\x80\x82", .fixed = 1},
    {.opcodes = "M\x83", .fixed = 2},
    {.opcodes = "Jjr\x84", .fixed = 4},
    {.opcodes = "G\x95", .fixed = 8},
    {.opcodes = "UC\x8a", .counted = 1},
    {.opcodes = "TB\x8b", .counted = 4},
    {.opcodes = "\x8e\x96", .counted = 8},
    {.opcodes = "\x8c", .counted = 1, .text = true},
    {.opcodes = "X", .counted = 4, .text = true},
    {.opcodes = "\x8d", .counted = 8, .text = true},
    {.opcodes = "ILSVFgpP", .lines = 1},
    {.opcodes = "ci", .lines = 2},
};

/* Step over one instruction. `*text` is its operand if that is a string, else empty. */
static bool skip(const uint8_t **position, const uint8_t *end, rngckpt_buffer_t *text)
{
    const uint8_t *at = *position;
    int opcode = *at++;
    size_t form = 0;
    while (opcode == 0 || !strchr(operands[form].opcodes, opcode))
        if (++form == sizeof operands / sizeof *operands)
            return false;
    for (unsigned line = 0; line < operands[form].lines; line++) {
        at = memchr(at, '\n', (size_t)(end - at));
        if (!at)
            return false;
        at++;
    }
    uint64_t size = operands[form].fixed;
    if ((size_t)(end - at) < operands[form].counted)
        return false;
    for (unsigned i = 0; i < operands[form].counted; i++)
        size |= (uint64_t)*at++ << 8 * i;
    if (size > (uint64_t)(end - at))
        return false;
    *text = (rngckpt_buffer_t){at, operands[form].text ? size : 0};
    *position = at + size;
    return true;
}

static bool starts_with(rngckpt_buffer_t text, const char *start)
{
    return text.size >= strlen(start) && memcmp(text.data, start, strlen(start)) == 0;
}

/* The manifest is the string after the key "rng_ckpt", or any that starts as the writer's do: the key is only a
 * reference when it has occurred before. The callback adds it late, so of several the last one counts. */
int pickle_find_manifest(rngckpt_buffer_t pickle, rngckpt_buffer_t *manifest, rngckpt_error_t *err)
{
    static const char key[] = "rng_ckpt";
    const uint8_t *at = pickle.data;
    const uint8_t *end = at + pickle.size;
    bool after_key = false;
    *manifest = (rngckpt_buffer_t){0};
    while (at == end || *at != '.') {
        rngckpt_buffer_t text;
        bool bookkeeping = at < end && *at && strchr("qr\x94\x95", *at);
        if (at == end || !skip(&at, end, &text))
            return error_set(err, RNGCKPT_ERR_DAMAGED, "its pickle is cut short or malformed");
        if ((after_key && text.size) || starts_with(text, "{\"format\":\"rng-ckpt\""))
            *manifest = text;
        if (!bookkeeping)
            after_key = text.size == strlen(key) && starts_with(text, key);
    }
    return manifest->size ? 0 : error_set(err, RNGCKPT_NONE, "it was saved without rng-ckpt");
}
