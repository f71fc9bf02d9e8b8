"""How a run starts: the job that is made for the workers, their joining up, and what they say of the set-up."""

import logging
import math
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from omegaconf import DictConfig, OmegaConf, open_dict
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from leandpo import devices
from leandpo.architecture import count_frozen, head_of
from leandpo.batching import Batches, Schedule, is_online, n_tokens
from leandpo.data.prepared import Examples, PreparedData
from leandpo.errors import UserError
from leandpo.loss_api import Loss, Needs
from leandpo.loss_optimizer import trained_weights
from leandpo.model.adapters import has_adapter
from leandpo.model.checkpoint_info import BESIDE_THE_MODEL, check_whole
from leandpo.model.precision import Precision
from leandpo.model.weights import Source, check_base
from leandpo.optimizers import count_warmup
from leandpo.parallel import World
from leandpo.redaction import learn_secrets
from leandpo.reference import moves
from leandpo.runtime import checkpoints, console, disk, provenance
from leandpo.runtime.checks import Checked
from leandpo.runtime.earlier_settings import OLD_WARMUP
from leandpo.runtime.folders import FORMAT_VERSION, describe_run, earlier_config, keep_prompts, write_config
from leandpo.runtime.provenance import Code, record_start
from leandpo.runtime.settings import escaped


@dataclass(frozen=True)
class Job:
    config: DictConfig  # resolved, with `run_info`
    run_dir: Path
    cache_dir: Path
    data: PreparedData
    tokenizer: PreTrainedTokenizerBase
    policy: Source  # the start weights
    reference: Source | None
    trains_new_tokens: bool  # whether the tokenizer has tokens that the base model was not trained with
    max_length: int  # the config's, or where that is null, the most that the models take
    checkpoint: Path | None  # to resume from
    base_identity: dict[str, str | None] | None = None  # what a checkpoint records of the weights under its adapter
    frozen: dict[str, Source] = field(default_factory=dict)  # by their names in model.frozen


def make_job(config: DictConfig, checked: Checked, data: PreparedData, run_dir: Path, cache_dir: Path) -> Job | None:
    """Check the run against what its folder holds, and record this start there. None if it has finished."""
    policy, reference = checked.policy, checked.reference
    sources = {"start weights": policy, **({"reference": reference} if reference else {})}
    sources |= {provenance.FROZEN + name: source for name, source in checked.frozen.items()}
    if is_online(config) and config.online.reward_model is not None:
        sources["reward model"] = Source(str(config.online.reward_model), trust_remote_code=policy.trust_remote_code)
    saved, final = earlier_config(run_dir), run_dir / checkpoints.FINAL
    checkpoint = final if final.exists() else next(reversed(checkpoints.step_folders(run_dir)), None)
    with ThreadPoolExecutor(1) as pool:  # the checkpoint is hashed while the start weights are
        unused = BESIDE_THE_MODEL if checkpoint == final else ("policy.pt",)  # which is written again
        checking = pool.submit(check_whole, checkpoint, unused) if checkpoint else None
        if saved:
            otherwise = "choose a new local_run_dir"
            provenance.check_same_inputs(saved.run_info, data.fingerprint, sources, run_dir, otherwise)
        else:
            _check_new_run(config, checked, data, sources)
        if checking:
            checking.result()
    examples = checkpoints.read_progress(checkpoint).examples if checkpoint else 0
    if examples:
        provenance.check_same_code(saved.run_info, checked.code, examples, run_dir)
    if checkpoint == final:
        print(f"The run in {run_dir} has already finished.")
        return None
    n_trained = disk.count_trained(config, checked.skeletons[policy], checked.trains_new_tokens)
    n_frozen = count_frozen(checked.skeletons[policy])
    disk.check_room(config, n_trained, Schedule.of(config, len(data.train)), run_dir, n_frozen)

    base = replace(policy, adapter=None)
    base_identity = {"run_dir": str(run_dir), "base_fingerprint": base.fingerprint(), "base_revision": base.revision()}
    job = Job(
        config=config,
        run_dir=run_dir,
        cache_dir=cache_dir,
        data=data,
        tokenizer=checked.tokenizer,
        policy=policy,
        reference=reference,
        trains_new_tokens=checked.trains_new_tokens,
        max_length=checked.max_length,
        checkpoint=checkpoint,
        base_identity=base_identity,
        frozen=checked.frozen,
    )
    _record(job, saved, checked.code, sources, examples)
    _announce(job)
    return job


