/* rng-ckpt clean: what is ours in a job's directory, and whether its job may still need it. */
#ifndef RNGCKPT_CLI_CLEAN_H
#define RNGCKPT_CLI_CLEAN_H

#include "base/bytes.h"
#include "base/error.h"

#include <time.h>

typedef struct {
    bytes_t paths; /* of our files and folders, each with a NUL, a folder after what it holds */
    bytes_t jobs;  /* the ids, as uint32_t, of the jobs that used the directory */
    uint64_t bytes;
    time_t changed; /* the last time that any of our files was */
    bool locked;    /* by a live program */
} inventory_t;

/* Follows no link. `paths` stays empty unless `dir` is a job's directory. The caller frees it in any case. */
int inventory_take(inventory_t *inventory, const char *dir, rngckpt_error_t *err);
void inventory_free(inventory_t *inventory);

/* The jobs that Slurm may still run. It is asked once, at the first need. */
typedef struct {
    bool asked;
    char *listing;
    rngckpt_error_t failure;
} queue_t;

/* Returns 0 if job `id` has ended, RNGCKPT_ERR_BUSY if it has not, or why Slurm cannot be asked. */
int queue_check(queue_t *queue, uint32_t id, rngckpt_error_t *err);
void queue_free(queue_t *queue);

#endif
