"""The console scripts. Each becomes the script of its name, so installed and checked-out runs take one path."""

import os
import sys
from pathlib import Path


def _become(script: str) -> None:
    package = Path(__file__).parent
    root = package / "app" if (package / "app").is_dir() else package.parent  # a wheel, or an editable install
    os.execv(sys.executable, [sys.executable, str(root / script), *sys.argv[1:]])


def train() -> None:
    _become("train.py")


def evaluate() -> None:
    _become("eval.py")


def make_pairs() -> None:
    _become("make_pairs.py")


def report() -> None:
    _become("report.py")


def preview() -> None:
    _become("preview.py")


def merge() -> None:
    _become("merge.py")
