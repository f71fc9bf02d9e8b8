"""A script's help, how it ends, and the console scripts. It imports nothing that takes long."""

import argparse
import json
import os
import re
import signal
import sys
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from omegaconf import OmegaConf

from leandpo.errors import UserError
from leandpo.files import CONFIG_FOLDER, PACKAGE, ROOT, explaining_file_errors


def answer_help(doc: str | None, config_name: str) -> None:
    """For a script that Hydra configures, before its imports: if it was asked for help, print that and exit."""
    if not {"-h", "--help"} & set(sys.argv[1:]):
        return
    names, parts = [config_name], [_as_typed(doc)]
    options: list[str] = []
    for name in names:  # which grows by the files that they include
        tree: Any = OmegaConf.to_container(OmegaConf.load(CONFIG_FOLDER / f"{name}.yaml"))
        for entry in tree.pop("defaults", []):
            if isinstance(entry, str):
                names += [entry] if entry != "_self_" else []
            elif choices := sorted(file.stem for file in CONFIG_FOLDER.glob(f"{next(iter(entry))}/*.yaml")):
                parts.append(_wrapped(f"{next(iter(entry))}= one of:", choices))
        options += _options({key: tree[key] for key in tree if key not in ("hydra", "sources")})
    parts.append(_wrapped("Keys, with their defaults:", options))
    files = "".join(f"\n    {CONFIG_FOLDER / name}.yaml" for name in names)
    print(*parts, f"Add --cfg job to see a command's whole config. Each key is explained in{files}", sep="\n\n")
    sys.exit()


def _options(tree: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in tree.items():
        if isinstance(value, dict) and value:
            yield from _options(value, f"{prefix}{key}.")
        else:
            text = json.dumps(value, separators=(",", ":")).replace('"', "")
            yield f"{prefix}{key}={'...' if ' ' in text else text}"


def _wrapped(title: str, words: list[str]) -> str:
    lines = textwrap.wrap("  ".join(words), 76, break_long_words=False, break_on_hyphens=False)
    return "\n    ".join([title, *lines])


def parser_for(doc: str | None) -> argparse.ArgumentParser:
    """For the other scripts. They import what takes long once it has parsed."""
    name = _as_typed(f"python {os.path.basename(sys.argv[0])}")
    return argparse.ArgumentParser(
        name, description=_as_typed(doc), formatter_class=argparse.RawDescriptionHelpFormatter
    )


def _as_typed(text: str | None) -> str:
    """Where leandpo was installed from a wheel, the scripts are commands."""
    text = (text or "").strip()
    if ROOT.parent != PACKAGE:
        return text
    return re.sub(r"python (\w+)\.py", lambda found: f"leandpo-{found[1].replace('_', '-')}", text)


@contextmanager
def one_line_errors() -> Iterator[None]:
    if signal.getsignal(signal.SIGINT) == signal.SIG_DFL:  # as leandpo/__init__.py left it for the imports
        signal.signal(signal.SIGINT, signal.default_int_handler)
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
