#include "base/text.h"
#include "cli.h"
#include "store/file.h"
#include "store/mark_file.h"
#include "store/search.h"
#include "store/sidecar.h"

#include <stdlib.h>
#include <string.h>

static int load_from_job(const char *dir, bool newest, manifest_t *manifest, rngckpt_error_t *err)
{
    found_t found;
    int code = search_dir(dir, &print_warning, &found, err);
    if (code == RNGCKPT_NONE && found.loss)
        return err->code = RNGCKPT_ERR_DAMAGED;
    if (code == RNGCKPT_NONE)
        return error_set(err, code,
                         "the directory %s has no rng.json and no record of saves; if the script saves by itself, "
                         "give the file that holds its optimizer",
                         dir);
    if (!code && newest && found.loss >= LOSS_FOLDER)
        return error_set(err, RNGCKPT_ERR_DAMAGED, "the newest save in %s cannot be used: %s", dir, found.cause.text);
    return code ? code : sidecar_load_file(found.manifest.text, manifest, err);
}

static int load(const char *path, bool newest, manifest_t *manifest, rngckpt_error_t *err)
{
    sidecar_t sidecar;
    if (!*path)
        return error_set(err, RNGCKPT_NONE, "the path is empty");
    if (sidecar_find(&sidecar, path, err))
        return err->code;
    if (sidecar_exists(&sidecar))
        return sidecar_load(&sidecar, RNGCKPT_ANY_STEP, manifest, err);
    if (!path_is_dir(path))
        return sidecar_load_file(path, manifest, err);
    return load_from_job(sidecar.checkpoint.text, newest, manifest, err);
}

int load_manifest(const char *path, manifest_t *manifest, rngckpt_error_t *err)
{
    return load(path, false, manifest, err);
}

int load_newest(const char *path, manifest_t *manifest, rngckpt_error_t *err)
{
    return load(path, true, manifest, err);
}

/* By its name, so that a damaged one is reported as a mark, or else by its start. */
static bool is_mark(const char *path)
{
    file_t file;
    uint32_t rank = 0;
    char start[256] = "";
    rngckpt_error_t ignored;
    if (file_open(&file, path, &ignored))
        return false;
    file_read_at(&file, 0, start, file.size < sizeof start ? file.size : sizeof start - 1, &ignored);
    file_close(&file);
    if (strstr(start, "\"" FORMAT_MANIFEST "\""))
        return false;
    return strstr(start, "\"" FORMAT_MARK "\"") || mark_file_rank(path_name(path), ".json", &rank);
}

void find_marks(const char *path, glob_t *marks)
{
    path_t absolute;
    *marks = (glob_t){0};
    if (!path_is_dir(path)) {
        if (is_mark(path))
            path_glob(path, "", marks);
    } else if (!path_absolute(&absolute, path, &(rngckpt_error_t){0})) {
        bool of_marks = text_ends_with(absolute.text, MARKS_SUFFIX);
        path_glob(path, of_marks ? "/rank-*.json" : "/*" MARKS_SUFFIX "/rank-*.json", marks);
    }
}
