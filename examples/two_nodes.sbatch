#!/bin/bash
# Full fine-tuning, sharded over two nodes of four GPUs.
#
# If the compute nodes have no network, first run this on the login node:
#     python -m recipes.download model=llama3_1_8b dataset=dolly
# Then, from the folder that has .venv:
#     sbatch examples/two_nodes.sbatch
#
#SBATCH --job-name=tunewright
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=32
#SBATCH --time=04:00:00
# Ten minutes before the limit the ranks save and stop. Submitted again or requeued, the job continues from there.
#SBATCH --signal=USR1@600
#SBATCH --requeue

. .venv/bin/activate

# Each node's task starts a rank for each of its GPUs. They take the address and port at which they meet from SLURM.
srun --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    python -m recipes.sft model=llama3_1_8b dataset=dolly adapter=none parallel=fsdp
