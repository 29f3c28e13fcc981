/* <dir>/<name>.checks/<save>.steps: every rank's fingerprints of the steps after one save or resume.
 *
 * The ranks write to it without talking. Each has pages of its own, since a client of NFS writes whole pages. */
#ifndef RNGCKPT_CHECK_STEP_FILE_H
#define RNGCKPT_CHECK_STEP_FILE_H

#include "base/bytes.h"
#include "base/error.h"
#include "check/step.h"
#include "manifest/head.h"

#define STEPS_SUFFIX ".steps"

enum {
    STEPS_PER_PAGE = 6,
    STEPS_MAX = 60
};

typedef struct {
    prints_t steps[STEPS_MAX];
    uint32_t count;
} steps_t;

/* Write the `index`th of at most `most` steps. It is not synced: a kill loses nothing, and a crash only a check. */
int step_file_write(const char *path, uint32_t rank, uint32_t index, uint32_t most, prints_t *step,
                    rngckpt_error_t *err);

/* Read one rank's steps. A `world_size` of 0 takes that of rank 0's first step. RNGCKPT_NONE if there is no file. */
int step_file_read(const char *path, uint32_t rank, uint32_t world_size, steps_t *steps, rngckpt_error_t *err);

/* Compare one step, or RNGCKPT_ANY_STEP for all, on all ranks. Returns whether both files have any. */
bool step_files_compare(const char *one, const char *other, int64_t step, difference_t *first);

typedef struct {
    int64_t nanoseconds;
    char name[256];
} step_file_t;

/* Add a step_file_t for each file of the folder, oldest first. Returns their number. */
size_t step_files_list(const char *folder, bytes_t *files);

/* Call it when the `number`th file of a run is begun. It keeps the newest files, and ever fewer of the older ones. */
void step_files_thin(const char *folder, uint32_t world_size, uint64_t number);

#endif
