#!/bin/sh
#SBATCH --rng-ckpt
# Usage: sbatch -N3 job.sh /path/to/train.py [ARGUMENT...]
export RENDEZVOUS="file://$PWD/rendezvous.$SLURM_JOB_ID.${SLURM_RESTART_COUNT:-0}"
exec srun python "$@"
