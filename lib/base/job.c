#include "base/job.h"

#include "base/text.h"

job_t job_read(void)
{
    job_t job = {0};
    uint32_t id = 0;
    if (text_to_u32(env_text("SLURM_JOB_ID"), &id))
        text_format(job.id, sizeof job.id, "%u", id);
    if (!text_to_u32(env_text("RNGCKPT_RESTART"), &job.restart))
        text_to_u32(env_text("SLURM_RESTART_COUNT"), &job.restart);
    return job;
}
