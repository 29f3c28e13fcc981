/* A task of doctor's trial job. The first run draws, stops as if it had had the stop signal and saves, which makes the
 * plugin requeue the job. The second restores, draws on, and prints its result for run.c. */
#include "doctor.h"

#include <inttypes.h>

static uint64_t draw(uint64_t state, int steps)
{
    for (int step = 0; step < steps; step++)
        state = state * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
    return state;
}

uint64_t trial_result(uint32_t rank, int steps)
{
    return draw(rank + UINT64_C(1), steps);
}

static int first_run(rngckpt_t *ctx, uint64_t *state, rngckpt_error_t *err)
{
    int stop = 0;
    *state = draw(*state, TRIAL_STEPS);
    rngckpt_request_stop(ctx);
    return rngckpt_should_stop(ctx, &stop, err) ? err->code : rngckpt_save(ctx, NULL, TRIAL_STEPS, err);
}

static int second_run(rngckpt_t *ctx, uint64_t *state, rngckpt_error_t *err)
{
    if (rngckpt_restore(ctx, NULL, TRIAL_STEPS, err))
        return err->code;
    *state = draw(*state, TRIAL_STEPS);
    print_line("rank %u ends with %016" PRIx64, rngckpt_info(ctx)->rank, *state);
    return 0;
}

int command_doctor_task(const request_t *request)
{
    (void)request;
    rngckpt_error_t err;
    rngckpt_t *ctx = rngckpt_open(NULL, &err);
    if (!ctx)
        return print_error(&err);
    const rngckpt_info_t *info = rngckpt_info(ctx);
    uint64_t state = trial_result(info->rank, 0);
    int code = info->dir ? rngckpt_add_bytes(ctx, "trial", &state, sizeof state, &err)
                         : error_set(&err, RNGCKPT_ERR_USAGE, "the plugin did not run on this task's node");
    if (!code)
        code = info->restart ? second_run(ctx, &state, &err) : first_run(ctx, &state, &err);
    if (code)
        print_error(&err);
    rngckpt_close(ctx);
    return code ? EXIT_FAULT : EXIT_FINE;
}
