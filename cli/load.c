#include "cli.h"
#include "store/search.h"
#include "store/sidecar.h"

int load_manifest(const char *path, manifest_t *manifest, rngckpt_error_t *err)
{
    sidecar_t sidecar;
    found_t found;
    rngckpt_error_t other;
    if (!*path)
        return error_set(err, RNGCKPT_NONE, "the path is empty");
    if (sidecar_of_checkpoint(&sidecar, path, err))
        return err->code;
    if (sidecar_exists(&sidecar))
        return sidecar_load(&sidecar, RNGCKPT_ANY_STEP, manifest, err);
    if (!path_is_dir(path))
        return sidecar_load_file(path, manifest, err);
    if (search_dir(path, &print_warning, &found, &other) == 0)
        return sidecar_load_file(found.manifest.text, manifest, err);
    if (other.code != RNGCKPT_NONE)
        return (*err = other).code;
    return error_set(err, RNGCKPT_NONE, "the directory %s has no rng.json and no record of saves", path);
}
