"""Time an online update beside TRL's RLOO, and the sampler beside `generate`: python -m benchmarks.online

Each round takes 8 other prompts of HH, and draws 4 samples of up to 64 tokens for each. TRL samples for itself, which
is timed, and then trains on our samples, so that the gradients can be compared. The reward is free for both.
"""

import argparse
import io
import random
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
import transformers
from omegaconf import OmegaConf

from benchmarks.harness import DEVICE, LR, compose, in_fresh_process, now, ratios, spread, stand_in_tokenizer
from benchmarks.original import load
from benchmarks.trl_online import our_run, trl, trl_rloo
from benchmarks.workloads import SMALL_VOCABULARY, random_model
from leandpo.data.conversations import Record, as_chat
from leandpo.data.prompts import read_prompts
from leandpo.data.splits import find_splits
from leandpo.devices import peak_memory
from leandpo.errors import UserError
from leandpo.evaluation.policies import Policy
from leandpo.logprobs import Scorer
from leandpo.model.weights import Source, tokenizer_for
from leandpo.runtime.folders import get_local_dir

N_PROMPTS, N_SAMPLES, NEW_TOKENS, BETA = 8, 4, 64, 0.05
TRL_PARTS = 2  # without checkpointing, all its 32 rows at once take over 12 GB


@contextmanager
def quiet() -> Iterator[None]:
    transformers.logging.set_verbosity_error()
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        yield


def hh_prompts(dataset: str) -> list[dict[str, Any]]:
    """As conversations, in a random order."""
    config = compose()
    with quiet():
        splits = find_splits(
            dataset, config.sources, str(get_local_dir(config.local_dirs) / "datasets"), with_test=True
        )
        prompts = read_prompts([splits], held_out=False)
    return [{"prompt": as_chat(Record(prompt.text, [" "])).prompt} for prompt in prompts[:1000]]


def our_sampler(model: str, tokenizer: Any) -> Callable[..., list[list[int]]]:
    scorer = Policy(Source(model), compose(), tokenizer).scorer
    return lambda prompts, draws: [each.tokens for each in scorer.draw_samples(tokenizer, prompts, draws)]


def batched_generate(model: str, tokenizer: Any) -> Callable[..., list[list[int]]]:
    """One padded row per sample. It gets our random numbers, which also spares it torch.multinomial."""
    plain = Scorer(load(model).to(DEVICE), DEVICE, torch.float32)  # which has not been told to pack
    return lambda prompts, draws: [each.tokens for each in plain.draw_samples(tokenizer, prompts, draws)]


