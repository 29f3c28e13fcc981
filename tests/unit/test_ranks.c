/* Reading the launchers' variables, and meeting in a directory. */
#include "support.h"

#include "base/text.h"
#include "exchange/files/meeting.h"
#include "exchange/launcher.h"

#include <glob.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define SLURM "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 "
#define SLURM_PMIX SLURM "PMIX_NAMESPACE=slurm.pmix.7.0 PMIX_RANK=1 "
#define MPIRUN "PMIX_NAMESPACE=123 PMIX_RANK=2 OMPI_COMM_WORLD_SIZE=5 "
#define HYDRA "MPI_LOCALNRANKS=4 PMI_RANK=3 PMI_SIZE=4 "

/* None has SLURM_TASK_PID, as when a container hides the task. The cluster tests have it. */
static const char *const launches[][2] = {
    {"", "0 of 1"},
    {SLURM, "1 of 2"},
    {SLURM "PMI_RANK=1 PMI_SIZE=2", "1 of 2"},
    {SLURM_PMIX, "1 of 2 with PMIx"},
    {SLURM_PMIX "PMI_RANK=1 PMI_SIZE=2", "1 of 2 with PMIx"},
    {SLURM_PMIX "MPI_LOCALNRANKS=1 PMI_RANK=1 PMI_SIZE=2", "1 of 2"},
    {SLURM MPIRUN, "2 of 5 with PMIx"},
    {SLURM MPIRUN "PMI_RANK=1 PMI_SIZE=2", "2 of 5 with PMIx"},
    {HYDRA, "3 of 4"},
    {SLURM_PMIX HYDRA, "rank 3 of 4 by PMI_RANK and PMI_SIZE, but rank 1 of 2 by PMIX_RANK"},
    {SLURM HYDRA, "rank 3 of 4 by PMI_RANK and PMI_SIZE, but rank 1 of 2 by SLURM_PROCID"},
    {MPIRUN HYDRA, "the launchers disagree"},
};

static void the_innermost_launcher_counts_or_the_cause_is_given(void **state)
{
    (void)state;
    for (size_t i = 0; i < COUNT(launches); i++) {
        char text[256];
        char *rest = NULL;
        launcher_t launcher;
        rngckpt_error_t err;
        clearenv();
        text_format(text, sizeof text, "%s", launches[i][0]);
        for (const char *name = strtok_r(text, "=", &rest); name; name = strtok_r(NULL, "=", &rest))
            setenv(name, strtok_r(NULL, " ", &rest), 1);
        if (launcher_read(&launcher, &err)) {
            assert_says(err.text, launches[i][1]);
            assert_null(rngckpt_open(NULL, NULL));
            rngckpt_t *alone =
                rngckpt_open(&(rngckpt_options_t){sizeof(rngckpt_options_t), .flags = RNGCKPT_SINGLE}, NULL);
            assert_non_null(alone);
            rngckpt_close(alone);
            continue;
        }
        text_format(text, sizeof text, "%u of %u%s", launcher.rank, launcher.world_size,
                    launcher.has_pmix ? " with PMIx" : "");
        assert_string_equal(text, launches[i][1]);
    }
}

typedef struct {
    mailbox_t mailbox;
    rngckpt_error_t err;
    pthread_t thread;
} member_t;

static void *meet(void *arg)
{
    member_t *member = arg;
    meeting_hold(&member->mailbox, "card", &member->err);
    return NULL;
}

static void start(member_t *member, uint32_t rank)
{
    *member = (member_t){.mailbox = {.rank = rank, .world_size = 2, .timeout = 60}};
    assert_int_equal(pthread_create(&member->thread, NULL, meet, member), 0);
}

static void finish(member_t *pair)
{
    for (int rank = 0; rank < 2; rank++) {
        pthread_join(pair[rank].thread, NULL);
        assert_int_equal(pair[rank].err.code, 0);
    }
    assert_string_equal(pair[0].mailbox.prefix.text, pair[1].mailbox.prefix.text);
}

static void what_a_killed_program_left_misleads_no_rank(void **state)
{
    (void)state;
    member_t pair[2];
    path_t knock;
    glob_t left;
    start(&pair[0], 0);
    start(&pair[1], 1);
    finish(pair);
    text_format(knock.text, sizeof knock.text, "%s.1.up", pair[1].mailbox.prefix.text);
    for (int rank = 0; rank < 2; rank++)
        mailbox_close(&pair[rank].mailbox, false);

    assert_int_equal(unlink(knock.text), 0);
    start(&pair[1], 1);
    for (int tries = 0; !path_exists(knock.text) && tries < 60000; tries++)
        usleep(1000);
    start(&pair[0], 0);
    finish(pair);
    assert_false(text_starts_with(knock.text, pair[1].mailbox.prefix.text));
    for (int rank = 0; rank < 2; rank++) {
        meeting_end(&pair[rank].mailbox, "card");
        mailbox_close(&pair[rank].mailbox, true);
    }
    assert_int_equal(glob("*", 0, NULL, &left), GLOB_NOMATCH);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(what_a_killed_program_left_misleads_no_rank),
        TEST(the_innermost_launcher_counts_or_the_cause_is_given),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
