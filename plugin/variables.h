/* How the decision made at submit reaches the nodes. The names start with SLURM_, which --export=NONE keeps. */
#ifndef RNGCKPT_PLUGIN_VARIABLES_H
#define RNGCKPT_PLUGIN_VARIABLES_H

#include "base/plugin_variables.h"

/* The absolute pattern of the job's directory, or OPTED_OUT. */
#define VARIABLE_PATTERN "SLURM_RNGCKPT_DIR"
#define OPTED_OUT "off"

/* Set if it is on only because the site has made that the default. */
#define VARIABLE_UNASKED "SLURM_RNGCKPT_UNASKED"

/* Inside a batch script: the script's directory, which its steps share. */
#define VARIABLE_IN_BATCH "SLURM_RNGCKPT_IN_BATCH"

/* Inside a batch script: the path of Slurm's copy of it. */
#define VARIABLE_SCRIPT "SLURM_RNGCKPT_SCRIPT"

/* For a job from sbatch: the seconds of its --signal, or NO_WARNING if it has none. */
#define VARIABLE_WARNING "SLURM_RNGCKPT_WARNING"
#define NO_WARNING "none"

/* Set for a step whose srun is not a shell's foreground command, so that the script may signal it. */
#define VARIABLE_STEERED "SLURM_RNGCKPT_STEERED"

/* Set for a step whose srun runs under a parallel debugger, which needs each program to be slurmstepd's own child. */
#define VARIABLE_DEBUGGED "SLURM_RNGCKPT_DEBUGGED"

/* Slurm sets it in a heterogeneous job. */
#define VARIABLE_HETEROGENEOUS "SLURM_HET_SIZE"

/* A random number, drawn at submit, that tells a job from any other with the same id. */
#define VARIABLE_TOKEN "SLURM_RNGCKPT_TOKEN"

/* The variables whose values the plugin records under VARIABLE_GIVEN, so that it can take them back from a job or step
 * that inherits them and should not. */
#define GIVEN_VARIABLES "RNGCKPT_DIR", "RNGCKPT_ON_MISMATCH", "RNGCKPT_TIMEOUT", "PYTHONHASHSEED"

#endif
