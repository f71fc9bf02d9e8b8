"""Checkpoints on disk.

    step-<examples>/ or LATEST/
        model or adapter, tokenizer   as transformers and peft save them
        side files                    the start model's, such as its processor's and its generation settings
        resume/                       the state of optimisers, loss and moving reference, and extra_state.pt
        loss.pt                       the state dict of a loss that has parameters, for its author to read
        leandpo.json                  the format's version and the run's progress
        checksums.json                of every other file
        policy.pt                     in LATEST only: the weights again, as the DPO paper's code saves them

A checkpoint is written under another name and then renamed, so it is whole or absent. It needs no random state or
data position beyond the progress: both are functions of the seed and the number of the update.

A resumed run reads its weights from the model or adapter. resume/ holds only those that would not come back from
there, such as a fork's own layer. In format 1 it held them all, and there were no checksums.
"""

import io
import json
import pickle
import re
import shutil
import uuid
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.planner import ReadItem
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase, logging

from leandpo import checksums
from leandpo.errors import UserError
from leandpo.files import atomically, flush, follow_umask, is_failed_write, publish
from leandpo.model import adapters, loading
from leandpo.model.checkpoint_info import CHECKPOINT_INFO, FINAL, check_whole, checkpoint_info, step_folders
from leandpo.model.weights import Source
from leandpo.parallel import gather, local, sharded_like
from leandpo.runtime.metrics import METRICS
from leandpo.stop_tokens import stop_token_ids

FORMAT_VERSION = 2
UNFINISHED = ".unfinished"
RECORDS = "Metadata MetadataIndex StorageMeta TensorProperties _MEM_FORMAT_ENCODING"
RECORDS += " BytesStorageMetadata ChunkStorageMetadata TensorStorageMetadata"
ALLOWED = {
    *(f"torch.distributed.checkpoint.metadata.{name}" for name in RECORDS.split()),
    *(str(value) for value in vars(torch).values() if isinstance(value, torch.dtype)),
    "torch.distributed.checkpoint.filesystem._StorageInfo",
    "torch.serialization._get_layout",
    "torch.Size",
}


@dataclass
class Progress:
    updates: int = 0
    examples: int = 0
    evaluation_due: bool = False  # a checkpoint comes before its evaluation, so a resumed run starts with that
    log_sizes: dict[str, int] = field(default_factory=dict)  # in bytes; a resumed run cuts its logs back to them


def step_folder(run_dir: Path, progress: Progress) -> Path:
    return run_dir / f"step-{progress.examples}"


def read_progress(folder: Path) -> Progress:
    if not (info := checkpoint_info(folder)):
        raise UserError(f"{folder} has no {CHECKPOINT_INFO}, so the run cannot resume from it")
    if info["format_version"] > FORMAT_VERSION:
        raise UserError(f"{folder} is in checkpoint format {info['format_version']}: upgrade leandpo to resume it")
    return Progress(**info["progress"])


def write_info(folder: Path, progress: Progress, start: Source, more: dict[str, Any]) -> None:
    info = {
        "format_version": FORMAT_VERSION,
        "progress": asdict(progress),
        # What an adapter has to be put on.
        "base": str(Path(start.base).resolve()) if Path(start.base).is_dir() else start.base,
        "base_archive": (start.state or start.base) if start.from_archive else None,
    }
    (folder / CHECKPOINT_INFO).write_text(json.dumps(info | more, indent=2))


@contextmanager
def writing(folder: Path) -> Iterator[Path]:
    """Yields a place for every worker to write, which becomes `folder` once all have finished."""
    if dist.get_rank() == 0:
        remove_unfinished(folder.parent)
    # A new name each time: over NFS, other machines may still take the last one to mean the folder that it became.
    unfinished = folder.with_name(f"{UNFINISHED}-{gather(uuid.uuid4().hex)[0]}")
    try:
        yield unfinished
        parts = gather(_flushed_and_hashed(unfinished))
        if dist.get_rank() == 0:
            checksums.write(unfinished, {name: checksum for part in parts for name, checksum in part.items()})
            follow_umask(unfinished)
            publish(unfinished, folder)
    except (Exception, dcp.CheckpointException) as error:
        if not (isinstance(error, dcp.CheckpointException) or is_failed_write(error)):
            raise
        shutil.rmtree(unfinished, ignore_errors=True)
        cause = _cause(error)
        raise UserError(f"cannot write {folder} ({cause}). Is the disk full? Earlier checkpoints are whole") from None
    dist.barrier()


