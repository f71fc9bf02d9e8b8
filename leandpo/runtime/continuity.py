"""Whether a resumed or repeated run has what it began with: the same data, weights and code."""

from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from leandpo.errors import UserError
from leandpo.model.weights import Source
from leandpo.runtime.provenance import Code

FROZEN = "frozen model "  # before its name, among a run's fingerprints
REWARD_FAILED = ".reward-failed-at-"  # and the examples seen: from there a run may go on with a mended function


def check_same_inputs(info: DictConfig, data: str, sources: dict[str, Source], run_dir: Path, otherwise: str) -> None:
    """By content, wherever it lies. `info` is the run's `run_info`, and `data` is today's fingerprint."""
    known = info.fingerprints
    changed = ["data"] if known.data != data else []
    changed += [kind for kind, source in sources.items() if not source.has_fingerprint(known.get(kind))]
    changed += [kind for kind in map(str, known) if kind.startswith(FROZEN) and kind not in sources]
    if not changed:
        return
    advice = f"Name what it began with, wherever that is now, or {otherwise}"
    if changed != ["data"] and (revisions := info.get("hub_revisions")):
        downloads = " and ".join(f"`hf download {name} --revision {commit}`" for name, commit in revisions.items())
        advice += f". {downloads} prints the folder to name"
    raise UserError(f"the {' and '.join(changed)} changed since {run_dir} began. {advice}")


def edited_code(info: DictConfig, code: Code, examples: float) -> list[str] | None:
    """The parts that differ from what trained the run so far. None if that was another release, so none can tell."""
    before = history_before(info, examples)[-1]
    if before.get("release") != code.identity["release"]:
        return None
    return [part for part, identity in code.identity.items() if before.get(part, identity) != identity]


def check_same_code(info: DictConfig, code: Code, examples: int, run_dir: Path) -> None:
    if (edited := edited_code(info, code, examples)) is None:
        print(f"{run_dir} began under another release. CHANGELOG.md says which runs to repeat.")
    elif edited and not (edited == ["reward function"] and (run_dir / f"{REWARD_FAILED}{examples}").exists()):
        raise UserError(
            f"the code of the {' and the '.join(edited)} changed since {run_dir} was trained, and a folder is one "
            "experiment. Undo the edit, or choose a new local_run_dir"
        )


def history_before(info: DictConfig, examples: float) -> list[dict[str, Any]]:
    """Each version of the code that made updates, with the examples seen when it took over."""
    history: Any = OmegaConf.to_container(info.code) if "code" in info else [{"from": 0}]
    return [version for version in history if version["from"] < examples]


def history_with(history: list[dict[str, Any]], code: Code, examples: int) -> list[dict[str, Any]]:
    is_same = history and history[-1] == {**code.identity, "from": history[-1]["from"]}
    return history if is_same else [*history, {"from": examples, **code.identity}]
