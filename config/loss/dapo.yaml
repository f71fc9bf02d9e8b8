# DAPO's loss (Yu et al. 2025, arXiv:2503.14476): a higher upper clip, and no training on unfinished samples.
# It has neither DAPO's resampling of tied prompts nor its length penalty. grpo.yaml explains the keys.
_target_: leandpo.list_losses.GRPO
name: dapo
beta: 0.0
clip_low: 0.2
clip_high: 0.28
standardize: true
divide_by: batch_tokens
mask_unfinished: true
sft_weight: 0.0
