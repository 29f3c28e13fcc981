/* libFuzzer: any bytes as a manifest, a torch.save file, a pickle, a mark and a record of saves. */
#include "base/text.h"
#include "manifest/pickle.h"
#include "store/mark_file.h"
#include "store/relocation.h"
#include "store/sidecar.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static char dir[] = "/tmp/rng-ckpt-fuzz.XXXXXX";
static path_t path;
static int fd = -1;

static void clean_up(void)
{
    unlink(path.text);
    rmdir(dir);
}

/* The input is a memfd, under the name of a record. */
static void set_up(void)
{
    char target[64];
    fd = memfd_create("input", MFD_CLOEXEC);
    if (fd < 0 || !mkdtemp(dir) || !text_format(target, sizeof target, "/proc/self/fd/%d", fd) ||
        !text_format(path.text, sizeof path.text, "%s/input" RECORD_SUFFIX, dir) || symlink(target, path.text) != 0 ||
        atexit(clean_up) != 0)
        abort();
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    rngckpt_error_t err;
    manifest_t manifest = {0};
    rngckpt_buffer_t found;
    record_item_t item;
    save_t save;
    entry_t entry;
    if (fd < 0)
        set_up();
    if (ftruncate(fd, 0) != 0 || pwrite(fd, data, size, 0) != (ssize_t)size)
        abort();

    if (sidecar_load_file(path.text, &manifest, &err) == 0)
        manifest_verify(&manifest, &err);
    manifest_free(&manifest);
    pickle_find_manifest((rngckpt_buffer_t){data, size}, &found, &err);
    if (mark_file_read(path.text, 0, &save, &entry, &err) == 0)
        states_free(&entry.states);
    json_t *items = record_read(path.text, &err);
    for (size_t i = 0; i < json_array_size(items); i++)
        if (record_item(items, i, &item, &err) == 0 && record_item_covers(&item, item.save_id))
            relocate(&item, dir, "input");
    record_knows_run(items, "run-1");
    json_decref(items);
    return 0;
}
