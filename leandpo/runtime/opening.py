"""A worker's first steps: joining the others, making the loss, and saying what the run will do."""

import logging

import numpy as np
import torch
import torch.distributed as dist
import transformers
from omegaconf import DictConfig
from transformers import PreTrainedModel

from leandpo import devices
from leandpo.architecture import head_of
from leandpo.batching import Batches, is_online, n_tokens
from leandpo.data.prepared import Examples
from leandpo.errors import UserError
from leandpo.loss_api import Loss, Needs
from leandpo.loss_config import build_for_model, watch_first_micro_batch
from leandpo.model import reward_head
from leandpo.model.adapters import has_adapter
from leandpo.model.classes import skeleton
from leandpo.model.precision import Precision
from leandpo.optimizers import count_warmup
from leandpo.parallel import World
from leandpo.runtime.job import Job


def join_workers(job: Job, tp_size: int) -> World:
    transformers.logging.disable_progress_bar()
    logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)  # advice on gathering to save
    world = World.join(tp_size, job.config.worker_timeout_secs, job.config.trainer.get("cp_size", 1))
    devices.set_up(world.device, tf32=job.config.model.tf32)
    world.check_links(seconds=max(60, job.config.worker_timeout_secs / 60))
    job.data.watch()
    return world


def skeleton_of(job: Job) -> PreTrainedModel:
    return skeleton(job.policy.config(), job.policy.trust_remote_code)


def load_loss(job: Job, world: World) -> Loss:
    loss = build_for_model(job.config, skeleton_of(job), job.tokenizer)
    if loss.trains_classifier and world.is_main:
        loss.load_state_dict(reward_head.stored_in(job.policy), strict=False)
    for weight in loss.to(world.loss_device).parameters():
        dist.broadcast(weight.data, src=0)
    if not job.checkpoint:
        watch_first_micro_batch(loss, world.loss_device)
    return loss


def check_and_describe(job: Job, world: World, batches: Batches) -> None:
    """The devices, the precision and the updates, with a hint for each setting that wastes the devices."""
    config, device, schedule = job.config, world.device, batches.schedule
    if is_online(config) and not batches.samples_online:
        raise UserError("online.n_samples is set, but the trainer's make_batches gives no OnlineBatches")
    dtype = Precision.of_policy(config.model).compute
    precision = str(dtype).removeprefix("torch.") + " with TF32" * (
        dtype == torch.float32 and devices.uses_tf32(device)
    )
    world.say(f"Workers: {world.mesh.size()} x {devices.name_of(device)}, computing in {precision}.")
    if dtype == torch.float32 and devices.has_bfloat16_kernels(device):
        world.say("model.fsdp_policy_mp=bfloat16 is faster, and checks at its start whether it suits this model.")
    if dtype != torch.float32 and devices.emulates_bfloat16(device):
        world.say("This GPU only emulates bfloat16: float32 is faster on it, and more exact.")
    if (n_idle := (world.dp_size - config.batch_size) * world.cp_size) > 0:
        world.say(f"batch_size={config.batch_size} counts over all workers, so {n_idle} of them get no example.")
    if not batches:
        return world.say("Updates: none, so this run only evaluates.")

    amount = f"{schedule.n_examples:,} {'prompts' if batches.samples_online else 'examples'}"
    if batches.samples_online or type(batches) is Batches:  # a fork's may draw any examples
        examples, (n_epochs, rest) = batches.examples, divmod(schedule.n_examples, schedule.epoch_size)
        tokens = examples.lengths.sum(1) if isinstance(examples, Examples) else np.array(list(map(n_tokens, examples)))
        total = n_epochs * tokens.sum() + tokens[schedule.shuffle(n_epochs)[:rest]].sum()
        amount += f" and {'at most ' if batches.samples_online else ''}{total:,} tokens"
    world.say(f"Updates: {len(batches):,} at batch size {schedule.full_batch_size:,}, on {amount}.")
    n_warmup = count_warmup(config, len(batches))
    warmup = f"after a warm-up of {n_warmup:,} update{'s' * (n_warmup > 1)}" if n_warmup else "with no warm-up"
    world.say(f"Learning rate: {config.lr:g} for {config.optimizer}, {config.lr_schedule} {warmup}.")


def describe_parameters(config: DictConfig, model: PreTrainedModel, loss: Loss) -> str:
    weights = {weight for weight in model.parameters() if weight.requires_grad}
    if not Needs(loss).logps:  # the LM head never runs, so it learns only if it is tied to the embeddings
        weights -= set(head_of(model).parameters()) - set(model.get_input_embeddings().parameters())
    text = f"Trained parameters: {sum(weight.numel() for weight in weights):,}"
    text += f", with adapter={config.adapter.name}" if has_adapter(config) else ""
    n_of_loss = sum(weight.numel() for weight in loss.parameters() if weight.requires_grad)
    return f"{text}, and {n_of_loss:,} in the loss." if n_of_loss else f"{text}."
