"""What sequence parallelism and fixed shapes share: an attention of their own, and no padded rows to fall back on."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from leandpo import probe
from leandpo.architecture import body_name, head_sizes
from leandpo.attention import Unpackable
from leandpo.devices import without_tf32
from leandpo.errors import UserError
from leandpo.logprobs import Scorer
from leandpo.packing import packed_row, padded_rows


@torch.no_grad()
def check_packs(skeleton: PreTrainedModel, max_length: int, setting: str) -> set[int]:
    """Refuse what shows without weights, and leave the rest to the probe. Returns its layers' numbers of heads."""
    if reason := probe.why_never_packed(skeleton, max_length):
        raise probe.needs_packed_rows(setting, skeleton, reason)
    body, examples = skeleton.get_submodule(body_name(skeleton)), probe.probe_examples(skeleton)
    inputs: dict[str, Any] = packed_row(examples, skeleton.device).inputs
    try:
        with probe.watched_attention(skeleton) as heads:
            body(**inputs, use_cache=False)
        return set(heads)
    except Exception as error:
        failure = error
    if isinstance(failure, Unpackable) or _runs_plainly(body, inputs["input_ids"]):
        raise probe.needs_packed_rows(setting, skeleton, probe.explained(failure))
    return {head_sizes(skeleton.config)[0], *heads}


def _runs_plainly(body: nn.Module, tokens: Tensor) -> bool:
    """Without values, as many mixtures of experts cannot. Some models need a whole mask for it, and some take none."""
    for mask in (None, tokens.new_ones(1, 1, tokens.numel(), tokens.numel(), dtype=torch.bool)):
        with suppress(Exception):
            body(input_ids=tokens, attention_mask=mask, use_cache=False)
            return True
    return False


class PackedOnlyScorer(Scorer):
    packed_only_for: str
    attention: str  # its name among transformers' kinds of attention

    def use_packed_rows(self) -> None:
        super().use_packed_rows()
        self.model.config.get_text_config()._attn_implementation = self.attention

    @torch.no_grad()
    @torch.compiler.set_stance("force_eager")
    @without_tf32()
    def probe(self, max_length: int) -> str | None:
        """A model that packs then tries this route too, with the device's own kernels and collectives."""
        if reason := super().probe(max_length):
            return reason
        examples = probe.probe_examples(self.model)
        plain = self._plain_logits(padded_rows(examples, self.device))[:]
        noise = probe.kernel_noise(self, examples, plain)
        self.use_packed_rows()
        if not probe.agree(self.logits(examples)[0][: len(plain)], plain, self.compute_dtype, share=0.8, noise=noise):
            raise UserError(f"with {self.packed_only_for}, the logits of {type(self.model).__name__} are not its own")
        return None
