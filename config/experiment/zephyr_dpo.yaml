# @package _global_
# Zephyr-7B-beta, second stage: DPO on UltraFeedback, from the published SFT model.
# To start from your own, add model.archive=<the zephyr_sft run>/LATEST
# Source: huggingface/alignment-handbook, recipes/zephyr-7b-beta/dpo/config_full.yaml, on its 8 GPUs.
# That is the handbook's revision: the Zephyr report has loss.beta=0.1 n_epochs=3.
# Ours differs: pairs with two equal responses are skipped. Their earlier scripts put an empty system turn in front of
# each conversation, and that config today splits train_prefs and test_prefs anew. No BOS starts a prompt, where
# TRL 0.7.10, of the released model's time, added one. A pair that is too long is skipped if its prompt is over 512.
defaults:
  - override /model: zephyr-7b-sft
  - override /loss: dpo
  - override /trainer: FSDPTrainer

datasets: [ultrafeedback_binarized]
max_length: 1024
max_prompt_length: 512
loss:
  beta: 0.01
optimizer: AdamW
lr: 5e-7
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
