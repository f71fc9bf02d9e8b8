# The sentiment experiment for two CPU cores. Each stage's keys are its script's options.
# paper.yaml has the paper's larger policy and classifier, 25,000 prompts with all 6 pairs of each, and full training.
# That plan has only run on tiny models. The paper also compares PPO, which is not here.
# β was chosen on tuning.jsonl, the half of the test prompts that is not reported: 0.3 overshoots a reward of 0.9.
reviews:
  tokenizer: distilbert/distilgpt2
  completion_tokens: 24 # how much of each review SFT trains on, after the prefix
train: # every training run
  model: distilgpt2
  max_length: 40
  max_prompt_length: 8
  optimizer: AdamW
  batch_size: 16
  warmup_steps: 5
  lr_schedule: linear
  n_eval_examples: 64
  sample_during_eval: false
  minimum_log_interval_secs: 60
  wandb.enabled: false
sft:
  lr: 1e-4
  n_examples: 1536
sample: # make_pairs.py and eval.py
  reward_model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
  max_new_tokens: 24
  batch_size: 128
pairs:
  n_prompts: 1536
  n_test_prompts: 64
  n_samples: 4
  pairs: best_worst
tune: # every method
  adapter: lora
  lr: 4e-4
  eval_every: 512
methods: # a line for each run
  Pref-FT:
    - {loss: sft, lr: 1e-3} # to get further from the reference
  unlikelihood:
    - {loss: unlikelihood, loss.alpha: 0.5}
  DPO:
    - {loss: dpo, loss.beta: 0.1}
    - {loss: dpo, loss.beta: 0.42} # chosen on tuning.jsonl, for a reward of 0.9
    - {loss: dpo, loss.beta: 0.42, seed: 1}
    - {loss: dpo, loss.beta: 0.42, seed: 2}
    - {loss: dpo, loss.beta: 1.0}
  online-DPO:
    - {loss: dpo, loss.beta: 0.42, online.n_samples: 4}
  RLOO:
    - {loss: rloo, loss.beta: 0.05, online.n_samples: 4}
online: # the runs that sample
  batch_size: 8
  n_examples: 512
  eval_every: 256
  n_eval_examples: 8
best_of:
  sizes: [1, 2, 4, 8, 16]
  reward_model: {adapter: none, lr: 4e-5, eval_every: 1536}
eval:
  n_prompts: 256
