"""A run whose tokens a later release corrected goes on with those that it began with, from the token cache."""

import io
import json
import shlex
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from pathlib import Path
from typing import get_args

from omegaconf import DictConfig, OmegaConf

from leandpo import checksums
from leandpo.data.messages import transcript
from leandpo.data.prepared import MAPPED, PROMPTS, RULES_VERSION, Examples, PreparedData, digest_of, is_whole, prepare
from leandpo.data.prompts import Prompt, in_order, read_sides
from leandpo.data.records import Wanted
from leandpo.data.splits import Splits
from leandpo.data.tokenization import Encoder, Tokenizer
from leandpo.errors import UserError
from leandpo.examples import DataKind
from leandpo.files import read_json
from leandpo.model.checkpoint_info import FINAL
from leandpo.runtime import checkpoints
from leandpo.runtime.checks import Checked
from leandpo.runtime.folders import earlier_config


def has_earlier_rules(info: DictConfig) -> bool:
    return info.get("token_rules", 1) < RULES_VERSION


def data_of_run(
    todays: Callable[[], PreparedData], config: DictConfig, checked: Checked, run_dir: Path, cache_dir: Path
) -> PreparedData:
    """`todays()`, unless a run of earlier rules is resumed or repeated, and that may give it other tokens or none."""
    stored = earlier_config(run_dir) or config
    folder = run_dir if stored is not config else OmegaConf.select(config, "run_info.repeats", default=None)
    if folder is None or not has_earlier_rules(stored.run_info) or stored.datasets != config.datasets:
        return todays()
    if data := stored_tokens(
        todays, config, stored.run_info, Path(folder), checked.tokenizer, checked.needs.data, cache_dir
    ):
        return data
    saved = [*checkpoints.step_folders(Path(folder)), *Path(folder).glob(FINAL)]
    way_on = "Start a new run with train.py"
    if saved and stored is not config:
        start = config.model.get("reference") or config.model.archive or config.model.name_or_path
        way_on = (
            f"Choose a new local_run_dir, and go on from its weights with model.archive={shlex.quote(str(saved[-1]))}"
        )
        way_on += f" (and model.reference={shlex.quote(str(start))}, if the loss has a reference)"
    raise UserError(
        f"the data has other tokens than when {folder} began, as its files or the rules for reading them have changed. "
        f"Its old tokens are not in {cache_dir / 'tokens'}. {way_on}"
    )


def stored_tokens(
    todays: Callable[[], PreparedData],
    config: DictConfig,
    info: DictConfig,  # the stored run_info
    run_dir: Path,
    tokenizer: Tokenizer,
    kind: DataKind,
    cache_dir: Path,
) -> PreparedData | None:
    fingerprint, cached = info.fingerprints.data, None
    if (
        config.get("online", {}).get("n_samples") is not None
    ):  # its fingerprint covers its prompts' text, but not how they are cut
        cached = _find_prompts(run_dir, config, tokenizer, kind, fingerprint, cache_dir)
    if not cached:
        with suppress(UserError):
            if (data := todays()).fingerprint == fingerprint:
                return data
    if cached := cached or _find_in_cache(fingerprint, cache_dir):
        print(f"This run of an earlier release keeps its old tokens, whatever its files hold now: {cached.entry}")
    return cached


def sides_from_data(
    config: DictConfig, run_dir: Path, datasets: list[Splits], encoder: Encoder, cache_dir: Path
) -> tuple[list[Prompt], set[int]]:
    """The held-out prompts and the trained ids of a run that has no record of them."""
    (training, held_out), fingerprint = read_sides(datasets), config.run_info.fingerprints.data
    trained = {prompt.id for prompt in training}
    for kind in get_args(DataKind):  # a fork's loss is not imported to ask it
        with suppress(UserError), redirect_stdout(io.StringIO()):
            if prepare(datasets, encoder, Wanted(kind), config.n_eval_examples, cache_dir).fingerprint == fingerprint:
                return in_order(held_out), trained
    # The rules for tokens may have changed, and not the data. Then the old tokens tell what was held out.
    data = _find_in_cache(fingerprint, cache_dir)
    old = "\0".join(
        str(encoder.tokenizer.decode(each.prompt)) for each in (Examples(data.eval.table_path) if data else [])
    )
    found = [each for each in held_out if each.messages()[-1]["content"].strip()[-100:] in old]  # a cut keeps the end
    if 2 * len(found) <= len(held_out):
        raise UserError(
            f"the data of {run_dir} changed since it was trained, or is read otherwise today, so nothing tells what "
            "it trained on. Put back that data and its token cache, or evaluate a copy of its checkpoint with "
            "model.name_or_path=<the copy>, on prompts that you know to be new"
        )
    return in_order(found), trained


def _find_in_cache(fingerprint: str, cache_dir: Path) -> PreparedData | None:
    for report in sorted(cache_dir.resolve().glob("tokens/*/report.json")):
        with suppress(UserError, OSError, KeyError):  # a damaged entry is as good as none
            summary = read_json(report)
            if summary["digest"] == fingerprint.rpartition("-")[0] == digest_of(report.parent):
                return replace(_opened(report.parent, fingerprint), **summary.get("forms", {}))
    return None


def _find_prompts(
    run_dir: Path, config: DictConfig, tokenizer: Tokenizer, kind: DataKind, fingerprint: str, cache_dir: Path
) -> PreparedData | None:
    """The one entry that has the run's prompts, in its order and its tokens, with room for its samples."""
    own, found = {f"{PROMPTS}/{name}": each for name, each in checksums.read(run_dir).items()}, []
    shape = [config.online.max_new_tokens] * {"list": config.online.n_samples, "chosen": 1}.get(kind, 2)
    for entry in filter(is_whole, cache_dir.resolve().glob("tokens/online-*")):
        data, lines = _opened(entry, fingerprint), (entry / "asked.jsonl").read_bytes().splitlines()
        prompts, lengths = [Prompt(**json.loads(line)) for line in lines[: len(data.train)]], data.train.lengths
        is_whole_run = data.fingerprint == fingerprint and len(lines) == len(data.train) + len(data.eval)
        has_prompts = own and own.items() <= data.sums.items() and is_whole_run
        fits = lengths[0, 1:].tolist() == shape and lengths[:, :2].sum(1).max() <= config.max_length
        read = tokenizer.decode(data.train[0].prompt)
        is_readable = any(word in read for word in transcript(prompts[0].text).split()[1:] or [""])
        if has_prompts and fits and is_readable and (prompts == in_order(prompts, config.seed)) == config.shuffle:
            found.append(data)
    return found[0] if len(found) == 1 else None


def _opened(entry: Path, fingerprint: str) -> PreparedData:
    digest, _, n_eval = fingerprint.rpartition("-")
    data = PreparedData.at(entry, digest, int(n_eval), rules=1)
    return replace(data, sums=data.sums | checksums.of_files(entry, MAPPED))
