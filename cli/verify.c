/* verify and export: both check every rank. */
#include "base/text.h"
#include "cli.h"
#include "store/mark_file.h"

#include <stdio.h>

/* `save` becomes that of the mark that is furthest behind. */
static int verify_marks(const glob_t *marks, save_t *save, rngckpt_error_t *err)
{
    for (size_t i = 0; i < marks->gl_pathc; i++) {
        uint32_t rank = 0;
        head_t head;
        entry_t entry;
        if (mark_file_inspect(marks->gl_pathv[i], &rank, &head, &entry, err))
            return err->code;
        states_free(&entry.states);
        if (i == 0 || head.save.step < save->step)
            *save = head.save;
    }
    return 0;
}

static int check(const char *path, const glob_t *marks, save_t *save, rngckpt_error_t *err)
{
    manifest_t manifest = {0};
    if (verify_marks(marks, save, err))
        return err->code;
    if (marks->gl_pathc && !path_is_dir(path))
        return 0;
    int code = load_newest(path, &manifest, err) ? err->code : manifest_verify(&manifest, err);
    if (!code)
        code = snapshot_verify(&manifest, err);
    if (!code)
        *save = manifest.head.save;
    manifest_free(&manifest);
    return code == RNGCKPT_NONE && marks->gl_pathc ? 0 : code;
}

static int verify_one(const char *path, bool json)
{
    rngckpt_error_t err;
    glob_t marks;
    save_t save = {0};
    char also[48] = "";
    find_marks(path, &marks);
    bool fine = check(path, &marks, &save, &err) == 0;
    if (marks.gl_pathc)
        text_format(also, sizeof also, ", %zu mark%s", marks.gl_pathc, marks.gl_pathc == 1 ? "" : "s");
    if (json && fine)
        print_json(json_pack("{so sb sI sI sI}", "path", jsonx_lossy(path), "ok", 1, "step", (json_int_t)save.step,
                             "world_size", (json_int_t)save.world_size, "marks", (json_int_t)marks.gl_pathc));
    else if (json)
        print_json(json_pack("{so sb so}", "path", jsonx_lossy(path), "ok", 0, "error", jsonx_lossy(err.text)));
    else if (fine)
        print_line("%s: ok (step %lld, %u rank%s%s)", path, (long long)save.step, save.world_size,
                   save.world_size == 1 ? "" : "s", also);
    globfree(&marks);
    return fine ? EXIT_FINE : print_error(&err);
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
