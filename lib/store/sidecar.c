#include "store/sidecar.h"

#include "base/process.h"
#include "base/text.h"
#include "store/torch_file.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>

enum {
    MOST_LINKS = 40
};

/* A manifest that is a link is written through, and the previous one is kept beside the link's target. */
static int name_files(sidecar_t *sidecar, const char *start, const char *joint, rngckpt_error_t *err)
{
    static const char ending[] = ".json";
    if (path_format(&sidecar->current, err, "%s%srng.json", start, joint))
        return err->code;
    for (int links = 0; links < MOST_LINKS && path_follow_link(&sidecar->current);)
        links++;
    const char *current = sidecar->current.text;
    size_t stem = strlen(current) - (text_ends_with(current, ending) ? strlen(ending) : 0);
    return path_format(&sidecar->previous, err, "%.*s.prev%s", (int)stem, current, ending);
}

bool sidecar_exists(const sidecar_t *sidecar)
{
    return path_exists(sidecar->current.text) || path_exists(sidecar->previous.text);
}

int sidecar_of_checkpoint(sidecar_t *sidecar, const char *checkpoint, rngckpt_error_t *err)
{
    if (path_absolute(&sidecar->checkpoint, checkpoint, err) || name_files(sidecar, sidecar->checkpoint.text, ".", err))
        return err->code;
    /* A directory that is renamed into place did not exist at its first save, and keeps its manifests beside it. */
    sidecar->inside = path_is_dir(sidecar->checkpoint.text) && !sidecar_exists(sidecar);
    return sidecar->inside ? name_files(sidecar, sidecar->checkpoint.text, "/", err) : 0;
}

int sidecar_in_dir(sidecar_t *sidecar, const char *dir, const char *name, rngckpt_error_t *err)
{
    path_t start;
    sidecar->checkpoint.text[0] = '\0';
    sidecar->inside = false;
    return path_format(&start, err, "%s/%s", dir, name) ? err->code : name_files(sidecar, start.text, ".", err);
}

stamp_t sidecar_stamp(const sidecar_t *sidecar)
{
    stamp_t stamp = {""};
    struct stat status;
    if (sidecar->checkpoint.text[0] && !sidecar->inside && stat(sidecar->checkpoint.text, &status) == 0)
        text_format(stamp.text, sizeof stamp.text, "%llu:%lld:%lld.%09ld", (unsigned long long)status.st_ino,
                    (long long)status.st_size, (long long)status.st_mtim.tv_sec, status.st_mtim.tv_nsec);
    return stamp;
}

static bool same_file(const stamp_t *one, const stamp_t *other)
{
    return one->text[0] && strcmp(one->text, other->text) == 0;
}

static bool is_later(struct timespec one, struct timespec other)
{
    return one.tv_sec != other.tv_sec ? one.tv_sec > other.tv_sec : one.tv_nsec > other.tv_nsec;
}

/* Whether the checkpoint is still the file that `head` was about to replace. A copy that keeps times, such as that of
 * cp -a or rsync -a, has another inode, and was born after it was last written. */
static bool is_unreplaced(const sidecar_t *sidecar, const stamp_t *stamp, const head_t *head)
{
    struct statx status;
    const char *now = strchr(stamp->text, ':');
    const char *then = strchr(head->replaces.text, ':');
    if (same_file(stamp, &head->replaces))
        return true;
    return now && then && strcmp(now, then) == 0 &&
           statx(AT_FDCWD, sidecar->checkpoint.text, 0, STATX_BTIME | STATX_MTIME, &status) == 0 &&
           (status.stx_mask & STATX_BTIME) && status.stx_mtime.tv_nsec != 0 /* whole seconds prove too little */ &&
           is_later((struct timespec){status.stx_btime.tv_sec, status.stx_btime.tv_nsec},
                    (struct timespec){status.stx_mtime.tv_sec, status.stx_mtime.tv_nsec});
}

