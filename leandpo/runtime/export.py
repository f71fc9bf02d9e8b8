"""The part of a checkpoint that other tools open: the model or adapter, its tokenizer, side files and card."""

from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from leandpo.model import adapters, loading, reward_head, side_files
from leandpo.model.checkpoint_info import LOSS_WEIGHTS
from leandpo.runtime import checkpoints
from leandpo.runtime.model_card import ModelCard

if TYPE_CHECKING:
    from leandpo.runtime.base import TrainerBase


class Export:
    """What is the same in every checkpoint. It is read as the run starts, so that no save needs the start model."""

    def __init__(self, trainer: "TrainerBase") -> None:
        job, model = trainer.job, trainer.policy.model
        self.side_files = side_files.read(job.policy, job.tokenizer)
        self.skipped_weights = {} if trainer.peft_model else loading.skipped_weights(job.policy, model)
        self.card = ModelCard(job, len(trainer.batches), trainer.needs.classifier)

    def write(self, trainer: "TrainerBase", state: dict[str, Tensor], folder: Path) -> set[str]:
        """Returns the trained weights that a resumed run can read from it."""
        job, own_code = trainer.job, trainer.job.policy.trust_remote_code
        loss_state = trainer.loss.state_dict() if trainer.loss_optimizer.weights else {}
        of_loss = {name: value.cpu() for name, value in loss_state.items()}
        as_classifier = reward_head.how_it_reads(job.data, job.config) if trainer.needs.classifier else {}
        if trainer.peft_model:
            adapters.save_adapter(trainer.peft_model, state, folder, job.policy.base)
        else:
            model, weights = trainer.policy.model, state | self.skipped_weights
            weights |= {reward_head.HEAD: of_loss[reward_head.HEAD]} if as_classifier else {}
            checkpoints.export_model(folder, model.config, weights, job.tokenizer, own_code, like=model)
            if as_classifier:
                reward_head.describe_as_classifier(folder, job.tokenizer, as_classifier)
        if of_loss:
            with open(folder / LOSS_WEIGHTS, "wb") as file:  # so that a full disk is an OSError
                torch.save(of_loss, file)
        job.tokenizer.save_pretrained(folder)
        side_files.write(folder, self.side_files)
        self.card.write(folder, trainer.progress)
        # QLoRA: the dtype that the base had when it was rounded to 4 bits.
        dtype = str(trainer.policy.compute_dtype).removeprefix("torch.") if adapters.is_quantized(job.config) else None
        more = {**(job.base_identity or {}), **as_classifier, "quantized_from": dtype}
        checkpoints.write_info(folder, trainer.progress, job.policy, more)
        # A fork that gathers something else, such as smaller or averaged weights, must not resume from that.
        definers = [kind for kind in type(trainer).__mro__ if "gather_state_dict" in vars(kind)]
        is_overridden = len(definers) > 2  # TrainerBase and BasicTrainer
        return set() if is_overridden else checkpoints.exported_exactly(folder, state, own_code)
