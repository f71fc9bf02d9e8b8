"""Whether this checkout trains to the same bits as a commit, as a refactoring should: make same-numbers COMMIT=main"""

import hashlib
import itertools
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
COMMON = "optimizer=RMSprop lr=1e-3 warmup_steps=1 max_grad_norm=1 n_epochs=2 eval_every=14 max_length=32"
COMMON += " sample_during_eval=true n_eval_model_samples=2 gradient_accumulation_steps=2"
GRID = itertools.product(
    ["loss=dpo", "loss=kto", "loss=tdpo"],
    ["adapter=none", "adapter=lora"],
    [f"trainer={kind}Trainer n_workers=2" for kind in ("Basic", "FSDP", "TensorParallel")],
)
RUNS = [
    *map(" ".join, GRID),
    "loss=sft",
    "loss=ipo loss.average_log_prob=true",
    "loss=dpo loss.reference_free=true loss.label_smoothing=0.1",
    "loss=dpo live_reference=true adapter=lora adapter.dropout=0.1 activation_checkpointing=true",
    "loss=beta_dpo micro_batch_tokens=64",
    "loss=dpo trainer=FSDPTrainer model.fsdp_policy_mp=bfloat16",
    "loss=dpo trainer=FSDPTrainer model.fsdp_policy_mp=bfloat16 n_workers=2 trainer.cpu_offload=true",
    "loss=dpo trainer=FSDPTrainer adapter=qlora n_workers=2",
]
TIMED = ("examples_per_second", "tokens_per_second", "tflops_per_second", "mfu", "peak_memory_gb")


def record(folder):
    """Train every run with the checkout on PYTHONPATH, and write a hash of its metrics, samples and weights."""
    import helpers

    multiprocessing.set_forkserver_preload(["preload"])
    model, data = helpers.save_tiny_model(folder / "model", "llama"), helpers.write_pairs(folder, 15, 5)
    hashes = {}
    for number, options in enumerate(RUNS):
        overrides = [*COMMON.split(), *options.split(), f"hydra.searchpath=[{helpers.ROOT / 'examples'}]"]
        run = helpers.run(helpers.small_run(model, data, folder / f".cache{number}", folder / f".{number}", *overrides))
        metrics = [{name: value for name, value in row.items() if name not in TIMED} for row in run.read()]
        weights = {name: weight.tolist() for name, weight in run.weights().items()}
        parts = {"metrics": metrics, "samples": run.read("samples.jsonl"), "weights": weights}
        hashes[options] = {
            name: hashlib.sha256(json.dumps(part, sort_keys=True).encode()).hexdigest() for name, part in parts.items()
        }
    (folder / "hashes").write_text(json.dumps(hashes))


def hashes_of(checkout, folder):
    folder.mkdir()
    path = os.pathsep.join(str(checkout / part) for part in ("", "tests", "tests/support", "examples"))
    environment = os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-P", __file__, "--record", folder]  # -P keeps this file's folder off the path
    subprocess.run(command, cwd=folder, env=environment, check=True, stdout=subprocess.DEVNULL)
    return json.loads((folder / "hashes").read_text())


def compare(commit, folder):
    subprocess.run(["git", "clone", "-q", ROOT, folder / "checkout"], check=True)
    revision = subprocess.check_output(["git", "rev-parse", commit], cwd=ROOT, text=True).strip()
    subprocess.run(["git", "checkout", "-q", revision], cwd=folder / "checkout", check=True)
    before, after = hashes_of(folder / "checkout", folder / "before"), hashes_of(ROOT, folder / "after")
    for options in RUNS:
        differing = [name for name in before[options] if before[options][name] != after[options][name]]
        print(f"{'DIFFERENT ' + ', '.join(differing) if differing else 'same':<20} {options}")
    sys.exit(before != after)


if __name__ == "__main__":
    if sys.argv[1] == "--record":
        record(Path(sys.argv[2]))
    else:
        with tempfile.TemporaryDirectory() as name:
            compare(sys.argv[1], Path(name))