/* Looks at the start first, so that a large file of another kind is refused without being read. */
static int read_text(const file_t *file, bool any_checkpoint, bytes_t *text, rngckpt_error_t *err)
{
    char start[256] = "";
    size_t size = file->size < sizeof start - 1 ? file->size : sizeof start - 1;
    if (file_read_at(file, 0, start, size, err))
        return err->code;
    if (text_starts_with(start, "PK\3\4"))
        return torch_file_read_manifest(file, text, err);
    if (any_checkpoint)
        return error_set(err, RNGCKPT_NONE, "%s has no manifest: it was saved without rng-ckpt, or %s.rng.json is lost",
                         file->path, file->path);
    size_t first = strspn(start, " \t\r\n");
    if (first < size && (!start[first] || !strchr("{\xef\xfe\xff", start[first])))
        return error_set(err, RNGCKPT_ERR_DAMAGED, "%s is not a manifest or a file from torch.save, and has no sidecar",
                         file->path);
    return file_load(file, 0, file->size, text, err);
}

static int load(const char *path, bool any_checkpoint, manifest_t *manifest, rngckpt_error_t *err)
{
    file_t file;
    manifest_free(manifest);
    if (path_format(&manifest->source, err, "%s", path) || file_open(&file, path, err))
        return err->code;
    int code = read_text(&file, any_checkpoint, &manifest->text, err);
    file_close(&file);
    return code ? code : manifest_parse(manifest, err);
}

int sidecar_load_file(const char *path, manifest_t *manifest, rngckpt_error_t *err)
{
    return load(path, false, manifest, err);
}

static int read_head(const char *path, head_t *head, rngckpt_error_t *err)
{
    file_t file;
    char start[2048];
    if (file_open(&file, path, err))
        return err->code;
    size_t size = file.size < sizeof start ? file.size : sizeof start;
    bool quick = file_read_at(&file, 0, start, size, err) == 0 && manifest_parse_first_line(start, size, head);
    file_close(&file);
    if (quick)
        return 0;
    manifest_t manifest = {0};
    int code = sidecar_load_file(path, &manifest, err);
    *head = manifest.head;
    manifest_free(&manifest);
    return code;
}

/* Whether the last save under a link's own name describes the file that the link now leads to. */
static bool was_saved_through(const sidecar_t *link)
{
    struct stat made;
    struct stat saved;
    head_t head;
    rngckpt_error_t ignored;
    stamp_t stamp = sidecar_stamp(link);
    if (lstat(link->checkpoint.text, &made) != 0 || stat(link->current.text, &saved) != 0 ||
        is_later(made.st_mtim, saved.st_mtim))
        return false;
    return read_head(link->current.text, &head, &ignored) || !is_unreplaced(link, &stamp, &head) ||
           path_exists(link->previous.text);
}

int sidecar_find(sidecar_t *sidecar, const char *checkpoint, rngckpt_error_t *err)
{
    sidecar_t target;
    if (sidecar_of_checkpoint(sidecar, checkpoint, err))
        return err->code;
    path_t next = sidecar->checkpoint;
    for (int links = 0; links < MOST_LINKS && path_follow_link(&next); links++) {
        if (sidecar_of_checkpoint(&target, next.text, err))
            return err->code;
        if (sidecar_exists(&target) && (sidecar->inside || !was_saved_through(sidecar)))
            *sidecar = target;
    }
    return 0;
}

/* The margin allows for a file server whose clock is behind. */
static bool predates_process(const char *path)
{
    const double margin = 60;
    struct stat status;
    return stat(path, &status) == 0 && difftime(time(NULL), status.st_mtime) > process_age() + margin;
}

