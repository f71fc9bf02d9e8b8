"""A run of an earlier release goes on under its own command, with the settings that it stored."""

import math

from omegaconf import DictConfig, OmegaConf, open_dict

OLD_WARMUP = "earlier_warmup_steps"  # in the run_info of such a run: as its command gave them
RATIO = "warmup_ratio"  # once a key of its own, which overruled warmup_steps
NEW_DEFAULTS = {"max_length": None, "online.max_new_tokens": None, "loss.nll_weight": 0.1}


def upgrade(stored: DictConfig) -> None:
    """A config of run folder format 1 or 2, in today's keys."""
    stored.run_info[OLD_WARMUP] = stored.warmup_steps
    _fold_ratio(stored)
    if stored.loss.get("_target_") == "leandpo.losses.SLiC":
        stored.loss.nll_weight = 0.0


def keep_stored(config: DictConfig, stored: DictConfig) -> None:
    """Wherever the command leaves a key to a default or a recipe that has changed since."""
    if OLD_WARMUP not in stored.run_info:
        return
    steps = config.warmup_steps
    with open_dict(config):
        if steps in (None, stored.run_info[OLD_WARMUP]) or (RATIO in config and 0 < steps < 1):
            config.warmup_steps = stored.warmup_steps
        _fold_ratio(config)
        for key, default in NEW_DEFAULTS.items():
            then = OmegaConf.select(stored, key, default=None)
            if then is not None and OmegaConf.select(config, key, default=default) == default:
                OmegaConf.update(config, key, then)


def _fold_ratio(config: DictConfig) -> None:
    if (ratio := config.pop(RATIO, None)) is not None:
        config.warmup_steps = min(ratio, math.nextafter(1, 0))  # 1 would be one update


def as_hydra_takes_it(argument: str) -> str:
    return f"+{argument}" if argument.startswith(f"{RATIO}=") else argument
