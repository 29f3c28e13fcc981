/* verify and export: both check every rank. */
#include "cli.h"

#include <stdio.h>

static int verify_one(const char *path, bool json)
{
    rngckpt_error_t err;
    manifest_t manifest = {0};
    const save_t *save = &manifest.head.save;
    bool whole = !load_manifest(path, &manifest, &err) && !manifest_verify(&manifest, &err);
    if (json && whole)
        print_json(json_pack("{so sb sI sI}", "path", jsonx_lossy(path), "ok", 1, "step", (json_int_t)save->step,
                             "world_size", (json_int_t)save->world_size));
    else if (json)
        print_json(json_pack("{so sb so}", "path", jsonx_lossy(path), "ok", 0, "error", jsonx_lossy(err.text)));
    else if (whole)
        print_line("%s: ok (step %lld, %u rank%s)", path, (long long)save->step, save->world_size,
                   save->world_size == 1 ? "" : "s");
    manifest_free(&manifest);
    return whole ? EXIT_FINE : print_error(&err);
}

int command_verify(const request_t *request)
{
    int status = EXIT_FINE;
    for (int i = 0; i < request->path_count; i++)
        status |= verify_one(request->paths[i], request->json);
    return status;
}

/* A manifest with a damaged rank is still printed, for inspection. */
int command_export(const request_t *request)
{
    rngckpt_error_t err;
    manifest_t manifest = {0};
    int code = load_manifest(request->paths[0], &manifest, &err);
    if (!code) {
        (void)fwrite(manifest.text.data, 1, manifest.text.size, stdout);
        code = manifest_verify(&manifest, &err);
    }
    manifest_free(&manifest);
    return code ? print_error(&err) : EXIT_FINE;
}
