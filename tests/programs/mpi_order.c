/* Makes MPI's and the library's first and last calls in the order that its arguments name. */
#include <mpi.h>
#include <rngckpt.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    RANKS = 4,
    ROOM = 4096
};

static rngckpt_error_t err;
static char messages[RANKS][ROOM];
static int sizes[RANKS];

static void check(int code)
{
    if (code)
        exit(puts(err.text) != 0);
}

static int gather(void *arg, const rngckpt_buffer_t *mine, rngckpt_buffer_t *all, rngckpt_error_t *cause)
{
    (void)arg, (void)cause;
    const int places[RANKS] = {0, ROOM, 2 * ROOM, 3 * ROOM};
    int size = (int)mine->size;
    MPI_Gather(&size, 1, MPI_INT, sizes, 1, MPI_INT, 0, MPI_COMM_WORLD);
    MPI_Gatherv(mine->data, size, MPI_BYTE, messages, sizes, places, MPI_BYTE, 0, MPI_COMM_WORLD);
    for (int rank = 0; all && rank < RANKS; rank++)
        all[rank] = (rngckpt_buffer_t){messages[rank], (size_t)sizes[rank]};
    return 0;
}

static int scatter(void *arg, const rngckpt_buffer_t *all, rngckpt_buffer_t *mine, rngckpt_error_t *cause)
{
    (void)arg, (void)cause;
    MPI_Status status;
    int size = 0;
    for (int rank = 1; all && rank < RANKS; rank++)
        MPI_Send(all[rank].data, (int)all[rank].size, MPI_BYTE, rank, 0, MPI_COMM_WORLD);
    if (all) {
        *mine = all[0];
        return 0;
    }
    MPI_Recv(messages[0], ROOM, MPI_BYTE, 0, 0, MPI_COMM_WORLD, &status);
    MPI_Get_count(&status, MPI_BYTE, &size);
    *mine = (rngckpt_buffer_t){messages[0], (size_t)size};
    return 0;
}

int main(int argc, char **argv)
{
    rngckpt_t *ctx = NULL;
    int rank = 0;
    unsigned state = 0;
    for (int i = 1; i < argc; i++) {
        if (!strcmp(argv[i], "init")) {
            int sum = 0;
            MPI_Init(NULL, NULL);
            MPI_Comm_rank(MPI_COMM_WORLD, &rank);
            MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
            printf("sum %d\n", sum);
        } else if (!strncmp(argv[i], "open", 4)) {
            rngckpt_exchange_t mpi = {sizeof mpi, "mpi", NULL, (uint32_t)rank, RANKS, gather, scatter};
            ctx = rngckpt_open(&(rngckpt_options_t){sizeof(rngckpt_options_t), .exchange = argv[i][4] ? &mpi : NULL},
                               &err);
            check(!ctx || rngckpt_add_bytes(ctx, "state", &state, sizeof state, &err));
        } else if (!strcmp(argv[i], "save")) {
            state = rngckpt_info(ctx)->rank + 1;
            check(rngckpt_save(ctx, NULL, i, &err));
            state = 0;
            check(rngckpt_restore(ctx, NULL, i, &err) || state != rngckpt_info(ctx)->rank + 1);
            printf("restored over %s\n", rngckpt_info(ctx)->exchange);
        } else if (!strcmp(argv[i], "close")) {
            rngckpt_close(ctx);
        } else {
            MPI_Finalize();
        }
    }
    return 0;
}
