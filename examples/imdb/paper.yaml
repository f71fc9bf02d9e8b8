# The sentiment experiment at the DPO paper's scale, for one GPU. Each stage's keys are its script's options.
# The paper gives no completion length or number of test prompts; those two are our choice.
reviews:
  tokenizer: openai-community/gpt2-large
  completion_tokens: 504
train: # every training run
  model: gpt2-large
  model.fsdp_policy_mp: bfloat16
  max_length: 520
  max_prompt_length: 8
  optimizer: RMSprop
  lr: 1e-6
  batch_size: 64
  warmup_steps: 150
  sample_during_eval: false
  wandb.enabled: false
sft:
  gradient_accumulation_steps: 4
sample: # make_pairs.py and eval.py
  reward_model: siebert/sentiment-roberta-large-english
  max_new_tokens: 64
  batch_size: 256
pairs:
  n_prompts: 25000 # prefixes that several reviews share count once, so there are somewhat fewer
  n_test_prompts: 64
  n_samples: 4
  pairs: all
tune: # DPO and preferred-only fine-tuning alike
  eval_every: 6400 # 100 updates. The 24 checkpoints of a run take about 220 GB
betas: [0.05, 0.1, 1.0, 5.0]
preferred_lrs: [1e-6, 4e-6] # the second is ours, to reach larger KLs
eval:
  n_prompts: 1024
