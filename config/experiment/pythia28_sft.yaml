# @package _global_
# The DPO paper's HH experiment, first stage.
defaults:
  - override /model: pythia28
  - override /trainer: FSDPTrainer

datasets: [hh]
max_length: 512
warmup_steps: 150
batch_size: 64
gradient_accumulation_steps: 2
eval_batch_size: 32
sample_during_eval: false
model:
  fsdp_policy_mp: bfloat16