def timed(sampler: Callable[..., list[list[int]]], prompts: list[list[int]]) -> tuple[float, list[list[int]]]:
    draws = torch.rand(len(prompts), NEW_TOKENS, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    sampler([prompts[0][:4]], draws[:1, :2])  # a first call pays for lazy imports and set-up
    started = now()
    samples = sampler(prompts, draws)
    return now() - started, samples


def updates(model: str, rows: list[dict[str, Any]], rounds: int) -> list[list[list[int]]]:
    """Returns each round's prompts."""
    print(f"## One RLOO update of {model}, sampling and reference included")
    trl.trainer.utils._use_triton = lambda device: True  # as in rivals.py: its head then skips prompts and padding
    options = ["loss=rloo", f"loss.beta={BETA}", "optimizer=AdamW", f"lr={LR}", f"online.n_samples={N_SAMPLES}"]
    tuned = {"beta": BETA, "optim": "adamw_torch_fused", "learning_rate": LR, "activation_checkpointing": False}

    def both(rows: list[dict[str, Any]], new_tokens: int) -> tuple[Any, Any]:
        with quiet():
            ours = our_run(model, rows, *options, f"batch_size={len(rows)}", f"online.max_new_tokens={new_tokens}")
            ours.start = ours.end = {}  # to free the weights
            return ours, trl_rloo(model, ours.batches, new_tokens, TRL_PARTS, **tuned)

    both([{"prompt": "Hello"}], 2)
    prompts, gains = [], []
    for start in range(0, rounds * N_PROMPTS, N_PROMPTS):
        ours, theirs = both(rows[start : start + N_PROMPTS], NEW_TOKENS)
        prompts.append([example.prompt for example in ours.batches[0]])
        lengths, error = list(map(len, prompts[-1])), abs(ours.grad_norms[0] / theirs.grad_norms[0] - 1)
        gains.append(theirs.seconds / ours.seconds)
        print(
            f"prompts of {sum(lengths) / len(lengths):.0f} tokens, at most {max(lengths)}:",
            f"leandpo {ours.seconds:.1f} s, TRL without checkpointing {theirs.seconds:.1f} s.",
            f"The gradient norms agree to {error:.0e}",
            flush=True,
        )
        if not error < 1e-3:
            raise SystemExit("So the two did not do the same work.")
        del theirs
    print(f"TRL's time / leandpo's: {spread(gains)}\n")
    return prompts


def sampling_alone(model: str, rounds: list[list[list[int]]]) -> None:
    print("## Sampling alone, for the same prompts")
    with quiet():
        tokenizer = tokenizer_for(OmegaConf.merge(compose().model, {"name_or_path": model}))  # type: ignore[arg-type]
        samplers = our_sampler(model, tokenizer), batched_generate(model, tokenizer)
    ours, theirs, n_same = [], [], 0
    for prompts in rounds:
        repeated = [prompt for prompt in prompts for _ in range(N_SAMPLES)]
        (our_time, our_samples), (their_time, their_samples) = (timed(sampler, repeated) for sampler in samplers)
        ours.append(our_time)
        theirs.append(their_time)
        n_same += sum(x == y for x, y in zip(our_samples, their_samples, strict=True))
    print(f"Seconds: leandpo {spread(ours)}, batched generate {spread(theirs)}")
    print(f"Its time / leandpo's: {spread(ratios(theirs, ours))}")
    print(f"{n_same} of {len(rounds) * N_PROMPTS * N_SAMPLES} samples are the same in every token.\n")


def with_one_long_prompt(make_sampler: Callable[..., Any], model: str) -> tuple[float, int]:
    """The seconds, and the bytes that it adds to the peak of a fresh process."""
    tokens = partial(random.Random(0).choices, range(1, SMALL_VOCABULARY))
    tokenizer = stand_in_tokenizer()
    tokenizer.chat_template = "{% for turn in messages %}{{ turn.content }}{% endfor %}"  # it names the stop tokens
    with quiet():
        sampler = make_sampler(model, tokenizer)
    timed(sampler, [tokens(k=4)])
    before = peak_memory(DEVICE)
    return timed(sampler, [tokens(k=4096), *(tokens(k=64) for _ in range(15))])[0], peak_memory(DEVICE) - before


def long_prompt(folder: Path) -> None:
    print("## A random GPT-NeoX of width 256: one prompt of 4,096 tokens beside 15 of 64 (measured once)")
    model = random_model(folder, 256, SMALL_VOCABULARY)
    for name, make_sampler in {"leandpo": our_sampler, "batched generate": batched_generate}.items():
        with in_fresh_process() as process:
            seconds, peak = process.submit(with_one_long_prompt, make_sampler, model).result()
        print(f"{name:<20}{seconds:.1f} s, {peak / 2**20:,.0f} MiB above the weights")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", default="hh", help="a local copy of HH (default: the hub's)")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 21), metavar="1..20")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    hardware = torch.cuda.get_device_name() if DEVICE.type == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    print(f"{hardware}; {', '.join(f'{name} {version(name)}' for name in ('torch', 'transformers', 'trl'))}; float32\n")
    sampling_alone(args.model, updates(args.model, hh_prompts(args.data), args.rounds))
    with tempfile.TemporaryDirectory() as folder:
        long_prompt(Path(folder))


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        raise SystemExit(f"error: {error}") from None
