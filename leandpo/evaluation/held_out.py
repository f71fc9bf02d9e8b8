"""The prompts that a model has not trained on. A run keeps a record; for one that lacks it, its data is read."""

import io
from collections.abc import Iterable, Iterator
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import numpy as np
from omegaconf import DictConfig, OmegaConf

from leandpo import checksums
from leandpo.data.bare_prompts import is_unmarked, with_template
from leandpo.data.prepared import Examples, prepare
from leandpo.data.prompts import HELD_OUT, Prompt, load_prompts, read_prompts, training_ids
from leandpo.data.records import Splits
from leandpo.data.splits import dataset_names, dataset_options, find_splits
from leandpo.data.tokenization import Encoder
from leandpo.errors import UserError
from leandpo.evaluation.policies import Policy, open_policy
from leandpo.evaluation.runs import Run, run_of
from leandpo.examples import DataKind
from leandpo.files import ROOT
from leandpo.runtime.earlier_tokens import find_in_cache, has_earlier_rules
from leandpo.runtime.folders import get_local_dir
from leandpo.runtime.foreign_code import check_loader

Sides = tuple[list[Prompt], set[int]]  # a run's held-out prompts, and the ids of its training prompts


class HeldOut:
    def __init__(self, options: DictConfig) -> None:
        self.options = options
        self.known_prompts: dict[str, list[Prompt]] = {}  # so that the runs of a sweep read their data once
        self.known_sides: dict[Path, Sides] = {}
        self.records: dict[Path, Sides | None] = {}  # reading one hashes its files, and reports any damage

    def datasets(self, policy: Policy, run: Run | None, names: Any = None) -> list[Splits]:
        """The named ones, or the run's own. With its sources, and over them those that the user gave."""
        config, options = policy.config, self.options
        sources: Any = OmegaConf.merge(config.sources, options.sources)
        downloads, datasets = str(self.cache_dir(config) / "datasets"), []
        for name in dataset_names(config.datasets if names is None else names):
            loader = dataset_options(name, sources).loader
            if run and loader and loader not in [dict(each).get("loader") for each in options.sources.values()]:
                named = Path(str(options.run or run.folder)).expanduser()  # such as the sweep that came with it
                folders = [run.folder, *([] if Path.cwd().is_relative_to(named.resolve()) else [named])]
                check_loader(loader, folders, f"add +sources.{name}.loader={loader}")
            datasets.append(find_splits(name, sources, downloads, with_test=True))
        own, _ = (run and self.kept(run)) or ([], set())
        is_plain = bool(own) and all(is_unmarked(prompt.text, policy.encoder) for prompt in own)
        was_trained_bare = is_plain or (names is None and has_earlier_rules(config.run_info))
        return datasets if was_trained_bare else with_template(datasets, policy.encoder)

    def cache_dir(self, config: DictConfig) -> Path:
        return get_local_dir(self.options.local_dirs or config.local_dirs)

    def prompts(self, policy: Policy, run: Run | None) -> list[Prompt]:
        """What eval.py may ask, before `unseen`. Of named datasets, the test split, or without one, all."""
        key = repr(run and [run.config.datasets, run.config.sources, run.config.run_info.fingerprints.data])
        if key in self.known_prompts:
            return self.known_prompts[key]
        if run is None or self.options.datasets is not None:
            datasets = self.datasets(policy, run, self.options.datasets)
            prompts = read_prompts([(train, test or train) for train, test in datasets], held_out=True)
        elif run.config.n_eval_examples and not self.options.sources:
            prompts = self.sides(run)[0]
            if self.options.get("reward_function") is not None:
                prompts = self.with_rows(prompts, policy, run)
        else:
            datasets = self.datasets(policy, run)
            if not (run.config.n_eval_examples or all(test for _, test in datasets)):
                raise UserError(f"{run.folder} held out nothing: name other prompts with datasets=[...]")
            prompts = read_prompts(datasets, held_out=True)
        return self.known_prompts.setdefault(key, prompts)

    def with_rows(self, prompts: list[Prompt], policy: Policy, run: Run) -> list[Prompt]:
        """A run keeps its prompts without their other columns."""
        hint = "reward_function reads the rows of the run's data"
        try:
            found = read_prompts([(test or train,) * 2 for train, test in self.datasets(policy, run)], held_out=True)
        except UserError as error:
            raise UserError(f"{hint}, but {error}") from None
        rows = {prompt.key: prompt.row for prompt in found}
        if missing := sum(prompt.key not in rows for prompt in prompts):
            raise UserError(f"{hint}, which no longer has {missing:,} of its held-out prompts: set datasets=[...]")
        return [replace(prompt, row=rows[prompt.key]) for prompt in prompts]

    def unseen(self, prompts: list[Prompt], policies: Iterable[Policy]) -> list[Prompt]:
        """Without those that any of the models trained on, in its own run or in a run that led to it."""
        for policy in policies:
            for run in _runs_behind([policy.source.base, policy.folder]):
                sides = self.sides(run) if run.folder == policy.folder.resolve().parent else self.kept(run)
                if sides and (n_seen := sum(prompt.id in sides[1] for prompt in prompts)):
                    print(f"  {n_seen:,} prompts are left out, since they are in the training data of {run.folder}")
                    prompts = [prompt for prompt in prompts if prompt.id not in sides[1]]
        return prompts

    def kept(self, run: Run) -> Sides | None:
        if run.folder not in self.records:
            self.records[run.folder] = kept_sides(run)
        return self.records[run.folder]

    def sides(self, run: Run) -> Sides:
        if run.folder not in self.known_sides:
            self.known_sides[run.folder] = self.kept(run) or self.sides_from_data(run)
        return self.known_sides[run.folder]

    def sides_from_data(self, run: Run) -> Sides:
        config, policy = run.config, open_policy(run, self.options)
        datasets, has_hold_out = self.datasets(policy, run), config.n_eval_examples > 0
        held_out = read_prompts(datasets, held_out=True) if has_hold_out else []
        as_read = [(train, test if has_hold_out else None) for train, test in datasets]
        if not _gives_the_same_tokens(as_read, policy.encoder, config, self.cache_dir(config)):
            # The rules for tokens may have changed, and not the data. Then the old tokens tell what was held out.
            old = _held_out_text(policy.encoder, config, self.cache_dir(config))
            n_found = len(held_out)  # a template and a cut leave a prompt's last words as they are
            held_out = [each for each in held_out if each.messages()[-1]["content"].strip()[-100:] in old]
            if 2 * len(held_out) <= n_found:
                raise UserError(
                    f"the data of {run.folder} changed since it was trained, or is read otherwise today, so nothing "
                    "tells what it trained on. Put back that data and its token cache, or evaluate a copy of its "
                    "checkpoint with model.name_or_path=<the copy>, on prompts that you know to be new"
                )
        return held_out, set().union(*(training_ids(*splits, has_hold_out) for splits in datasets))


