# @package _global_
# SimPO of Llama-3-8B-Instruct, on its own answers to UltraFeedback's prompts as PairRM ranked them.
# For the authors' v0.2, add datasets=[princeton-nlp/llama3-ultrafeedback-armorm] loss.beta=10 loss.gamma=3
# For their DPO baseline, add loss=dpo loss.beta=0.01 '~loss.gamma' lr=7e-7
# Source: princeton-nlp/SimPO, training_configs/llama-3-8b-instruct-simpo.yaml, on 4 GPUs.
# Ours differs: the assistant's header is part of the prompt. Their script scores it, and counts it in the length.
defaults:
  - override /model: llama3-8b
  - override /loss: simpo
  - override /trainer: FSDPTrainer

datasets: [princeton-nlp/llama3-ultrafeedback]
max_length: 2048
max_prompt_length: 1800
loss:
  beta: 2.5
  gamma: 1.375 # beta times their gamma_beta_ratio of 0.55
optimizer: AdamW
lr: 1e-6
lr_schedule: cosine
warmup_steps: 0.1
max_grad_norm: 1.0
batch_size: 128
micro_batch_tokens: 16384
activation_checkpointing: true
sample_during_eval: false
keep_checkpoints: 1
model:
  fsdp_policy_mp: bfloat16
