/* How the decision made at submit reaches the nodes. The names start with SLURM_, which --export=NONE keeps. */
#ifndef RNGCKPT_PLUGIN_VARIABLES_H
#define RNGCKPT_PLUGIN_VARIABLES_H

/* The absolute pattern of the job's directory, or OPTED_OUT. */
#define VARIABLE_PATTERN "SLURM_RNGCKPT_DIR"
#define OPTED_OUT "off"

/* Set if it is on only because the site has made that the default. */
#define VARIABLE_UNASKED "SLURM_RNGCKPT_UNASKED"

/* Set inside a batch script, whose steps share its directory. */
#define VARIABLE_IN_BATCH "SLURM_RNGCKPT_IN_BATCH"

#endif