def _check_new_run(config: DictConfig, checked: Checked, data: PreparedData, sources: dict[str, Source]) -> None:
    for source in dict.fromkeys(sources.values()):
        source.check_whole()
        check_base(source, config.get("allow_other_base", False))
    if repeated := OmegaConf.select(config, "run_info.repeats", default=None):  # by repeat.py
        info = config.run_info
        known = {kind: source for kind, source in sources.items() if kind in info.fingerprints}
        provenance.check_same_inputs(info, data.fingerprint, known, repeated, "start a new run with train.py")
        if (edited := provenance.edited_code(info, checked.code, examples=1)) != []:
            change = f"the code of the {' and the '.join(edited)} changed" if edited else "leandpo was upgraded"
            if info.get("needs_its_code") and "code" in info:
                raise UserError(
                    f"{change} since {repeated} began, in a file that it did not record: leave out --its-code"
                )
            print(f"WARNING: {change} since {repeated} began. repeat.py --its-code runs the code that it had.")
        if len(provenance.history_before(info, math.inf)) > 1:
            print(f"WARNING: {repeated} was resumed with other code, so no one version of it gives the same numbers.")
        now = describe_run({})["versions"]
        if other := [f"{name} {version}" for name, version in info.versions.items() if now.get(name) != version]:
            print(f"WARNING: {repeated} ran with {', '.join(other)}. Its starts.jsonl lists every package.")


def _record(job: Job, saved: Any, code: Code, sources: dict[str, Source], examples: int) -> None:
    config, data, run_dir = job.config, job.data, job.run_dir
    revisions = {source.base: revision for source in sources.values() if (revision := source.revision())}
    fingerprints = {"data": data.fingerprint} | {kind: source.fingerprint() for kind, source in sources.items()}
    info = describe_run(fingerprints) | {"hub_revisions": revisions}
    if saved and examples:
        info = dict(saved.run_info)
    elif saved:  # it starts again from nothing, as the same run
        info |= {key: saved.run_info[key] for key in ("id", OLD_WARMUP) if key in saved.run_info}
    history = provenance.history_before(saved.run_info, examples) if saved else []
    info |= {"format_version": FORMAT_VERSION, "token_rules": data.rules, "cwd": escaped(os.getcwd())}
    info["code"] = provenance.history_with(history, code, examples)
    info["fingerprints"] = info.pop("fingerprints")  # last, so that a file that was cut short lacks them
    with open_dict(config):
        config.pop("run_info", None)
        config.run_info = info
    learn_secrets(OmegaConf.to_container(config, resolve=True))
    write_config(run_dir, config)  # first, as it marks the other files as ours
    record_start(run_dir, code, examples, revisions)
    keep_prompts(run_dir, data)
    console.copy_to(run_dir)


def _announce(job: Job) -> None:
    config, policy = job.config, job.policy
    print(f"Run folder: {job.run_dir}")
    if config.model.archive is not None:
        print(f"Starting from {config.model.archive}, a {policy.config().model_type} model.")
    elif job.reference:
        print(f"No model.archive: starting from {policy.base} itself, which should be an instruct or SFT model.")
    n_updates = len(Schedule.of(config, len(job.data.train)))
    if moves(config) and (every := config.reference_update.every) >= n_updates:
        print(f"WARNING: the reference will never move: reference_update.every={every}, of {n_updates} updates.")
    longest = job.data.train.lengths.sum(1).max()
    if longest > (config.get("micro_batch_tokens") or math.inf):
        print(f"Examples have up to {longest} tokens. One that is above micro_batch_tokens is a micro-batch by itself.")


