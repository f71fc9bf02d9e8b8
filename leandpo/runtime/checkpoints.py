"""Writing a run's checkpoints, and resuming from one. Each is renamed once it is written, so it is whole or absent.

step-<examples>/, BEST/ or LATEST/
    model or adapter, tokenizer, side files   see model/export.py
    README.md        the model card
    resume/          the optimiser's and a fork's state, under names that no sharding changes
    loss.pt          the state dict of a loss that has parameters, for its author to read
    leandpo.json     the format's version, the run's progress, and what an adapter has to be put on
    trained_ids.npy  hashes of the prompts of this run and of those that led to it
    checksums.json   of every other file
    policy.pt        in LATEST only: the weights again, as the DPO paper's code saves them
"""

import io
import json
import pickle
import re
import shutil
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.planner import ReadItem
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves, tree_map
from transformers import logging

from leandpo import checksums, reward_model
from leandpo.data.prompts import TRAINED
from leandpo.errors import UserError
from leandpo.files import atomically, flush, is_failed_write, publish
from leandpo.logprobs import Scorer
from leandpo.loss_api import Loss
from leandpo.model import adapters, loading
from leandpo.model.checkpoint_info import (
    ADAPTER_CONFIG,
    BEST,
    CHECKPOINT_INFO,
    FINAL,
    FORMAT_VERSION,
    LOSS_WEIGHTS,
    UNFINISHED,
    WAS_FINAL,
    Progress as Progress,
    prunable_folders,
    read_progress,
)
from leandpo.model.export import Export
from leandpo.model.weights import Source
from leandpo.parallel import World, gather, local, on_first_host, sharded_like, unsharded
from leandpo.runtime import model_card
from leandpo.runtime.job import Job

