#include "check/progress.h"

#include "base/limits.h"

#include <time.h>

enum {
    MILLISECONDS_BETWEEN_WRITES = 100
};

/* A loop may turn far more often than the precise clock can be read. */
static int64_t coarse_milliseconds(void)
{
    struct timespec clock;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &clock);
    return (int64_t)clock.tv_sec * 1000 + clock.tv_nsec / 1000000;
}

/* A turn with a save also holds a step. */
static int64_t saving_milliseconds(const progress_t *progress)
{
    const tally_t *plain = &progress->plain;
    double step = plain->turns ? (double)plain->milliseconds / (double)plain->turns : 0;
    int64_t saving = progress->saving.milliseconds - (int64_t)(step * (double)progress->saving.turns);
    return saving > 0 ? saving : 0;
}

static void write_event(progress_t *progress, journal_t *journal)
{
    progress->written = coarse_milliseconds();
    if (!journal->path.text[0] || !(progress->last_turn || progress->saves))
        return;
    double since = (double)progress->turns_since * (progress->steps_per_turn > 0 ? progress->steps_per_turn : 1);
    int64_t reached = progress->known_step + (since < LIMIT_STEP ? (int64_t)since : LIMIT_STEP);
    json_t *members =
        json_pack("{sI sI}", "saves", (json_int_t)progress->saves, "saved", (json_int_t)progress->saved_step);
    if (progress->last_turn)
        json_object_set_new(members, "reached", json_integer(reached));
    if (progress->plain.turns) {
        json_object_set_new(members, "saving_ms", json_integer(saving_milliseconds(progress)));
        json_object_set_new(members, "total_ms",
                            json_integer(progress->plain.milliseconds + progress->saving.milliseconds));
    }
    journal_set_progress(journal, members);
}

static int64_t end_turn(progress_t *progress, journal_t *journal)
{
    int64_t now = coarse_milliseconds();
    int64_t took = progress->last_turn ? now - progress->last_turn : 0;
    tally_t *tally = progress->has_saved ? &progress->saving : &progress->plain;
    tally->turns += progress->last_turn != 0;
    tally->milliseconds += took;
    progress->last_turn = now;
    progress->has_saved = false;
    if (now - progress->written >= MILLISECONDS_BETWEEN_WRITES)
        write_event(progress, journal);
    return took;
}

void progress_at(progress_t *progress, int64_t step)
{
    progress->known_step = step;
    progress->turns_since = 0;
    progress->has_known_step = true;
}

int64_t progress_query(progress_t *progress, journal_t *journal)
{
    progress->queries = true;
    progress->turns_since += !progress->names_steps;
    return end_turn(progress, journal);
}

void progress_step(progress_t *progress, journal_t *journal, int64_t step)
{
    progress->names_steps = true;
    progress_at(progress, step);
    if (!progress->queries)
        end_turn(progress, journal);
}

int64_t progress_close(progress_t *progress, journal_t *journal)
{
    int64_t took = progress->has_saved ? 0 : -1;
    if (progress->has_saved && progress->last_turn)
        took = end_turn(progress, journal);
    write_event(progress, journal);
    return took;
}

void progress_saved(progress_t *progress, journal_t *journal, int64_t step)
{
    if (progress->has_known_step && progress->turns_since && step > progress->known_step)
        progress->steps_per_turn = (double)(step - progress->known_step) / (double)progress->turns_since;
    progress_at(progress, step);
    progress->saves++;
    progress->saved_step = step;
    progress->has_saved = true;
    write_event(progress, journal);
}
