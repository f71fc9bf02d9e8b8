# Every option, with its default. Override any of them on the command line: python train.py lr=1e-6 loss=dpo

defaults:
  - _self_
  - model: blank_model # config/model/; blank_model takes any model.name_or_path
  - loss: sft # config/loss/
  - trainer: BasicTrainer # config/trainer/
  - adapter: none # config/adapter/: none, lora, qlora
  - experiment: null # config/experiment/: a ready recipe, which the command line still overrides
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

# ---- Data (docs/data.md)
# Names (hh, shp, se, demo, ...), files, folders or hub ids. Several are mixed.
datasets: [hh]
# How to read each named dataset. Add yours: datasets=[mine] '+sources.mine={path: my.csv, columns: {question: query}}'
#   path               a file, a folder or a hub id
#   loader             in its place, module.function: a loader as in the DPO paper's code
#   config, revision   of a hub dataset
#   data_dir           a subfolder
#   split              the training split: train
#   test_split         auto: the first of test, validation, valid, val, dev and eval. null: hold prompts out
#   holdout            the share of prompts that is held out where there is no test split: 0.05
#   columns            {our name: the file's}. null drops a column, and a list joins several: {responses: [a, b, c]}.
#                      A dot reaches into a field, and a minus marks a rank, where lower is better:
#                      {responses: answers.answer, scores: -answers.rank} or {response_0: summaries.0.text}
#   header             the column names of a CSV file that has none
#   chat               true: plain text goes through the chat template. false: it stays as it is. null: only bare
#                      questions do, which is when over a quarter of the prompts run straight into their responses
#   keep_prompt_start  true: a prompt that is cut loses its end, but for its closing header
#   best_first         true: `responses` has no scores, and runs from best to worst
#   max_skipped        the share of a split's rows that may be unusable: 0.1. Ties do not count
sources:
  hh: {path: Anthropic/hh-rlhf}
  shp: {path: stanfordnlp/SHP, keep_prompt_start: true}
  se: {path: HuggingFaceH4/stack-exchange-preferences, keep_prompt_start: true, holdout: 0.01}
  ultrafeedback_binarized: {path: HuggingFaceH4/ultrafeedback_binarized, split: train_prefs, test_split: test_prefs}
  orpo-dpo-mix-40k: {path: mlabonne/orpo-dpo-mix-40k}
  demo: {path: null} # built in: leandpo/demo/
# Tokens in prompt + response. null: nothing is cut, and an example past the model's positions or 4,096 is skipped.
# With a number, a longer example has its prompt cut to max_prompt_length (null: half), and then its responses.
# A chat's prompt is never cut: that example is skipped. max_prompt_length alone cuts every longer plain prompt.
max_length: null
max_prompt_length: null
# last: a conversation's last reply is scored. all: every assistant turn in SFT, and from where the two part in a pair.
score_turns: last
# For a loss on lists: a longer list keeps this many responses, at evenly spaced ranks. null: all, up to 1,000.
max_responses: null
# How many examples preview.py shows.
n_preview_examples: 3

# ---- Training (docs/training.md)
# Seeds the data order, adapters and samples.
seed: 0
# false: every epoch takes the examples in the files' order.
shuffle: true
# Examples per update, over all workers and micro-batches.
batch_size: 4
# Micro-batches per worker and update. Raise it to save memory: the numbers stay the same.
gradient_accumulation_steps: 1
# Training stops at whichever comes first; either may be null. n_examples=0 evaluates and exits.
# Under a constant lr_schedule, raise them in a run's own folder to go on.
n_epochs: 1
n_examples: null
# A name in torch.optim, or any optimiser's import path. RMSprop keeps half as much state as Adam.
optimizer: RMSprop
lr: 5e-7
# For a loss's own parameters, such as a reward model's head. null: lr.
loss_lr: null
# On every trained weight.
weight_decay: 0.0
# The optimiser's other arguments, such as +optimizer_kwargs.betas=[0.9,0.95]
optimizer_kwargs: {}
# The learning rate climbs linearly over warmup_steps updates, then follows lr_schedule: constant, linear or cosine.
# Below 1 it is a share of the updates. null: 150 updates or a tenth of the run, whichever is fewer.
warmup_steps: null
lr_schedule: constant
# null: no clipping.
max_grad_norm: 10.0
# After every so many updates, reference = (1 - rate) * reference + rate * policy. null: the reference never moves.
reference_update:
  every: null
  rate: 1.0
# A checkpoint. A new run goes on from its weights, optimiser state, reference and counters, under these settings.
resume_from: null
# Use an adapter in model.archive or model.reference on other weights than it was trained on.
allow_other_base: false