EXTRA, OWN_EXTRA = "resume/extra_state.pt", "resume/__{}_extra_state.pt"  # the first worker's, and another's
PLAIN = "keep the state in tensors, lists and dicts, or allow those with torch.serialization.add_safe_globals"
SETTINGS = {"params", "lr", "is_loss"}  # of a group of the optimiser, which come from the config
# All that a stored checkpoint's metadata may name.
RECORDS = "Metadata MetadataIndex StorageMeta TensorProperties _MEM_FORMAT_ENCODING"
RECORDS += " BytesStorageMetadata ChunkStorageMetadata TensorStorageMetadata"
ALLOWED = {
    *(f"torch.distributed.checkpoint.metadata.{name}" for name in RECORDS.split()),
    *(str(value) for value in vars(torch).values() if isinstance(value, torch.dtype)),
    *("torch.distributed.checkpoint.filesystem._StorageInfo", "torch.serialization._get_layout", "torch.Size"),
    *("pathlib.PosixPath", "pathlib._local.PosixPath"),
}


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
    except (Exception, dcp.CheckpointException) as error:
        if not (isinstance(error, dcp.CheckpointException) or is_failed_write(error)):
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
        is_quantized = adapters.is_quantized(job.config)
        self.info = {
            "format_version": FORMAT_VERSION,
            "base": str(Path(start.base).resolve()) if Path(start.base).is_dir() else start.base,
            "base_archive": (start.state or start.base) if start.from_archive else None,
            # QLoRA: the dtype that the base had when it was rounded to 4 bits.
            "quantized_from": str(policy.compute_dtype).removeprefix("torch.") if is_quantized else None,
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
        if self.job.trained_ids:
            np.save(folder / TRAINED, self.job.trained_ids)
        self.write_card(folder, progress, {})
        self.write_info(folder, progress)

    def write_info(self, folder: Path, progress: Progress) -> None:
        with atomically(folder / CHECKPOINT_INFO) as unfinished:
            unfinished.write_text(json.dumps(self.info | {"progress": asdict(progress)}, indent=2))

    def write_card(self, folder: Path, progress: Progress, metrics: dict[str, float]) -> None:
        trained = f"{progress.updates:,} of the run's {self.n_updates:,} updates, on {progress.examples:,} examples"
        self.card.write(folder, trained, metrics)

    def keep_newest(self) -> None:
        count = self.job.config.keep_checkpoints
        for folder in prunable_folders(self.job.run_dir)[:-count] if count else []:
            shutil.rmtree(folder.rename(folder.with_name(UNFINISHED)))  # renamed first, so that it is never half there

    def keep_as_best(self, progress: Progress) -> None:
        """Should this be cut off, the resumed run evaluates that checkpoint again."""
        best, own = self.job.run_dir / BEST, self.job.run_dir / progress.folder_name
        with atomically(best, best.with_name(f"{UNFINISHED}-{BEST}")) as unfinished:
            source = own if own.exists() else str(self.job.checkpoint)
            shutil.copytree(source, unfinished, ignore=shutil.ignore_patterns(WAS_FINAL))  # BEST is not there to stay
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
        self.write_info(folder, replace(read_progress(folder), ends_early=progress.ends_early))  # known only now
        changed = [model_card.FILE, CHECKPOINT_INFO, *(["policy.pt"] if weights else [])]
        checksums.write(folder, checksums.read(folder) | checksums.of_files(folder, changed))
        return folder.rename(folder.with_name(FINAL))


# ---- resume/


@dataclass
class State:
    """The weights are read from the checkpoint's model or adapter, and stored again only if that would change them.

    There is no random state or data position: both are functions of the seed and the update's number.
    """

    weights: dict[str, nn.Parameter]  # the policy's trained ones
    loss: nn.Module
    optimizer: Optimizer
    reference: dict[str, Tensor]  # the weights of one that moves
    trust_remote_code: bool = False

    def _stepped(self) -> dict[str, nn.Parameter]:
        of_loss = {f"loss_optimizer.{name}": weight for name, weight in self.loss.named_parameters()}
        return {f"optimizer.{name}": weight for name, weight in self.weights.items()} | of_loss

    def _tensors(self, exported: Collection[str]) -> dict[str, Any]:
        tensors = {f"loss.{name}": value for name, value in self.loss.state_dict().items()}
        tensors |= {f"model.{name}": weight.detach() for name, weight in self.weights.items() if name not in exported}
        for prefix, own in self._optimizer_state().items():
            tensors |= {f"{prefix}.{key}": own[key] for key in own if key not in SETTINGS}
        return tensors | {f"reference.{name}": weight.detach() for name, weight in self.reference.items()}

    def _optimizer_state(self) -> dict[str, dict[str, Any]]:
        """Some optimisers keep running values in their groups too."""
        of_groups = {f"group.{index}": group for index, group in enumerate(self.optimizer.param_groups)}
        return {name: self.optimizer.state.get(weight, {}) for name, weight in self._stepped().items()} | of_groups

    def save(self, folder: Path, exported: dict[str, Tensor]) -> None:
        """`exported` is what the first worker has put in the folder's model. Loading may cast or change some of it."""
        try:
            read = self._read_export(folder) if exported else {}
        except UserError:  # a fork's model that its class cannot open
            read = {}
        alike = [name for name in read.keys() & exported.keys() if _is_like(read[name], exported[name])]
        exact = gather([name for name in alike if read[name].equal(exported[name])])[0]
        writer = dcp.FileSystemWriter(folder / "resume", per_thread_copy_ahead=0)  # or a GPU's whole state stays pinned
        state, defaults = self._tensors(set(exact)), self.optimizer.defaults
        for key in [key for key in state if key.startswith("group.") and state[key] is defaults.get(key.split(".")[2])]:
            del state[key]  # a setting, which the next run may change
        dcp.save(state, storage_writer=writer)

    @torch.no_grad()
    def load(self, folder: Path) -> None:
        # Loading fills tensors in place, and optimisers make theirs only in a step. All that it changes is overwritten.
        for weight in self._stepped().values():
            weight.grad = torch.zeros_like(weight) if weight.requires_grad else None
        self.optimizer.step()
        self.optimizer.zero_grad()
        try:
            reader = _SafeReader(folder / "resume")
            stored = reader.read_metadata().state_dict_metadata
            has_stepped = {key.rpartition(".")[0] for key in stored}
            for name in self._stepped().keys() - has_stepped:  # a fork had frozen it
                self.optimizer.state.pop(self._stepped()[name], None)
            exported = [name for name in self.weights if f"model.{name}" not in stored]
            state = self._tensors(set(exported))
            for key in [key for key in state if key.startswith(("loss.", "group.")) and key not in stored]:
                del state[key]  # a setting, or new since the run that this one goes on from
            dcp.load(state, storage_reader=reader, planner=_SafePlanner())
        except (OSError, EOFError, pickle.UnpicklingError, dcp.CheckpointException) as error:
            raise UserError(f"cannot resume from {folder}: {cause_of(error)}") from None
        for prefix, own in self._optimizer_state().items():  # a plain number is not filled in place
            own.update({key: state[f"{prefix}.{key}"] for key in own if f"{prefix}.{key}" in state})
        self.load_exported(folder, exported)

    @torch.no_grad()
    def load_exported(self, folder: Path, names: Collection[str]) -> None:
        """The first worker reads the folder's model or adapter, and broadcasts one weight at a time."""
        is_reader = dist.get_rank() == 0 and bool(names)
        read = self._read_export(folder) if is_reader else {}
        for name in names:
            weight = self.weights[name]
            if is_reader and not (name in read and _is_like(read[name], weight)):
                raise UserError(f"cannot resume from {folder}: it does not hold {name} as it was trained")
            device = weight.device_mesh.device_type if isinstance(weight, DTensor) else weight.device
            whole = torch.empty(weight.shape, dtype=weight.dtype, device=device)
            dist.broadcast(whole.copy_(read[name]) if is_reader else whole, src=0)
            local(weight).copy_(local(sharded_like(whole, weight)))

    def _read_export(self, folder: Path) -> dict[str, Tensor]:
        if (folder / ADAPTER_CONFIG).exists():
            return adapters.read_adapter(folder, self.weights)
        source, verbosity = Source(str(folder), trust_remote_code=self.trust_remote_code), logging.get_verbosity()
        logging.set_verbosity_error()  # or every save of a reward model would report its head as unexpected
        try:
            return loading.load_model(source, cast(torch.dtype, source.config().dtype), n_tokens=0).state_dict()
        finally:
            logging.set_verbosity(verbosity)


def _is_like(tensor: Tensor, other: Tensor) -> bool:
    return (tensor.shape, tensor.dtype) == (other.shape, other.dtype)


def cause_of(error: BaseException) -> str:
    cause = next(iter(error.failures.values()))[0] if isinstance(error, dcp.CheckpointException) else error
    return str(cause).partition("\n")[0]


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in ALLOWED or "." in name:
            raise pickle.UnpicklingError(f"its metadata names {module}.{name}, whose loading could run code")
        return Path if name == "PosixPath" else super().find_class(module, name)  # its module depends on the Python


class _SafeReader(dcp.FileSystemReader):
    """With _SafePlanner, it runs no code from a checkpoint. torch's own reader unpickles anything."""

    def read_metadata(self, *args: Any, **keywords: Any) -> dcp.Metadata:
        with open(Path(self.path) / ".metadata", "rb") as file:
            try:
                return _Unpickler(file).load()
            except Exception as error:  # damaged bytes can raise anything
                raise pickle.UnpicklingError(f"{file.name}: {error}") from None


class _SafePlanner(dcp.DefaultLoadPlanner):
    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        torch.load(value, weights_only=True)  # raises unless it is plain data
        value.seek(0)
        super().load_bytes(read_item, value)


def save_extra(folder: Path, state: Any, world: World) -> None:
    """A fork's own state. Sharded tensors are gathered. If the workers' states differ, each saves its own."""

    def on_the_host(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            leaf = leaf.detach().to(world.device)
            return on_first_host(leaf) if is_shared else unsharded(leaf).cpu()
        return leaf.item() if isinstance(leaf, np.generic) else leaf

    whole = [leaf for leaf in tree_leaves(state) if isinstance(leaf, Tensor | int | float | str)]
    whole = [leaf for leaf in whole if not isinstance(leaf, DTensor)]
    is_shared = len(set(gather(repr([each.sum().item() if isinstance(each, Tensor) else each for each in whole])))) == 1
    state, file = tree_map(on_the_host, state), folder / (EXTRA if world.is_main else OWN_EXTRA.format(dist.get_rank()))
    if world.is_main or not is_shared:
        try:
            with open(file, "wb") as opened:  # so that a full disk is an OSError
                torch.save(state, opened)
            problem = ", ".join(torch.serialization.get_unsafe_globals_in_checkpoint(file))
        except (pickle.PicklingError, AttributeError, TypeError) as error:  # the weights are still worth saving
            problem = f"object ({error})"
        if problem:
            print(f"WARNING: a resumed run will refuse the {problem} in get_extra_state: {PLAIN}.")


def load_extra(folder: Path, fresh: Any) -> Any:
    """`fresh` is the state of a trainer that has just been made, whose tensors show where the saved ones belong."""
    if (n_saved := 1 + len(list(folder.glob(OWN_EXTRA.format("*"))))) not in (1, dist.get_world_size()):
        raise UserError(f"each of the {n_saved} workers of {folder} had its own extra state: resume on as many")
    file = folder / (OWN_EXTRA.format(dist.get_rank()) if n_saved > 1 and dist.get_rank() else EXTRA)
    try:
        return _placed_like(torch.load(file, weights_only=True, mmap=True), fresh)
    except pickle.UnpicklingError:
        raise UserError(f"{file} holds objects whose loading could run code: {PLAIN}") from None
    except (OSError, RuntimeError) as error:
        raise UserError(f"cannot read the trainer's extra state from {file}: {cause_of(error)}") from None


def _placed_like(saved: Any, fresh: Any) -> Any:
    """Where `fresh` has no counterpart, as in a list that has grown, a tensor stays on the CPU."""
    if isinstance(saved, Tensor) and isinstance(fresh, Tensor):
        return sharded_like(saved, fresh).to(fresh.device, copy=True)
    if isinstance(saved, dict) and isinstance(fresh, dict):
        saved.update({key: _placed_like(saved[key], fresh[key]) for key in saved if key in fresh})
    elif type(saved) in (list, tuple) and type(fresh) is type(saved) and len(saved) == len(fresh):
        return type(saved)(map(_placed_like, saved, fresh))
    return saved
