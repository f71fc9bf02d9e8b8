# @package _global_
# Tulu 3 8B's preference stage: length-normalised DPO, from the published SFT model.
# Source: allenai/open-instruct, docs/tulu3.md, "Llama-3.1-Tulu-3-8B-DPO Reproduction". Its dpo_norm is this loss,
# and its beta of 5 is this loss's default. That scales log-ratios per token, so it does not compare with DPO's.
# Ours differs: a few prompts are held out, and n_eval_examples=0 trains on all, as they do. A pair that is too
# long has its responses cut, or is skipped if its prompt is over 1,024 tokens. They cut the end of the whole text.
defaults:
  - override /model: tulu3-8b-sft
  - override /loss: length_normalized
  - override /trainer: FSDPTrainer

datasets: [tulu3_8b]
sources:
  tulu3_8b: {path: allenai/llama-3.1-tulu-3-8b-preference-mixture, holdout: 0.002}
max_length: 2048
optimizer: AdamW
lr: 5e-7
lr_schedule: linear
warmup_steps: 0.1
max_grad_norm: 1.0 # what accelerate makes of "auto" in their DeepSpeed config
batch_size: 128
micro_batch_tokens: 16384
activation_checkpointing: true
sample_during_eval: false
keep_checkpoints: 1
model:
  fsdp_policy_mp: bfloat16
