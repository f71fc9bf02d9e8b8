"""A dataset's name to its training and test splits, from a file, a folder, the hub or a fork's loader."""

import hashlib
import inspect
import json
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from hydra.utils import get_method
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from leandpo.data.conversations import Record
from leandpo.data.layouts import known_columns
from leandpo.data.readers import DATA_FILE, Rows, arrow_rows, read_file
from leandpo.data.values import TOO_DEEP, Place, mapped_names, path_to, plain_name
from leandpo.errors import UserError, printable, refuse_if
from leandpo.files import PACKAGE

MADE_WITH = "made_with.yaml"  # in a folder that make_pairs.py wrote
TEST_SPLITS = ("test", "validation", "valid", "val", "dev", "eval")
OPTIONS_HINT = "Options go in the config: datasets=[mine] '+sources.mine={path: ..., OPTION: ...}'"


@dataclass
class DataSource:
    """How to read one dataset: an entry of `sources` in the config, where each option is described."""

    path: str | None = None
    loader: str | None = None
    config: str | None = None
    data_dir: str | None = None
    revision: str | None = None
    split: str = "train"
    test_split: str | None = "auto"
    holdout: float = 0.05
    columns: dict[str, Any] = field(default_factory=dict)
    header: list[str] | None = None
    chat: bool | None = None
    keep_prompt_start: bool = False
    best_first: bool = False
    max_skipped: float = 0.1


@dataclass
class Split:
    """The training or the test rows of one dataset, not read yet."""

    name: str
    source: DataSource
    content: object  # changes whenever the rows do: file hashes, or the hub's revision
    rows: Callable[[], Rows]
    from_hub: bool = False
    reform: Callable[[Record], Record] | None = None  # what the model's chat template makes of plain text
    remark: str = ""  # for the data report


Splits = list[Split]  # of one dataset: the training split, then the test split if it has one


def dataset_names(datasets: Any) -> list[str]:
    names = list(datasets) if isinstance(datasets, ListConfig) else [datasets]
    if not names or not all(name and isinstance(name, str) for name in names):
        raise UserError(f"datasets={datasets} must list names, files, folders or hub ids, as in datasets=[hh]")
    return names


def dataset_options(name: str, sources: Mapping[str, Any]) -> DataSource:
    presets = (options for options in sources.values() if isinstance(options, Mapping) and options.get("path") == name)
    options = sources[name] if name in list(sources) else next(presets, {"path": name})  # its hub id means a preset
    try:
        source: Any = OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(DataSource), options))
    except (OmegaConfBaseException, ValueError, TypeError) as error:
        known = ", ".join(option.name for option in fields(DataSource))
        raise UserError(f"sources.{name}: {str(error).splitlines()[0]}. The options are {known}") from None
    if name == "demo" and not source.path:
        source.path = str(PACKAGE / "demo")
    refuse_if(not (source.path or source.loader), f"sources.{name} needs a path or a loader")
    if not (0 <= source.holdout < 1 and 0 <= source.max_skipped <= 1):
        raise UserError(f"sources.{name}: holdout must be a fraction below 1, and max_skipped one up to 1")
    if source.test_split == source.split:
        raise UserError(f"sources.{name}: split and test_split are both {source.split}. To hold out: test_split: null")
    if source.chat is None and (Path(str(source.path).removesuffix("train.jsonl")).expanduser() / MADE_WITH).exists():
        source.chat = False  # the samples answer the prompts as they stand
    source.columns = {plain_name(new): plain_names(old) for new, old in source.columns.items()}
    return source


def plain_names(old: Any) -> Any:
    return None if old is None else list(map(plain_name, old)) if isinstance(old, list) else plain_name(old)


def find_datasets(config: DictConfig, cache_dir: Path) -> list[Splits]:
    """Those that a run trains on."""
    with_test, downloads = config.n_eval_examples > 0, str(cache_dir / "datasets")
    return [find_splits(name, config.sources, downloads, with_test) for name in dataset_names(config.datasets)]


def find_splits(name: str, sources: Mapping[str, Any], cache_dir: str | None, with_test: bool) -> Splits:
    """Without `with_test`, nothing is held out."""
    source = dataset_options(name, sources)
    test, source.holdout = (source.test_split, source.holdout) if with_test else (None, 0)
    named = [source.split, test] if test and test != "auto" else [source.split]
    usual = [split for split in TEST_SPLITS if split != source.split and test == "auto"]
    if source.loader:
        return [from_loader(source, split, cache_dir) for split in named + usual[:1]]
    path = Path(str(source.path)).expanduser()
    if path.is_file():
        return [from_files(source, str(path), [path])]
    if path.is_dir():
        splits, available = from_folder(source, path, named + usual)
    elif str(source.path).count("/") == 1 and not DATA_FILE.search(path.name) and str(source.path)[0] not in "./~":
        splits = from_hub(source, cache_dir)
        available = list(splits)
    else:
        known = ", ".join(sources)
        raise UserError(f"unknown dataset {source.path}: not a file, a folder, a hub id (owner/name) or one of {known}")
    if absent := [split for split in named if split not in splits]:
        held = ", ".join(available[:8]) or "no data files"
        raise UserError(f"{source.path} has no split named {absent[0]}. It holds: {held}. Set split or test_split")
    return [splits[split] for split in named + usual if split in splits][:2]


