#!/bin/bash
# ReLIC on 4 nodes of 8 GPUs, the paper's batch of 4,096: sbatch examples/slurm.sh /path/to/imagenet
#SBATCH --job-name=relic-imagenet
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=10
#SBATCH --time=24:00:00
#SBATCH --requeue            # after pre-emption, which sends SIGTERM
#SBATCH --signal=USR1@300    # five minutes before the time limit, the run saves and requeues itself
#SBATCH --open-mode=append

srun --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    ssl-framework fit -c relic/imagenet -c ddp -c wandb -c checkpoint \
    --data.source "$1" --name "$SLURM_JOB_NAME" --ckpt_path last
