# @package _global_
# qwen3_dpo_lora on a hybrid, Qwen3.5-4B. It fits one GPU of 24 GB. pip install ".[fla]" makes its recurrent layers fast.

defaults:
  - qwen3_dpo_lora
  - override /model: qwen3.5-4b

model:
  chat_template_kwargs:
    enable_thinking: false # UltraFeedback's replies have no reasoning
