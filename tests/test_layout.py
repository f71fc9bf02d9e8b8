"""The shape of the source: its layers, the size of its core, and the pages that describe them."""

import ast
import inspect
import os
import pkgutil
import re
import shutil
import subprocess
import sys
import tomllib
from functools import partial
from pathlib import Path

import pytest
from helpers import ROOT, Run, compose

# A file imports its own layer and those before it. "" is the files directly in leandpo/.
LAYERS = ["", "data", "model", "runtime", "planning", "evaluation", "online", "top level"]
TOP_LEVEL = {path.stem for path in ROOT.glob("*.py")}
LIBRARY = [ROOT / f"{name}.py" for name in ["trainers", "preference_datasets", "utils"]]
PACKAGE = sorted(ROOT.glob("leandpo/**/*.py"))
IN_PACKAGE = ["examples", "batching", "reference", "logprobs", "packing", "attention", "head", "loss_api", "losses"]
CORE = [ROOT / "train.py", ROOT / "trainers.py", *(ROOT / "leandpo" / f"{name}.py" for name in IN_PACKAGE)]


def imports_of(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def forbidden_imports(layer, source):
    def is_forbidden(name):
        first, second, *_ = [*name.split("."), ""]
        if first != "leandpo":
            return first in TOP_LEVEL
        return second in LAYERS and LAYERS.index(second) > LAYERS.index(layer)

    return list(filter(is_forbidden, imports_of(source)))


def test_a_file_imports_no_higher_layer_and_no_top_level_file():
    """In a wheel the top-level files are in leandpo.app, so only scripts can count on their names."""
    for path in PACKAGE:
        layer = "".join(path.relative_to(ROOT / "leandpo").parts[:-1])
        assert not forbidden_imports(layer, path.read_text()), path
    for path in LIBRARY:
        assert not forbidden_imports("top level", path.read_text()), path


@pytest.mark.parametrize(
    "source",
    [
        "import utils",
        "from leandpo import model",
        "def f(): import leandpo.runtime.job",
    ],
)
def test_the_rule_on_imports_can_fail(source):
    assert forbidden_imports("data", source)


def test_the_forward_pass_and_training_import_only_what_they_use():
    code = (
        "import sys, leandpo.logprobs, leandpo.losses; print(*sys.modules); import train, trainers; print(*sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)
    by_forward_pass, by_training = (set(line.split()) for line in printed.splitlines())
    assert "leandpo.attention" in by_forward_pass and not {"leandpo.data", "leandpo.runtime", "bs4"} & by_forward_pass
    assert (
        "leandpo.runtime" in by_training
        and not {"leandpo.planning", "leandpo.evaluation", "leandpo.online"} & by_training
    )


def deletable():
    """Each row of the manual's table, as paths."""
    table = (ROOT / "docs/change-the-loop.md").read_text().partition("## What a fork can delete")[2]
    rows = [re.findall(r"`([\w/.]+)`", line.split("|")[2]) for line in table.splitlines() if line.endswith("` |")]
    assert len(rows) > 10
    return [[ROOT / name if (ROOT / name).exists() else ROOT / "leandpo" / name for name in row] for row in rows]


def test_nothing_imports_a_deletable_file_before_it_is_used():
    def imported_at_once(file):
        statements = [
            each for each in ast.parse(file.read_text()).body if isinstance(each, ast.Import | ast.ImportFrom)
        ]
        return list(imports_of("\n".join(map(ast.unparse, statements))))

    imported = {file: imported_at_once(file) for file in [*ROOT.glob("*.py"), *PACKAGE]}
    for paths in deletable():
        assert all(path.exists() for path in paths)
        modules = tuple(".".join(path.relative_to(ROOT).with_suffix("").parts) + "." for path in paths)
        for file, names in imported.items():
            if not any(map(file.is_relative_to, paths)):
                assert not [name for name in names if f"{name}.".startswith(modules)], file


@pytest.mark.slow
def test_a_fork_without_any_of_them_trains_to_the_same_numbers(arguments, run, tmp_path):
    fork, gone = tmp_path / "fork", {path for row in deletable() for path in row}
    for path in [*ROOT.glob("*.py"), *PACKAGE, *ROOT.glob("config/**/*.yaml")]:
        if not any(map(path.is_relative_to, gone)):
            (copy := fork / path.relative_to(ROOT)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, copy)
    # An editable install would find the deleted files again, so its finder goes.
    (fork / "sitecustomize.py").write_text(
        "import sys\nsys.meta_path[:] = [each for each in sys.meta_path if 'editable' not in repr(each).lower()]"
    )
    environment = os.environ | {"PYTHONPATH": str(fork)}
    python = partial(subprocess.run, cwd=fork, env=environment, capture_output=True, text=True)
    assert "No module named" in python([sys.executable, "-c", "import leandpo.lists"]).stderr
    for settings in [["trainer=FSDPTrainer", "n_workers=2"], ["adapter=lora", "sample_during_eval=true"]]:
        given = arguments(*settings)
        finished = python([sys.executable, "train.py", *given])
        assert finished.returncode == 0, finished.stderr
        forked = Run(Path(compose(given).local_run_dir))
        assert forked.series("grad_norm") == pytest.approx(run(*settings).series("grad_norm"), rel=1e-6)


def test_the_core_can_be_read_in_one_sitting():
    """A capability that does not fit goes in a file of its own."""
    texts = [path.read_text().partition("\n\nclass RobustDPO")[0] for path in CORE]  # of the losses, SFT and DPO
    assert sum(text.count("\n") for text in texts) <= 1500


def test_the_cores_own_lines_do_no_input_or_output():
    for path in CORE:
        source = path.read_text()
        assert not {"os", "sys", "signal", "time", "json", "tqdm"} & {
            name.partition(".")[0] for name in imports_of(source)
        }, path
        assert not re.search(r"\b(open|print|from_pretrained|torch\.(save|load))\(", source), path


def test_one_file_knows_the_kinds_of_device():
    """The dry run is left out: it models cards that are not there."""
    asks = re.compile(r"torch\.(backends\.)?cuda|[\"']cuda|\.is_(cuda|cpu|pinned)\b|\.type [=!]=|nccl")
    files = [path for path in [*ROOT.glob("*.py"), *PACKAGE] if path.parent.name != "planning"]
    assert [path.name for path in files if asks.search(path.read_text())] == ["devices.py"]


def test_one_place_asks_what_a_loss_defines():
    asks = re.compile(r"(has|get)attr\([\w.]+, \"(vocab_term|batch_columns)\"")
    assert [path.name for path in [*ROOT.glob("*.py"), *PACKAGE] if asks.search(path.read_text())] == ["loss_api.py"]


def test_the_wheel_holds_every_subpackage():
    packages = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert set(packages) == {".".join(path.relative_to(ROOT).parts[:-1]) for path in PACKAGE} | {"leandpo.app"}


def test_every_name_on_the_public_page_exists():
    rows = re.findall(r"^\| `([\w.]+)` \| (.*) \|$", (ROOT / "docs/api.md").read_text(), re.M)
    names = [f"{owner}.{name}" for owner, text in rows for name in re.findall(r"`(\w+)`", text)]
    assert len(names) > 60
    for name in names:
        owner, _, attribute = name.rpartition(".")
        thing = pkgutil.resolve_name(owner)
        classes = [
            kind for kind in getattr(thing, "__mro__", []) if kind.__module__.startswith(("leandpo", "trainers"))
        ]
        is_set = re.search(
            rf"self\.{attribute}\b[^=\n]* = |\n    {attribute}: ", "".join(map(inspect.getsource, classes))
        )
        assert hasattr(thing, attribute) or is_set, name


def test_the_docs_link_to_what_exists():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
        return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}

    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for link in re.findall(r"\]\((?!http)([^)\s]+)\)", re.sub(r"(?s)```.*?```", "", page.read_text())):
            file, _, anchor = link.partition("#")
            target = page.parent / file if file else page
            assert target.exists() and (not anchor or anchor in anchors(target)), f"{page.name}: {link}"
