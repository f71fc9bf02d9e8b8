"""Preference training (DPO and its family). `train.py` and `trainers.py` are the place to start reading."""

import os
import sys

from leandpo.files import ROOT


def run_installed() -> None:
    """leandpo-make-pairs becomes make_pairs.py, so that installed and checked-out runs take one path."""
    script = os.path.basename(sys.argv[0]).removeprefix("leandpo-").replace("-", "_")
    os.execv(sys.executable, [sys.executable, str(ROOT / f"{script}.py"), *sys.argv[1:]])
