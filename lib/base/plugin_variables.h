/* Variables by which the plugin tells the library about a task. */
#ifndef RNGCKPT_BASE_PLUGIN_VARIABLES_H
#define RNGCKPT_BASE_PLUGIN_VARIABLES_H

/* 1 if rng-ckpt is on only because of the site's default=on. */
#define VARIABLE_SITE_DEFAULT "RNGCKPT_SITE_DEFAULT"

/* The directory in which the plugin's helper looks for flag files after the task. */
#define VARIABLE_HELPER_DIR "RNGCKPT_HELPER_DIR"

/* The name of the relay's socket; see relay_protocol.h. */
#define VARIABLE_RELAY_SOCKET "RNGCKPT_RELAY_SOCKET"

/* With a variable's name after it: the value that the plugin gave that variable. Any other value is the user's. */
#define VARIABLE_GIVEN "SLURM_RNGCKPT_GIVEN_"

#endif
