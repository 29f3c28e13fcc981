#include "manifest/entry.h"

#include "base/limits.h"
#include "base/text.h"

#include <endian.h>
#include <nettle/sha2.h>
#include <string.h>
#include <strings.h>

static void hash_number(struct sha256_ctx *hash, uint64_t number)
{
    number = htobe64(number);
    sha256_update(hash, sizeof number, (const uint8_t *)&number);
}

static void hash_field(struct sha256_ctx *hash, const void *data, size_t size)
{
    hash_number(hash, size);
    sha256_update(hash, size, data);
}

digest_t entry_digest(const save_t *save, uint32_t rank, const states_t *states)
{
    digest_t digest;
    struct sha256_ctx hash;
    sha256_init(&hash);
    hash_field(&hash, save->id, strlen(save->id));
    hash_number(&hash, (uint64_t)save->step);
    hash_number(&hash, save->world_size);
    hash_number(&hash, rank);
    for (size_t i = 0; i < states->count; i++) {
        const rngckpt_state_t *state = &states->items[i];
        hash_field(&hash, state->name, strlen(state->name));
        hash_field(&hash, state->kind, strlen(state->kind));
        hash_field(&hash, state->data, state->size);
    }
    sha256_digest(&hash, sizeof digest.bytes, digest.bytes);
    return digest;
}

/* The data goes around jansson, which would inspect each of its characters for one to escape. */
int entry_write(const save_t *save, uint32_t rank, const char *host, const states_t *states, bytes_t *out,
                rngckpt_error_t *err)
{
    char start[32];
    text_format(start, sizeof start, "{\"rank\":%u,\"host\":", rank);
    bytes_add_text(out, start);
    jsonx_add(out, jsonx_lossy(host));
    bytes_add_text(out, ",\"sha256\":\"");
    bytes_add_text(out, digest_hex(entry_digest(save, rank, states)).text);
    bytes_add_text(out, "\",\"states\":{");
    for (size_t i = 0; i < states->count; i++) {
        const rngckpt_state_t *state = &states->items[i];
        bytes_add_text(out, i ? "," : "");
        jsonx_add(out, json_string(state->name));
        bytes_add_text(out, ":{\"kind\":");
        jsonx_add(out, json_string(state->kind));
        bytes_add_text(out, ",\"data\":\"");
        jsonx_add_base64(out, state->data, state->size);
        bytes_add_text(out, "\"}");
    }
    bytes_add_text(out, "}}");
    return out->failed ? error_memory(err) : 0;
}

static int read_state(const char *name, const json_t *member, bytes_t *scratch, states_t *states, rngckpt_error_t *err)
{
    const char *kind = jsonx_text(member, "kind");
    const char *data = jsonx_text(member, "data");
    if (states_check_name(name, "name", err) || states_check_name(kind, "kind", err) || !data)
        return error_set(err, RNGCKPT_ERR_DAMAGED, "\"%.255s\" lacks a valid name, \"kind\" or \"data\"", name);
    if (!jsonx_read_base64(scratch, data, strlen(data)))
        return scratch->failed ? error_memory(err)
                               : error_set(err, RNGCKPT_ERR_DAMAGED, "the data of \"%s\" is not base64", name);
    return states_add(states, &(rngckpt_state_t){name, kind, scratch->data, scratch->size}, err);
}

static int read_and_check(const save_t *save, uint32_t rank, const json_t *root, entry_t *entry, rngckpt_error_t *err)
{
    json_t *members = json_object_get(root, "states");
    const char *stored = jsonx_text(root, "sha256");
    const char *host = jsonx_text(root, "host");
    int64_t found = 0;
    if (!jsonx_whole(root, "rank", LIMIT_RANKS, &found) || found != rank || !stored || !json_is_object(members))
        return error_set(err, RNGCKPT_ERR_DAMAGED, "it lacks its \"rank\", \"sha256\" or \"states\"");
    text_format(entry->host, sizeof entry->host, "%s", host ? host : "");

    bytes_t scratch = {0};
    int code = 0;
    for (void *at = json_object_iter(members); at && !code; at = json_object_iter_next(members, at))
        code = read_state(json_object_iter_key(at), json_object_iter_value(at), &scratch, &entry->states, err);
    bytes_free(&scratch);
    if (code || states_sort(&entry->states, err))
        return err->code;
    if (strcasecmp(stored, digest_hex(entry_digest(save, rank, &entry->states)).text) != 0)
        return error_set(err, RNGCKPT_ERR_DAMAGED, "its checksum differs");
    return 0;
}

int entry_read_parsed(const save_t *save, uint32_t rank, const json_t *root, entry_t *entry, rngckpt_error_t *err)
{
    *entry = (entry_t){0};
    int code = read_and_check(save, rank, root, entry, err);
    if (code)
        states_free(&entry->states);
    return code;
}

int entry_read(const save_t *save, uint32_t rank, rngckpt_buffer_t text, entry_t *entry, rngckpt_error_t *err)
{
    *entry = (entry_t){0};
    json_t *root = jsonx_parse(text.data, text.size, NULL, err);
    int code = root ? entry_read_parsed(save, rank, root, entry, err) : err->code;
    json_decref(root);
    if (code == RNGCKPT_ERR_DAMAGED)
        error_format(err, code, "the entry of rank %u is damaged (%s); resume from an earlier checkpoint", rank,
                     err->text);
    return code;
}
