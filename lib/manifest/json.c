#include "manifest/json.h"

#include "base/text.h"

#include <errno.h>
#include <iconv.h>
#include <nettle/base64.h>
#include <stdlib.h>
#include <string.h>

static int from_utf16(bytes_t *text, rngckpt_error_t *err)
{
    iconv_t converter = iconv_open("UTF-8", "UTF-16");
    if ((intptr_t)converter == -1)
        return error_errno(err, "it is UTF-16, which cannot be converted here");
    bytes_t plain = {0};
    char *in = text->data;
    size_t in_left = text->size;
    size_t out_left = text->size / 2 * 3;
    char *out = bytes_extend(&plain, out_left);
    bool converted = out && iconv(converter, &in, &in_left, &out, &out_left) != (size_t)-1;
    iconv_close(converter);
    if (!converted) {
        bytes_free(&plain);
        return out ? error_set(err, RNGCKPT_ERR_DAMAGED, "it is broken UTF-16") : error_memory(err);
    }
    bytes_cut(&plain, plain.size - out_left);
    bytes_free(text);
    *text = plain;
    return 0;
}

int jsonx_decode(bytes_t *text, rngckpt_error_t *err)
{
    if (text->size < 3)
        return 0;
    if (memcmp(text->data, "\xff\xfe", 2) == 0 || memcmp(text->data, "\xfe\xff", 2) == 0)
        return from_utf16(text, err);
    if (memcmp(text->data, "\xef\xbb\xbf", 3) == 0)
        memset(text->data, ' ', 3);
    return 0;
}

json_t *jsonx_parse(const void *text, size_t size, size_t *used, rngckpt_error_t *err)
{
    /* As reals, numbers of any size parse: an unknown key may hold one past 2^63. */
    size_t flags = JSON_REJECT_DUPLICATES | JSON_DECODE_INT_AS_REAL | JSON_ALLOW_NUL;
    json_error_t cause = {0};
    /* jansson overruns a buffer if memory runs out inside a string, so see first that there is enough. */
    void *volatile spare = malloc(3 * size + 1);
    if (!spare) {
        (void)error_memory(err);
        return NULL;
    }
    free(spare);
    errno = 0;
    json_t *root = json_loadb(text ? text : "", size, flags | (used ? JSON_DISABLE_EOF_CHECK : 0), &cause);
    /* jansson reports a failed allocation as a syntax error, or drops a character without a word. */
    if (errno == ENOMEM) {
        json_decref(root);
        (void)error_memory(err);
        return NULL;
    }
    if (used)
        *used = (size_t)cause.position;
    if (root)
        return root;
    if (json_error_code(&cause) == json_error_stack_overflow)
        error_format(err, RNGCKPT_ERR_LIMIT, "it is nested deeper than the limit of %d", JSON_PARSER_MAX_DEPTH);
    else if (json_error_code(&cause) == json_error_premature_end_of_input)
        error_format(err, RNGCKPT_ERR_DAMAGED, "it is cut short");
    else
        error_format(err, RNGCKPT_ERR_DAMAGED, "it is not valid JSON (line %d: %s)", cause.line, cause.text);
    return NULL;
}

bool jsonx_whole(const json_t *object, const char *key, int64_t max, int64_t *value)
{
    const json_t *member = json_object_get(object, key);
    double number = json_is_number(member) ? json_number_value(member) : -1;
    if (number < 0 || number > (double)max || number != (double)(int64_t)number)
        return false;
    *value = (int64_t)number;
    return true;
}

const char *jsonx_text(const json_t *object, const char *key)
{
    const json_t *member = json_object_get(object, key);
    const char *text = json_string_value(member);
    return text && strlen(text) == json_string_length(member) ? text : NULL;
}

int jsonx_check_format(const json_t *object, const char *format, rngckpt_error_t *err)
{
    const char *found = jsonx_text(object, "format");
    int64_t version = 0;
    if (!found || strcmp(found, format) != 0)
        return error_set(err, RNGCKPT_ERR_DAMAGED, "its \"format\" is not \"%s\"", format);
    if (!jsonx_whole(object, "version", INT32_MAX, &version) || version == 0)
        return error_set(err, RNGCKPT_ERR_DAMAGED, "its \"version\" is missing or is not a positive whole number");
    if (version > 1)
        return error_set(err, RNGCKPT_ERR_VERSION,
                         "it has version %lld, and this release reads up to 1; use a newer rng-ckpt",
                         (long long)version);
    const json_t *features = json_object_get(object, "requires");
    if (features && !json_is_array(features))
        return error_set(err, RNGCKPT_ERR_DAMAGED, "its \"requires\" is not a list");
    const char *feature = json_string_value(json_array_get(features, 0));
    if (json_array_size(features))
        return error_set(err, RNGCKPT_ERR_VERSION, "it requires \"%s\", which this release lacks; use a newer rng-ckpt",
                         feature ? feature : "?");
    return 0;
}

json_t *jsonx_lossy(const char *text)
{
    json_t *value = json_string(text);
    if (value)
        return value;
    char ascii[4096];
    text_format(ascii, sizeof ascii, "%s", text);
    for (char *c = ascii; *c; c++)
        if ((unsigned char)*c >= 0x80)
            *c = '?';
    return json_string(ascii);
}

static int add_chunk(const char *chunk, size_t size, void *out)
{
    bytes_add(out, chunk, size);
    return 0;
}

void jsonx_add(bytes_t *out, json_t *value)
{
    if (!value || json_dump_callback(value, add_chunk, out, JSON_COMPACT | JSON_ENCODE_ANY) != 0)
        out->failed = true;
    json_decref(value);
}

void jsonx_add_base64(bytes_t *out, const void *data, size_t size)
{
    char *text = bytes_extend(out, BASE64_ENCODE_RAW_LENGTH(size));
    if (text)
        base64_encode_raw(text, size, data);
}

bool jsonx_read_base64(bytes_t *out, const char *text, size_t size)
{
    struct base64_decode_ctx decoder;
    size_t decoded = BASE64_DECODE_LENGTH(size);
    bytes_cut(out, 0);
    base64_decode_init(&decoder);
    if (!bytes_extend(out, decoded) || !base64_decode_update(&decoder, &decoded, (uint8_t *)out->data, size, text) ||
        !base64_decode_final(&decoder))
        return false;
    bytes_cut(out, decoded);
    return true;
}
