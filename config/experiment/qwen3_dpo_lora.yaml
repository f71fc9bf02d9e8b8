# @package _global_
# DPO of an instruct model on UltraFeedback, with LoRA. It fits one GPU of 24 GB. Any chat model can take its place.
# Source: the LoRA example in TRL 0.24.0's trl/scripts/dpo.py, with its trainer's defaults, such as a beta of 0.1.
# Ours differs: that example trains Qwen2-0.5B-Instruct on TRL's copy of the data, adapts only peft's default layers,
# and has no warm-up. The warm-up here is the alignment-handbook's.
defaults:
  - override /model: qwen3-4b-instruct
  - override /loss: dpo
  - override /adapter: lora

datasets: [ultrafeedback_binarized]
max_length: 1024
adapter:
  r: 32
  alpha: 16
optimizer: AdamW
lr: 5e-6
lr_schedule: linear
warmup_steps: 0.1
max_grad_norm: 1.0
batch_size: 16
micro_batch_tokens: 8192
activation_checkpointing: true
model:
  policy_dtype: bfloat16 # of the frozen base; adapters and their optimiser state stay in float32
