"""Train a model: check the config, prepare the data once, and start a trainer in each worker.

    python train.py experiment=demo                    # on a laptop
    python train.py experiment=qwen3_dpo_lora dry_run=rtx4090
    python train.py model.name_or_path=<model> datasets=[pairs.jsonl] loss=dpo
    python train.py model=pythia28 loss=sft local_run_dir=runs/sft
    python train.py model=pythia28 loss=dpo model.archive=runs/sft/LATEST
    python train.py -m experiment=demo loss=dpo loss.beta=0.1,0.5 seed=0,1

The same command with the same local_run_dir resumes. resume_from=<a checkpoint> goes on under other settings.
-m runs a sweep.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from omegaconf import DictConfig, OmegaConf

from leandpo.batching import is_online
from leandpo.data.prepared import PreparedData
from leandpo.migrate import data_of_run
from leandpo.runtime.checks import Checked, check_config, check_models, check_new_run, check_unedited, trainer_class
from leandpo.runtime.folders import claim_folder, get_local_dir, locked, name_run
from leandpo.runtime.going_on import inherit, start_from
from leandpo.runtime.job import Job, make_job
from leandpo.runtime.launch import count_workers, launch
from leandpo.runtime.settings import OF_DATA, check_same_numbers, differing, resolve
from leandpo.runtime.sweep import Runs, telling_how
from preference_datasets import prepare_data
from utils import run_with_hydra


def prepare(config: DictConfig, cleanup: ExitStack) -> Job | None:
    """Everything that happens once and needs no weights. None if there is nothing to train."""
    if config.dry_run:
        dry_run(config)
        return None
    run_dir, cache_dir = name_run(config), get_local_dir(config.local_dirs)
    cleanup.enter_context(locked(run_dir))
    with telling_how(config, run_dir):
        saved = claim_folder(config, run_dir)
        parent = inherit(config, saved, run_dir)
        if saved:
            check_same_numbers(saved, config)
        checked = check_models(config, count_workers(config), reward_function(config))
        if not saved:
            check_new_run(config, checked)
        todays = partial(tokenize, config, checked, cache_dir)
        on_same_data = parent if parent and not differing(config, parent, OF_DATA) else None
        data = data_of_run(todays, config, saved, on_same_data, checked.tokenizer, checked.needs.data, cache_dir)
        return make_job(config, checked, data, cache_dir, saved, parent)


def reward_function(config: DictConfig) -> tuple[ModuleType, str] | None:
    if config.online.reward_function is None:
        return None
    from leandpo.online import reward_of  # here and below, so that a fork can delete that file

    reward: Any = reward_of(config)
    return reward.module, reward.name.rpartition(".")[2]


def tokenize(config: DictConfig, checked: Checked, cache_dir: Path) -> PreparedData:
    needs = checked.needs
    if not is_online(config):
        return prepare_data(config, checked.tokenizer, needs.data, needs.columns, cache_dir, needs)
    from leandpo.online import prepare_prompts

    return prepare_prompts(config, checked.tokenizer, needs, cache_dir)


def dry_run(config: DictConfig) -> Any:
    from leandpo.runtime.dry_run import count_planned_workers, show_plan

    parent = inherit(config, None, Path())
    checked, cache_dir = check_models(config, count_planned_workers(config)), get_local_dir(config.local_dirs)
    check_new_run(config, checked)
    run_dir = None if config.local_run_dir is None else name_run(config)
    data = tokenize(config, checked, cache_dir)
    if parent:
        OmegaConf.update(config, "run_info.start", asdict(start_from(config, parent, data)), force_add=True)
    return show_plan(config, checked, data, run_dir, cache_dir)


def work(job: Job) -> None:
    if count_workers(job.config) > 1:
        check_unedited(job.config)
    trainer_class(job.config)(job).train()


def run(config: DictConfig, work: Callable[[Job], None] = work) -> None:
    resolve(config)  # workers cannot resolve ${hydra:...}
    check_config(config)
    with ExitStack() as cleanup:
        launch(config, partial(prepare, cleanup=cleanup), work)


if __name__ == "__main__":
    runs = Runs(run)
    run_with_hydra(runs.start, "config", checks_keys=False)  # a new run checks them, once it knows its trainer
    runs.report_failures()
