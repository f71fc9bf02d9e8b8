"""The runs of `train.py -m`, each in a process of its own, so that the others outlive whatever ends one.

They are queued while Hydra goes through them, and run once it has: only then is it known how many there are.
"""

import multiprocessing
import os
import signal
import sys
from collections.abc import Callable
from typing import Any, cast

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import setup_globals
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from leandpo.cli import one_line_errors
from leandpo.runtime import command, launch
from leandpo.runtime.settings import resolve
from leandpo.runtime.signals import STOPPED, running


class Member:
    """Made while Hydra is at this run."""

    def __init__(self, run: Callable[[DictConfig], None], config: DictConfig) -> None:
        script, *arguments = command.typed
        flags = [each for each in arguments if not command.is_override(each) and each not in ("-m", "--multirun")]
        self.command = [script, *flags, *HydraConfig.get().overrides.task]  # that makes this run alone
        folder = cast(dict, OmegaConf.to_container(config))["local_run_dir"]
        self.sweep_command = None if folder is None or "${now:" in str(folder) else command.typed  # if that resumes it
        resolve(config)  # here, where the resolvers are registered
        self.run, self.config, self.name = run, config, swept_values()
        self.hydra_state, self.environment = HydraConfig.instance().cfg, dict(os.environ)

    def start(self) -> None:
        setup_globals()
        HydraConfig.instance().cfg = self.hydra_state
        os.environ.update(self.environment)
        command.typed, command.to_resume = self.command, self.sweep_command
        self.run(self.config)


queue: list[Member] = []


def is_sweep() -> bool:
    return HydraConfig.initialized() and HydraConfig.get().mode == RunMode.MULTIRUN


def swept_values() -> str:
    """Such as "loss.beta=0.1,seed=0", or "" outside a sweep."""
    if not is_sweep():
        return ""
    parse = OverridesParser.create().parse_overrides
    typed = parse([argument for argument in sys.argv[1:] if "=" in argument and not argument.startswith("-")])
    fixed = {override.key_or_group for override in typed if not override.is_sweep_override()}
    fixed -= {override.key_or_group for override in typed if override.is_sweep_override()}
    own = {each.key_or_group: str(each.input_line) for each in parse(list(HydraConfig.get().overrides.task))}
    return ",".join(text for key, text in own.items() if key not in fixed)


def run_or_queue(run: Callable[[DictConfig], None], config: DictConfig) -> None:
    if not (is_sweep() and HydraConfig.get().launcher._target_.endswith(".BasicLauncher")):  # another has its own queue
        return run(config)
    queue.append(Member(run, config))


def run_queued() -> None:
    members, queue[:] = list(queue), []
    failures = []
    for number, member in enumerate(members, 1):
        if os.environ.get("RANK", "0") == "0":
            print(f"\nRun {number} of {len(members)}: {member.name}", flush=True)
        if launch.under_torchrun():  # a failure has to end every node's workers, and only torchrun can do that
            member.start()
            continue
        status, failure, caught = _in_a_process(member)
        if caught or status in STOPPED:
            left = members[number:] if status in (0, *STOPPED) else [member, *members[number:]]
            _say_what_is_left(left, has_advised=status in STOPPED)
            sys.exit(128 + caught[0] if caught else status)
        if status:
            failures.append(f"{member.name} ({failure})")
    if failures:
        sys.exit(f"error: {len(failures)} of {len(members)} runs failed: {'; '.join(failures)}")


def _in_a_process(member: Member) -> tuple[int, str, list[int]]:
    """Its exit status, its error in a line, and the signals that came meanwhile."""
    context: Any = multiprocessing.get_context(launch.START_METHOD)
    reader, writer = context.Pipe(duplex=False)
    process = context.Process(target=_work, args=(member, writer))
    with running([process]) as caught:
        while process.is_alive():
            process.join(0.1)  # a signal that another thread takes would not end the wait
    status = process.exitcode
    ending = f"it died of {signal.Signals(-status).name}" if status < 0 else f"exit status {status}"
    return status, reader.recv() if reader.poll() else ending, caught


def _work(member: Member, failure: Any) -> None:
    launch.settle_in(n_workers=1)
    try:
        with one_line_errors():
            member.start()
    except (Exception, SystemExit) as error:
        text = error.code if isinstance(error, SystemExit) else f"{type(error).__name__}: {error}"
        if isinstance(text, str):
            failure.send(text.strip().splitlines()[-1].removeprefix("error: ")[:300])
        raise


def _say_what_is_left(members: list[Member], has_advised: bool) -> None:
    if members and not members[0].sweep_command:
        print("These have not run:", *(command.as_text(member.command) for member in members), sep="\n  ")
    elif members and not has_advised:
        print(f"Stopped. To go on: {command.as_text(members[0].sweep_command or [])}")
