"""What a run folder records of each start, and whether a resumed or repeated run has what it began with."""

import functools
import json
import os
import platform
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from importlib import import_module
from importlib.metadata import distributions
from pathlib import Path
from types import ModuleType
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from leandpo import code_identity, devices
from leandpo.errors import UserError
from leandpo.files import ROOT, atomically, writing_to
from leandpo.model.weights import Source
from leandpo.redaction import redacted
from leandpo.runtime import command

STARTS, DIFF, OUTSIDE = "starts.jsonl", "code.diff", "code"
OURS, TRAINERS = ("leandpo", "trainers"), ("trainers", "leandpo.app.trainers")
LOOP = ("leandpo.batching", "leandpo.optimizers", "leandpo.reference")
FROZEN = "frozen model "  # before its name, among a run's fingerprints
REWARD_FAILED = ".reward-failed-at-"  # and the examples seen: from there a run may go on with a mended function


class Code:
    """Taken as a run begins, since the files may be edited while it tokenises."""

    def __init__(
        self, loss: type, trainer: type, more: dict[str, str] | None = None, more_modules: Sequence[ModuleType] = ()
    ) -> None:
        self.identity = identify(loss, trainer) | (more or {})
        reached = code_identity.reach(loss)
        self.of_loss: set[str] = set()  # its statements in those outside modules
        modules = {module for module, _ in reached} | {sys.modules.get(kind.__module__) for kind in trainer.__mro__}
        packages = {module.__name__.partition(".")[0] for module in [*modules, *more_modules] if module} - {"leandpo"}
        self.outside = {}  # the text of a fork's modules that are not in the checkout, by their importable paths
        for module in [each for name, each in list(sys.modules.items()) if name.partition(".")[0] in packages and each]:
            file = Path(getattr(module, "__file__", None) or "").resolve()
            if file.suffix == ".py" and not (code_identity.is_library(module) or file.is_relative_to(ROOT.resolve())):
                depth = module.__name__.count(".") + 1 + (file.name == "__init__.py")
                self.of_loss.update(*(texts for (owner, _), texts in reached.items() if owner is module))
                with suppress(OSError):
                    self.outside[str(Path(*file.parts[-depth:]))] = file.read_text(encoding="utf-8", errors="replace")
        self.commit = git("rev-parse", "HEAD").strip() or None
        self.diff = uncommitted_changes() if self.commit else ""


def identify(loss: type, trainer: type) -> dict[str, str]:
    """The three built-in trainers share a file, and so an identity."""
    built_in = {sys.modules[kind.__module__] for kind in trainer.__mro__ if kind.__module__ in TRAINERS}
    return {
        "release": code_identity.RELEASE,
        "loss": code_identity.of_class(loss),
        "forward pass": code_identity.of_forward_pass(),
        "training loop": code_identity.of_modules([*built_in, *map(import_module, LOOP)]),
        "trainer": code_identity.of_class(trainer, without=OURS),
    }


def forks_modules(trainer: type) -> set[ModuleType]:
    """Those outside libraries and leandpo that a trainer's code is in."""
    return {module for module, _ in code_identity.reach(trainer, without=OURS)}


def git(*arguments: str) -> str:
    """Nothing if this is no checkout. An installed copy may lie inside someone else's repository."""
    if (ROOT / ".git").exists():
        with suppress(OSError):
            output = subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True).stdout
            return output.decode(errors="surrogateescape")
    return ""


def uncommitted_changes() -> str:
    """To the text files that git tracks, and the new files that this run uses. `git apply` takes it."""

    def names(*arguments: str) -> list[str]:
        return git(*arguments).split("\0")[:-1]

    diff = ("--literal-pathspecs", "diff", "--no-color", "--no-ext-diff", "--no-textconv", "--no-renames")
    diff_text = (*diff, "-U3", "--src-prefix=a/", "--dst-prefix=b/")
    counts = (line.split("\t", 2) for line in names(*diff, "-z", "--numstat", "--diff-filter=a", "HEAD"))
    changed = [name for added, _, name in counts if added != "-"]
    new = names(*diff, "-z", "--name-only", "--diff-filter=A", "HEAD")
    new += names("ls-files", "-z", "--others", "--exclude-standard", "*.py", "*.yaml")
    files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    imported = set(map(os.path.realpath, filter(None, files)))
    new = sorted(name for name in new if os.path.realpath(ROOT / name) in imported or f"/{name}".endswith(_composed()))
    parts = [git(*diff_text, "HEAD", "--", *changed)] if changed else []
    return "".join([*parts, *(git(*diff_text, "--no-index", "--", os.devnull, name) for name in new)])


def _composed() -> tuple[str, ...]:
    """How the paths end of the config files that this run chose."""
    choices = HydraConfig.get().runtime.choices if HydraConfig.initialized() else {}
    return tuple(f"/{group}/{choice}.yaml" for group, choice in choices.items())


def record_start(run_dir: Path, code: Code, examples: int, revisions: dict[str, str]) -> None:
    """A run that starts from nothing replaces the records. One that resumes with other code keeps that beside them."""
    earlier = read_starts(run_dir) if examples else []
    suffix = f".from-{examples}" if examples else ""
    diff, outside = redacted(code.diff), {name: redacted(text) for name, text in code.outside.items()}
    if (diff, outside) != (code.diff, code.outside):
        print("WARNING: your uncommitted code holds what looks like a secret. The run folder's copy leaves that out.")
    texts = {f"{OUTSIDE}{suffix}/{name}": text for name, text in outside.items()}
    texts |= {f"{DIFF}{suffix}": diff} if diff else {}
    start = {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "examples": examples,
        "command": [redacted(part) for part in command.typed or sys.argv],
        "cwd": os.getcwd(),
        "git_commit": code.commit,
        "code": code.identity,
        "code_files": sorted(texts),
        "hub_revisions": revisions,
        "python": platform.python_version(),
        "packages": installed_packages(),
        "hardware": {"system": platform.platform(), **devices.describe_machine()},
    }
    texts[STARTS] = "".join(json.dumps(each) + "\n" for each in [*earlier, start])
    with writing_to(run_dir):
        (run_dir / f"{DIFF}{suffix}").unlink(missing_ok=True)
    for name, text in texts.items():
        with writing_to(run_dir / name):
            (run_dir / name).parent.mkdir(parents=True, exist_ok=True)
        with atomically(run_dir / name, run_dir / "record.tmp") as unfinished:
            unfinished.write_bytes(text.encode(errors="surrogateescape"))


def read_starts(run_dir: Path) -> list[dict[str, Any]]:
    starts = []
    for line in (run_dir / STARTS).read_bytes().splitlines() if (run_dir / STARTS).exists() else []:
        try:
            starts.append(json.loads(line))
        except ValueError:
            print(f"WARNING: a line of {run_dir / STARTS} is damaged, so the record of one start is lost.")
    return starts


@functools.cache
def installed_packages() -> dict[str, str]:
    """Of two copies, the one that is imported."""
    metadata = reversed([package.metadata for package in distributions()])
    return dict(sorted({each["Name"]: each["Version"] for each in metadata if each and "Name" in each}.items()))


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
        # Our part of the loss may have changed. A fork's part is known from the run's copy of it.
        stored = [code_identity.statements_in(file.read_text()) for file in run_dir.glob(f"{OUTSIDE}*/**/*.py")]
        edited = ["loss"] if stored and code.of_loss.difference(*stored) else []
    if edited and not (edited == ["reward function"] and (run_dir / f"{REWARD_FAILED}{examples}").exists()):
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
