"""Train a tiny model of every causal and vision-language architecture, and hold it against the plain forward pass.

    python -m sweeps.architectures [NAME ...] [KEY=VALUE ...]

Each takes two DPO updates through train.py, once in full and once with LoRA. It passes if its weights change as they
do when transformers scores one sequence at a time, and its checkpoint opens in its own class; or if it is refused in
one line. Overrides such as trainer=TensorParallelTrainer n_workers=2 go to train.py.
"""

import copy
import functools
import gc
import json
import math
import multiprocessing
import os
import pickle
import re
import resource
import sys
import tempfile
import traceback
from collections import Counter, defaultdict
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from io import StringIO
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import transformers
from hydra import compose, initialize_config_dir
from omegaconf import DictConfig
from safetensors import safe_open
from torch import Tensor

import train
from leandpo import console
from leandpo.errors import UserError
from leandpo.examples import Example
from leandpo.files import CONFIG_FOLDER
from leandpo.model.adapters import import_peft
from leandpo.probe import blaming_the_model
from leandpo.runtime import launch
from leandpo.runtime.checks import trainer_class
from leandpo.runtime.job import Job
from sweeps.tiny_models import CLASSES, one_line, save_tiny_model

SECONDS, MEMORY = 180, 8e9  # for one architecture
LR, BETA = 0.02, 0.1
TOLERANCE = 2e-3  # of the change in the weights, as a share of its norm
PAIRS = [
    {"prompt": "Which way is the sea?", "chosen": " West, beyond the hills.", "rejected": " No."},
    {"prompt": "Hi", "chosen": " Hello!", "rejected": " I would rather not talk to you."},
    {"prompt": "Name a prime.", "chosen": " Seven", "rejected": " Twenty-one"},
]
SETTINGS = f"""loss=dpo loss.beta={BETA} optimizer=SGD lr={LR} warmup_steps=0 max_grad_norm=null n_epochs=2
    batch_size={len(PAIRS)} max_length=48 do_first_eval=false n_eval_examples=2 n_workers=1 wandb.enabled=false"""
FAILED = "FAILED"


@dataclass(frozen=True)
class Outcome:
    route: str  # packed, padded, refused, not built or FAILED
    reason: str = ""
    error: float = 0.0


def load_plainly(architecture: str, folder: Path) -> Any:
    kind = getattr(transformers, CLASSES[architecture])
    model, report = kind.from_pretrained(folder, attn_implementation="eager", output_loading_info=True)
    assert not any(report.values()), f"it does not open in its own class: {report}"
    return model.eval()


def plain_logps(model: Any, example: Example) -> Tensor:
    """Each response's sum, from a pass over that one sequence."""
    sums = []
    for response in example.responses:
        logits = model(input_ids=torch.tensor([example.prompt + response]), use_cache=False).logits[0]
        sums.append(logits[len(example.prompt) - 1 : -1].log_softmax(1)[range(len(response)), response].sum())
    return torch.stack(sums)


def train_plainly(model: Any, examples: list[Example]) -> None:
    optimizer, reference = torch.optim.SGD(model.parameters(), LR), None
    for _ in range(2):
        logps = torch.stack([plain_logps(model, example) for example in examples])
        reference = logps.detach() if reference is None else reference
        chosen, rejected = (logps - reference).T
        optimizer.zero_grad()
        (-torch.nn.functional.logsigmoid(BETA * (chosen - rejected))).mean().backward()
        optimizer.step()


def weights_of(model: Any) -> Tensor:
    return torch.cat([weight.detach().flatten() for _, weight in sorted(model.named_parameters())])


def names_in(folder: Path) -> set[str]:
    return set(safe_open(folder / "model.safetensors", "pt").keys())


@functools.cache
def composed(*overrides: str) -> DictConfig:
    with initialize_config_dir(str(CONFIG_FOLDER), version_base=None):
        return compose("config", [*SETTINGS.split(), *overrides])


