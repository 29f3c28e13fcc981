#include "store/pruning.h"

#include "base/text.h"
#include "manifest/digest.h"
#include "manifest/manifest.h"
#include "store/file.h"
#include "store/shares.h"
#include "store/torch_file.h"

#include <dirent.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define NOTE_SUFFIX ".at"

enum {
    NOTES_KEPT = 8,
    NOTES_PER_PRUNING = 16,
    ENTRIES_IN_FOLDER = 100000,
    ENTRIES_NEARBY = 2000, /* in the folders of a folder; one of them may be a data set */
    SECONDS_OF_SKEW = 3600
};

typedef struct {
    struct timespec time;
    char name[NAME_MAX + 1];
} note_t;

typedef struct {
    json_t *needed;  /* its keys are the ids of saves */
    json_t *scanned; /* for each folder, whether all of it could be read */
    time_t since;    /* an older file is no checkpoint of these saves */
    size_t budget;   /* how many more entries may be looked at */
    bool starved;
} survey_t;

static void need(survey_t *survey, const char *id, size_t size)
{
    char key[NAME_MAX + 1];
    text_format(key, sizeof key, "%.*s", (int)size, id);
    survey->starved |= json_object_set_new_nocheck(survey->needed, key, json_true()) != 0;
}

bool pruning_read_id(const bytes_t *text, save_t *save)
{
    head_t head;
    bool read = manifest_parse_first_line(text->data, text->size, &head) || head_read_reference(text, &head);
    if (read)
        *save = head.save;
    return read;
}

/* False if the file may be a checkpoint, and cannot be read. */
static bool survey_file(survey_t *survey, const char *path)
{
    rngckpt_error_t err = {0};
    file_t file;
    save_t save;
    bytes_t text = {0};
    char start[5] = "";
    if (!file_open(&file, path, &err) && !file_read_at(&file, 0, start, sizeof start - 1, &err)) {
        if (text_starts_with(start, "PK\3\4"))
            torch_file_read_manifest(&file, &text, &err);
        else if (text_ends_with(path, "rng.json"))
            file_load(&file, 0, file.size, &text, &err);
    }
    if (!err.code && text.size && pruning_read_id(&text, &save))
        need(survey, save.id, strlen(save.id));
    file_close(&file);
    bytes_free(&text);
    return !err.code || err.code == RNGCKPT_NONE || err.code == RNGCKPT_ERR_DAMAGED;
}

typedef bool visit_f(survey_t *survey, const char *path, const struct stat *status);

/* False unless every entry was visited, and with success. */
static bool visit_entries(survey_t *survey, const char *folder, visit_f *visit)
{
    if (!survey->budget)
        return false;
    DIR *listing = opendir(folder);
    bool whole = listing || errno == ENOENT;
    for (const struct dirent *entry; listing && survey->budget && (entry = readdir(listing));) {
        survey->budget--;
        path_t path;
        struct stat status;
        if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0 &&
            !path_format(&path, &(rngckpt_error_t){0}, "%s/%s", folder, entry->d_name) && stat(path.text, &status) == 0)
            whole &= visit(survey, path.text, &status);
    }
    if (listing)
        closedir(listing);
    return whole && survey->budget;
}

static bool visit_file(survey_t *survey, const char *path, const struct stat *status)
{
    return !S_ISREG(status->st_mode) || status->st_ctime < survey->since || survey_file(survey, path);
}

static bool visit_folder(survey_t *survey, const char *path, const struct stat *status)
{
    return !S_ISDIR(status->st_mode) || text_ends_with(path, SHARES_SUFFIX) || visit_entries(survey, path, visit_file);
}

/* With `folders`, the files of its folders, and otherwise its own. */
static bool survey_once(survey_t *survey, const char *folder, bool folders)
{
    path_t key;
    if (path_format(&key, &(rngckpt_error_t){0}, "%d%s", folders, folder))
        return false;
    const json_t *known = json_object_get(survey->scanned, key.text);
    survey->budget = folders ? ENTRIES_NEARBY : ENTRIES_IN_FOLDER;
    bool whole = known ? json_is_true(known) : visit_entries(survey, folder, folders ? visit_folder : visit_file);
    json_object_set_new_nocheck(survey->scanned, key.text, json_boolean(whole));
    return whole;
}

/* Whether all that is left of the checkpoints which went where the note says has been seen. A folder that has changed
 * its name is among those of its parent, so then all of these count. */
