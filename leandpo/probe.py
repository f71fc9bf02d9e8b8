"""Whether a model can take packed rows: that route against the model's own forward pass, on a few short examples."""

import random
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from leandpo.architecture import attention_named, head_of, language_modules
from leandpo.attention import PACKED, KernelError, Unpackable, Window, packed_attention
from leandpo.devices import without_tf32
from leandpo.errors import UserError
from leandpo.examples import Example
from leandpo.packing import packed_row, padded_rows

if TYPE_CHECKING:
    from leandpo.logprobs import Scorer

DEVICE_FAULTS = (torch.OutOfMemoryError, torch.AcceleratorError, torch.distributed.DistError, KernelError)


@torch.no_grad()
@torch.compiler.set_stance("force_eager")
@without_tf32()
def why_not_packed(scorer: "Scorer", max_length: int) -> str | None:
    """It raises for a model that cannot take padded rows either."""
    examples = probe_examples(scorer.model)
    plain = _checked_plain_logits(scorer, examples)
    if reason := why_never_packed(scorer.model, max_length):
        return reason
    noise = kernel_noise(scorer, examples, plain)
    try:
        with watched_attention(scorer.model):
            logits = scorer._packed_logits(packed_row(examples, scorer.device))
    except DEVICE_FAULTS:
        raise
    except Exception as error:  # unknown architectures fail in unknown ways
        return explained(error)
    if logits.weight is not None and logits.hidden.shape[1:] != logits.weight.shape[1:]:
        return "it has more layers between its body and its head"
    packed = logits[:]
    if packed.shape != plain.shape:
        return "it uses only a part of its head"
    # Rounding can send a token to another expert, so the worst few tokens are let off.
    is_same = agree(packed, plain, scorer.compute_dtype, share=0.8, noise=noise)
    return None if is_same else "its logits differ when packed: it counts positions or makes logits in its own way"


def probe_examples(model: PreTrainedModel) -> list[Example]:
    rng, n_ids = random.Random(0), min(model.config.get_text_config().vocab_size, 1000)

    def tokens(n: int) -> list[int]:
        return [rng.randrange(n_ids) for _ in range(n)]

    return [Example(tokens(p), [tokens(c), tokens(r)]) for p, c, r in [(4, 3, 4), (1, 4, 1), (3, 1, 5)]]


def why_never_packed(model: PreTrainedModel, max_length: int) -> str | None:
    """What shows without a forward pass."""
    config = model.config.get_text_config()
    if type(head_of(model)) is not nn.Linear:
        return "its head is not a plain linear layer"
    if any(isinstance(module, nn.Conv1d) for module in language_modules(model).values()):
        return "its recurrent or convolutional layers would carry one example into the next"
    # A short probe would not see these two.
    if (getattr(config, "attention_chunk_size", None) or max_length) < max_length:
        return "it attends in chunks"
    if getattr(config, "attn_temperature_tuning", False):
        return "it scales its attention by a token's place in the row"
    return None


@contextmanager
def watched_attention(model: PreTrainedModel) -> Iterator[list[int]]:
    """Around one packed pass, which has to attend once in each layer. It notes those calls' numbers of heads."""
    heads: list[int] = []

    def attention(module: nn.Module, query: Tensor, *args: Any, **keywords: Any) -> tuple[Tensor, None]:
        heads.append(query.shape[1])
        return packed_attention(module, query, *args, **keywords)

    AttentionInterface.register(f"{PACKED}_probe", attention)
    AttentionMaskInterface.register(f"{PACKED}_probe", _checked_mask)
    with attention_named(model, f"{PACKED}_probe"):
        yield heads
    if len(heads) != getattr(model.config.get_text_config(), "num_hidden_layers", None):
        raise Unpackable("some of its layers mix tokens by other means than standard attention")


def _checked_mask(local_size: int | None = None, use_vmap: bool = False, **_: Any) -> Window:
    """transformers sets `use_vmap` where a model lays a rule of its own over the mask, which short rows do not show."""
    if local_size and use_vmap:
        raise Unpackable("it makes exceptions to its sliding window")
    return Window(local_size)


@contextmanager
def blaming_the_model(message: str) -> Iterator[None]:
    """Around a call of the model's own code, whose traceback would tell a user nothing."""
    try:
        yield
    except (UserError, *DEVICE_FAULTS):
        raise
    except Exception as error:
        raise UserError(f"{message} ({_first_line(error)})") from error


def _checked_plain_logits(scorer: "Scorer", examples: list[Example]) -> Tensor:
    refusal = f"{type(scorer.model).__name__} cannot be trained"
    with blaming_the_model(f"{refusal}: its own forward pass fails on text alone"):
        plain = scorer._plain_logits(padded_rows(examples, scorer.device))[:]
        first = Example(examples[0].prompt, examples[0].responses[:1])
        alone = scorer._plain_logits(padded_rows([first], scorer.device))[:]
    # The two rows of an example are alike up to the end of the prompt, so they must predict the same there.
    lengths = [len(response) for example in examples for response in example.responses]
    firsts = torch.stack([logits[0] for logits in plain.split(lengths)])
    pairs = [(firsts[::2], firsts[1::2])]
    if scorer.compute_dtype == torch.float32:  # in half precision, a pass of another shape rounds too differently
        pairs.append((alone, plain[: len(alone)]))
    if plain.isfinite().all() and not all(agree(*pair, scorer.compute_dtype, share=0.5) for pair in pairs):
        raise UserError(f"{refusal}: it is not causal, as its predictions depend on the tokens or padding after them")
    return plain


def kernel_noise(scorer: "Scorer", examples: list[Example], plain: Tensor) -> Tensor | None:
    """How far another attention kernel moves the model's own logits. In half precision it moves Pythia's far."""
    if scorer.compute_dtype == torch.float32:
        return None
    with sdpa_kernel(SDPBackend.MATH):
        return _distances(scorer._plain_logits(padded_rows(examples, scorer.device))[:], plain)


def agree(logits: Tensor, expected: Tensor, dtype: torch.dtype, share: float, noise: Tensor | None = None) -> bool:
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


def explained(error: Exception) -> str:
    """In words for a user, from where a packed pass failed."""
    if isinstance(error, Unpackable):
        return str(error)
    if any(frame.f_code.co_name == "packed_attention" for frame, _ in traceback.walk_tb(error.__traceback__)):
        return f"packed attention fails on it with {_first_line(error)}"
    return "its layers handle positions or masks in their own way"


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


def choose_rows(scorer: "Scorer", reason: str | None, say: Callable[[str], None]) -> None:
    """Packed rows, unless the probe gave a reason."""
    if not reason:
        return scorer.use_packed_rows()
    if scorer.packed_only_for:
        raise needs_packed_rows(scorer.packed_only_for, scorer.model, reason)
    say(f"Falling back to padded rows, which is slower: {type(scorer.model).__name__} cannot be packed ({reason}).")


def needs_packed_rows(setting: str, model: PreTrainedModel, reason: str) -> UserError:
    return UserError(f"{setting} needs packed rows, and {type(model).__name__} cannot be packed ({reason})")
