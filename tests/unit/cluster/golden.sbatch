#!/bin/bash
#SBATCH --nodes=5
#SBATCH --ntasks-per-node=1
#SBATCH --no-kill
#SBATCH --open-mode=append
#SBATCH --requeue
#SBATCH --job-name=train
#SBATCH --partition=gpu
#SBATCH --time=4:00:00
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --comment="a \"b\" #c"

export GOODPUT_SLURM_DRAIN=1
# One agent on each node. The step outlives any of them, so that a spare can take its place.
exec srun --no-kill --kill-on-bad-exit=0 --wait=0 \
    /usr/bin/python -m goodput run --nnodes=4 --nproc-per-node=8 --keep=5 train.py --time '$(date); x'
