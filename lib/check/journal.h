/* <dir>/<name>.checks/journal: what happened in each start of a program, one JSON object on a line.
 *
 * It is for people, and no resume depends on it. So it is not synced, and a failure to write it is ignored. */
#ifndef RNGCKPT_CHECK_JOURNAL_H
#define RNGCKPT_CHECK_JOURNAL_H

#include "base/job.h"
#include "base/path.h"
#include "base/token.h"

#include <glob.h>
#include <jansson.h>

#define JOURNAL_NAME "journal"
#define PROGRESS_NAME "progress" /* the one event that is overwritten; the next start moves it into the journal */

typedef struct {
    path_t path; /* "" until it has started */
    token_t start;
    int progress; /* open once it has started, or -1 */
} journal_t;

/* Does nothing if it has started already. */
void journal_start(journal_t *journal, const char *folder, const job_t *job, uint32_t world_size);

/* Add an event with these members, which are released. Does nothing before the start. */
void journal_add(const journal_t *journal, const char *event, json_t *members);

/* Likewise, in place of this start's last event "progress". */
void journal_set_progress(const journal_t *journal, json_t *members);

void journal_close(journal_t *journal);

/* The events of a journal that can be read, as an array. */
json_t *journal_read(const char *folder);

/* The folders of checks in a job's directory. The caller frees them with globfree. */
void journal_folders(const char *dir, glob_t *folders);

#endif
