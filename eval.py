"""Sample from a run's checkpoints on held-out prompts, and measure KL, length, reward and win rate.

    python eval.py run=runs/dpo n_prompts=256 max_new_tokens=64 temperatures=[1.0] reward_model=<name>

The results go to eval.jsonl in each run's folder. config/eval.yaml and docs/evaluation.md have the options.
"""

from pathlib import Path
from typing import Any

import hydra
import transformers
from omegaconf import DictConfig, OmegaConf

from leandpo.errors import UserError
from leandpo.evaluation.frontier import Evaluator
from leandpo.evaluation.memo import Memo
from leandpo.evaluation.options import check_options, explaining_failures
from leandpo.evaluation.prompts import Prompt, Splits, read_prompts
from leandpo.evaluation.runs import Run, find_runs
from preference_datasets import dataset_names, find_splits
from utils import get_local_dir, run_script


def held_out_prompts(run: Run, options: DictConfig, known: dict[str, list[Prompt]]) -> list[Prompt]:
    """`known` spares the runs of a sweep from reading the same data again."""
    trained_on = dataset_names(run.config.datasets)
    names = trained_on if options.datasets is None else dataset_names(options.datasets)
    sources: Any = OmegaConf.merge(run.config.sources, options.sources)
    if (key := repr([names, trained_on, sources, run.config.n_eval_examples > 0])) in known:
        return known[key]
    downloads = str(get_local_dir(run.config.local_dirs) / "datasets")
    datasets: list[Splits] = []
    for name in names:
        train, test = find_splits(name, sources, downloads, with_test=True)
        if test is None and Path(name).name not in [Path(each).name for each in trained_on]:
            print(f"{name} has no test split and is not among the run's datasets, so all of it counts as held out.")
            test = train
        elif test is None and run.config.n_eval_examples == 0:
            raise UserError(f"{run.folder} held out nothing of {name}: name other prompts with datasets=[...]")
        datasets.append((train, test))
    return known.setdefault(key, read_prompts(datasets, held_out=True))


def evaluate(options: DictConfig) -> None:
    check_options(options)
    if options.run is None:
        raise UserError("name a run's folder, a checkpoint or a sweep's folder, as in run=runs/dpo")
    runs = find_runs(options.run)
    if not any(run.checkpoints for run in runs):
        raise UserError(f"{options.run} has no checkpoint")
    evaluator, plans, known = Evaluator(options), [], dict[str, list[Prompt]]()
    for run in runs:
        if run.checkpoints:
            plans.append(evaluator.plan(run, held_out_prompts(run, options, known)))
        else:
            print(f"{run.folder} has no checkpoint yet, and is left out.")

    transformers.logging.disable_progress_bar()
    memos: list[Memo] = []
    with explaining_failures():
        for plan in plans:
            memos.append(Memo(plan.folder, others=list(memos)))
            evaluator.evaluate(plan, memos[-1])


@run_script
@hydra.main(version_base=None, config_path="config", config_name="eval")
@run_script
def main(options: DictConfig) -> None:
    evaluate(options)


if __name__ == "__main__":
    main()
