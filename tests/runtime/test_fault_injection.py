"""Seeded faults at random times. After each, a user repeats the command, and follows the advice of a refusal.

It has to end in the unbroken run's weights or in a one-line refusal: never in other numbers, or a traceback.
"""

import os
import random
import re
import resource
import shutil
import signal
import time
from contextlib import suppress

import helpers
import pytest
from helpers import Run
from resuming import FSDP, have_ended
from scripts import Script, n_records, truncate, wait_for, zero

from leandpo.runtime.launch import STOP_SIGNALS, STOPPED

SETTINGS = ["n_epochs=2", "batch_size=3", "eval_every=6", "optimizer=AdamW", "lr=2e-3", "minimum_log_interval_secs=0"]
LAYOUTS = {"one worker": [], "FSDP": FSDP, "LoRA": ["adapter=lora", "n_workers=2"]}
N_RECORDS = 16  # ten updates and six evaluations
FAULTS = ["signal", "pipe", "full disk", "truncated", "zeroed"]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, tiny, pairs):
    runs = {}
    for name, layout in LAYOUTS.items():
        folder = tmp_path_factory.mktemp("unbroken")
        assert Script(helpers.small_run(tiny(), pairs, folder, folder / "run", *SETTINGS, *layout)).wait().status == 0
        runs[name] = Run(folder / "run")
    return runs


def finished_files(folder):
    """A checksum is taken when a file is whole, so damage to one that is being written is beyond it."""
    with suppress(FileNotFoundError):
        files = [path for path in sorted(folder.rglob("*")) if path.is_file() and path.stat().st_size]
        return [path for path in files if not re.search(r"\.(unfinished|partial|tmp|lock)", str(path))]
    return []


def inject(fault, script, folder, rng):
    """Returns what it did."""
    processes = [script.pid, *script.workers()]
    if fault in ("signal", "pipe"):
        number = rng.choice(
            [*STOP_SIGNALS, signal.SIGKILL] if fault == "signal" else [0, signal.SIGINT, signal.SIGTERM]
        )
        victims = rng.choice([processes, *([pid] for pid in processes)])
        if fault == "pipe":
            script.reader.close()
        for pid in victims:
            os.kill(pid, number)
        return f"signal {int(number)} to {[processes.index(pid) for pid in victims]}"
    if fault == "full disk":  # no file can grow beyond this
        limit = rng.choice([3000, 20_000, 200_000])
        for pid in processes:
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
        return f"files limited to {limit}"
    # Most files are small and harmless, so those that hold numbers are drawn more often.
    wait_for(lambda: finished_files(folder))
    files = finished_files(folder) or [folder / "gone"]
    has_numbers = [bool(re.search(r"\.(bin|npy|arrow|safetensors|distcp)$", file.name)) for file in files]
    (file,) = rng.choices(
        files,
        [
            (4 if each else 1) * (4 if "cache" in str(file) else 1)
            for each, file in zip(has_numbers, files, strict=True)
        ],
    )
    (truncate if fault == "truncated" else zero)(file, rng.uniform(0, 0.9))
    if rng.random() < 0.5:  # so that the next start meets it
        os.killpg(script.pid, signal.SIGKILL)
    return str(file.relative_to(folder))


@pytest.mark.parametrize(  # the first 15 are each fault on each layout
    "seed", [pytest.param(seed, marks=pytest.mark.slow if seed < 15 else pytest.mark.sweep) for seed in range(50)]
)
def test_a_fault_ends_in_the_same_weights_or_one_line(seed, unbroken, arguments, tmp_path):
    rng, fault, layout = random.Random(seed), FAULTS[seed % 5], list(LAYOUTS)[seed % 3]
    folder, command = tmp_path / "run0", arguments(*SETTINGS, *LAYOUTS[layout])
    script = Script(command, piped=fault == "pipe")
    records = rng.randrange(-2, N_RECORDS - 2)  # below 0: while it tokenises
    wait_for(lambda: (tmp_path / "cache").exists() and n_records(folder) >= records)
    time.sleep(rng.uniform(0, 0.1))
    workers, what = script.workers(), "too late"
    with suppress(ProcessLookupError, FileNotFoundError):
        what = inject(fault, script, tmp_path, rng)
    script.wait()
    wait_for(lambda: have_ended(workers), seconds=10)

    endings = []
    for _ in range(4):
        log = (folder / "console.log").read_text() if (folder / "console.log").exists() else ""
        assert "Traceback" not in script.out + script.err + log, (what, script.err)
        if script.status == 1 and fault != "pipe":
            endings.append(script.error())
        else:
            assert not script.err and (script.status in (0, 1, *STOPPED) or script.status < 0), (what, script.err)
            endings.append(f"exit {script.status}")
        if "already finished" in script.out or "config.yaml is damaged" in script.err:
            break
        if advice := re.search(r"is whole: delete (.*) and repeat", script.err):
            for name in advice[1].split(", "):
                shutil.rmtree(folder / name)
        elif named := re.search(r"/(step-\d+|LATEST)/.*No whole checkpoint", script.err):
            shutil.rmtree(folder / named[1])
        script = Script(command).wait()
    print(f"FAULT {seed}, {layout}, {fault} ({what}) after {records} records: {' | '.join(endings)}")
    if "config.yaml" not in what:
        assert script.status == 0 and helpers.relative_error(Run(folder).weights(), unbroken[layout].weights()) == 0
    if "metrics.jsonl" not in what and script.status == 0:
        assert all(Run(folder).series(name) == unbroken[layout].series(name) for name in ("loss/train", "loss/eval"))
