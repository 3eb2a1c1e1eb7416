#!/usr/bin/env bash
# Saves and distils under a time limit, requeueing itself until it is done.
#   sbatch pipelines/slurm.sbatch TEACHER DATA STUDENT
#SBATCH --nodes=2 --ntasks-per-node=8 --gpus-per-node=8 --cpus-per-task=12
#SBATCH --time=24:00:00 --requeue --open-mode=append
#SBATCH --signal=USR1@180

stage() {
    srun --kill-on-bad-exit logitcache "$@"
    status=$?
    # 130: SIGUSR1 came before the time limit, and the work so far is on disk.
    if [ $status -eq 130 ]; then scontrol requeue "$SLURM_JOB_ID"; fi
    if [ $status -ne 0 ]; then exit $status; fi
}

stage save -c imagenet-1k --teacher "$1" --data "$2"
stage distill -c imagenet-1k --student "$3"
