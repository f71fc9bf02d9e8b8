#!/bin/bash
# A sweep as a Slurm array, one run per task: sbatch examples/sweep.sbatch
# Submit it again, and each task resumes its run or finds it finished.
#SBATCH --array=0-5
# The recipe needs a card of 80 GB: ask for one as your site does, such as with --gpus=h100:1.
#SBATCH --gpus=1
#SBATCH --cpus-per-task=8 --mem=64G
#SBATCH --time=4:00:00
# Ten minutes before the limit, the run finishes its update and saves.
#SBATCH --signal=B:USR1@600

betas=(0.05 0.1 0.5)
beta=${betas[SLURM_ARRAY_TASK_ID / 2]}
seed=$((SLURM_ARRAY_TASK_ID % 2))

# exec, so that the signal reaches the run and not this shell. The folders are those that `train.py -m` would make.
exec python train.py experiment=pythia28_dpo model.archive=runs/sft/LATEST loss.beta=$beta seed=$seed \
    "local_run_dir='runs/sweep/loss.beta=$beta,seed=$seed'"
