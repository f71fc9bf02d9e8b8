# Weights, gradients and optimiser state are sharded over the workers.
_target_: trainers.FSDPTrainer
# Keep the shards, and run the optimiser, on the CPU.
cpu_offload: false
# Sequence parallelism: so many workers share each row (docs/gpus.md).
cp_size: 1