def join_workers(config: DictConfig, tp_size: int) -> World:
    transformers.logging.disable_progress_bar()
    logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)  # advice on gathering to save
    world = World.join(tp_size, config.worker_timeout_secs, config.trainer.get("cp_size", 1))
    devices.set_up(world.device, tf32=config.model.get("tf32", True))
    world.check_links(seconds=max(60, config.worker_timeout_secs / 60))
    return world


def describe_workers(config: DictConfig, world: World) -> str:
    """The devices and the precision, and a hint for each setting that wastes them."""
    device, dtype = world.device, Precision.of_policy(config.model).compute
    is_fast = devices.has_bfloat16_kernels(device)
    precision = str(dtype).removeprefix("torch.")
    if dtype == torch.float32 and devices.uses_tf32(device):
        precision += " with TF32"
    lines = [f"Workers: {world.mesh.size()} x {devices.name_of(device)}, computing in {precision}."]
    if dtype == torch.float32 and is_fast:
        lines.append("model.fsdp_policy_mp=bfloat16 is faster, and checks at its start whether it suits this model.")
    if dtype != torch.float32 and devices.emulates_bfloat16(device):
        lines.append("This GPU only emulates bfloat16: float32 is faster on it, and more exact.")
    if config.batch_size < world.dp_size:
        idle = (world.dp_size - config.batch_size) * world.cp_size
        lines.append(f"batch_size={config.batch_size} counts over all workers, so {idle} of them get no example.")
    return "\n".join(lines)


def describe_updates(config: DictConfig, batches: Batches) -> str:
    if not (n_updates := len(batches)):
        return "Updates: none, so this run only evaluates."
    schedule, unit = batches.schedule, "prompts" if batches.samples_online else "examples"
    amount = f"{schedule.n_examples:,} {unit}"
    if batches.samples_online:  # its examples hold the longest samples that may be drawn
        amount += f" and at most {_count_tokens(batches):,} tokens"
    elif type(batches) is Batches:  # a fork's may draw any examples
        amount += f" and {_count_tokens(batches):,} tokens"
    updates = f"Updates: {n_updates:,} at batch size {schedule.full_batch_size:,}, on {amount}."
    return f"{updates}\nLearning rate: {describe_learning_rate(config, n_updates)}."


def _count_tokens(batches: Batches) -> int:
    examples, schedule = batches.examples, batches.schedule
    tokens = examples.lengths.sum(1) if isinstance(examples, Examples) else np.array(list(map(n_tokens, examples)))
    n_epochs, rest = divmod(schedule.n_examples, schedule.epoch_size)
    return int(n_epochs * tokens.sum() + tokens[schedule.shuffle(n_epochs)[:rest]].sum())


def describe_learning_rate(config: DictConfig, n_updates: int) -> str:
    n_warmup = count_warmup(config, n_updates)
    warmup = f"after a warm-up of {n_warmup:,} update{'s' * (n_warmup > 1)}" if n_warmup else "with no warm-up"
    return f"{config.lr:g} for {config.optimizer}, {config.lr_schedule} {warmup}"


def describe_parameters(config: DictConfig, model: PreTrainedModel, loss: Loss) -> str:
    weights = {weight for weight in model.parameters() if weight.requires_grad}
    if not Needs(loss).logps:  # the LM head never runs, so it learns only if it is tied to the embeddings
        weights -= set(head_of(model).parameters()) - set(model.get_input_embeddings().parameters())
    text = f"Trained parameters: {sum(weight.numel() for weight in weights):,}"
    if has_adapter(config):
        text += f", with adapter={config.adapter.name}"
    if n_of_loss := sum(weight.numel() for weight in trained_weights(loss).values()):
        text += f", and {n_of_loss:,} in the loss"
    return f"{text}."
