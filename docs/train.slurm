#!/bin/bash
#SBATCH --nodes=2 --ntasks-per-node=1 --gpus-per-node=8 --cpus-per-task=64
#SBATCH --time=04:00:00 --requeue --open-mode=append
# Submit from the checkout: sbatch docs/train.slurm ILSVRC2012 outputs/in64 --preset imagenet64
set -euo pipefail
data=$1 run=$2
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
# --gpus-per-node may be 8, a100:8 or a100:4,h100:4. Under --gres, only SLURM_GPUS_ON_NODE is set.
gpu_count=$(echo "${SLURM_GPUS_PER_NODE:-$SLURM_GPUS_ON_NODE}" | awk -v RS=, -F: '{ sum += $NF } END { print sum }')
# Some versions of srun do not inherit sbatch's --cpus-per-task.
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1}
# If Gloo cannot connect the nodes, name their shared network interface: export GLOO_SOCKET_IFNAME=ib0

# --stop_after is in minutes, and leaves a quarter of an hour to save.
srun torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "$gpu_count" \
    --rdzv-backend c10d --rdzv-endpoint "$first_node:${MASTER_PORT:-29500}" --rdzv-id "$SLURM_JOB_ID" \
    -m -- fmlab train "$data" --run "$run" --stop_after 225 "${@:3}"

# A failure has ended the script by now, so a broken job is never requeued.
finished=$(python -c 'import sys, fmlab; print(fmlab.load(sys.argv[1], device="cpu").finished)' "$run")
if [ "$finished" = False ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
