# SLiC-HF: a calibration loss and a regulariser, with no reference model. The defaults are those of ContextualAI/HALOs.
_target_: leandpo.losses.SLiC
name: slic
delta: 1.0 # a pair stops teaching once its gap in log-probabilities reaches this
nll_weight: 0.1 # the paper's λ, on the chosen response's NLL summed over its tokens
sft_weight: 0.0 # adds this much of the chosen response's per-token NLL
