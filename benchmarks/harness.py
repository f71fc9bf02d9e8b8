"""Time our trainer on given batches of token ids, and race it against others on the same ones.

All start from the same folder of weights and use fused AdamW, clipping at 1 and no dropout. Each reports its losses
and the seconds of its reference pass and updates. Loading, tokenising and saving are left out for all alike.
"""

import io
import json
import math
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from importlib.metadata import version
from itertools import chain
from multiprocessing import get_context
from pathlib import Path
from typing import Any
from unittest.mock import patch

import hydra
import torch
import transformers
from tokenizers import Tokenizer, models

from leandpo.data.prepared import PreparedData
from leandpo.devices import name_of
from leandpo.examples import Example
from leandpo.model.weights import policy_source
from leandpo.runtime.job import Job
from leandpo.runtime.launch import launch
from leandpo.runtime.log import METRICS

OURS = "leandpo, reference pass included"
LOSS_TOLERANCE = 2e-4
Batches = list[list[Example]]  # all of one size
BETA, LR = 0.1, 2e-5  # a rate at which a few updates move the loss, so that equal losses mean something
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def now() -> float:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


@dataclass
class Result:
    seconds: float = 0.0
    losses: list[float] = field(default_factory=list)
    grad_norms: list[float] = field(default_factory=list)
    reference_seconds: float = 0.0  # ours only: the part of `seconds` that filled the cache
    peak_memory_gb: float = 0.0  # ours only: in the fullest update

    @contextmanager
    def timing(self) -> Iterator[None]:
        started = now()
        yield
        self.seconds += now() - started

    def watch(self, weights: dict[str, Any]) -> None:
        """A race keeps none, as copies would count in its time and memory."""

    def keep_gradients(self) -> None: ...


Rival = Callable[[str, Batches], Result]


def compose(*overrides: str) -> Any:
    with hydra.initialize_config_dir(str(Path(__file__).parents[1] / "config"), version_base=None):
        return hydra.compose("config", list(overrides))


def stand_in_tokenizer() -> Any:
    """The batches are token ids already, but both trainers want a tokenizer."""
    words = Tokenizer(models.WordLevel({"<eos>": 0}, unk_token="<eos>"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<eos>", pad_token="<eos>")


def ours(model: str, batches: Batches, overrides: Sequence[str] = (), loss: str = "dpo") -> Result:
    """One worker, as train.py runs it. The reference cache starts empty."""
    result = Result()
    examples: Any = list(chain(*batches))
    settings = f"loss={loss} loss.beta={BETA} batch_size={len(batches[0])} seed=0 shuffle=false n_workers=1 debug=true"
    settings += f" optimizer=AdamW lr={LR} warmup_steps=0 max_grad_norm=1 check_precision=false"
    config = compose(f"model.name_or_path={model}", *settings.split(), "+run_info.fingerprints.reference=_", *overrides)
    trainer: Any = hydra.utils.get_class(config.trainer._target_)

    class Timed(trainer):
        def cache_reference(self, *args: Any) -> Any:
            with result.timing():
                cache = super().cache_reference(*args)
            result.reference_seconds = result.seconds
            return cache

        def train(self) -> None:
            with result.timing():
                super().train()

    data, source = PreparedData(examples, examples[:0], ""), policy_source(config.model)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        job = Job(config, folder, folder, data, stand_in_tokenizer(), source, source, {}, False, 4096, None, {})
        launch(config, lambda _: job, lambda job: Timed(job).train())
        records = [json.loads(line) for line in (folder / METRICS).read_text().splitlines()]
    result.losses, result.grad_norms = ([record[name] for record in records] for name in ("loss/train", "grad_norm"))
    result.peak_memory_gb = max(record["peak_memory_gb"] for record in records)
    return result


@contextmanager
def quiet() -> Iterator[None]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        yield


def quietly(rival: Rival, model: str, batches: Batches) -> Result:
    with quiet():
        return rival(model, batches)


@contextmanager
def in_fresh_process() -> Iterator[ProcessPoolExecutor]:
    """With glibc's default settings, whatever this process has."""
    environment = {key: value for key, value in os.environ.items() if not key.startswith("MALLOC_")}
    with patch.dict(os.environ, environment, clear=True), ProcessPoolExecutor(1, get_context("spawn")) as process:
        yield process


def spread(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.2f} [{min(values):.2f}, {max(values):.2f}]"


def check_losses(results: Sequence[Result], tolerance: float = LOSS_TOLERANCE) -> None:
    losses = torch.tensor([result.losses for result in results], dtype=torch.float64)
    difference, movement = (losses - losses[0]).abs().max(), (losses[0] - math.log(2)).abs().max()
    print(f"Losses agree to {difference:.0e}, while moving up to {movement:.0e} from ln 2.\n")
    if not difference < tolerance:
        raise SystemExit(f"That is above {tolerance}, so the rivals did not do the same work:\n{losses}")


def race(rivals: dict[str, tuple[Rival, Batches]], model: str, rounds: int) -> dict[str, list[Result]]:
    """Print each rival's time against the first's. Each round starts with another, so that none keeps its place."""
    names, results = list(rivals), {name: list[Result]() for name in rivals}
    for rival, batches in rivals.values():  # a first call pays for lazy imports and set-up
        quietly(rival, model, [batches[0][:1]])
    for round_ in range(rounds):
        for name in names[round_ % len(names) :] + names[: round_ % len(names)]:
            results[name].append(quietly(rivals[name][0], model, rivals[name][1]))
    print(f"{'':<56}{'examples per second':<28}its time / the first's")
    for name, own in results.items():
        speeds = [sum(map(len, rivals[name][1])) / each.seconds for each in own]
        print(f"{name:<56}{spread(speeds):<28}{spread(time_ratios(own, results[names[0]]))}")
    return results


def time_ratios(results: list[Result], others: list[Result]) -> list[float]:
    return [result.seconds / other.seconds for result, other in zip(results, others, strict=True)]


def print_machine() -> None:
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "trl"))
    print(f"{name_of(DEVICE)}, {torch.get_num_threads()} threads; {libraries}\n")
