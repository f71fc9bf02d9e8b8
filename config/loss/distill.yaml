# On-policy distillation: +model.frozen.teacher=<a model> online.n_samples=1. It needs no reward.
_target_: leandpo.list_losses.Distill
name: distill
