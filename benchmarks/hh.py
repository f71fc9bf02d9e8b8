"""SFT then DPO of distilgpt2 on a slice of HH, with 95% intervals over the held-out examples.

python -m benchmarks.hh [--data FOLDER]
"""

import argparse
import json
from pathlib import Path

import torch
from hydra import compose, initialize_config_dir
from torch import Tensor

import train
from leandpo.evaluation.intervals import estimate, with_margin
from leandpo.examples import Example
from leandpo.losses import Columns
from leandpo.runtime.job import Job
from trainers import BasicTrainer

COMMON = ["model=distilgpt2", "datasets=[hh]", "batch_size=16", "gradient_accumulation_steps=2", "optimizer=AdamW"]
COMMON += ["warmup_steps=5", "lr_schedule=linear", "n_workers=1", "sample_during_eval=false", "wandb.enabled=false"]
SFT = ["loss=sft", "lr=1e-4", "n_examples=640", "n_eval_examples=256"]
DPO = ["loss=dpo", "lr=2e-5", "n_examples=1024", "n_eval_examples=550", "do_first_eval=false", "seed=1"]


def stage(overrides: list[str]) -> tuple[Path, list[Columns]]:
    """Train, and return the run's folder and each evaluation's metrics per example."""
    evaluations: dict[int, list[Columns]] = {}

    class Recording(BasicTrainer):
        def get_batch_metrics(self, examples: list[Example], columns: Columns) -> tuple[Tensor, Columns]:
            losses, metrics = super().get_batch_metrics(examples, columns)
            if not self.loss.training:
                evaluations.setdefault(self.progress.updates, []).append(metrics)
            return losses, metrics

    def work(job: Job) -> None:
        Recording(job).train()

    with initialize_config_dir(str(Path(train.__file__).parent / "config"), version_base=None):
        config = compose("config", COMMON + overrides)
    train.run(config, work)
    joined = [{name: torch.cat([part[name] for part in parts]) for name in parts[0]} for parts in evaluations.values()]
    return Path(config.local_run_dir), joined


def mean_and_error(values: Tensor, is_rate: bool = False) -> str:
    result = estimate(values.tolist(), is_rate=is_rate)
    return f"{with_margin(result.mean, result.margin, 4)} (n = {len(values)})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a local copy of HH; default: the hub's")
    folder = parser.parse_args().data
    source = [f"sources.hh.path={json.dumps(folder)}"] if folder else []
    sft_folder, (before, after) = stage(SFT + source)
    _, (final,) = stage([*DPO, *source, f"model.archive={json.dumps(str(sft_folder / 'LATEST'))}"])
    print("SFT loss before:", mean_and_error(before["loss"]))
    print("SFT loss after:", mean_and_error(after["loss"]))
    print("SFT loss, paired change:", mean_and_error(after["loss"] - before["loss"]))
    for name in ("loss", "rewards/accuracies", "rewards/margins"):
        print(f"DPO {name}:", mean_and_error(final[name], is_rate=name == "rewards/accuracies"))


if __name__ == "__main__":
    main()