def _flushed_and_hashed(folder: Path) -> dict[str, str]:
    """Each worker hashes what it wrote, which its machine still has in memory, while it waits for the disk."""
    shards = {name: re.match(r"resume/__(\d+)_", name) for name in checksums.files_in(folder)}
    own = [name for name, shard in shards.items() if dist.get_rank() == (int(shard[1]) if shard else 0)]
    with ThreadPoolExecutor(1) as pool:
        hashing = pool.submit(checksums.of_files, folder, own)
        for name in own:
            flush(folder / name)
        return hashing.result()


def remove_unfinished(run_dir: Path) -> None:
    for folder in run_dir.glob(f"{UNFINISHED}*"):
        shutil.rmtree(folder, ignore_errors=True)


def keep_newest(run_dir: Path, count: int | None) -> None:
    for folder in step_folders(run_dir)[:-count] if count else []:
        shutil.rmtree(folder.rename(run_dir / UNFINISHED))  # renamed first, so that it is never half there


def _training_state(
    weights: dict[str, nn.Parameter], optimizer: Optimizer, loss: nn.Module, exported: Collection[str]
) -> dict[str, Tensor]:
    """Keyed by the weights' names alone, which no sharding changes."""
    state = {f"loss.{name}": value for name, value in loss.state_dict().items()}
    for name, weight in weights.items():
        if name not in exported:
            state[f"model.{name}"] = weight.detach()
        state |= {f"optimizer.{name}.{key}": value for key, value in optimizer.state[weight].items()}
    return state


def save_training_state(
    folder: Path,
    weights: dict[str, nn.Parameter],
    optimizer: Optimizer,
    loss: nn.Module,
    exported: Collection[str] = (),
    more: Mapping[str, Tensor] | None = None,
) -> None:
    """`exported` names the weights that the folder's model or adapter already holds. `more` is saved as it is."""
    writer = dcp.FileSystemWriter(folder / "resume", per_thread_copy_ahead=0)  # or a GPU's whole state stays pinned
    dcp.save(_training_state(weights, optimizer, loss, exported) | dict(more or {}), storage_writer=writer)


def load_training_state(
    folder: Path,
    weights: dict[str, nn.Parameter],
    optimizer: Optimizer,
    loss: nn.Module,
    trust_remote_code: bool = False,
    more: Mapping[str, Tensor] | None = None,
) -> None:
    # Loading fills tensors in place, and optimisers only make theirs in a step. All that it changes is overwritten.
    for weight in weights.values():
        weight.grad = torch.zeros_like(weight)
    optimizer.step()
    optimizer.zero_grad()
    try:
        reader = SafeReader(folder / "resume")
        stored = reader.read_metadata().state_dict_metadata
        has_stepped = {key.rpartition(".")[0] for key in stored}
        for name, weight in weights.items():
            if f"optimizer.{name}" not in has_stepped:  # a fork had frozen it
                optimizer.state.pop(weight, None)
        exported = {name: weight for name, weight in weights.items() if f"model.{name}" not in stored}
        state = _training_state(weights, optimizer, loss, exported) | dict(more or {})
        dcp.load(state, storage_reader=reader, planner=SafePlanner())
    except (OSError, EOFError, pickle.UnpicklingError, dcp.CheckpointException) as error:
        raise UserError(f"cannot resume from {folder}: {_cause(error)}") from None
    if exported:
        load_exported(folder, exported, trust_remote_code)
    if dist.get_rank() == 0:  # again, since that was minutes ago. It reads only what has been written to since
        check_whole(folder, unused=("policy.pt",))


def stored_names(folder: Path) -> set[str]:
    with suppress(OSError, EOFError, pickle.UnpicklingError):  # loading will say what is wrong
        return set(SafeReader(folder / "resume").read_metadata().state_dict_metadata)
    return set()


def _cause(error: BaseException) -> str:
    cause = next(iter(error.failures.values()))[0] if isinstance(error, dcp.CheckpointException) else error
    return str(cause).partition("\n")[0]


def _read_export(folder: Path, names: Collection[str], trust_remote_code: bool) -> dict[str, Tensor]:
    if (folder / adapters.ADAPTER_CONFIG).exists():
        return adapters.read_adapter(folder, names)
    source = Source(str(folder), trust_remote_code=trust_remote_code)
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # or every save of a reward model would report its head as unexpected
    try:
        return loading.load_model(source, cast(torch.dtype, source.config().dtype), n_tokens=0).state_dict()
    finally:
        logging.set_verbosity(verbosity)


