"""What earlier releases stored, in today's form. No other file knows of them, and no run folder is rewritten here.

run folder 1   has no record of its code, and no held_out.jsonl
run folder 2   has warmup_ratio, and other defaults for the lengths and the warm-up
online, 1, 2   has an order of prompts that depends on the run's length
token rules 1  gave some data other tokens. Such a run goes on with its own, from the token cache
checkpoint 1   has no checksums, and does not say what its adapter's base was. Its resume/ holds all the weights
"""

import io
import json
import math
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import pyarrow as pa
from omegaconf import DictConfig, OmegaConf, open_dict

from leandpo import checksums
from leandpo.data.messages import transcript
from leandpo.data.prepared import MAPPED, PROMPTS, RULES_VERSION, Examples, PreparedData, digest_of, is_whole, prepare
from leandpo.data.prompts import Prompt, in_order, plain_text_of, read_sides, text_of
from leandpo.data.records import Wanted
from leandpo.data.splits import Splits
from leandpo.data.tokenization import Encoder, Tokenizer
from leandpo.errors import CannotResume, UserError
from leandpo.examples import DataKind
from leandpo.files import read_json, read_yaml

OLD_WARMUP = "earlier_warmup_steps"  # in the run_info of such a run: as its command gave them
RATIO = "warmup_ratio"  # once a key of its own, which overruled warmup_steps
NEW_DEFAULTS = {"max_length": None, "online.max_new_tokens": None, "loss.nll_weight": 0.1}


def argument(typed: str) -> str:
    """Of a stored run's own command, so that Hydra takes it. A new run refuses the key."""
    return f"+{typed}" if typed.startswith(f"{RATIO}=") else typed


def run_config(stored: DictConfig) -> None:
    if stored.run_info.get("format_version", 1) < 3:
        stored.run_info.setdefault("code", [{"from": 0}])
        stored.run_info[OLD_WARMUP] = stored.warmup_steps
        stored.run_info.has_fixed_length = bool(OmegaConf.select(stored, "online.n_samples") and stored.n_examples)
        _fold_ratio(stored)
        if stored.loss.get("_target_") == "leandpo.losses.SLiC":
            stored.loss.nll_weight = 0.0


def keep_stored_settings(command: DictConfig, stored: DictConfig) -> None:
    """Wherever a resumed run's command leaves a key to a default or a recipe that has changed since."""
    if OLD_WARMUP not in stored.run_info:
        return
    steps = command.warmup_steps
    with open_dict(command):
        if steps in (None, stored.run_info[OLD_WARMUP]) or (RATIO in command and 0 < steps < 1):
            command.warmup_steps = stored.warmup_steps
        _fold_ratio(command)
        for key, default in NEW_DEFAULTS.items():
            then = OmegaConf.select(stored, key)
            if then is not None and OmegaConf.select(command, key, default=default) == default:
                OmegaConf.update(command, key, then)


def _fold_ratio(settings: DictConfig) -> None:
    if (ratio := settings.pop(RATIO, None)) is not None:
        settings.warmup_steps = min(ratio, math.nextafter(1, 0))  # 1 would be one update


def checkpoint_info(info: dict[str, Any], run_dir: Path) -> dict[str, Any]:
    if "progress" in info and (log := run_dir / "by_example.jsonl").exists():  # a resume used to leave it whole
        info["progress"]["log_sizes"].setdefault(log.name, log.stat().st_size)
    file = run_dir / "config.yaml"
    if "run_dir" in info or not file.exists() or "run_info" not in (run := read_yaml(file)):
        return info
    # The run recorded its start weights, which are the base unless it started from another adapter.
    archive, base_archive = run.model.archive, info["base_archive"]
    typed = [part for part in Path(archive or "").parts if part not in ("..", "~", "policy.pt")]
    is_base = archive is None or bool(base_archive and typed and Path(base_archive).match(str(Path(*typed))))
    fingerprint = OmegaConf.select(run, "run_info.fingerprints", default={}).get("start weights")
    return info | {"run_dir": run.local_run_dir, "base_fingerprint": fingerprint if is_base else None}


