"""What the manual says of the source: its public names, its links, and the files that a fork can delete."""

import inspect
import os
import pkgutil
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from functools import partial
from pathlib import Path

import pytest
from evaluating import save_classifier
from helpers import ROOT, Run, compose
from scripts import Script

PACKAGE = sorted(ROOT.glob("leandpo/**/*.py"))


def deletable():
    """Each row of the manual's table, as paths."""
    table = (ROOT / "docs/extending.md").read_text().partition("## What a fork can delete")[2]
    rows = [re.findall(r"`([\w/.]+)`", line.split("|")[2]) for line in table.splitlines() if line.endswith("` |")]
    assert len(rows) > 5
    return [[ROOT / name if (ROOT / name).exists() else ROOT / "leandpo" / name for name in row] for row in rows]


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


def test_the_readme_shows_the_example_loss_as_it_is():
    (block,) = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "README.md").read_text())
    assert block in (ROOT / "examples/my_losses.py").read_text()


@pytest.mark.slow
def test_the_manuals_commands_run_one_after_another(tiny, tmp_path):
    """With tiny models in place of the published ones. serving.md's are for `make test-clients`."""
    pages = ["training", "data", "losses", "online", "runs", "evaluation", "extending", "models"]
    text = "".join((ROOT / f"docs/{page}.md").read_text() for page in pages).replace("\\\n", "")
    lines = "".join(re.findall(r"(?s)```bash\n(.*?)```", text)).splitlines()
    stand_ins = {"experiment=demo": f"experiment=demo model.name_or_path={tiny()} n_eval_model_samples=1"}
    stand_ins["openai-community/gpt2"] = tiny(seed=1)
    stand_ins["distilbert/distilbert-base-uncased-finetuned-sst-2-english"] = save_classifier(tmp_path / "judge")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    assert len(lines) > 15
    for line in lines:
        for real, stand_in in stand_ins.items():
            line = line.replace(real, str(stand_in))
        name, *words = shlex.split(line.partition("python ")[2])
        script = Script(words, name, cwd=tmp_path).wait()
        assert script.status == 0, f"{line}\n{script.err}"
    assert Run(tmp_path / "runs/slower").series("counters/examples")[-1] == 96
    assert (tmp_path / "report/samples.md").exists()


def test_the_wheel_holds_every_subpackage():
    packages = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert set(packages) == {".".join(path.relative_to(ROOT).parts[:-1]) for path in PACKAGE} | {"leandpo.app"}


def test_every_name_on_the_public_page_exists():
    rows = re.findall(r"^- `([\w.]+)`: (.*)$", (ROOT / "docs/extending.md").read_text(), re.M)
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
