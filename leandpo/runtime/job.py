"""The job that the workers get. To make it, a run is compared with its folder's record, and its start is added there.

That record is `run_info` in config.yaml: a fingerprint of the data and of each model, and the identity of the code.
"""

import math
import os
import shutil
import uuid
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from omegaconf import DictConfig, OmegaConf, open_dict
from transformers import PreTrainedTokenizerBase

from leandpo import checksums, console, provenance
from leandpo.batching import Schedule, Start, is_online
from leandpo.data.prepared import PROMPTS, PreparedData
from leandpo.data.prompts import HELD_OUT, TRAINED
from leandpo.errors import CannotResume, UserError, refuse_if
from leandpo.files import atomically
from leandpo.model.checkpoint_info import (
    BESIDE_THE_MODEL,
    FINAL,
    check_whole,
    newest_checkpoint,
    read_progress,
)
from leandpo.model.weights import Source, check_base
from leandpo.provenance import Code
from leandpo.redaction import learn_secrets, redacted_tree
from leandpo.reference import moves
from leandpo.runtime.checks import Checked
from leandpo.runtime.folders import FORMAT_VERSION, FROZEN, all_trained_ids, check_room
from leandpo.runtime.going_on import lengthen, parent_checkpoint, start_from
from leandpo.runtime.settings import escaped

LIBRARIES = ("leandpo", "torch", "transformers", "datasets", "tokenizers", "peft", "bitsandbytes")
REWARD_FAILED = ".reward-failed-at-"  # and the examples seen: from there a run may go on with a mended function


@dataclass(frozen=True)
class Job:
    config: DictConfig  # resolved, with `run_info`
    run_dir: Path
    cache_dir: Path
    data: PreparedData
    tokenizer: PreTrainedTokenizerBase
    policy: Source  # the start weights
    reference: Source | None
    frozen: dict[str, Source]  # by their names in model.frozen
    trains_new_tokens: bool  # whether the tokenizer has tokens that the base model was not trained with
    max_length: int  # the config's, or where that is null, the most that the models take
    checkpoint: Path | None  # to resume from
    base_identity: dict[str, str | None]  # what a checkpoint records of the weights under its adapter
    trained_ids: list[int] | None = None  # its own and its start's, for evaluation to leave out, if all are known

    @property
    def is_new(self) -> bool:
        """Whether nothing has been trained in this folder yet."""
        return self.checkpoint is None or self.checkpoint.parent != self.run_dir


