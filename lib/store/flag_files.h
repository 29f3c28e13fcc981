/* Empty files in <dir>/.notes by which the processes of one run of a job tell each other what happened. */
#ifndef RNGCKPT_STORE_FLAG_FILES_H
#define RNGCKPT_STORE_FLAG_FILES_H

#include "base/job.h"
#include "base/path.h"

#define FLAG_USED "used"
#define FLAG_REQUEUE "requeue"       /* a program that has no relay has stopped and saved, and asks for a requeue */
#define FLAG_SAVING "saving."        /* and a step and a name: a requeue must wait for this program */
#define FLAG_STOPPED "stopped"       /* the job is to be requeued */
#define FLAG_SAVED "saved"           /* and a program has saved for that */
#define FLAG_PROGRESS "progress"     /* and has got further than in the run before */
#define FLAG_UNFINISHED "unfinished" /* a program stopped and did not save */
#define FLAG_RESUMED "resumed"       /* a program has restored a save */
#define FLAG_IN_CHARGE "in-charge"   /* the script handles the stop signal, so the requeue waits for its end */
#define FLAG_SUCCESSOR "successor"   /* the script has submitted itself again */
#define FLAG_PREEMPTED "preempted"   /* the job was requeued within its GraceTime */
#define FLAG_COMPLETED "completed"   /* after that, its script has ended by itself, with status 0 */
#define FLAG_FAILED "failed"         /* or with another */

/* Inline, since the plugin links nothing of the store. */
static inline int flag_path(path_t *path, const char *dir, const job_t *job, const char *what, rngckpt_error_t *err)
{
    return path_format(path, err, "%s/.notes/%s.%u.%s", dir, job->id, job->restart, what);
}

/* Returns RNGCKPT_ERR_BUSY if the flag file is already there, so that one of several callers can be chosen. */
int flag_create(const char *dir, const job_t *job, const char *what, rngckpt_error_t *err);
bool flag_exists(const char *dir, const job_t *job, const char *what);

/* Remove a flag file. True if it was there. */
bool flag_take(const char *dir, const job_t *job, const char *what);

/* Count or remove the run's flag files whose `what` begins with `start`. Unlike flag_exists, counting sees at once a
 * file that another NFS client has made since the last look. */
size_t flags_count(const char *dir, const job_t *job, const char *start);
void flags_take(const char *dir, const job_t *job, const char *start);

/* Remove the flag files of every run of the job. */
void flags_remove(const char *dir, const job_t *job);

#endif
