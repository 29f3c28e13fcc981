/* The parts of the helper. */
#ifndef RNGCKPT_PLUGIN_HELPER_HELPER_H
#define RNGCKPT_PLUGIN_HELPER_HELPER_H

#include "base/path.h"
#include "helper/arguments.h"
#include "stop/handover.h"

typedef struct {
    const char *step;
    bool script;
    path_t dir;          /* the one that the step's programs use */
    path_t job_dir;      /* the one that the plugin gave the job; it differs if the user has set RNGCKPT_DIR */
    handover_t handover; /* its flag files are in `job_dir` */
    const warner_t *user;
} helper_t;

/* marks.c: `tasks` is the argument MARKS. */
void marks_store(const char *tasks, const warner_t *user);

/* stop.c. All give a BESIDE_ value. */
int stop_requeue(const helper_t *helper);
int stop_beside_task(const helper_t *helper, const char *rank);
int stop_beside_script(const helper_t *helper);
int stop_write_times(const helper_t *helper);

/* stop.c: whether the job is in its GraceTime. */
bool stop_is_preempted(const helper_t *helper);

/* successor.c: `pid` is that of sbatch. */
void successor_note(const helper_t *helper, uint32_t pid);

/* after_tasks.c */
void after_tasks(const helper_t *helper, unsigned duties, bool has_marks);

#endif