def reference_files(folder: Path) -> None:
    """Those without a checksum in their names get one: a wrong one if they are damaged, so that they are rebuilt."""
    for file in (file for file in folder.glob("*.arrow") if "-" not in file.stem):
        checksum = "damaged"
        with suppress(pa.ArrowException, OSError):
            content = file.read_bytes()
            pa.ipc.open_file(content).read_all().validate(full=True)
            if bytes(256) not in content:  # no model is certain of 64 tokens in a row
                checksum = checksums.hash_of(file)
        with suppress(OSError):  # another run was faster, or the folder is read-only
            file.rename(file.with_stem(f"{file.stem}-released-{checksum}"))


def has_earlier_rules(info: DictConfig) -> bool:
    return info.get("token_rules", 1) < RULES_VERSION


def data_of_run(
    todays: Callable[[], PreparedData],
    command: DictConfig,
    saved: Any,
    parent: Any,  # of resume_from, if the command reads its data
    tokenizer: Tokenizer,
    kind: DataKind,
    cache: Path,
) -> PreparedData:
    """`todays()`, unless a run of earlier rules goes on or is repeated, and that may give it other tokens or none."""
    stored, folder = command, OmegaConf.select(command, "run_info.repeats")
    if parent:
        stored, folder = parent, Path(command.resume_from).expanduser().parent
    elif saved:
        stored, folder = saved, command.local_run_dir
    if folder is None or not has_earlier_rules(stored.run_info) or stored.datasets != command.datasets:
        return todays()
    fingerprint, cached = stored.run_info.fingerprints.data, None
    if command.online.n_samples is not None:  # its fingerprint covers its prompts' text, but not how they are cut
        cached = _find_prompts(Path(folder), command, tokenizer, kind, fingerprint, cache)
    with suppress(UserError):
        if not cached and (data := todays()).fingerprint == fingerprint:
            return data if command.online.n_samples is None else replace(data, rules=1)
    if cached := cached or _find_in_cache(fingerprint, cache):
        print(f"This run of an earlier release keeps its old tokens, whatever its files hold now: {cached.entry}")
        return cached
    if parent:
        return todays()
    raise CannotResume(
        f"the data has other tokens than when {folder} began, as its files or the rules for reading them have changed. "
        f"Its old tokens are not in {cache / 'tokens'}",
        has_other_data=True,
    )


def texts_of(data: PreparedData) -> Callable[..., str]:
    """How an online run reads its samples: it keeps the texts that it has been rewarded for."""
    return plain_text_of if data.rules < RULES_VERSION else text_of


def shuffles_twice(data: PreparedData) -> bool:
    """Whether an online run picks its prompts by the seed, and then shuffles those for its first epoch."""
    return data.rules < RULES_VERSION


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
    evaluated = Examples(data.eval.table_path) if data else []
    old = "\0".join(str(encoder.tokenizer.decode(each.prompt)) for each in evaluated)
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
            found.append(replace(data, eval_ids=[json.loads(line)["id"] for line in lines[len(data.train) :]]))
    return found[0] if len(found) == 1 else None


def _opened(entry: Path, fingerprint: str) -> PreparedData:
    digest, _, n_eval = fingerprint.rpartition("-")
    data = PreparedData.at(entry, digest, int(n_eval), rules=1)
    return replace(data, sums=data.sums | checksums.of_files(entry, MAPPED))


def result(row: dict[str, Any]) -> dict[str, Any]:
    """A row of eval.jsonl. Earlier releases misread some texts, so their rewards are not taken for today's."""
    if "unscored" in row:
        return row
    row = {"best_of": 1, "unscored": 0} | row
    if (reward := row["reward_model"]) and reward["input"] != "function":
        row["reward_model_hash"] = f"as read earlier: {row.get('reward_model_hash', reward)}"
    if row["unusable"] > 0.05 * sum(row[name] for name in ("wins", "ties", "losses", "unusable")):
        row["win_rate"] = None
    return row
