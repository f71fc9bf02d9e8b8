"""What a run folder records of the code and the machine at each start."""

import functools
import json
import os
import platform
import subprocess
import sys
from contextlib import suppress
from datetime import UTC, datetime
from importlib.metadata import distributions
from pathlib import Path
from types import ModuleType

from hydra.core.hydra_config import HydraConfig

from leandpo import code_identity, devices
from leandpo.code_identity import FORWARD_PASS, LOOP, SAMPLER, digest, is_library, of_files, statements_behind
from leandpo.files import ROOT, atomically, sound_lines
from leandpo.redaction import redacted

STARTS, DIFF, OUTSIDE = "starts.jsonl", "code.diff", "code"


def statements_of(kind: type, without: tuple[str, ...] = ()) -> list[tuple[ModuleType, str]]:
    return statements_behind(sys.modules[kind.__module__], kind.__qualname__.partition(".")[0], without)


def added_by_fork(trainer: type) -> list[tuple[ModuleType, str]]:
    """The built-in trainers all give the same numbers, so they have one identity."""
    return statements_of(trainer, without=("leandpo", "trainers"))


class Code:
    """Taken as a run begins, since the files may be edited while it tokenises."""

    def __init__(self, loss: type, trainer: type, samples: bool = False, reward: tuple[ModuleType, str] | None = None):
        parts = {"loss": statements_of(loss), "trainer": added_by_fork(trainer)}
        parts |= {"reward function": statements_behind(*reward)} if reward else {}
        files = {"forward pass": FORWARD_PASS, "training loop": LOOP} | ({"sampler": SAMPLER} if samples else {})
        self.identity = {"release": code_identity.RELEASE} | {part: of_files(own) for part, own in files.items()}
        self.identity |= {part: digest(text for _, text in own) for part, own in parts.items()}
        # Each part's statements that lie outside the checkout, where no upgrade changes them.
        self.own = {part: {text for module, text in own if _is_outside(module)} for part, own in parts.items()}
        packages = {module.__name__.partition(".")[0] for own in parts.values() for module, _ in own}
        self.outside = {}  # the text of those packages' modules, by their importable paths
        for name, module in list(sys.modules.items()):
            if name.partition(".")[0] in packages and _is_outside(module):
                file = Path(str(module.__file__))
                depth = name.count(".") + 1 + (file.name == "__init__.py")
                self.outside[str(Path(*file.parts[-depth:]))] = file.read_text(encoding="utf-8", errors="replace")


def _is_outside(module: ModuleType) -> bool:
    file = Path(getattr(module, "__file__", None) or "").resolve()
    return file.suffix == ".py" and not is_library(module) and not file.is_relative_to(ROOT.resolve())


def git(*arguments: str) -> str:
    """Nothing if this is no checkout. An installed copy may lie inside someone else's repository."""
    if (ROOT / ".git").exists():
        with suppress(OSError):
            output = subprocess.run(["git", "--literal-pathspecs", *arguments], cwd=ROOT, capture_output=True).stdout
            return output.decode(errors="surrogateescape")
    return ""


def uncommitted_changes() -> str:
    """To the text files that git tracks, and the new files that this run uses. `git apply` takes it."""

    def names(*arguments: str) -> list[str]:
        return git(*arguments, "-z").split("\0")[:-1]

    diff = ("diff", "--no-color", "--no-ext-diff", "--no-textconv", "--no-renames")
    counts = (line.split("\t", 2) for line in names(*diff, "HEAD", "--numstat", "--diff-filter=a"))
    changed = [name for added, _, name in counts if added != "-"]
    files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    imported = set(map(os.path.realpath, filter(None, files)))
    choices = HydraConfig.get().runtime.choices if HydraConfig.initialized() else {}
    composed = tuple(f"/{group}/{choice}.yaml" for group, choice in choices.items())
    new = names(*diff, "HEAD", "--name-only", "--diff-filter=A") + names("ls-files", "--others", "--exclude-standard")
    new = [name for name in new if str(ROOT.resolve() / name) in imported or f"/{name}".endswith(composed)]

    patch = (*diff, "-U3", "--src-prefix=a/", "--dst-prefix=b/")
    parts = [git(*patch, "HEAD", "--", *changed)] if changed else []
    return "".join(parts + [git(*patch, "--no-index", "--", os.devnull, name) for name in sorted(new)])


def record_start(run_dir: Path, code: Code, diff: str, examples: int, revisions: dict[str, str]) -> None:
    """A run that starts from nothing replaces the records. One that resumes keeps its code beside them."""
    suffix = f".from-{examples}" if examples else ""
    texts = {f"{OUTSIDE}{suffix}/{name}": text for name, text in code.outside.items()}
    texts |= {f"{DIFF}{suffix}": diff} if diff else {}
    if any(redacted(text) != text for text in texts.values()):
        print("WARNING: your uncommitted code holds what looks like a secret. The run folder's copy leaves that out.")
    (run_dir / f"{DIFF}{suffix}").unlink(missing_ok=True)
    for name, text in texts.items():
        (run_dir / name).parent.mkdir(parents=True, exist_ok=True)
        with atomically(run_dir / name) as unfinished:
            unfinished.write_bytes(redacted(text).encode(errors="surrogateescape"))
    start = {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "examples": examples,
        "command": list(map(redacted, sys.argv)),
        "cwd": os.getcwd(),
        "git_commit": git("rev-parse", "HEAD").strip() or None,
        "code": code.identity,
        "code_files": sorted(texts),
        "hub_revisions": revisions,
        "python": platform.python_version(),
        "packages": installed_packages(),
        "hardware": {"system": platform.platform(), **devices.describe_machine()},
    }
    earlier = sound_lines(run_dir / STARTS) if examples else b""
    with atomically(run_dir / STARTS) as unfinished:
        unfinished.write_bytes(earlier + f"{json.dumps(start)}\n".encode())


@functools.cache
def installed_packages() -> dict[str, str]:
    """Of two copies, the one that is imported."""
    metadata = reversed([package.metadata for package in distributions()])
    return dict(sorted({each["Name"]: each["Version"] for each in metadata if each and "Name" in each}.items()))
