#!/bin/bash
# From the checkout, after `make setup`: sbatch examples/scalemark.sbatch [options of scalemark run]
#SBATCH --job-name=scalemark
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=02:00:00
# SIGTERM two minutes before the limit, so that the tables so far are written.
#SBATCH --signal=TERM@120
set -eu

# Each task is one node's manager, which starts that node's workers itself.
# The managers need the same ~/.config/scalemark/node-key. A shared home folder gives them that.
srun --cpu-bind=none .venv/bin/scalemark run --out "results/slurm-$SLURM_JOB_ID" \
    --runner torch-ddp --runner mxnet-dist-sync --devices 16 "$@"
