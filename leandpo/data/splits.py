"""A dataset's name to its training and test splits, from a file, a folder, the hub or a fork's loader."""

import hashlib
import inspect
import json
import sys
from collections.abc import Iterator, Mapping
from dataclasses import fields
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from hydra.utils import get_method
from omegaconf import ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from leandpo.data.columns import Renaming
from leandpo.data.layouts import known_columns
from leandpo.data.readers import DATA_FILE, arrow_rows, read_file
from leandpo.data.records import OPTIONS_HINT, DataSource, Split
from leandpo.data.rows import TOO_DEEP, Place, Row
from leandpo.errors import UserError, printable
from leandpo.files import PACKAGE

MADE_WITH = "made_with.yaml"  # in a folder that make_pairs.py wrote
TEST_SPLITS = ("test", "validation", "valid", "val", "dev", "eval")


def dataset_names(datasets: Any) -> list[str]:
    names = list(datasets) if isinstance(datasets, ListConfig) else [datasets]
    if not names or not all(name and isinstance(name, str) for name in names):
        raise UserError(f"datasets={datasets} must list names, files, folders or hub ids, as in datasets=[hh]")
    return names


def find_splits(
    name: str, sources: Mapping[str, Any], cache_dir: str | None, with_test: bool
) -> tuple[Split, Split | None]:
    """A dataset's training split, and its test split if it has one and that is wanted."""
    source = dataset_options(name, sources)
    tests = [source.test_split] if with_test and source.test_split else []
    if source.test_split == source.split:
        raise UserError(f"sources.{name}: split and test_split are both {source.split}. To hold out: test_split: null")
    if tests == ["auto"]:
        tests = [test for test in TEST_SPLITS if test != source.split]
    if source.loader:
        train = from_loader(source, source.split, cache_dir)
        return train, from_loader(source, tests[0], cache_dir) if tests else None
    path = Path(str(source.path)).expanduser()
    if path.is_file():
        return from_files(source, str(path), [path]), None
    if path.is_dir():
        splits, available = from_folder(source, path, tests)
    elif str(source.path).count("/") == 1 and not DATA_FILE.search(path.name) and str(source.path)[0] not in "./~":
        splits = from_hub(source, cache_dir)
        available = list(splits)
    else:
        known = ", ".join(sources)
        raise UserError(f"unknown dataset {source.path}: not a file, a folder, a hub id (owner/name) or one of {known}")
    for wanted in [source.split, *(tests if source.test_split != "auto" else [])]:
        if wanted not in splits:
            raise UserError(
                f"{source.path} has no split named {wanted}. It holds: {', '.join(available[:8]) or 'no data files'}. "
                f"Name the splits with split and test_split. {OPTIONS_HINT}"
            )
    return splits[source.split], next((splits[test] for test in tests if test in splits), None)


def dataset_options(name: str, sources: Mapping[str, Any]) -> DataSource:
    # A preset's hub id means the preset.
    same_path = (
        options for options in sources.values() if isinstance(options, Mapping) and options.get("path") == name
    )
    options = sources[name] if name in list(sources) else next(same_path, {"path": name})
    try:
        source = OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(DataSource), options))
    except (OmegaConfBaseException, ValueError, TypeError) as error:
        known = ", ".join(option.name for option in fields(DataSource))
        raise UserError(f"sources.{name}: {str(error).splitlines()[0]}. The options are {known}") from None
    assert isinstance(source, DataSource)
    if name == "demo" and not source.path:
        source.path = str(PACKAGE / "demo")
    if source.chat is None and (Path(str(source.path).removesuffix("train.jsonl")).expanduser() / MADE_WITH).exists():
        source.chat = False  # the samples answer the prompts as they stand
    if not (source.path or source.loader):
        raise UserError(f"sources.{name} needs a path or a loader")
    if not 0 <= source.holdout < 1:
        raise UserError(f"sources.{name}.holdout={source.holdout} must be a fraction, from 0 to below 1")
    if not 0 <= source.max_skipped <= 1:
        raise UserError(f"sources.{name}.max_skipped={source.max_skipped} must be a fraction, from 0 to 1")
    return source


def from_folder(source: DataSource, folder: Path, tests: list[str]) -> tuple[dict[str, Split], list[str]]:
    """The training split, the first of `tests` that the folder has, and the names of all its data files."""
    files = [file for file in sorted((folder / (source.data_dir or "")).rglob("*")) if DATA_FILE.search(file.name)]
    files = [file.relative_to(folder) for file in files if file.is_file()]
    files = [file for file in files if not any(part.startswith(".") for part in file.parts)]
    files = [file for file in files if file.match("data-*.arrow")] or files  # save_to_disk adds JSON that is not data
    known = {name.lower() for name in (source.split, source.test_split or "auto", "train", *TEST_SPLITS)} - {"auto"}
    owners = {file: split_of(file, known) for file in files}
    if len(files) == 1 and owners[files[0]] in (None, "train"):
        owners[files[0]] = source.split.lower()
    splits = {}
    for name in [source.split, *[test for test in tests if test.lower() in owners.values()][:1]]:
        if found := [folder / file for file in files if owners[file] == name.lower()]:
            label = str(found[0]) if len(found) == 1 else f"{folder} ({len(found)} {name} files)"
            splits[name] = from_files(source, label, found)
    if splits and (unread := [str(file) for file in files if owners[file] is None]):
        print(printable(f"{folder}: {len(unread)} file(s) in no split, so not read: {', '.join(unread[:5])}"))
    return splits, list(map(printable, files))


def split_of(file: Path, splits: set[str]) -> str | None:
    """train.jsonl, data/train-00000-of-00002.parquet, train/part.csv and test/train.csv are in train only."""
    for part in reversed(file.parts):
        name = part.lower()
        if found := [split for split in splits if name == split or name.startswith((f"{split}.", f"{split}-"))]:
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
    mapped = Renaming(source.columns, ()).sources
    known = known_columns() | {".".join([each.column, *keys]) for each in mapped for keys in ([], each.keys)}
    return Split(
        name, source, hashes, lambda: chain.from_iterable(read_file(path, source.header, known) for path in files)
    )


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

    def rows(label: str, dataset: Any) -> Iterator[tuple[Place, Row]]:
        return arrow_rows(label, dataset.with_format("arrow").iter(256))  # the library would decode images and audio

    splits = {}
    for name, dataset in hub.items():
        label = f"{source.path} ({name})"
        # The library names its cache folder after the hub revision that it resolved.
        revision = [Path(file["filename"]).parts[-4:] for file in dataset.cache_files]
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
    data = loader(
        split, **{key: value for key, value in offered.items() if key in inspect.signature(loader).parameters}
    )
    try:  # through JSON, so that tuples and arrays become lists
        lines = [
            json.dumps({"prompt": prompt, **entry}, default=lambda v: v.tolist()) for prompt, entry in data.items()
        ]
    except RecursionError:
        raise UserError(f"{source.loader}: {TOO_DEEP}") from None
    except (AttributeError, TypeError):
        shape = "{prompt: {'responses': [...], 'pairs': [...], 'sft_target': ...}}"
        raise UserError(f"{source.loader} must return {shape}, made of text, numbers and lists") from None
    label, content = f"{source.loader} ({split})", hashlib.sha256("".join(lines).encode()).hexdigest()

    def rows() -> Iterator[tuple[Place, Row]]:
        for number, line in enumerate(lines, 1):
            yield Place(label, number), json.loads(line)

    return Split(label, source, content, rows)