def make_job(
    config: DictConfig, checked: Checked, data: PreparedData, cache_dir: Path, saved: Any, parent: Any
) -> Job | None:
    """Given the configs, if any, of the run in the folder and of the one that it starts from. None if finished."""
    run_dir, policy = Path(config.local_run_dir), checked.policy
    checkpoint, sources = newest_checkpoint(run_dir), _sources_of(config, checked)
    n_examples = Schedule.of(config, len(data.train)).n_examples
    is_longer = bool(saved) and n_examples > Schedule.of(saved, len(data.train)).n_examples
    is_finished = checkpoint == run_dir / FINAL and not is_longer
    if saved:
        _check_same_inputs(saved.run_info, data, sources, run_dir, "choose a new local_run_dir")
    else:
        for source in dict.fromkeys(sources.values()):
            source.check_whole()
            check_base(source, config.allow_other_base)
        if OmegaConf.select(config, "run_info.repeats"):
            _check_repeat(config.run_info, data, sources, checked.code)
    if checkpoint:
        check_whole(checkpoint, BESIDE_THE_MODEL if is_finished else ("policy.pt",))  # which is written again
    if examples := read_progress(checkpoint).examples:
        _check_same_code(saved.run_info, checked.code, examples, run_dir)
    if is_finished:
        print(f"The run in {run_dir} has already finished.")
        return None
    for kind in ("start weights", "reference") if parent else ():
        if kind in sources and (known := parent.run_info.fingerprints.get(kind)):
            problem = f"the run of {config.resume_from} had other weights as its {kind}: name what it began with"
            refuse_if(not sources[kind].has_fingerprint(known), problem)
    start = start_from(config, parent, data) if parent else Start.of(saved or config)
    schedule = replace(Schedule.of(config, len(data.train)), start=start)
    check_room(config, checked.skeletons[policy], checked.trains_new_tokens, schedule, run_dir)
    if is_longer and checkpoint:
        refuse_if(config.debug, f"debug=true saves nothing, so it cannot make {run_dir} longer")
        checkpoint = lengthen(config, saved, schedule, checkpoint)
        examples = read_progress(checkpoint).examples
    starts = [policy.base, policy.adapter, parent_checkpoint(config)]
    models = [checkpoint] if checkpoint and (checkpoint / TRAINED).exists() else starts
    trained_before, are_all_known = all_trained_ids(*models)
    data = data.evaluated_without(trained_before)
    refuse_if(config.early_stopping.metric and not data.eval, "early_stopping.metric needs held-out examples")
    _record(config, parent or saved, data, checked, examples, start)
    own_ids = _record_prompts(run_dir, data)
    checkpoint = checkpoint or parent_checkpoint(config)

    print(f"Run folder: {run_dir}")
    if config.model.archive is not None:
        print(f"Starting from {config.model.archive}, a {policy.config().model_type} model.")
    elif checked.reference and not config.resume_from:
        print(f"No model.archive: starting from {policy.base} itself, which should be an instruct or SFT model.")
    if moves(config) and (every := config.reference_update.every) >= schedule.n_updates:
        print(f"WARNING: the reference will never move: reference_update.every={every} is past the last update.")
    base = replace(policy, adapter=None)
    return Job(
        config=config,
        run_dir=run_dir,
        cache_dir=cache_dir,
        data=data,
        tokenizer=checked.tokenizer,
        policy=replace(policy, resumed=str(checkpoint) if checkpoint else None),
        reference=checked.reference,
        frozen=checked.frozen,
        trains_new_tokens=checked.trains_new_tokens,
        max_length=checked.max_length,
        checkpoint=checkpoint,
        base_identity=dict(run_dir=str(run_dir), base_fingerprint=base.fingerprint(), base_revision=base.revision()),
        trained_ids=sorted(own_ids | trained_before) if own_ids and are_all_known else None,
    )


def _sources_of(config: DictConfig, checked: Checked) -> dict[str, Source]:
    sources = {"start weights": checked.policy} | ({"reference": checked.reference} if checked.reference else {})
    sources |= {FROZEN + name: source for name, source in checked.frozen.items()}
    if is_online(config) and (name := config.online.reward_model) is not None:
        sources["reward model"] = Source(str(name), trust_remote_code=config.model.trust_remote_code)
    return sources


def _check_same_inputs(info: Any, data: PreparedData, sources: dict[str, Source], run: Path, otherwise: str) -> None:
    """By content, wherever it lies."""
    known = info.fingerprints
    changed = ["data"] if known.data != data.fingerprint else []
    changed += [kind for kind, source in sources.items() if not source.has_fingerprint(known.get(kind))]
    changed += [kind for kind in known if kind.startswith(FROZEN) and kind not in sources]
    if changed:
        advice = f"Name what it began with, wherever that is now, or {otherwise}"
        for name, commit in info.get("hub_revisions", {}).items() if changed != ["data"] else []:
            advice += f". `hf download {name} --revision {commit}` prints the folder to name"
        problem = f"the {' and '.join(changed)} changed since {run} began. {advice}"
        is_lost = "repeats" in info or {"start weights", "reference"} & set(changed)
        raise UserError(problem) if is_lost else CannotResume(problem, has_other_data="data" in changed)


def _history_before(info: Any, examples: float) -> list[dict[str, Any]]:
    """Each version of the code that made updates, with the examples seen when it took over."""
    return [dict(version) for version in info.code if version["from"] < examples]


def _edited(version: dict[str, Any], code: Code) -> list[str] | None:
    """The parts of the code that differ. None if that version is of another release, whose identities tell nothing."""
    if version.get("release") != code.identity["release"]:
        return None
    return [part for part, identity in code.identity.items() if version.get(part, identity) != identity]


