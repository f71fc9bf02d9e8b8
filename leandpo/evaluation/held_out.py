"""The prompts that a model has not trained on. A run keeps a record; for one that lacks it, its data is read."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from leandpo.data.conversations import is_unmarked
from leandpo.data.prompts import TRAINED, Prompt, Sides, in_order, kept_prompts, read_sides
from leandpo.data.records import with_template
from leandpo.data.splits import Split, Splits, dataset_names, dataset_options, find_splits
from leandpo.errors import UserError
from leandpo.evaluation.policies import Policy, open_policy
from leandpo.evaluation.runs import Run, open_run
from leandpo.migrate import has_earlier_rules, sides_from_data
from leandpo.model.checkpoint_info import trained_ids
from leandpo.runtime.folders import get_local_dir, with_ancestors
from leandpo.runtime.foreign_code import check_loader


class HeldOut:
    def __init__(self, options: DictConfig) -> None:
        self.options = options
        self.known_prompts: dict[str, list[Prompt]] = {}  # so that the runs of a sweep read their data once
        self.known_sides: dict[Path, Sides | None] = {}  # reading a record hashes its files, and reports any damage

    def cache_dir(self, config: DictConfig) -> Path:
        return get_local_dir(self.options.local_dirs or config.local_dirs)

    def datasets(self, policy: Policy, run: Run | None, names: Any = None, with_test: bool = True) -> list[Splits]:
        """The named ones, or the run's own. With its sources, and over them those that the user gave."""
        config, options, datasets = policy.config, self.options, []
        sources: Any = OmegaConf.merge(config.sources, options.sources)
        own, _ = (run and self.kept(run)) or ([], set())
        is_plain = bool(own) and all(is_unmarked(prompt.text, policy.encoder.template.markers) for prompt in own)
        for name in dataset_names(config.datasets if names is None else names):
            loader = dataset_options(name, sources).loader
            if run and loader and loader not in [dict(each).get("loader") for each in options.sources.values()]:
                named = Path(str(options.run or run.folder)).expanduser()  # such as the sweep that came with it
                folders = [run.folder, *([] if Path.cwd().is_relative_to(named.resolve()) else [named])]
                check_loader(loader, folders, f"add +sources.{name}.loader={loader}")
            splits = find_splits(name, sources, str(self.cache_dir(config) / "datasets"), with_test)
            if is_plain or (names is None and has_earlier_rules(config.run_info)):  # it was trained without a template
                splits[0].source.chat = bool(splits[0].source.chat)
            datasets.append(with_template(splits, policy.encoder))
        return datasets

    def prompts(self, policy: Policy, run: Run | None) -> list[Prompt]:
        """What eval.py may ask, before `unseen`. Of named datasets, the test split, or without one, all."""
        key = repr(run and [run.config.datasets, run.config.sources, run.config.run_info.fingerprints.data])
        if key in self.known_prompts:
            return self.known_prompts[key]
        if run is None or self.options.datasets is not None:
            datasets = self.datasets(policy, run, self.options.datasets)
            prompts = _held_out([splits if splits[1:] else _whole(*splits) for splits in datasets])
        elif run.config.n_eval_examples and not self.options.sources:
            prompts, _ = self.sides(run)
            if self.options.get("reward_function") is not None:
                prompts = self.with_rows(prompts, policy, run)
        else:
            datasets = self.datasets(policy, run)
            if not (run.config.n_eval_examples or all(splits[1:] for splits in datasets)):
                raise UserError(f"{run.folder} held out nothing: name other prompts with datasets=[...]")
            prompts = _held_out(datasets)
        return self.known_prompts.setdefault(key, prompts)

    def with_rows(self, prompts: list[Prompt], policy: Policy, run: Run) -> list[Prompt]:
        """A run keeps its prompts without their other columns."""
        hint = "reward_function reads the rows of the run's data"
        try:
            found = _held_out([_whole(splits[-1]) for splits in self.datasets(policy, run)])
        except UserError as error:
            raise UserError(f"{hint}, but {error}") from None
        rows = {prompt.key: prompt.row for prompt in found}
        if n_gone := sum(prompt.key not in rows for prompt in prompts):
            raise UserError(f"{hint}, which no longer has {n_gone:,} of its held-out prompts: set datasets=[...]")
        return [replace(prompt, row=rows[prompt.key]) for prompt in prompts]

    def unseen(self, prompts: list[Prompt], policies: Iterable[Policy]) -> list[Prompt]:
        """Without those that any of the models trained on, in its own run or in a run that led to it."""
        for policy in policies:
            for folder in with_ancestors(policy.source.base, policy.folder):
                is_own = folder.parent == policy.folder.resolve().parent  # an earlier run's data may be long gone
                run = open_run(folder.parent) if is_own and not (folder / TRAINED).exists() else None
                trained = self.sides(run)[1] if run else trained_ids(folder) or set()
                if n_seen := sum(prompt.id in trained for prompt in prompts):
                    print(f"  {n_seen:,} prompts are left out, since they are in the training data of {folder}")
                    prompts = [prompt for prompt in prompts if prompt.id not in trained]
        return prompts

    def kept(self, run: Run) -> Sides | None:
        if run.folder not in self.known_sides:
            self.known_sides[run.folder] = kept_prompts(run.folder)
        return self.known_sides[run.folder]

    def sides(self, run: Run) -> Sides:
        if not (sides := self.kept(run)):
            policy = open_policy(run, self.options)
            datasets = self.datasets(policy, run, with_test=run.config.n_eval_examples > 0)
            sides = sides_from_data(run.config, run.folder, datasets, policy.encoder, self.cache_dir(run.config))
            self.known_sides[run.folder] = sides
        return sides


def _held_out(datasets: list[Splits]) -> list[Prompt]:
    return in_order(read_sides(datasets)[1])


def _whole(split: Split) -> Splits:
    return [replace(split, source=replace(split.source, holdout=1))]
