#include "store/recorder.h"

#include "base/text.h"
#include "store/lock.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

void recorder_open(recorder_t *recorder, const settings_t *settings)
{
    *recorder = (recorder_t){.settings = settings, .lock = -1};
}

static bool newly_written(const recorder_t *recorder)
{
    const record_item_t *last = &recorder->last;
    return recorder->recorded && recorder->stored && !last->written &&
           (!last->checkpoint.text[0] || path_exists(last->checkpoint.text));
}

static void confirm(recorder_t *recorder)
{
    if (newly_written(recorder))
        recorder->last.written = !record_confirm(recorder->path.text, recorder->last.save_id, &(rngckpt_error_t){0});
}

/* The lock goes with a directory that is removed, so it is taken again. */
static void check_removal(recorder_t *recorder)
{
    if (!recorder->recorded || path_exists(recorder->path.text) || errno != ENOENT)
        return;
    warner_say(&recorder->settings->warner, "%s was removed while the job ran; a new record of saves is begun",
               recorder->path.text);
    recorder_close(recorder, false);
}

int recorder_announce(recorder_t *recorder, const path_t *checkpoint, const char *save_id, bool embedded,
                      rngckpt_error_t *err)
{
    const settings_t *settings = recorder->settings;
    path_t lock;
    if (!settings->dir.text[0])
        return 0;
    check_removal(recorder);
    if (recorder->recorded && strcmp(recorder->last.checkpoint.text, checkpoint->text) == 0) {
        confirm(recorder);
        return 0;
    }
    record_item_t item = {.checkpoint = *checkpoint, .dir = settings->dir};
    item.place = embedded ? MANIFEST_EMBEDDED : path_exists(checkpoint->text) ? MANIFEST_BESIDE : MANIFEST_FIRST;
    text_format(item.save_id, sizeof item.save_id, "%s", save_id);
    const char *written = newly_written(recorder) ? recorder->last.save_id : NULL;
    recorder->recorded = false;
    if (path_format(&lock, err, "%s/%s" LOCK_SUFFIX, settings->dir.text, settings->name) ||
        record_path(&recorder->path, settings->dir.text, settings->name, err) ||
        lock_take(lock.text, &settings->job, &recorder->lock, err) ||
        record_add(recorder->path.text, &item, written, &settings->warner, err))
        return err->code;
    recorder->recorded = true;
    recorder->stored = embedded;
    recorder->last = item;
    return 0;
}

void recorder_stored(recorder_t *recorder)
{
    recorder->stored = true;
    if (!recorder->last.checkpoint.text[0])
        confirm(recorder);
}

int recorder_retract(recorder_t *recorder, const path_t *checkpoint, rngckpt_error_t *err)
{
    if (recorder->lock < 0)
        return 0;
    if (strcmp(recorder->last.checkpoint.text, checkpoint->text) == 0)
        recorder->recorded = false;
    return record_retract(recorder->path.text, checkpoint->text, err);
}

void recorder_close(recorder_t *recorder, bool owner)
{
    if (owner)
        confirm(recorder);
    if (recorder->lock >= 0)
        close(recorder->lock);
    recorder->lock = -1;
    recorder->recorded = false;
}
