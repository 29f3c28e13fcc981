/* JSON as people leave it, on top of jansson. */
#ifndef RNGCKPT_MANIFEST_JSON_H
#define RNGCKPT_MANIFEST_JSON_H

#include "base/bytes.h"
#include "base/error.h"

#include <jansson.h>

/* Make `text` plain UTF-8: drop a byte order mark, and convert from UTF-16 if the mark says so. */
int jsonx_decode(bytes_t *text, rngckpt_error_t *err);

/* Parse one document. With `used`, more may follow it, and `*used` is where. Returns NULL on failure. */
json_t *jsonx_parse(const void *text, size_t size, size_t *used, rngckpt_error_t *err);

/* Member `key` as a whole number from 0 to `max`, however it is spelled (12, 12.0, 1.2e1). */
bool jsonx_whole(const json_t *object, const char *key, int64_t max, int64_t *value);

/* Member `key` as a string, or NULL if it is none or holds a NUL. */
const char *jsonx_text(const json_t *object, const char *key);

/* Refuse a document of another format, of a later version, or that requires a feature. */
int jsonx_check_format(const json_t *object, const char *format, rngckpt_error_t *err);

/* A JSON string from any bytes: what is not UTF-8 is replaced. */
json_t *jsonx_lossy(const char *text);

/* Append `value` in compact form, and release it. NULL, from a failed json_pack, makes `out` fail. */
void jsonx_add(bytes_t *out, json_t *value);

void jsonx_add_base64(bytes_t *out, const void *data, size_t size);

/* Decode base64 into `out`, replacing what it held. False if it is not base64 or `out` has failed. */
bool jsonx_read_base64(bytes_t *out, const char *text, size_t size);

#endif
