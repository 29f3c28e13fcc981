#include "manifest/digest.h"

#include <nettle/base16.h>
#include <nettle/sha2.h>

digest_t digest_of(const void *data, size_t size)
{
    digest_t digest;
    struct sha256_ctx hash;
    sha256_init(&hash);
    sha256_update(&hash, size, data);
    sha256_digest(&hash, sizeof digest.bytes, digest.bytes);
    return digest;
}

hex_t digest_hex(digest_t digest)
{
    hex_t hex = {""};
    base16_encode_update(hex.text, sizeof digest.bytes, digest.bytes);
    return hex;
}