def _check_same_code(info: Any, code: Code, examples: int, run_dir: Path) -> None:
    if (edited := _edited(_history_before(info, examples)[-1], code)) is None:
        print(f"{run_dir} began under another release. CHANGELOG.md says which runs to repeat.")
        edited = code.edited_since(run_dir)
    if edited and not (edited == ["reward function"] and (run_dir / f"{REWARD_FAILED}{examples}").exists()):
        raise CannotResume(
            f"the code of the {' and the '.join(edited)} changed since {run_dir} was trained, and a folder is one "
            "experiment. Undo the edit, or choose a new local_run_dir"
        )


def _check_repeat(info: Any, data: PreparedData, sources: dict[str, Source], code: Code) -> None:
    """`info` is that of the run that repeat.py trains again."""
    run, known = info.repeats, {kind: source for kind, source in sources.items() if kind in info.fingerprints}
    _check_same_inputs(info, data, known, run, "start a new run with train.py")
    first, *later = _history_before(info, math.inf)
    if (edited := _edited(first, code)) != []:
        change = f"the code of the {' and the '.join(edited)} changed" if edited else "leandpo was upgraded"
        if info.get("needs_its_code") and "release" in first:
            raise UserError(f"{change} since {run} began, in a file that it did not record: leave out --its-code")
        print(f"WARNING: {change} since {run} began. repeat.py --its-code runs the code that it had.")
    if later:
        print(f"WARNING: {run} was resumed with other code, so no one version of it gives the same numbers.")
    now = provenance.installed_packages()
    if other := [f"{name} {version}" for name, version in info.versions.items() if now.get(name) != version]:
        print(f"WARNING: {run} ran with {', '.join(other)}. Its starts.jsonl lists every package.")


def _record(config: DictConfig, saved: Any, data: PreparedData, checked: Checked, examples: int, start: Start) -> None:
    """`saved` is the config of the run that it resumes or goes on from."""
    run_dir, code, sources = Path(config.local_run_dir), checked.code, _sources_of(config, checked)
    revisions = {source.base: revision for source in sources.values() if (revision := source.revision())}
    info: Any = OmegaConf.to_container(saved.run_info) if saved else {}
    if not saved or (config.resume_from and not examples):
        info["id"] = uuid.uuid4().hex
    if not examples:  # it starts from nothing
        info["git_commit"] = provenance.git("describe", "--always", "--dirty", "--abbrev=40", "--exclude=*").strip()
        info["versions"] = {name: each for name, each in provenance.installed_packages().items() if name in LIBRARIES}
        info["hub_revisions"] = revisions
        info["fingerprints"] = {"data": data.fingerprint} | {kind: each.fingerprint() for kind, each in sources.items()}
    info["code"] = _history_before(saved.run_info, examples) if saved else []
    if not info["code"] or _edited(info["code"][-1], code) != []:
        info["code"].append({"from": examples, **code.identity})
    info |= {"format_version": FORMAT_VERSION, "token_rules": data.rules, "cwd": escaped(os.getcwd())}
    info |= {"start": asdict(start)} if config.resume_from else {}
    info["fingerprints"] = info.pop("fingerprints")  # last, so that a file that was cut short lacks them
    with open_dict(config):
        config.pop("run_info", None)
        config.run_info = info

    learn_secrets(OmegaConf.to_container(config, resolve=True))
    with atomically(run_dir / "config.yaml") as unfinished:  # first, as it marks the other files as ours
        OmegaConf.save(redacted_tree(OmegaConf.to_container(config)), unfinished)
    provenance.record_start(run_dir, code, checked.diff, examples, revisions)
    console.copy_to(run_dir)


def _record_prompts(run_dir: Path, data: PreparedData) -> set[int]:
    """Evaluation then needs neither the data nor its loader. Returns the ids of the training prompts, if known."""
    if not (data.entry and f"{PROMPTS}/{HELD_OUT}" in data.sums):
        return set()
    for name in (HELD_OUT, TRAINED):
        with atomically(run_dir / name) as unfinished:
            shutil.copyfile(data.entry / PROMPTS / name, unfinished)
    checksums.write(run_dir, checksums.of_files(run_dir, [HELD_OUT, TRAINED]))
    return set(np.load(run_dir / TRAINED).tolist())
