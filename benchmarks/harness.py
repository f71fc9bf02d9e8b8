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
from itertools import chain
from multiprocessing import get_context
from pathlib import Path
from typing import Any
from unittest.mock import patch

import hydra
import torch
import transformers
from tokenizers import Tokenizer, models

from leandpo.batching import Schedule
from leandpo.data.prepared import PreparedData
from leandpo.examples import Example
from leandpo.model.weights import policy_source
from leandpo.runtime.job import Job
from leandpo.runtime.launch import launch
from leandpo.runtime.metrics import METRICS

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
    grad_norms: list[float] = field(default_factory=list)  # ours only
    reference_seconds: float = 0.0  # ours only: the part of `seconds` that filled the cache
    peak_memory_gb: float = 0.0  # ours only: in the fullest update

    @contextmanager
    def timing(self) -> Iterator[None]:
        started = now()
        yield
        self.seconds += now() - started


Rival = Callable[[str, Batches], Result]


def compose(*overrides: str) -> Any:
    with hydra.initialize_config_dir(str(Path(__file__).parents[1] / "config"), version_base=None):
        return hydra.compose("config", list(overrides))


def stand_in_tokenizer() -> Any:
    """The batches are token ids already, but both trainers want a tokenizer."""
    words = Tokenizer(models.WordLevel({"<eos>": 0}, unk_token="<eos>"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<eos>", pad_token="<eos>")


def in_order(batches: Batches, seed: int) -> Any:
    """The trainer shuffles. This puts each example where that shuffle will look for it."""
    examples = list(chain(*batches))
    places = chain(*Schedule(len(examples), len(examples), len(batches[0]), seed))
    return [example for _, example in sorted(zip(places, examples, strict=True))]


def ours(
    model: str, batches: Batches, cache: Path | None = None, overrides: Sequence[str] = (), loss: str = "dpo"
) -> Result:
    """One worker, as train.py runs it. The reference cache starts empty, unless `cache` is an earlier run's."""
    result = Result()
    examples: Any = list(chain(*batches))
    config = compose(
        *(
            f"model.name_or_path={model}",
            f"loss={loss}",
            f"loss.beta={BETA}",
            f"batch_size={len(batches[0])}",
            "seed=0",
        ),
        *("optimizer=AdamW", f"lr={LR}", "warmup_steps=0", "max_grad_norm=1", "n_workers=1", "debug=true"),
        *("+run_info.fingerprints.reference=benchmark", "check_precision=false", "shuffle=false", *overrides),
    )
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
        job = Job(config, folder, cache or folder, data, stand_in_tokenizer(), source, source, False, 4096, None)
        launch(config, lambda _: job, lambda job: Timed(job).train())
        records = [json.loads(line) for line in (folder / METRICS).read_text().splitlines()]
    result.losses, result.grad_norms = ([record[name] for record in records] for name in ("loss/train", "grad_norm"))
    result.peak_memory_gb = max(record["peak_memory_gb"] for record in records)
    return result


def quietly(rival: Rival, model: str, batches: Batches) -> Result:
    transformers.logging.set_verbosity_error()
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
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
    norms = torch.tensor([result.grad_norms for result in results if result.grad_norms])  # of our own variants
    if not torch.allclose(norms, norms[:1], rtol=10 * tolerance):
        raise SystemExit(f"The gradient norms differ, so the variants did not do the same work:\n{norms}")


def in_turn(names: list[str], round_: int) -> list[str]:
    """Each round starts with another, so that none always has the same place in it."""
    first = round_ % len(names)
    return names[first:] + names[:first]


def race(
    rivals: dict[str, Rival], model: str, batches: Batches, rounds: int, tolerance: float = LOSS_TOLERANCE
) -> dict[str, list[float]]:
    """Print each rival's speed, and return its seconds in each round."""
    for rival in rivals.values():  # a first call pays for lazy imports and set-up
        quietly(rival, model, [[Example([1, 2], [[3, 4], [5, 6]])]])
    results = [
        {name: quietly(rivals[name], model, batches) for name in in_turn(list(rivals), round_)}
        for round_ in range(rounds)
    ]
    seconds = {name: [result[name].seconds for result in results] for name in rivals}
    print_speeds(seconds, sum(map(len, batches)))
    check_losses([each for result in results for each in result.values()], tolerance)
    return seconds


def print_speeds(seconds: dict[str, list[float]], n_pairs: int, base: str = OURS, label: str = "leandpo") -> None:
    print(f"{'':<56}{'pairs per second':<28}its time / {label}'s")
    for name, values in seconds.items():
        print(f"{name:<56}{spread([n_pairs / value for value in values]):<28}{spread(ratios(values, seconds[base]))}")


def ratios(numerators: list[float], denominators: list[float]) -> list[float]:
    return [top / bottom for top, bottom in zip(numerators, denominators, strict=True)]
