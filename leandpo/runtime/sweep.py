"""The runs of a command: one, or with -m several in turn. If it is stopped or refused, it says how to go on."""

import getpass
import itertools
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from leandpo.errors import CONTROL, CannotResume, UserError
from leandpo.runtime.folders import default_name, file_name, get_local_dir
from leandpo.runtime.going_on import way_on
from leandpo.runtime.launch import STOPPED, describe, run_processes, under_torchrun
from leandpo.runtime.log import METRICS
from leandpo.runtime.settings import escaped, resolve


class Runs:
    def __init__(self, run: Callable[[DictConfig], None]) -> None:
        self.run, self.started = run, datetime.now()
        self.count = 0
        self.failures: list[str] = []

    def start(self, config: DictConfig) -> None:
        """Hydra calls this with each config."""
        typed: Any = OmegaConf.to_container(config)
        keeps_its_folder = typed["local_run_dir"] is not None and "${now:" not in str(typed["local_run_dir"])
        swept = swept_values()
        try:
            self.start_in_sweep(config, swept) if swept else self.run(config)
        except SystemExit as stop:
            if stop.code in STOPPED and config.local_run_dir and os.environ.get("RANK", "0") == "0":
                folder = Path(config.local_run_dir).parent if swept else config.local_run_dir
                overrides = [] if keeps_its_folder else [as_override("local_run_dir", Path(folder))]
                print(f"Stopped. To go on: {command_for(overrides)}")
            raise

    def start_in_sweep(self, config: DictConfig, swept: str) -> None:
        """In a process of its own, so that the others outlive whatever ends it."""
        resolve(config)  # here, where Hydra's resolvers are registered
        if (folder := config.local_run_dir) is None:
            folder = get_local_dir(config.local_dirs) / getpass.getuser() / f"sweep_{self.started:%Y-%m-%d_%H-%M-%S_%f}"
        run_dir = Path(str(folder)).expanduser().resolve() / file_name(swept)
        if (run_dir.parent / METRICS).exists() and not run_dir.exists():
            raise UserError(f"{folder} holds one run, not a sweep: to resume it, leave out -m and give its own values")
        config.local_run_dir, config.exp_name = escaped([str(run_dir), f"{default_name(config)}_{swept}"])
        self.count += 1
        if os.environ.get("RANK", "0") == "0":
            print(f"\nRun {self.count}: {swept}", flush=True)
        # A failure has to end every node's workers, which only torchrun can do. Another launcher has its own processes.
        if under_torchrun() or not HydraConfig.get().launcher._target_.endswith(".BasicLauncher"):
            return self.run(config)
        try:
            run_processes({"it": partial(_run_with, HydraConfig.instance().cfg, self.run, config)})
        except (UserError, SystemExit) as error:
            if not (message := describe(error)):
                raise
            print(message, file=sys.stderr)
            self.failures.append(f"{swept} ({message.splitlines()[-1].removeprefix('error: '):.300})")

    def report_failures(self) -> None:
        if self.failures:
            sys.exit(f"error: {len(self.failures)} of {self.count} runs failed: {'; '.join(self.failures)}")


def _run_with(hydra_state: Any, run: Callable[[DictConfig], None], config: DictConfig) -> None:
    HydraConfig.instance().cfg = hydra_state  # the run records the files that it was composed of
    run(config)


def swept_values() -> str:
    """Such as "loss.beta=0.1,seed=0", or "" outside a sweep."""
    if HydraConfig.get().mode != RunMode.MULTIRUN:
        return ""
    parse = OverridesParser.create().parse_overrides
    typed = parse(list(filter(_is_override, sys.argv[1:])))
    fixed = {override.key_or_group for override in typed if not override.is_sweep_override()}
    fixed -= {override.key_or_group for override in typed if override.is_sweep_override()}
    own = {each.key_or_group: str(each.input_line) for each in parse(list(HydraConfig.get().overrides.task))}
    return ",".join(text for key, text in own.items() if key not in fixed)


def _is_override(argument: str) -> bool:
    return ("=" in argument or argument.startswith("~")) and not argument.startswith("-")


@contextmanager
def telling_how(config: DictConfig, run_dir: Path) -> Iterator[None]:
    """Adds to a refusal to resume the command that goes on."""
    try:
        yield
    except CannotResume as refusal:
        overrides = way_on(config, run_dir, refusal)
        if (run_dir / "config.yaml").exists():
            free = (Path(f"{run_dir}-{number}") for number in itertools.count(2))
            overrides |= {"local_run_dir": next(folder for folder in free if not folder.exists())}
        words = [as_override(key, value) for key, value in overrides.items()]
        raise UserError(f"{refusal}. To go on: {command_for(words, one_run=True)}") from None


def as_override(key: str, value: Any) -> str:
    if isinstance(value, str | Path) and not re.fullmatch(r"/[\w/.-]*", str(value), re.ASCII):
        return f"{key}={QuotedString(escaped(str(value)), Quote.single).with_quotes()}"
    return f"{key}={'null' if value is None else value}"


def command_for(overrides: list[str], one_run: bool = False) -> str:
    """This command for a shell, with more overrides. With `one_run`, only this run of a sweep."""
    words = list(sys.argv)
    if one_run and HydraConfig.initialized() and swept_values():
        flags = [word for word in words[1:] if not (_is_override(word) or word in ("-m", "--multirun"))]
        words = [words[0], *flags, *HydraConfig.get().overrides.task]
    # Hydra wants all overrides side by side, and takes the last of a key.
    place = max((index + 1 for index, word in enumerate(words) if index and _is_override(word)), default=1)
    words[place:place] = overrides
    text = f"{'torchrun <its options>' if under_torchrun() else shlex.quote(sys.executable)} {shlex.join(words)}"
    as_bytes = r"\x{:02x}".format  # a control character leaves its quotes for $'...', or it would steer the terminal
    return re.sub(CONTROL, lambda found: f"'$'{''.join(map(as_bytes, os.fsencode(found[0])))}''", text)
