"""Compose and check the config, prepare the data once, and start a trainer in each worker.

python train.py model=pythia28 datasets=[hh] loss=sft trainer=FSDPTrainer
python train.py model=pythia28 datasets=[hh] loss=dpo trainer=FSDPTrainer model.archive=<that run>/LATEST
"""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import hydra
import transformers
from omegaconf import DictConfig, OmegaConf, open_dict

import utils
from leandpo import cards, checkpoints, disk, plan
from leandpo.batching import Schedule
from leandpo.errors import UserError
from leandpo.job import Checked, Job, check_config, check_model, run_length, vocabulary_of
from leandpo.launch import count_workers, launch
from leandpo.losses import build_loss
from leandpo.metrics import METRICS
from leandpo.sources import checkpoint_info, policy_source, reference_source, tokenizer_for
from preference_datasets import prepare_data


def check_models(config: DictConfig, n_workers: int) -> Checked:
    loss = build_loss(config.loss)
    trainer: Any = hydra.utils.get_class(config.trainer._target_)
    policy = policy_source(config.model)
    reference = reference_source(config.model) if loss.needs_reference else None
    if config.model.reference is not None and reference is None:
        raise UserError(f"model.reference is set, but loss={config.loss.name} uses no reference")
    if hasattr(loss, "vocab_term") and reference is None:
        raise UserError(f"{type(loss).__name__}.vocab_term takes the reference's distribution: set needs_reference")
    skeletons = {}
    for source in dict.fromkeys(filter(None, [policy, reference])):
        skeletons[source] = check_model(config, source, is_policy=source == policy)
        trainer.check(config, skeletons[source], n_workers)
    tokenizer = tokenizer_for(config.model)
    other_tokens = vocabulary_of(reference) if reference and reference != policy else None
    if other_tokens and not other_tokens.items() <= tokenizer.get_vocab().items():
        raise UserError(f"model.reference={config.model.reference} has another vocabulary than the policy")
    known_tokens = vocabulary_of(policy) if config.adapter.name != "none" else None
    n_known = len(known_tokens) if known_tokens else policy.config().get_text_config().vocab_size
    return Checked(loss, policy, reference, skeletons, tokenizer, len(tokenizer) > n_known)


def prepare(config: DictConfig, cleanup: ExitStack) -> Job | None:
    """Everything that happens once and needs no weights. None if there is nothing to train."""
    if config.get("dry_run"):
        dry_run(config)
        return None
    checked = check_models(config, count_workers(config))
    policy, reference = checked.policy, checked.reference

    run_dir, cache_dir = utils.name_run(config), utils.get_local_dir(config.local_dirs)
    cleanup.enter_context(utils.locked(run_dir))
    if saved := earlier_config(run_dir):
        utils.check_same_numbers(saved, config)
    if (run_dir / checkpoints.FINAL).exists():
        print(f"The run in {run_dir} has already finished.")
        return None

    data = prepare_data(config, checked.tokenizer, checked.loss.data, checked.loss.columns, cache_dir)
    fingerprints = {"data": data.fingerprint, "start weights": policy.fingerprint()}
    if reference:
        fingerprints["reference"] = fingerprints["start weights"] if reference == policy else reference.fingerprint()
    if saved and (changed := [key for key in fingerprints if saved.run_info.fingerprints[key] != fingerprints[key]]):
        raise UserError(f"the {' and '.join(changed)} changed since {run_dir} began. Choose a new local_run_dir")
    schedule = Schedule(len(data.train), run_length(config, len(data.train)), config.batch_size, config.seed)
    disk.check_room(
        config, disk.count_trained(config, checked.skeletons[policy], checked.trains_new_tokens), schedule, run_dir
    )
    with open_dict(config):
        config.run_info = saved.run_info if saved else utils.describe_run(fingerprints)
    utils.write_config(run_dir, config)

    print(f"Run folder: {run_dir}")
    if config.model.archive is not None:
        print(f"Starting from {config.model.archive}, a {policy.config().model_type} model.")
    elif reference:
        print(f"No model.archive: starting from {policy.base} itself. The usual start is an SFT run's LATEST.")
    trained_on = checkpoint_info(Path(policy.adapter)).get("base") if policy.adapter else None
    if trained_on not in (None, policy.base, str(Path(policy.base).resolve())):
        print(f"The adapter in model.archive was trained on {trained_on}, and is put on {policy.base}.")
    if (longest := data.train.lengths.sum(1).max()) > (config.get("micro_batch_tokens") or longest):
        print(f"Examples have up to {longest} tokens. One that is above micro_batch_tokens is a micro-batch by itself.")
    checkpoint = next(reversed(checkpoints.step_folders(run_dir)), None)
    return Job(
        config, run_dir, cache_dir, data, checked.tokenizer, policy, reference, checked.trains_new_tokens, checkpoint
    )


def dry_run(config: DictConfig) -> plan.Plan:
    n_workers = cards.count_planned_workers(config)
    checked, cache_dir = check_models(config, n_workers), utils.get_local_dir(config.local_dirs)
    data = prepare_data(config, checked.tokenizer, checked.loss.data, checked.loss.columns, cache_dir)
    card = cards.find_card(config, n_workers)
    trainer: Any = hydra.utils.get_class(config.trainer._target_)
    setup = plan.setup_of(config, checked, trainer.tp_size(config, n_workers), n_workers, card)
    planned = plan.Planner(config, data, checked.skeletons[checked.policy], card).plan(setup)
    is_named = config.local_run_dir is not None
    folder = utils.get_local_dir([str(utils.name_run(config))]) if is_named else cache_dir
    print(plan.describe(planned, card, n_workers, folder))
    if is_named:
        plan.write(planned, folder)
    return planned


def earlier_config(run_dir: Path) -> Any:
    """The config of the run in this folder, unless that run never got as far as an update."""
    metrics = run_dir / METRICS
    has_checkpoints = checkpoints.step_folders(run_dir) or (run_dir / checkpoints.FINAL).exists()
    if not has_checkpoints and not (metrics.exists() and "loss/train" in metrics.read_text()):
        return None
    if not (run_dir / "config.yaml").exists() or "run_info" not in (saved := utils.read_config(run_dir)):
        raise UserError(f"{run_dir} holds a run that cannot be resumed; model.archive can start from its weights")
    return saved


def work(job: Job) -> None:
    transformers.logging.disable_progress_bar()
    logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)  # advice on gathering to save
    hydra.utils.get_class(job.config.trainer._target_)(job).train()


def run(config: DictConfig, work: Callable[[Job], None] = work) -> None:
    OmegaConf.resolve(config)  # workers cannot resolve ${hydra:...}
    check_config(config)
    with ExitStack() as cleanup:
        launch(config, partial(prepare, cleanup=cleanup), work)


@utils.run_script
@hydra.main(version_base=None, config_path="config", config_name="config")
@utils.run_script
def main(config: DictConfig) -> None:
    run(config)


if __name__ == "__main__":
    main()