static bool survey_note(survey_t *survey, const char *path)
{
    bytes_t text = {0};
    path_t folder = {""};
    if (!file_read(path, &text, &(rngckpt_error_t){0}) && text.size)
        text_format(folder.text, sizeof folder.text, "%s", text.data);
    bytes_free(&text);
    if (folder.text[0] != '/')
        return false;
    path_t parent = folder;
    path_up(&parent);
    bool whole = survey_once(survey, folder.text, false);
    survey_once(survey, folder.text, true);
    survey_once(survey, parent.text, false);
    bool siblings = survey_once(survey, parent.text, true);
    return whole && path_is_dir(parent.text) && (siblings || path_is_dir(folder.text));
}

static int by_age(const void *left, const void *right)
{
    const note_t *one = left;
    const note_t *other = right;
    if (one->time.tv_sec != other->time.tv_sec)
        return one->time.tv_sec < other->time.tv_sec ? -1 : 1;
    if (one->time.tv_nsec != other->time.tv_nsec)
        return one->time.tv_nsec < other->time.tv_nsec ? -1 : 1;
    return strverscmp(one->name, other->name);
}

static size_t list_notes(DIR *listing, bytes_t *notes)
{
    for (const struct dirent *entry; (entry = readdir(listing));) {
        note_t note = {0};
        if (text_ends_with(entry->d_name, NOTE_SUFFIX) && text_format(note.name, sizeof note.name, "%s", entry->d_name))
            bytes_add(notes, &note, sizeof note);
    }
    return notes->failed ? 0 : notes->size / sizeof(note_t);
}

static void sort_notes(DIR *listing, note_t *notes, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        struct stat status = {0};
        fstatat(dirfd(listing), notes[i].name, &status, 0);
        notes[i].time = status.st_mtim;
    }
    qsort(notes, count, sizeof *notes, by_age);
}

static void remove_unneeded(DIR *listing, const note_t *notes, size_t count, const json_t *needed)
{
    char id[NAME_MAX + 1];
    json_t *unneeded = json_object();
    for (size_t i = 0; i < count; i++) {
        text_format(id, sizeof id, "%.*s", (int)strcspn(notes[i].name, "."), notes[i].name);
        if (!json_object_get(needed, id))
            json_object_set_new_nocheck(unneeded, id, json_true());
    }
    rewinddir(listing);
    for (const struct dirent *entry; (entry = readdir(listing));) {
        text_format(id, sizeof id, "%.*s", (int)strcspn(entry->d_name, "."), entry->d_name);
        if (*id && json_object_get(unneeded, id))
            unlinkat(dirfd(listing), entry->d_name, 0);
    }
    json_decref(unneeded);
}

/* A script that keeps all its checkpoints has them read ever less often. */
static bool is_due(size_t count)
{
    size_t period = NOTES_PER_PRUNING;
    while (period * 4 <= count)
        period *= 2;
    return count && count % period == 0;
}

static void prune(const char *states)
{
    bytes_t listed = {0};
    DIR *listing = opendir(states);
    if (!listing)
        return;
    size_t count = list_notes(listing, &listed);
    note_t *notes = (note_t *)listed.data;
    if (notes && is_due(count)) {
        sort_notes(listing, notes, count);
        survey_t survey = {
            .needed = json_object(), .scanned = json_object(), .since = notes[0].time.tv_sec - SECONDS_OF_SKEW};
        for (size_t i = 0; i < count; i++) {
            path_t path;
            if (path_format(&path, &(rngckpt_error_t){0}, "%s/%s", states, notes[i].name) ||
                !survey_note(&survey, path.text) || i + NOTES_KEPT >= count)
                need(&survey, notes[i].name, strcspn(notes[i].name, "."));
        }
        if (!survey.starved)
            remove_unneeded(listing, notes, count, survey.needed);
        json_decref(survey.needed);
        json_decref(survey.scanned);
    }
    closedir(listing);
    bytes_free(&listed);
}

int pruning_note(const char *checks, const char *id, const char *folder, rngckpt_error_t *err)
{
    path_t place = {""};
    path_t stem;
    path_t note;
    if ((folder && path_absolute(&place, folder, err)) || shares_stem(&stem, checks, id, err))
        return err->code;
    rngckpt_buffer_t text = {place.text, strlen(place.text)};
    if (path_format(&note, err, "%s.%.16s" NOTE_SUFFIX, stem.text, digest_hex(digest_of(text.data, text.size)).text))
        return err->code;
    if (path_exists(note.text))
        return 0;
    /* A note that a crash leaves empty keeps its save. */
    if (file_make_parent(note.text, err) || file_touch(note.text, err) || file_overwrite(note.text, &text, 1, err))
        return err->code;
    path_up(&stem);
    prune(stem.text);
    return 0;
}
