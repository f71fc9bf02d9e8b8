"""Whether a model can take packed rows: that route against the model's own forward pass, on a few short examples."""

import random
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import PreTrainedModel

from leandpo.architecture import body_name, head_of, head_sizes, recurrent_layers
from leandpo.attention import PACKED, Layer, Unpackable, attend_in_row, attending_by
from leandpo.devices import without_tf32
from leandpo.errors import UserError
from leandpo.examples import Example
from leandpo.logprobs import Scorer, with_weights
from leandpo.packing import Segments, packed_row, padded_rows

DEVICE_FAULTS = (torch.OutOfMemoryError, torch.AcceleratorError, torch.distributed.DistError)


@with_weights
@torch.no_grad()
@torch.compiler.set_stance("force_eager")
@without_tf32()
def why_not_packed(scorer: Scorer, max_length: int) -> str | None:
    """None if it can be packed. It sets `has_plain_head`, and raises for a model that cannot take padded rows."""
    model, examples, scorer.has_plain_head = scorer.model, _examples(scorer.model), False
    plain = _checked_plain_logits(scorer, examples)
    noise, row = kernel_noise(scorer, examples, plain), packed_row(examples, scorer.device)
    scorer.has_plain_head = _has_plain_head(scorer, examples)
    if reason := _why_never_packed(model, max_length):
        return reason
    if not scorer.has_plain_head:
        return "it makes its logits in its own way"
    try:
        with _watched_attention(model, []) as attend:
            logits = scorer.logits_at(row.inputs | {"attend": attend}, row.predictors)
    except DEVICE_FAULTS:
        raise
    except Exception as error:  # unknown architectures fail in unknown ways
        return _explained(error)
    # Rounding can send a token to another expert, so the worst few tokens are let off.
    if not _agree(logits[:], plain, scorer.compute_dtype, share=0.8, noise=noise):
        return "its logits differ when packed, as when it counts positions in its own way"
    if scorer.packed_only_for:  # such a scorer has a route of its own, with other kernels or collectives
        scorer.use_packed_rows()
        if not _agree(scorer.logits(examples)[0][: len(plain)], plain, scorer.compute_dtype, share=0.8, noise=noise):
            raise UserError(f"with {scorer.packed_only_for}, the logits of {type(model).__name__} are not its own")
    return None


def _has_plain_head(scorer: Scorer, examples: list[Example]) -> bool:
    """Whether a linear layer makes its logits of the body's output. That is made large, so that a soft cap shows."""
    body, rounding = scorer.model.get_submodule(scorer.body_name), max(1e-5, 2 * torch.finfo(scorer.compute_dtype).eps)

    def enlarge(_: Any, __: Any, output: Any) -> None:
        output[0].mul_(16)

    head, fits = head_of(scorer.model), False
    with suppress(UserError), blaming_the_model("it is no plain head"), body.register_forward_hook(enlarge):
        states, own = scorer.states_and_logits(padded_rows(examples, scorer.device))
        fits = type(head) is nn.Linear and head.weight.shape == (own[:].shape[1], states.shape[1])
    return fits and bool((scorer.with_head(states)[:] - own[:]).norm() <= rounding * own[:].norm())


@torch.no_grad()
def check_packs(skeleton: PreTrainedModel, max_length: int, setting: str) -> set[int]:
    """For a setting that needs packed rows: refuse what shows without weights. Returns the layers' numbers of heads."""
    if reason := _why_never_packed(skeleton, max_length) or (recurrent_layers(skeleton) and "it has recurrent layers"):
        raise needs_packed_rows(setting, skeleton, reason)
    body, heads = skeleton.get_submodule(body_name(skeleton)), list[int]()
    inputs = packed_row(_examples(skeleton), skeleton.device).inputs
    try:
        with _watched_attention(skeleton, heads) as attend:
            body(**inputs, attend=attend, use_cache=False)
    except Exception as error:
        if isinstance(error, Unpackable) or _runs_plainly(body, inputs["input_ids"]):
            raise needs_packed_rows(setting, skeleton, _explained(error)) from None
        heads.append(head_sizes(skeleton.config)[0])
    return set(heads)


def needs_packed_rows(setting: str, model: PreTrainedModel, reason: str) -> UserError:
    return UserError(f"{setting} needs packed rows, and {type(model).__name__} cannot be packed ({reason})")


def _runs_plainly(body: nn.Module, tokens: Tensor) -> bool:
    """Without values, as many mixtures of experts cannot. Some models need a whole mask for it, and some take none."""
    for mask in (None, tokens.new_ones(1, 1, tokens.numel(), tokens.numel(), dtype=torch.bool)):
        with suppress(Exception):
            body(input_ids=tokens, attention_mask=mask, use_cache=False)
            return True
    return False


def _examples(model: PreTrainedModel) -> list[Example]:
    rng, n_ids = random.Random(0), min(model.config.get_text_config().vocab_size, 1000)

    def tokens(n: int) -> list[int]:
        return [rng.randrange(n_ids) for _ in range(n)]

    return [Example(tokens(p), [tokens(c), tokens(r)]) for p, c, r in [(4, 3, 4), (1, 4, 1), (3, 1, 5)]]


