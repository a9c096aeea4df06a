#!/usr/bin/env bash
# Runs a training script with one task for each GPU, and again after a preemption, a node's failure
# or the time limit. The script gets --store, and must resume from its own checkpoint.
#
#   sbatch --nodes=4 --ntasks-per-node=8 --gpus-per-node=8 --cpus-per-task=8 --mem=200G \
#       deploy/slurm/train.sbatch examples/train_resumable.py \
#       --dataset /lustre/lab/gpt2 --checkpoint /lustre/lab/run.pt
#
#SBATCH --job-name=latentd-train
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120
set -euo pipefail

# It must be a disk of each node's own. With a store for each job, each has its own daemon.
scratch=${LATENTD_SCRATCH:-${SLURM_TMPDIR:-${TMPDIR:-/tmp}}}
store=$scratch/latentd-$UID-$SLURM_JOB_ID

: "${MASTER_ADDR:=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)}"
: "${MASTER_PORT:=$((20000 + SLURM_JOB_ID % 10000))}"
export MASTER_ADDR MASTER_PORT

# Slurm requeues a job that is preempted, but not one that runs out of time.
trap 'scontrol requeue "$SLURM_JOB_ID"; sleep infinity' USR1

# Bash heeds a trap during `wait`, and not while a command runs in the foreground.
srun --kill-on-bad-exit --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" bash -c '
    export RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE=$SLURM_NTASKS
    exec python "$@"' train "$@" --store "$store" &
code=0
wait $! || code=$?

srun --overlap --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 rm -rf "$store" || true
exit "$code"