/* Note in `head` how the checkpoint stands, and say whether the current manifest is the one to keep. */
static int relate(const sidecar_t *sidecar, head_t *head, const stamp_t *foreign, bool *keep, rngckpt_error_t *err)
{
    stamp_t stamp = sidecar_stamp(sidecar);
    head_t earlier = {0};
    rngckpt_error_t cause;
    *keep = true;
    if (!stamp.text[0])
        return 0;
    int code = read_head(sidecar->current.text, &earlier, &cause);
    if (code == 0)
        *keep = !is_unreplaced(sidecar, &stamp, &earlier);
    else if (code != RNGCKPT_ERR_MEMORY)
        code = read_head(sidecar->previous.text, &earlier, &cause);
    if (code == RNGCKPT_ERR_MEMORY)
        return error_memory(err);
    /* The first manifest of a name settles the program's order: was the checkpoint already written by this run? */
    bool written = code ? !same_file(&stamp, foreign) && !predates_process(sidecar->checkpoint.text)
                        : earlier.follows.text[0] != '\0';
    *(written ? &head->follows : &head->replaces) = stamp;
    return 0;
}

int sidecar_write(const sidecar_t *sidecar, head_t *head, const stamp_t *foreign, const rngckpt_buffer_t *entries,
                  rngckpt_error_t *err)
{
    bool keep = true;
    if (relate(sidecar, head, foreign, &keep, err))
        return err->code;
    bytes_t first_line = {0};
    size_t count = 0;
    head_write(head, FORMAT_MANIFEST, &first_line);
    rngckpt_buffer_t *pieces = manifest_pieces(&first_line, entries, head->save.world_size, &count, err);
    int code = pieces ? file_replace(sidecar->current.text, keep ? sidecar->previous.text : NULL, pieces, count, err)
                      : err->code;
    free(pieces);
    bytes_free(&first_line);
    return code;
}

void sidecar_warn_if_changed(const sidecar_t *sidecar, const head_t *head, const warner_t *warner)
{
    stamp_t stamp = sidecar_stamp(sidecar);
    if (head->follows.text[0] && stamp.text[0] && !same_file(&stamp, &head->follows))
        warner_say(warner,
                   "%s was copied or written again after the states of step %lld were saved; a resume is exact only if "
                   "it still holds that step",
                   sidecar->checkpoint.text, (long long)head->save.step);
}

int sidecar_check_step(const manifest_t *manifest, int64_t step, rngckpt_error_t *err)
{
    if (step == RNGCKPT_ANY_STEP || step == manifest->head.save.step)
        return 0;
    return error_set(err, RNGCKPT_ERR_STEP,
                     "%s has the states of step %lld, not of step %lld; resume from a checkpoint that has its own",
                     manifest->source.text, (long long)manifest->head.save.step, (long long)step);
}

static int load_step(const char *path, int64_t step, manifest_t *manifest, rngckpt_error_t *err)
{
    return sidecar_load_file(path, manifest, err) ? err->code : sidecar_check_step(manifest, step, err);
}

int sidecar_load(const sidecar_t *sidecar, int64_t step, manifest_t *manifest, rngckpt_error_t *err)
{
    stamp_t stamp = sidecar_stamp(sidecar);
    if (!sidecar_exists(sidecar) && stamp.text[0])
        return load(sidecar->checkpoint.text, true, manifest, err) ? err->code
                                                                   : sidecar_check_step(manifest, step, err);
    head_t head;
    rngckpt_error_t cause;
    int code = read_head(sidecar->current.text, &head, &cause);
    if (code == RNGCKPT_ERR_MEMORY)
        return error_memory(err);
    bool ahead = code == 0 && is_unreplaced(sidecar, &stamp, &head);
    bool use_previous = ahead || (code == RNGCKPT_NONE && path_exists(sidecar->previous.text));
    const char *first = use_previous ? sidecar->previous.text : sidecar->current.text;
    const char *second = use_previous ? sidecar->current.text : sidecar->previous.text;
    code = load_step(first, step, manifest, err);
    if (code == RNGCKPT_NONE && ahead)
        error_format(err, code, "%s is older than its only manifest: it was saved without rng-ckpt",
                     sidecar->checkpoint.text);
    /* A caller that names the step knows better than a stamp, which a copy changes. */
    if (code && code != RNGCKPT_ERR_MEMORY && step != RNGCKPT_ANY_STEP && !load_step(second, step, manifest, &cause)) {
        error_clear(err);
        return 0;
    }
    return code;
}
