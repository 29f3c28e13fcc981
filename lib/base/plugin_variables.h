/* Variables by which the plugin tells the library about a task. */
#ifndef RNGCKPT_BASE_PLUGIN_VARIABLES_H
#define RNGCKPT_BASE_PLUGIN_VARIABLES_H

/* 1 if rng-ckpt is on only because of the site's default=on. */
#define VARIABLE_SITE_DEFAULT "RNGCKPT_SITE_DEFAULT"

/* The directory in which the plugin's helper looks for flag files after the task. */
#define VARIABLE_HELPER_DIR "RNGCKPT_HELPER_DIR"

/* The names of the sockets of a step's relay and of the batch script's; see relay_protocol.h. They are two variables
 * because MPICH's mpiexec lays the script's environment over that of the step which it starts. */
#define VARIABLE_RELAY_SOCKET "RNGCKPT_RELAY_SOCKET"
#define VARIABLE_SCRIPT_RELAY "SLURM_RNGCKPT_SCRIPT_RELAY"

/* With a variable's name after it: the value that the plugin gave that variable. Any other value is the user's. */
#define VARIABLE_GIVEN "SLURM_RNGCKPT_GIVEN_"

#endif
