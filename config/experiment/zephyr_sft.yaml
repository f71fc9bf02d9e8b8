# @package _global_
# Zephyr-7B-beta, first stage: SFT of Mistral-7B on UltraChat.
# Source: huggingface/alignment-handbook, recipes/zephyr-7b-beta/sft/config_full.yaml, on its 8 GPUs.
# Ours differs:
# - It scores the assistant's turns and sums over their tokens. Theirs is a mean over all tokens, the user's too.
#   AdamW ignores the scale, but our loss and gradient norm are far higher, so every update is clipped.
# - A conversation is one example, as in that config today. The released model was trained on conversations joined
#   into rows of 2,048 tokens, and so took fewer updates.
# - A conversation that is too long keeps its start, as theirs does, but is skipped if its first prompt is over 512.
# - No BOS starts a conversation, as in that template. TRL 0.7.10, of the released model's time, added one.
# - That config also trains on most of test_sft.
defaults:
  - override /model: mistral-7b
  - override /trainer: FSDPTrainer

datasets: [ultrachat_200k]
sources:
  ultrachat_200k: {path: HuggingFaceH4/ultrachat_200k, split: train_sft, test_split: test_sft}
score_turns: all
max_length: 2048
max_prompt_length: 512
optimizer: AdamW
lr: 2e-5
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
  # It writes the same text as theirs, which has no BOS.
  chat_template: >-
    {% for m in messages %}{{ '<|' + m.role + '|>\n' + m.content + eos_token + '\n' }}{% endfor
    %}{% if add_generation_prompt %}{{ '<|assistant|>\n' }}{% endif %}