def _why_never_packed(model: PreTrainedModel, max_length: int) -> str | None:
    """What shows without a forward pass."""
    config = model.config.get_text_config()
    if type(head_of(model)) is not nn.Linear:
        return "its head is not a plain linear layer"
    # A short probe would not see these two.
    if (getattr(config, "attention_chunk_size", None) or max_length) < max_length:
        return "it attends in chunks"
    if getattr(config, "attn_temperature_tuning", False):
        return "it scales its attention by a token's place in the row"
    return None


@contextmanager
def _watched_attention(model: PreTrainedModel, heads: list[int]) -> Iterator[Callable]:
    """The `attend` of one packed pass, which has to reach every layer. It notes each call's `heads`."""

    def attend(query: Tensor, key: Tensor, value: Tensor, segments: Segments, layer: Layer) -> Tensor:
        heads.append(query.shape[1])
        if not query.shape[2] == key.shape[2] == sum(segments.query_lengths):
            raise Unpackable("its attention does not take one query and one key per token")
        return attend_in_row(query, key, value, segments, layer)

    with attending_by(PACKED, model):
        yield attend
    config, layers = model.config.get_text_config(), recurrent_layers(model)
    if any(getattr(layer.forward, "takes_row", None) is None for layer in layers):
        raise Unpackable("its recurrent layers are not told where an example ends")
    n_mlps = sum(kind in ("moe", "mlp") for kind in getattr(config, "layer_types", None) or [])
    n_left = getattr(config, "num_hidden_layers", -1) - n_mlps - len(heads)
    if not 0 <= n_left <= len(layers):  # a block may have both attention and a recurrent layer
        raise Unpackable("some of its layers mix tokens by other means than standard attention")


def _plain_logits(scorer: Scorer, examples: list[Example]) -> Tensor:
    rows = padded_rows(examples, scorer.device)
    return scorer.logits_at(rows.inputs, rows.predictors)[:]


def _checked_plain_logits(scorer: Scorer, examples: list[Example]) -> Tensor:
    refusal = f"{type(scorer.model).__name__} cannot be trained"
    with blaming_the_model(f"{refusal}: its own forward pass fails on text alone"):
        plain = _plain_logits(scorer, examples)
        alone = _plain_logits(scorer, [Example(examples[0].prompt, examples[0].responses[:1])])
    # The two rows of an example are alike up to the end of the prompt, so they must predict the same there.
    lengths = [len(response) for example in examples for response in example.responses]
    firsts = torch.stack([logits[0] for logits in plain.split(lengths)])
    pairs = [(firsts[::2], firsts[1::2])]
    if scorer.compute_dtype == torch.float32:  # in half precision, a pass of another shape rounds too differently
        pairs.append((alone, plain[: len(alone)]))
    if plain.isfinite().all() and not all(_agree(*pair, scorer.compute_dtype, share=0.5) for pair in pairs):
        raise UserError(f"{refusal}: it is not causal, as its predictions depend on the tokens or padding after them")
    return plain


def kernel_noise(scorer: Scorer, examples: list[Example], plain: Tensor) -> Tensor | None:
    """How far another attention kernel moves the model's own logits. In half precision it moves Pythia's far."""
    with sdpa_kernel(SDPBackend.MATH):
        return None if scorer.compute_dtype == torch.float32 else _distances(_plain_logits(scorer, examples), plain)


def _agree(logits: Tensor, expected: Tensor, dtype: torch.dtype, share: float, noise: Tensor | None = None) -> bool:
    """Up to rounding, or to twice the measured `noise`, at that share of the positions."""
    # Rounding grows with the logits' spread, and the model's own logits are rounded with whatever offset they have.
    relative = 2e-3 if dtype == torch.float32 else 6e-2
    limit = relative * expected.std(1).mean() + torch.finfo(dtype).eps / 2 * expected.abs().mean()
    if noise is not None:
        limit = limit.fmax(2 * noise.quantile(share))
    return bool(_distances(logits, expected).quantile(share) <= limit)


def _distances(logits: Tensor, others: Tensor) -> Tensor:
    """The root mean square difference of the log-probabilities. [n, V] in, [n] out."""
    return (logits.log_softmax(1) - others.log_softmax(1)).square().mean(1).sqrt()


def _explained(error: Exception) -> str:
    """In words for a user, from where a packed pass failed."""
    if isinstance(error, Unpackable):
        return str(error)
    if any(frame.f_code.co_name == "packed_attention" for frame, _ in traceback.walk_tb(error.__traceback__)):
        return f"packed attention fails on it with {type(error).__name__}: {error}".splitlines()[0]
    return "its layers handle positions or masks in their own way"


@contextmanager
def blaming_the_model(message: str) -> Iterator[None]:
    """Around a call of the model's own code, whose traceback would tell a user nothing."""
    try:
        yield
    except (UserError, *DEVICE_FAULTS):
        raise
    except Exception as error:
        raise UserError(f"{message} ({type(error).__name__}: {error}".splitlines()[0] + ")") from error
