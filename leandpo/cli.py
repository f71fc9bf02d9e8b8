"""A script's help, how it ends, and the commands that an installed copy has in place of the scripts."""

import argparse
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from leandpo.errors import UserError
from leandpo.files import PACKAGE, ROOT, explaining_file_errors


def parser_for(doc: str | None) -> argparse.ArgumentParser:
    name = as_typed(f"python {os.path.basename(sys.argv[0])}")
    return argparse.ArgumentParser(name, None, as_typed(doc), formatter_class=argparse.RawDescriptionHelpFormatter)


def as_typed(text: str | None) -> str:
    text = (text or "").strip()
    if ROOT.parent != PACKAGE:
        return text
    return re.sub(r"python (\w+)\.py", lambda found: f"leandpo-{found[1].replace('_', '-')}", text)


@contextmanager
def one_line_errors() -> Iterator[None]:
    try:
        with explaining_file_errors():
            yield
    except UserError as error:
        sys.exit(f"error: {str(error).splitlines()[0]}")
    except KeyboardInterrupt:
        sys.exit(130)


def run_installed() -> None:
    """leandpo-make-pairs becomes make_pairs.py, so that installed and checked-out runs take one path."""
    script = os.path.basename(sys.argv[0]).removeprefix("leandpo-").replace("-", "_")
    os.execv(sys.executable, [sys.executable, str(ROOT / f"{script}.py"), *sys.argv[1:]])
