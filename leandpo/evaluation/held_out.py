"""The prompts that a run has not trained on. A run keeps them; for one of the first release, its data is read."""

import io
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

from omegaconf import DictConfig, OmegaConf

from leandpo import checksums, losses
from leandpo.data.prepared import prepare
from leandpo.data.prompts import HELD_OUT, Prompt, Splits, distinct_prompts, load_prompts, read_prompts, training_ids
from leandpo.data.splits import dataset_names, dataset_options, find_splits
from leandpo.data.tokenization import Encoder, load_tokenizer
from leandpo.errors import UserError
from leandpo.evaluation.runs import Run
from leandpo.examples import DataKind
from leandpo.files import ROOT
from leandpo.runtime.earlier_tokens import has_earlier_rules
from leandpo.runtime.folders import get_local_dir
from leandpo.runtime.foreign_code import check_loader


@dataclass(frozen=True)
class Sides:
    held_out: list[Prompt]
    trained_ids: set[int]

    def unseen(self, prompts: list[Prompt]) -> list[Prompt]:
        seen = self.trained_ids - {prompt.id for prompt in self.held_out}  # its own test split is used as it is
        unseen = [prompt for prompt in prompts if prompt.id not in seen]
        if len(unseen) < len(prompts):
            print(f"  {len(prompts) - len(unseen):,} prompts are left out, since they are in the run's training data")
        return unseen


def held_out_prompts(run: Run, options: DictConfig, known: dict[str, list[Prompt]]) -> list[Prompt]:
    """`known` spares the runs of a sweep from reading the same data again."""
    config = run.config
    key = repr([config.datasets, config.sources, config.run_info.fingerprints.data, (run.folder / HELD_OUT).exists()])
    if key not in known:
        known[key] = _own_prompts(run, options) if options.datasets is None else _named_prompts(run, options)
    return known[key]


def _own_prompts(run: Run, options: DictConfig) -> list[Prompt]:
    sides, has_hold_out = kept_sides(run) or _sides_from_data(run, options), run.config.n_eval_examples > 0
    if has_hold_out and not options.sources:
        return sides.held_out if options.get("reward_function") is None else _with_rows(sides.held_out, run, options)
    datasets = find_datasets(run.config, run.folder, dataset_names(run.config.datasets), options)
    if not has_hold_out and not all(test for _, test in datasets):
        raise UserError(f"{run.folder} held out nothing: name other prompts with datasets=[...]")
    return sides.unseen(read_prompts(datasets, held_out=True))


def _with_rows(prompts: list[Prompt], run: Run, options: DictConfig) -> list[Prompt]:
    """A run keeps its prompts without their other columns."""
    hint = "reward_function reads the rows of the run's data"
    try:
        datasets = find_datasets(run.config, run.folder, dataset_names(run.config.datasets), options)
        found = distinct_prompts(datasets, held_out=True)
    except UserError as error:
        raise UserError(f"{hint}, but {error}") from None
    if missing := sum(prompt.id not in found for prompt in prompts):
        raise UserError(f"{hint}, which no longer has {missing:,} of its held-out prompts. Name others with datasets=")
    return [replace(prompt, row=found[prompt.id].row) for prompt in prompts]


def prompts_in_datasets(config: DictConfig, run_dir: Path | None, options: DictConfig) -> list[Prompt]:
    """Those of each dataset's test split, or without one, all."""
    datasets = find_datasets(config, run_dir, dataset_names(options.datasets), options)
    return read_prompts([(train, test or train) for train, test in datasets], held_out=True)


def _named_prompts(run: Run, options: DictConfig) -> list[Prompt]:
    prompts = prompts_in_datasets(run.config, run.folder, options)
    try:
        return (kept_sides(run) or _sides_from_data(run, options)).unseen(prompts)
    except UserError as error:
        print(f"WARNING: cannot check that {run.folder} did not train on these prompts: {error}")
        return prompts


def kept_sides(run: Run) -> Sides | None:
    if not ((run.folder / HELD_OUT).exists() and (run.folder / checksums.FILE).exists()):
        return None
    if damaged := checksums.find_damage(run.folder):
        print(f"{damaged} is damaged, so the run's data is read in its place.")
        return None
    return Sides(*load_prompts(run.folder))


def find_datasets(config: DictConfig, run_dir: Path | None, names: list[str], options: DictConfig) -> list[Splits]:
    """With the sources of a run, and over them those that the user gave."""
    sources: Any = OmegaConf.merge(config.sources, options.sources)
    for name in names:
        loader = dataset_options(name, sources).loader
        if run_dir and loader and loader not in [dict(each).get("loader") for each in options.sources.values()]:
            named = Path(str(options.run)).expanduser()  # such as the sweep that came with it
            folders = [run_dir, *([] if Path.cwd().is_relative_to(named.resolve()) else [named])]
            check_loader(loader, folders, f"add +sources.{name}.loader={loader}")
    downloads = str(get_local_dir(options.local_dirs or config.local_dirs) / "datasets")
    return [find_splits(name, sources, downloads, with_test=True) for name in names]


def _sides_from_data(run: Run, options: DictConfig) -> Sides:
    """From the place that the user gave, or else the run's own, if that still gives the tokens that it trained on."""
    names, has_hold_out = dataset_names(run.config.datasets), run.config.n_eval_examples > 0
    datasets = find_datasets(run.config, run.folder, names, options)
    is_same = _is_the_runs_data(datasets, run, options)
    if is_same is False and options.sources:
        with suppress(UserError):
            datasets = find_datasets(run.config, run.folder, names, OmegaConf.create({**options, "sources": {}}))
            is_same = _is_the_runs_data(datasets, run, options)
    if is_same is False:
        raise UserError(
            f"the data of {run.folder} changed since it was trained, so it may have seen what is held out now. "
            "Put that data back, or name other prompts with datasets=[...]"
        )
    if is_same is None:
        print(f"WARNING: cannot check that the data of {run.folder} is what it was trained on.")
    held_out = read_prompts(datasets, held_out=True) if has_hold_out else []
    return Sides(held_out, set().union(*(training_ids(*splits, has_hold_out) for splits in datasets)))


def _is_the_runs_data(datasets: list[Splits], run: Run, options: DictConfig) -> bool | None:
    """None if it cannot be told: a fork's loss may have read other columns, and is not imported to find out."""
    config = run.config
    module, _, name = str(config.loss.get("_target_")).rpartition(".")
    built_in = getattr(losses, name, None) if module == losses.__name__ else None
    is_known = isinstance(getattr(built_in, "data", None), str) and not set(getattr(built_in, "columns", [])) - {
        "label"
    }
    last = str(run.checkpoints[max(run.checkpoints)])
    tokenizer = load_tokenizer(last, trust_remote_code=options.model.trust_remote_code)
    encoder = Encoder.of(config, tokenizer, config.max_length)
    as_read = [(train, test if config.n_eval_examples else None) for train, test in datasets]
    cache_dir = get_local_dir(options.local_dirs or config.local_dirs)
    if has_earlier_rules(config.run_info):
        is_known = False  # the same data may now give other tokens
    for kind in [built_in.data] if built_in and is_known else get_args(DataKind):
        with suppress(*([] if is_known else [UserError])), redirect_stdout(io.StringIO()):
            data = prepare(
                as_read, encoder, kind, [], config.n_eval_examples, cache_dir, ROOT / "preference_datasets.py"
            )
            if data.fingerprint == config.run_info.fingerprints.data:
                return True
    return False if is_known else None
