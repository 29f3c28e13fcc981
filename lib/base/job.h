#ifndef RNGCKPT_BASE_JOB_H
#define RNGCKPT_BASE_JOB_H

#include <stdint.h>

/* One run of a Slurm job. */
typedef struct {
    char id[32]; /* "" outside Slurm */
    uint32_t restart;
} job_t;

/* The run that this process belongs to, by its environment. */
job_t job_read(void);

#endif
