# The options that eval.py and make_pairs.py share.

# null: the run's own datasets. Others are named as in training, and may hold prompts alone.
datasets: null
# Added to the run's sources, such as +sources.hh.path=<a local copy>
sources: {}
# Where hub datasets are kept. null: the run's own local_dirs.
local_dirs: null
# null: room for the data's longest response, and 512 tokens at least, within the run's length.
max_new_tokens: null
seed: 0
# Sequences at a time. Lower it to save memory: the samples stay the same.
batch_size: 32
# Processes, which share the batches. null: one per GPU, or 1 without a GPU. The numbers stay the same.
n_workers: null
# The most tokens in the KV cache, which only long prompts reach. The samples stay the same.
sampling_tokens: 16384

# A Hugging Face sequence classifier, by hub name or folder. With one output, that is the reward.
# A reward model with a class of its own, such as ArmoRM, needs model.trust_remote_code=true.
reward_model: null
# With several outputs, the reward is the probability of this class. null: the one named "positive".
reward_label: null
# How it reads a prompt and a response: text (joined), pair (as two segments) or chat (through its chat template).
# null: the reward_input in its config.json; without one, chat if it has a template, else text.
reward_input: null
reward_dtype: float32
# In place of a reward model: module.function, from the working directory or PYTHONPATH.
# It is called as function(prompt, responses, row), and returns one score per response.
# With a fourth argument named finished, it also learns which responses ended by themselves.
reward_function: null
# Use an adapter on other weights than it was trained on.
allow_other_base: false

model:
  # Allow the models' repositories to run their own Python code.
  trust_remote_code: false

hydra:
  run:
    dir: .
  sweep:
    dir: .hydra # for its multirun.yaml
    subdir: .
  output_subdir: null