def exported_exactly(folder: Path, state: dict[str, Tensor], trust_remote_code: bool) -> set[str]:
    """The weights that come back from the folder's model or adapter bit for bit. Loading may cast or change some."""
    try:
        read = _read_export(folder, state, trust_remote_code)
    except UserError:  # a fork's model that its class cannot open
        return set()
    alike = [name for name in read.keys() & state.keys() if _is_like(read[name], state[name])]
    return {name for name in alike if read[name].equal(state[name])}


def _is_like(tensor: Tensor, other: Tensor) -> bool:
    return (tensor.shape, tensor.dtype) == (other.shape, other.dtype)


@torch.no_grad()
def load_exported(folder: Path, weights: dict[str, nn.Parameter], trust_remote_code: bool) -> None:
    """The first worker reads the folder's model or adapter, and broadcasts one weight at a time."""
    state = {}
    if dist.get_rank() == 0:
        state = _read_export(folder, weights, trust_remote_code)
        for name, weight in weights.items():
            if name not in state or not _is_like(state[name], weight):
                raise UserError(f"cannot resume from {folder}: it does not hold {name} as it was trained")
    for name, weight in weights.items():
        device = weight.device_mesh.device_type if isinstance(weight, DTensor) else weight.device
        whole = torch.empty(weight.shape, dtype=weight.dtype, device=device)
        if state:
            whole.copy_(state[name])
        dist.broadcast(whole, src=0)
        local(weight).copy_(local(sharded_like(whole, weight)))


def export_model(
    folder: Path,
    config: PreTrainedConfig,
    state: dict[str, Tensor],
    tokenizer: PreTrainedTokenizerBase,
    trust_remote_code: bool,
    like: nn.Module | None = None,
) -> None:
    """Save gathered weights through an unsharded stand-in, which knows the names and ties that the hub's files use.

    Whatever transformers renamed or restacked as it loaded the model `like` is undone, and nothing else.
    """
    model: Any = loading.skeleton(config, trust_remote_code, next(iter(state.values())).dtype)
    model._weight_conversions = getattr(like, "_weight_conversions", None)
    model.generation_config = GenerationConfig(
        bos_token_id=tokenizer.bos_token_id, eos_token_id=stop_token_ids(tokenizer), pad_token_id=tokenizer.pad_token_id
    )
    model.save_pretrained(folder, state_dict=dict(state))


def make_final(run_dir: Path, progress: Progress, state: dict[str, Tensor] | None, metrics: dict[str, float]) -> Path:
    """Add policy.pt, as the DPO paper's code writes it, to the last checkpoint. Its new name marks the run finished."""
    folder = step_folder(run_dir, progress)
    if state is not None:
        try:
            with atomically(folder / "policy.pt", run_dir / "policy.tmp") as unfinished:
                torch.save({"step_idx": progress.examples, "state": state, "metrics": metrics}, unfinished)
            checksums.write(folder, checksums.read(folder) | checksums.of_files(folder, ["policy.pt"]))
        except (OSError, RuntimeError):  # torch's writer wraps the failure of a write
            raise UserError(f"cannot write {folder}/policy.pt. Is the disk full? The rest is whole") from None
    with suppress(OSError):
        flush(run_dir / METRICS)
    return folder.rename(run_dir / FINAL)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module in ("pathlib", "pathlib._local") and name == "PosixPath":  # it depends on the version of Python
            return Path
        if f"{module}.{name}" not in ALLOWED or "." in name:
            raise pickle.UnpicklingError(f"its metadata names {module}.{name}, whose loading could run code")
        return super().find_class(module, name)


class SafeReader(dcp.FileSystemReader):
    """With SafePlanner, it runs no code from a checkpoint. torch's own reader unpickles anything."""

    def read_metadata(self, *args: Any, **keywords: Any) -> dcp.Metadata:
        with open(Path(self.path) / ".metadata", "rb") as file:
            try:
                return _Unpickler(file).load()
            except Exception as error:  # damaged bytes can raise anything
                raise pickle.UnpicklingError(f"{file.name}: {error}") from None


class SafePlanner(dcp.DefaultLoadPlanner):
    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        torch.load(value, weights_only=True)  # raises unless it is plain data
        value.seek(0)
        super().load_bytes(read_item, value)
