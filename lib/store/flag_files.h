/* Empty files in <dir>/.notes by which one run of a job tells the plugin's task_exit what happened. */
#ifndef RNGCKPT_STORE_FLAG_FILES_H
#define RNGCKPT_STORE_FLAG_FILES_H

#include "base/job.h"
#include "base/path.h"

#define FLAG_USED "used"
#define FLAG_REQUEUE "requeue"

int flag_path(path_t *path, const char *dir, const job_t *job, const char *what, rngckpt_error_t *err);

/* Returns RNGCKPT_ERR_BUSY if the note is already there, so that one of several callers can be chosen. */
int flag_create(const char *dir, const job_t *job, const char *what, rngckpt_error_t *err);
bool flag_exists(const char *dir, const job_t *job, const char *what);

/* Remove a note. True if it was there. */
bool flag_take(const char *dir, const job_t *job, const char *what);

/* Remove the notes of every run of the job. */
void flags_remove(const char *dir, const job_t *job);

#endif
