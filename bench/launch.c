/* On the local cluster: srun of /bin/true, with the plugin in plugstack.conf (the argument) and with that file moved
 * away. srun and slurmstepd both read it at each step. */
#include "measure.h"

#include <spawn.h>
#include <sys/wait.h>

enum {
    TURNS = 60
};

static double time_srun(char *option)
{
    char *argv[] = {"srun", "--nodes=2", option, "/bin/true", NULL};
    posix_spawn_file_actions_t quiet;
    pid_t child = 0;
    int status = 0;
    posix_spawn_file_actions_init(&quiet);
    posix_spawn_file_actions_addopen(&quiet, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
    double start = now();
    check(posix_spawnp(&child, "srun", &quiet, NULL, argv, environ) || waitpid(child, &status, 0) < 0 || status);
    posix_spawn_file_actions_destroy(&quiet);
    return now() - start;
}

int main(int argc, char **argv)
{
    double times[5][TURNS];
    check(argc != 2);
    for (int turn = 0; turn < TURNS; turn++) {
        times[0][turn] = time_srun("--ntasks=2");
        times[1][turn] = time_srun("--rng-ckpt");
        check(rename(argv[1], "plugstack.away"));
        times[2][turn] = time_srun("--ntasks=2");
        times[3][turn] = time_srun("--mpi=pmix");
        times[4][turn] = time_srun("--ntasks=2");
        check(rename("plugstack.away", argv[1]));
    }
    double bare[TURNS];
    memcpy(bare, times[2], sizeof bare);
    print_ratio("srun, plugin idle against no plugin", times[0], times[2], TURNS, 1e3, "ms");
    print_ratio("that noise: no plugin against no plugin", times[4], bare, TURNS, 1e3, "ms");
    print_ratio("srun --rng-ckpt against --mpi=pmix with no plugin", times[1], times[3], TURNS, 1e3, "ms");
    return 0;
}