def some_samples(trainer: Any) -> list[tuple[Example, float]]:
    """Two for each training prompt, with the log-probabilities that the sampler gave them."""
    prompts = [each.prompt for each in trainer.job.data.train]
    draws = torch.rand(len(prompts), 2, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    with blaming_the_model("set sample_during_eval=false, as this model's generate method fails"):
        drawn = trainer.draw_samples(trainer.policy, prompts, draws)
    return [(Example(prompts[n], [each.tokens]), each.logp) for n, own in enumerate(drawn) for each in own]


def check(architecture: str, folder: Path, overrides: list[str]) -> Outcome:
    start, run = folder / "model", Path(tempfile.mkdtemp(dir=folder))
    config = copy.deepcopy(composed(*overrides))
    config.model.name_or_path, config.datasets = str(start), [str(folder / "data")]
    config.local_dirs, config.local_run_dir = [str(run)], str(run / "run")

    def work(job: Job) -> None:
        trainer = trainer_class(job.config)(job)
        adapter = trainer.gather_state_dict() if trainer.policy.peft_model else {}
        samples = some_samples(trainer) if job.config.sample_during_eval else []
        if trainer.world.is_main:
            (run / "start.pickle").write_bytes(pickle.dumps((list(job.data.train), adapter, samples)))
        trainer.train()

    try:
        with redirect_stdout(StringIO()):
            train.run(config, work)
    except (UserError, SystemExit) as error:  # a worker's failure is the launcher's exit
        assert "\n" not in str(error), f"it ends in a traceback: {str(error).strip().splitlines()[-1]}"
        assert not str(error).isdigit() and not re.search("worker (. died|has ended)", str(error)), error
        reason = str(error).removeprefix("error: ")
        return Outcome("refused", re.sub(rf"{start}|\b{CLASSES[architecture]}\b", "it", reason))

    examples, first_adapter, samples = pickle.loads((run / "start.pickle").read_bytes())
    latest, expected = run / "run" / "LATEST", load_plainly(architecture, start)
    if first_adapter:
        open_adapter = import_peft().PeftModel.from_pretrained
        expected = open_adapter(expected, latest, is_trainable=True).eval()
        assert not expected.base_model.model.load_state_dict(first_adapter, strict=False).unexpected_keys
        actual = open_adapter(load_plainly(architecture, start), latest)
    else:
        actual = load_plainly(architecture, latest)
        assert actual.config.architectures == [CLASSES[architecture]], "it was saved as another class"
        assert names_in(latest) == names_in(start), f"renamed: {min(names_in(latest) ^ names_in(start))}"
    if (start / "generation_config.json").exists():
        settings = transformers.GenerationConfig.from_pretrained(latest)
        assert (settings.temperature, settings.eos_token_id) == (0.6, [2, 258]), "its generation settings changed"
    for sample, logp in samples:
        with torch.no_grad():
            plain = float(plain_logps(expected, sample).sum())
        assert math.isclose(logp, plain, rel_tol=TOLERANCE), f"a sample has log-probability {plain:.5g}, not {logp:.5g}"
    before = weights_of(expected)
    train_plainly(expected, examples)
    difference = float((weights_of(actual) - weights_of(expected)).norm() / (weights_of(expected) - before).norm())
    assert difference < TOLERANCE, f"its updates differ from the plain ones by {difference:.2g} of their norm"
    if first_adapter:
        with torch.no_grad():
            adapted, merged = plain_logps(actual, examples[0]), plain_logps(actual.merge_and_unload(), examples[0])
        assert torch.allclose(adapted, merged, rtol=1e-4), "merging its adapter changes its log-probabilities"
    padded = re.search(r"cannot be packed \((.*)\)", (run / "run" / console.FILE).read_text())
    return Outcome("padded" if padded else "packed", padded[1] if padded else "", difference)


def build_and_check(architecture: str, overrides: list[str]) -> Outcome:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "data").mkdir()
        for split, mark in [("train", ""), ("test", "?")]:
            rows = [json.dumps(pair | {"prompt": pair["prompt"] + mark}) for pair in PAIRS]
            (folder / "data" / f"{split}.jsonl").write_text("\n".join(rows))
        try:
            own_fault = save_tiny_model(architecture, folder / "model")
            load_plainly(architecture, folder / "model")
        except Exception as error:
            return Outcome("not built", one_line(error))
        full = check(architecture, folder, overrides)
        if "sample_during_eval=false" in full.reason:
            full = check(architecture, folder, ["sample_during_eval=false", *overrides])
            full = replace(full, reason=f"{full.reason}; needs sample_during_eval=false".removeprefix("; "))
        if full.route == "refused":
            # A model asks for other inputs with a ValueError. Any other fault may come from the shrinking.
            is_broken = "forward pass fails" in full.reason and "(ValueError" not in full.reason
            return Outcome("not built", own_fault) if own_fault and is_broken else full
        lora = check(architecture, folder, ["adapter=lora", "adapter.r=4", "sample_during_eval=false", *overrides])
        if lora.route == "refused":
            return replace(full, reason=f"{full.reason}; LoRA is refused ({lora.reason})".removeprefix("; "))
        assert lora.route == full.route, f"it is {full.route}, but with LoRA {lora.route}: {lora.reason}"
        return Outcome(full.route, full.reason, max(full.error, lora.error))