def kept_sides(run: Run) -> Sides | None:
    if not ((run.folder / HELD_OUT).exists() and (run.folder / checksums.FILE).exists()):
        return None
    if damaged := checksums.find_damage(run.folder):
        print(f"{damaged} is damaged, so it is not used.")
        return None
    return load_prompts(run.folder)


def _runs_behind(models: list[Any]) -> Iterator[Run]:
    """The runs that saved these models, those that they started from, and so on."""
    visited = set()
    while models:
        if (model := models.pop()) and (run := run_of(Path(model))) and run.folder not in visited:
            visited.add(run.folder)
            models.append(run.config.model.archive or run.config.model.name_or_path)
            yield run


def _gives_the_same_tokens(datasets: list[Splits], encoder: Encoder, config: DictConfig, cache: Path) -> bool:
    """For any kind of loss, since a fork's is not imported to ask it."""
    for kind in get_args(DataKind):
        with suppress(UserError), redirect_stdout(io.StringIO()):
            data = prepare(datasets, encoder, kind, [], config.n_eval_examples, cache, ROOT / "preference_datasets.py")
            if data.fingerprint == config.run_info.fingerprints.data:
                return True
    return False


def _held_out_text(encoder: Encoder, config: DictConfig, cache_dir: Path) -> str:
    """The prompts that a run held out, from the token cache. Empty if they are gone."""
    if not ((data := find_in_cache(config.run_info.fingerprints.data, cache_dir)) and data.entry):
        return ""
    examples = Examples(file := data.entry / "eval.npy", len(np.load(file)))
    return "\0".join(str(encoder.tokenizer.decode(example.prompt)) for example in examples)