# ---- Training on the model's own samples (docs/online.md)
online:
  # Responses drawn for each of an update's batch_size prompts. null: train on the data's responses.
  n_samples: null
  # null: the data's longest response and 512 at least, within the run's length.
  max_new_tokens: null
  temperature: 1.0
  # Optimiser steps on each batch of samples. The learning rate's schedule counts them all.
  updates_per_batch: 1
  # What scores them: module.function, or a model. config/sampling.yaml describes these five.
  reward_function: null
  reward_model: null
  reward_label: null
  reward_input: null
  reward_dtype: float32

# ---- Speed and memory (docs/gpus.md)
# Processes on this machine. null: one per GPU, or 1 without a GPU. Under torchrun the launcher decides.
n_workers: null
# The most tokens in a micro-batch, in training, evaluation and the reference pass. Batches are split further to keep
# to it, which bounds the memory: the numbers stay the same. A prompt counts once, unless the rows are padded.
micro_batch_tokens: null
# The most tokens in a worker's KV cache while it samples. The samples stay the same.
sampling_tokens: 16384
# Estimate the run's updates, memory, disk and hours without reading weights, and exit. true: on this machine's GPUs.
# Or a GPU, such as h100, a100-80gb, a100-40gb or rtx4090: on n_workers of those.
dry_run: false
# Before a run in bfloat16, compare one small batch's gradient with float32's, and refuse the run if they differ.
check_precision: true
# Recompute each block's activations in the backward pass: slower, in far less memory.
activation_checkpointing: false
# With that, keep each block's input in host memory until the backward pass (docs/gpus.md).
activation_offload: false
# Pad each packed row to one of a few lengths, as a TPU's compiler needs. null: where the device needs it.
fixed_shapes: null
# Compile each block with torch.compile: once, or once for each fixed shape. It needs a C++ compiler, and a minute or so.
compile: false
# Run the reference at every update instead of caching its log-probabilities before training.
live_reference: false
# The port where the workers meet. null: any free one.
fsdp_port: null
# How long a worker waits for a silent peer, such as the one that reads or writes the weights.
worker_timeout_secs: 3600

# ---- Evaluation and checkpoints
# Evaluate and save every so many examples, and once more at the end.
eval_every: 20_000
do_first_eval: true
# 0: no evaluation, and nothing is held out.
n_eval_examples: 256
eval_batch_size: 16
# Sample from the policy at each evaluation, and from the reference once.
sample_during_eval: true
n_eval_model_samples: 16
# Keep only the newest few step-* checkpoints. null: all.
keep_checkpoints: null
# End the run after `patience` evaluations without a better value of a metric, such as loss/eval: lower for a loss,
# else higher. BEST/ is a copy of the best checkpoint.
early_stopping:
  metric: null
  patience: 3

# ---- Output
# null: made from the model, loss and datasets.
exp_name: null
# Caches live under the first of these folders that exists, else the last is created.
local_dirs: [.cache]
# null: <that folder>/<user>/<exp_name>_<time>. Give a run's folder again to resume it.
local_run_dir: null
# No wandb and no checkpoints.
debug: false
wandb:
  enabled: true
  entity: null
  project: direct-preference-optimization
  # Also send held-out prompts and their samples. Otherwise wandb gets only numbers and the config.
  samples: false
# Thins the console and wandb. metrics.jsonl gets every update.
minimum_log_interval_secs: 1.0

# ---- The model. Each file in config/model/ sets a few of these.
model:
  # A hub name or a folder.
  name_or_path: null
  # null: the one saved in model.archive, or else the model's own.
  tokenizer_name_or_path: null
  # Start weights for policy and reference: a policy.pt, a checkpoint folder or an adapter folder.
  archive: null
  # A reference other than the start weights: a hub name, a folder or a policy.pt.
  reference: null
  # More frozen models for a loss to read, each named as a reference is: +model.frozen.teacher=<a model>
  # They have the reference's precision, and under adapter=qlora its 4-bit weights.
  frozen: {}
  # A regular expression: only the weights whose names contain a match are trained, and with new tokens also the
  # embeddings and the head. null: all.
  trainable: null
  # The class of the transformer block, which is the unit of sharding and recomputation. null: found from the model.
  block_name: null
  # The dtype that the weights are kept in. bfloat16 is only for the frozen base of an adapter run.
  policy_dtype: float32
  # bfloat16: mixed precision, under every trainer.
  fsdp_policy_mp: null
  # On a GPU, float32 matrix products round their inputs to TF32, as in the DPO paper's code.
  tf32: true
  # null: the precision that the policy computes in, so that the first DPO loss is ln 2.
  reference_dtype: null
  # Allow the model's repository to run its own Python code.
  trust_remote_code: false
  # Overrides, saved with every checkpoint. chat_template is chatml, a Jinja file or Jinja text.
  chat_template: null
  eos_token: null
  pad_token: null
  # The chat template's variables, such as +model.chat_template_kwargs.enable_thinking=false
  chat_template_kwargs: {}

hydra:
  run:
    dir: .
  sweep:
    dir: .hydra # for its multirun.yaml
    subdir: .
  output_subdir: null
