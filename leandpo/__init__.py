"""Preference training (DPO and its family). `train.py` and `trainers.py` are the place to start reading."""

import os
import signal
import sys
from contextlib import suppress

# A script's imports take seconds, and a Ctrl-C in them would print their whole stack. `one_line_errors` undoes this.
_SCRIPTS = ("train.py", "eval.py", "make_pairs.py", "preview.py", "merge.py", "report.py", "repeat.py")
_HOMES = (os.path.dirname(__path__[0]), os.path.join(__path__[0], "app"))
_home, _script = os.path.split(os.path.abspath(sys.argv[0])) if sys.argv else ("", "")
if _script in _SCRIPTS and _home in _HOMES and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
    with suppress(ValueError):  # outside the main thread
        signal.signal(signal.SIGINT, signal.SIG_DFL)