def from_folder(source: DataSource, folder: Path, wanted: list[str]) -> tuple[dict[str, Split], list[str]]:
    """Those of the `wanted` splits that the folder has, and the names of all its data files."""
    found = sorted((folder / (source.data_dir or "")).rglob("*"))
    files = [file.relative_to(folder) for file in found if DATA_FILE.search(file.name) and file.is_file()]
    files = [file for file in files if not any(part.startswith(".") for part in file.parts)]
    files = [file for file in files if file.match("data-*.arrow")] or files  # save_to_disk adds JSON that is not data
    known = {name.lower() for name in (source.split, source.test_split or "auto", "train", *TEST_SPLITS)} - {"auto"}
    owners = {file: split_of(file, known) for file in files}
    if len(files) == 1 and owners[files[0]] in (None, "train"):
        owners[files[0]] = source.split.lower()
    splits = {}
    for name in wanted:
        if own := [folder / file for file in files if owners[file] == name.lower()]:
            label = str(own[0]) if len(own) == 1 else f"{folder} ({len(own)} {name} files)"
            splits[name] = from_files(source, label, own)
    if splits and (unread := [str(file) for file in files if owners[file] is None]):
        print(printable(f"{folder}: {len(unread)} file(s) in no split, so not read: {', '.join(unread[:5])}"))
    return splits, list(map(printable, files))


def split_of(file: Path, splits: set[str]) -> str | None:
    """train.jsonl, data/train-00000-of-00002.parquet, train/part.csv and test/train.csv are in train only."""
    for part in map(str.lower, reversed(file.parts)):
        if found := [split for split in splits if part == split or part.startswith((f"{split}.", f"{split}-"))]:
            return max(found, key=len)
    return None


def from_files(source: DataSource, name: str, files: list[Path]) -> Split:
    hashes = []
    for path in files:
        try:
            with open(path, "rb") as file:
                hashes.append((path.name, hashlib.file_digest(file, "sha256").hexdigest()))
        except OSError as error:
            raise UserError(f"{path}: {error.strerror}") from None
    mapped = [path_to(each, {}) for each in mapped_names(source.columns)]
    known = known_columns() | {path[0] for path in mapped} | set(map(".".join, mapped))
    return Split(name, source, hashes, lambda: chain.from_iterable(read_file(f, source.header, known) for f in files))


def from_hub(source: DataSource, cache_dir: str | None) -> dict[str, Split]:
    import datasets  # slow to import, and files do not need it

    if not sys.stderr.isatty():
        datasets.disable_progress_bars()
    try:
        hub = datasets.load_dataset(
            source.path, source.config, data_dir=source.data_dir, revision=source.revision, cache_dir=cache_dir
        )
    except Exception as error:  # the library raises many kinds, and each is about the name, the network or the data
        reason = " ".join(f"{error} {error.__cause__ or ''}".split())
        raise UserError(f"{source.path} is not a file or folder, and the hub says: {reason:.300}") from None

    def rows(label: str, dataset: Any) -> Rows:
        return arrow_rows(label, dataset.with_format("arrow").iter(256))  # the library would decode images and audio

    splits = {}
    for name, dataset in hub.items():
        label = f"{source.path} ({name})"
        revision = [Path(file["filename"]).parts[-4:] for file in dataset.cache_files]  # the folder is named after it
        splits[name] = Split(label, source, revision, partial(rows, label, dataset), from_hub=True)
    return splits


def from_loader(source: DataSource, split: str, cache_dir: str | None) -> Split:
    """Call a fork's `loader(split)`, which returns {prompt: {"responses", "pairs", "sft_target"}}."""
    try:
        loader = get_method(str(source.loader))
    except (ImportError, ValueError) as error:
        reason = error.__cause__ or str(error).splitlines()[0]
        raise UserError(f"cannot import the loader {source.loader} ({reason}): is its folder on PYTHONPATH?") from None
    offered = {"silent": False, "cache_dir": cache_dir}
    data = loader(split, **{key: offered[key] for key in offered if key in inspect.signature(loader).parameters})
    try:  # through JSON, so that tuples and arrays become lists
        lines = [json.dumps({"prompt": key, **entry}, default=lambda v: v.tolist()) for key, entry in data.items()]
    except RecursionError:
        raise UserError(f"{source.loader}: {TOO_DEEP}") from None
    except (AttributeError, TypeError):
        shape = "{prompt: {'responses': [...], 'pairs': [...], 'sft_target': ...}}"
        raise UserError(f"{source.loader} must return {shape}, made of text, numbers and lists") from None
    label, content = f"{source.loader} ({split})", hashlib.sha256("".join(lines).encode()).hexdigest()
    return Split(label, source, content, lambda: ((Place(label, n), json.loads(s)) for n, s in enumerate(lines, 1)))
