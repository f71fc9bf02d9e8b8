# Dr. GRPO (Liu et al. 2025, arXiv:2503.20783) divides by neither length nor deviation. grpo.yaml explains the keys.
_target_: leandpo.list_losses.GRPO
name: dr_grpo
beta: 0.0
clip_low: 0.2
clip_high: 0.2
standardize: false
divide_by: max_new_tokens
mask_unfinished: false
sft_weight: 0.0
