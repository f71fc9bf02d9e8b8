"""The useful FLOPs of a pass, and the peak that they are held against."""

import pytest
import torch
from helpers import ARCHITECTURES, plain_model
from scoring import (
    CPU,
)
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig

from leandpo.architecture import skeleton
from leandpo.examples import Example
from leandpo.model import flops
from leandpo.model.flops import Flops


@pytest.mark.parametrize("architecture", ["gpt_neox", "gpt2", "qwen3", "mixtral", "dbrx"])
def test_useful_flops_equal_torchs_count_of_the_plain_forward(architecture, tiny):
    """That pass scores every position and attends to the whole square, so those two parts are scaled to match."""
    model, length = plain_model(tiny(architecture), experts_implementation="eager"), 20
    with FlopCounterMode(display=False) as counter:
        model(torch.arange(length)[None])
    counts = {str(name): count for name, count in counter.get_flop_counts()["Global"].items()}
    flops = Flops.of(model)
    assert counts["aten.mm"] + counts.get("aten.addmm", 0) == length * (flops.per_token + flops.per_response_token)
    assert counts["aten.bmm"] == pytest.approx(length**2 * flops.per_attended_token, rel=2e-3)  # and rotary angles
    # A prompt of 3 and responses of 2 and 3 feed 6 tokens, which attend to 1 + 2 + 3, 4, and 4 + 5.
    assert Flops(10000, 100, 1).forward([Example([1] * 3, [[1] * 2, [1] * 3])]) == 6_19_05


def test_flops_are_not_counted_where_layers_differ():
    config = AutoConfig.for_model("gemma4_text", num_hidden_layers=6)
    assert Flops.of(skeleton(config, trust_remote_code=False)) is None


def test_work_that_is_never_done_is_not_counted():
    def of(architecture, **settings):
        config = AutoConfig.for_model(architecture, **ARCHITECTURES[architecture] | settings)
        return Flops.of(skeleton(config, trust_remote_code=False))

    def attended(counts):
        return Flops(0, 1, 0, counts.window, counts.windowed).of_lengths(4, 5, 2)

    # The prompt's tokens see 1 to 4 others, and the responses' 5 to 8, and 5. Gemma's every other layer has the window.
    assert attended(of("llama")) == attended(of("mistral", sliding_window=None)) == 10 + 26 + 5
    assert (attended(of("mistral")), attended(of("gemma2"))) == (10 + 20 + 5, 10 + 23 + 5)
    assert of("lfm2").per_attended_token == of("llama").per_attended_token / 2
    assert of("llama").forward([Example([1] * 4, [])]) == 0
    nemotron = AutoConfig.for_model("nemotron_h", layers_block_type=["linear_attention", "mlp", "full_attention"])
    assert flops._windows(nemotron) == [None] and flops._windows(AutoConfig.for_model("gpt_neo")) == [None, 256] * 12


@pytest.mark.parametrize("name, peak", [("NVIDIA A100-SXM4-80GB", 312e12), ("NVIDIA A100 MIG 1g.5gb", 0), ("CPU", 0)])
def test_the_peak_is_the_rated_one_and_tf32s_in_float32(name, peak, monkeypatch):
    monkeypatch.setattr(flops, "name_of", lambda _: name)
    assert [flops.peak_rate(CPU, dtype) for dtype in (torch.bfloat16, torch.float32)] == [peak, peak / 2]
