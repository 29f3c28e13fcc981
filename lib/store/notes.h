/* Empty files in <dir>/.notes by which one run of a job tells the plugin's task_exit what happened. */
#ifndef RNGCKPT_STORE_NOTES_H
#define RNGCKPT_STORE_NOTES_H

#include "base/job.h"
#include "base/path.h"

#define NOTE_USED "used"
#define NOTE_REQUEUE "requeue"

int note_path(path_t *path, const char *dir, const job_t *job, const char *what, rngckpt_error_t *err);

/* Returns RNGCKPT_ERR_BUSY if the note is already there, so that one of several callers can be chosen. */
int note_leave(const char *dir, const job_t *job, const char *what, rngckpt_error_t *err);
bool note_exists(const char *dir, const job_t *job, const char *what);

/* Remove a note. True if it was there. */
bool note_take(const char *dir, const job_t *job, const char *what);

/* Remove the notes of every run of the job. */
void notes_remove(const char *dir, const job_t *job);

#endif