def outcome_of(architecture: str, overrides: list[str]) -> Outcome:
    try:
        with redirect_stderr(StringIO()):
            return build_and_check(architecture, overrides)
    except Exception as error:
        frames = [f"{Path(frame.filename).name}:{frame.lineno}" for frame in traceback.extract_tb(error.__traceback__)]
        return Outcome(FAILED, f"{one_line(error)} (at {' '.join(frames[-6:])})")


def in_a_child(architecture: str, overrides: list[str]) -> Outcome:
    def work(connection: Connection) -> None:
        resource.setrlimit(resource.RLIMIT_DATA, (int(MEMORY), int(MEMORY)))
        connection.send(outcome_of(architecture, overrides))

    reader, writer = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=work, args=(writer,))
    child.start()
    writer.close()
    try:
        return reader.recv() if reader.poll(SECONDS) else Outcome(FAILED, f"it took more than {SECONDS} s")
    except EOFError:
        return Outcome(FAILED, "its process died")
    finally:
        child.kill()
        child.join()


def table(outcomes: dict[str, Outcome]) -> str:
    groups = defaultdict(list)
    for name, outcome in outcomes.items():
        groups[outcome.route, "" if outcome.route == "not built" else outcome.reason].append(name)
    rows = [f"| {route} | {reason} | {', '.join(names)} |" for (route, reason), names in sorted(groups.items())]
    counts = ", ".join(f"{n} {route}" for route, n in Counter(each.route for each in outcomes.values()).most_common())
    largest, worst = max((outcome.error, name) for name, outcome in outcomes.items())
    summary = f"transformers {transformers.__version__}, {len(outcomes)} architectures: {counts}."
    header = ["| route | why | architectures |", "|---|---|---|"]
    return "\n".join(["", *header, *rows, "", f"{summary} The largest error of an update is {largest:.1g} ({worst})."])


def main(arguments: list[str]) -> None:
    overrides = [argument for argument in arguments if "=" in argument]
    names = [argument for argument in arguments if "=" not in argument] or sorted(CLASSES)
    if unknown := set(names) - set(CLASSES):
        sys.exit(f"error: transformers has no causal or vision-language architecture named {min(unknown)}")
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1", "TOKENIZERS_PARALLELISM": "false"}
    torch.set_num_threads(1)
    launch.START_METHOD = "fork"  # which needs no imports, and takes a `work` that cannot be pickled
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    outcome_of("llama", [])  # so that every child starts with the imports done
    gc.freeze()  # and does not search them for garbage
    outcomes = {}
    for name in names:
        outcome = outcomes[name] = in_a_child(name, overrides)
        print(f"{name}: {outcome.route} {outcome.reason}".rstrip(), flush=True)
    print(table(outcomes))
    sys.exit(any(outcome.route == FAILED for outcome in outcomes.values()))


if __name__ == "__main__":
    main(sys.argv[1:])
