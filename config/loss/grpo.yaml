# Group relative policy optimisation, for online training (online.n_samples).
_target_: leandpo.list_losses.GRPO
name: grpo
beta: 0.0 # the weight of the KL penalty. At 0 no reference is loaded
# With online.updates_per_batch above 1, a token stops learning once its probability has changed by these shares.
clip_low: 0.2
clip_high: 0.2
standardize: true # divide a prompt's advantages by their standard deviation
# What the tokens' losses are averaged over. batch_tokens: all tokens of the batch. sample_tokens: each sample's own,
# as in the GRPO paper. max_new_tokens: that constant, for each sample.
divide_by: batch_tokens
mask_unfinished: false # true: a sample that ran out of room counts in its prompt's mean reward, but is not trained on
sft_weight: 0.0 # adds this much of the best response's per-token NLL
