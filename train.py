"""Train a model: check the config, prepare the data once, and start a trainer in each worker.

    python train.py experiment=demo                    # on a laptop
    python train.py experiment=qwen3_dpo_lora dry_run=rtx4090
    python train.py model.name_or_path=<model> datasets=[pairs.jsonl] loss=dpo
    python train.py model=pythia28 loss=sft local_run_dir=runs/sft
    python train.py model=pythia28 loss=dpo model.archive=runs/sft/LATEST
    python train.py -m experiment=demo loss=dpo loss.beta=0.1,0.5 seed=0,1

The same command with the same local_run_dir resumes. -m runs a sweep.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from leandpo.cli import answer_help

if __name__ == "__main__":  # before the imports, which take seconds
    answer_help(__doc__, "config")

import hydra
from omegaconf import DictConfig

import utils
from leandpo.batching import is_online
from leandpo.data.prepared import PreparedData
from leandpo.runtime.checks import Checked, check_config, check_models, check_new_run, trainer_class
from leandpo.runtime.earlier_tokens import data_of_run
from leandpo.runtime.folders import claim_folder
from leandpo.runtime.job import Job, make_job
from leandpo.runtime.launch import count_workers, launch
from leandpo.runtime.settings import resolve
from leandpo.runtime.sweep import run_or_queue
from preference_datasets import prepare_data


def prepare(config: DictConfig, cleanup: ExitStack) -> Job | None:
    """Everything that happens once and needs no weights. None if there is nothing to train."""
    if config.get("dry_run"):
        dry_run(config)
        return None
    run_dir, cache_dir = utils.name_run(config), utils.get_local_dir(config.local_dirs)
    cleanup.enter_context(utils.locked(run_dir))
    is_resumed = claim_folder(config, run_dir)
    checked = check_models(config, count_workers(config), online_code(config))
    if not is_resumed:
        check_new_run(config, checked)
    data = data_of_run(partial(tokenize, config, checked, cache_dir), config, checked, run_dir, cache_dir)
    return make_job(config, checked, data, run_dir, cache_dir)


def online_code(config: DictConfig) -> tuple:
    if not is_online(config):
        return ()
    from leandpo.online.prompts import code_of

    return code_of(config)


def tokenize(config: DictConfig, checked: Checked, cache_dir: Path) -> PreparedData:
    needs = checked.needs
    if is_online(config):
        from leandpo.online.prompts import prepare_prompts

        return prepare_prompts(config, checked.tokenizer, needs, cache_dir)
    return prepare_data(config, checked.tokenizer, needs.data, needs.columns, cache_dir, needs)


def dry_run(config: DictConfig) -> Any:
    from leandpo.planning import cards, plan  # only here, so that a fork can delete that folder

    checked = check_models(config, cards.count_planned_workers(config))
    check_new_run(config, checked)
    cache_dir = utils.get_local_dir(config.local_dirs)
    data = tokenize(config, checked, cache_dir)
    run_dir = None if config.local_run_dir is None else utils.name_run(config)
    return plan.show_plan(config, checked, data, run_dir, cache_dir)


def work(job: Job) -> None:
    trainer = trainer_class(job.config)(job)
    trainer.train()


def run(config: DictConfig, work: Callable[[Job], None] = work) -> None:
    resolve(config)  # workers cannot resolve ${hydra:...}
    check_config(config)
    with ExitStack() as cleanup:
        launch(config, partial(prepare, cleanup=cleanup), work)


@utils.run_script
@hydra.main(version_base=None, config_path="config", config_name="config")
@utils.run_script
def main(config: DictConfig) -> None:
    run_or_queue(run, config)  # a sweep's runs wait until Hydra has composed them all


if __name__ == "__main__":
    main()
