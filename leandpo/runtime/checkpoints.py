"""Writing a run's checkpoints. Each is written under another name and then renamed, so it is whole or absent.

step-<examples>/, BEST/ or LATEST/
    model or adapter, tokenizer, side files   see model/export.py
    README.md        the model card
    resume/          see state.py
    loss.pt          the state dict of a loss that has parameters, for its author to read
    leandpo.json     the format's version, the run's progress, and what an adapter has to be put on
    checksums.json   of every other file
    policy.pt        in LATEST only: the weights again, as the DPO paper's code saves them
"""

import json
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.checkpoint import CheckpointException

from leandpo import checksums, reward_model
from leandpo.errors import UserError
from leandpo.files import atomically, flush, is_failed_write, publish
from leandpo.logprobs import Scorer
from leandpo.loss_api import Loss
from leandpo.model.adapters import is_quantized
from leandpo.model.checkpoint_info import (
    BEST,
    CHECKPOINT_INFO,
    FINAL,
    FORMAT_VERSION,
    LOSS_WEIGHTS,
    UNFINISHED,
    Progress as Progress,
    step_folders,
)
from leandpo.model.export import Export
from leandpo.parallel import gather
from leandpo.runtime import model_card
from leandpo.runtime.job import Job
from leandpo.runtime.state import cause_of


@contextmanager
def writing(folder: Path) -> Iterator[Path]:
    """Yields a place for every worker to write, which becomes `folder` once all have finished."""
    # A new name each time: over NFS, other machines may still take the last one to mean the folder that it became.
    unfinished = folder.with_name(f"{UNFINISHED}-{gather(uuid.uuid4().hex)[0]}")
    try:
        yield unfinished
        # Each worker flushes and hashes what it wrote, which its machine still has in memory.
        shards = {name: re.match(r"resume/__(\d+)_", name) for name in checksums.files_in(unfinished)}
        own = [name for name, shard in shards.items() if dist.get_rank() == (int(shard[1]) if shard else 0)]
        for name in own:
            flush(unfinished / name)
        parts = gather(checksums.of_files(unfinished, own))
        if dist.get_rank() == 0:
            checksums.check_watched()  # nothing is kept that was computed from a damaged cache
            checksums.write(unfinished, {name: checksum for part in parts for name, checksum in part.items()})
            publish(unfinished, folder)
    except (Exception, CheckpointException) as error:
        if not (isinstance(error, CheckpointException) or is_failed_write(error)):
            raise
        shutil.rmtree(unfinished, ignore_errors=True)
        advice = "Is the disk full? Earlier checkpoints are whole"
        raise UserError(f"cannot write {folder} ({cause_of(error)}). {advice}") from None
    dist.barrier()


class Writer:
    """The first worker's part: all but resume/."""

    def __init__(self, job: Job, policy: Scorer, loss: Loss, n_updates: int) -> None:
        self.job, self.loss, self.n_updates, start = job, loss, n_updates, job.policy
        self.export = Export(start, policy.model, job.tokenizer, policy.peft_model)
        self.card = model_card.ModelCard(job, loss.trains_classifier)
        self.reading = reward_model.how_it_reads(job.data, job.config) if loss.trains_classifier else {}
        self.info = {
            "format_version": FORMAT_VERSION,
            "base": str(Path(start.base).resolve()) if Path(start.base).is_dir() else start.base,
            "base_archive": (start.state or start.base) if start.from_archive else None,
            # QLoRA: the dtype that the base had when it was rounded to 4 bits.
            "quantized_from": str(policy.compute_dtype).removeprefix("torch.") if is_quantized(job.config) else None,
            **job.base_identity,
            **self.reading,
        }

    def write(self, folder: Path, progress: Progress, weights: dict[str, Tensor]) -> None:
        of_loss = {name: value.cpu() for name, value in self.loss.state_dict().items() if isinstance(value, Tensor)}
        head = {reward_model.HEAD: of_loss[reward_model.HEAD]} if self.reading else {}
        self.export.write(folder, weights, head, self.reading)
        if list(self.loss.parameters()):
            with open(folder / LOSS_WEIGHTS, "wb") as file:  # so that a full disk is an OSError
                torch.save(of_loss, file)
        self.write_card(folder, progress, {})
        (folder / CHECKPOINT_INFO).write_text(json.dumps(self.info | {"progress": asdict(progress)}, indent=2))

    def write_card(self, folder: Path, progress: Progress, metrics: dict[str, float]) -> None:
        trained = f"{progress.updates:,} of the run's {self.n_updates:,} updates, on {progress.examples:,} examples"
        self.card.write(folder, trained, metrics)

    def keep_newest(self) -> None:
        count = self.job.config.keep_checkpoints
        for folder in step_folders(self.job.run_dir)[:-count] if count else []:
            shutil.rmtree(folder.rename(folder.with_name(UNFINISHED)))  # renamed first, so that it is never half there

    def keep_as_best(self, progress: Progress) -> None:
        """Should this be cut off, the resumed run evaluates that checkpoint again."""
        best, own = self.job.run_dir / BEST, self.job.run_dir / progress.folder_name
        with atomically(best, best.with_name(f"{UNFINISHED}-{BEST}")) as unfinished:
            shutil.copytree(own if own.exists() else str(self.job.checkpoint), unfinished)
            if best.exists():
                shutil.rmtree(best.rename(best.with_name(UNFINISHED)))

    def finish(self, progress: Progress, weights: dict[str, Tensor], metrics: dict[str, float]) -> Path:
        """The last checkpoint gets its evaluation's metrics and policy.pt, and a name that marks the run finished."""
        checksums.check_watched()
        folder = self.job.run_dir / progress.folder_name
        if weights:
            with atomically(folder / "policy.pt", folder / "policy.tmp") as unfinished, open(unfinished, "wb") as file:
                torch.save({"step_idx": progress.examples, "state": weights, "metrics": metrics}, file)
        self.write_card(folder, progress, metrics)
        changed = [model_card.FILE, "policy.pt"] if weights else [model_card.FILE]
        checksums.write(folder, checksums.read(folder) | checksums.of_files(folder, changed))
        return folder.rename(folder.with_name(FINAL))
