"""Every loss, with inputs and options to try it on."""

import math

import pytest
import torch
from helpers import ROOT
from omegaconf import OmegaConf
from plain_training import EXAMPLES, write_data_for

from leandpo.lists import Lists
from leandpo.loss_api import Needs
from leandpo.loss_config import build_loss

# A fork's own file comes last, so that it replaces an example of its name.
FILES = {path.stem: path for folder in ("examples", "config") for path in sorted(ROOT.glob(f"{folder}/loss/*.yaml"))}


def make(file, /, **settings):
    return build_loss(OmegaConf.merge(OmegaConf.load(FILES[file]), settings))


def L(z):
    return math.log1p(math.exp(-z))


def options_for(name, tiny, tmp_path):
    """The loss, and the data and models that it asks for."""
    loss = make(name)
    if Needs(loss).own_samples:
        pytest.skip("it trains only on its own samples, as in tests/online/")
    frozen = [f"+model.frozen.{each}={tiny(seed=seed)}" for seed, each in enumerate(loss.needs_frozen, 1)]
    return [EXAMPLES, f"loss={name}", f"datasets=[{write_data_for(loss, tmp_path / 'data.jsonl')}]", *frozen]


def lists_of(sums, references, lengths, scores):
    """[B, K] each, where a length of 0 is padding. A response's log-probability is shared out over its tokens."""
    mask = torch.arange(int(lengths.max())) < lengths[..., None]
    share = mask / lengths.clamp(min=1)[..., None].double()
    return Lists(
        logps=sums[..., None] * share,
        reference_logps=references[..., None] * share,
        mask=mask,
        scores=scores,
        sampled_logps=sums.detach()[..., None] * share,
    )
