/* Checks the files that a snapshot has beside its manifest. docs/format.md has their layout. */
#include "base/text.h"
#include "cli.h"
#include "manifest/digest.h"
#include "store/file.h"

#include <fnmatch.h>
#include <string.h>
#include <sys/mman.h>

enum {
    DIGEST_SIZE = sizeof(hex_t) - 1,
    RANK_DIGEST_AT = 20,
    RANK_HEAD_SIZE = RANK_DIGEST_AT + DIGEST_SIZE
};

/* A block is named by its digest, and a rank's file has the digest of its rest in its head. */
static int verify_file(const char *path, bool is_block, rngckpt_error_t *err)
{
    file_t file;
    size_t head = is_block ? 0 : RANK_HEAD_SIZE;
    if (file_open(&file, path, err))
        return err->code;
    char *data = file.size > head ? mmap(NULL, file.size, PROT_READ, MAP_PRIVATE, file.fd, 0) : NULL;
    int code = data == MAP_FAILED ? error_errno(err, "cannot read %s", path) : 0;
    file_close(&file);
    if (code)
        return code;
    bool is_sound = data && memcmp(digest_hex(digest_of(data + head, file.size - head)).text,
                                   is_block ? path_name(path) : data + RANK_DIGEST_AT, DIGEST_SIZE) == 0;
    if (data)
        munmap(data, file.size);
    return is_sound ? 0 : error_set(err, RNGCKPT_ERR_DAMAGED, "%s is damaged (checksum differs)", path);
}

int snapshot_verify(const manifest_t *manifest, rngckpt_error_t *err)
{
    path_t folder;
    if (path_absolute(&folder, manifest->source.text, err))
        return err->code;
    if (fnmatch("*/periodic/*.ckpt/*/step-*/rng.json", folder.text, 0))
        return 0;
    path_up(&folder);
    for (uint32_t rank = 0; rank < manifest->head.save.world_size; rank++) {
        path_t path;
        if (path_format(&path, err, "%s/rank-%u.snapshot", folder.text, rank))
            return err->code;
        if (!path_exists(path.text))
            return error_set(err, RNGCKPT_ERR_DAMAGED,
                             "the snapshot %s is incomplete: rank %u has not written its file", folder.text, rank);
        if (verify_file(path.text, false, err))
            return err->code;
    }
    glob_t blocks;
    int code = 0;
    path_glob(folder.text, "/[0-9a-f]*", &blocks);
    for (size_t i = 0; i < blocks.gl_pathc && !code; i++)
        if (strlen(path_name(blocks.gl_pathv[i])) == DIGEST_SIZE)
            code = verify_file(blocks.gl_pathv[i], true, err);
    globfree(&blocks);
    return code;
}
