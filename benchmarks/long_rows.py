"""How a worker's memory grows with the length of one row: make bench-long

Each figure is the peak resident memory of one update, above what the worker held before it (Linux). The model is a
random Llama of 3 layers and width 256. A row's tokens are half prompt, and half one response or two.
"""

import argparse
import io
import json
import re
import sys
import tempfile
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM

import train
from benchmarks.harness import compose, stand_in_tokenizer
from leandpo.examples import Example
from leandpo.parallel import largest
from leandpo.runtime.job import Job
from trainers import FSDPTrainer

SIZES = dict(hidden_size=256, intermediate_size=768, num_hidden_layers=3, num_attention_heads=8, num_key_value_heads=4)
MOST_GROWTH, MOST_ABOVE_SFT, MOST_OF_ONE_WORKER = 1.1, 1.3, 0.55  # the first is against growth in proportion


def resident_mb(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def measure(lengths: list[int], job: Job) -> None:
    trainer, peaks = FSDPTrainer(job), []
    n_responses = 1 if job.config.loss.name == "sft" else 2
    for length in [64, *lengths]:  # the first makes the optimiser's state, and loads the kernels
        responses = [[number + 2] * (length // 2 // n_responses) for number in range(n_responses)]
        example = Example([1] * (length // 2), responses, reference_logps=[[-1.0] * len(each) for each in responses])
        Path("/proc/self/clear_refs").write_text("5")  # restarts the peak
        before = resident_mb("VmRSS")
        with redirect_stdout(io.StringIO()):
            trainer.update([example])
        peaks += largest(resident_mb("VmHWM") - before)
    if dist.get_rank() == 0:
        (job.run_dir / "peaks.json").write_text(json.dumps(peaks[1:]))


def peaks_mb(folder: Path, lengths: list[int], *overrides: str) -> list[float]:
    common = [f"model.name_or_path={folder}", f"datasets=[{folder / 'pair.jsonl'}]", f"local_dirs=[{folder}]"]
    common += ["trainer=FSDPTrainer", "n_eval_examples=0", "debug=true", "n_workers=1", "check_precision=false"]
    config = compose(*common, f"local_run_dir={tempfile.mkdtemp(dir=folder)}", *overrides)
    with redirect_stdout(io.StringIO()):
        train.run(config, partial(measure, lengths))
    return json.loads(Path(config.local_run_dir, "peaks.json").read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="OPTION=VALUE", help="train.py's")
    parser.add_argument("--lengths", type=int, nargs=2, default=[2048, 20480])
    given = parser.parse_args()
    short, long = given.lengths
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        config = AutoConfig.for_model("llama", **SIZES, vocab_size=1024, max_position_embeddings=max(long, 512))
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        stand_in_tokenizer().save_pretrained(folder)
        (folder / "pair.jsonl").write_text('{"prompt": "a", "chosen": "b", "rejected": "c<eos>d"}\n')
        at_short, dpo = peaks_mb(folder, [short, long], "loss=dpo", *given.overrides)
        (sft,) = peaks_mb(folder, [long], "loss=sft", *given.overrides)
        (shared,) = peaks_mb(folder, [long], "loss=dpo", "n_workers=2", "trainer.cp_size=2", *given.overrides)
    rows = [
        (f"DPO at {long:,} tokens ÷ at {short:,}", dpo, at_short, MOST_GROWTH * long / short),
        ("DPO ÷ SFT", dpo, sft, MOST_ABOVE_SFT),
        ("each of two workers ÷ one", shared, dpo, MOST_OF_ONE_WORKER),
    ]
    for what, above, below, most in rows:
        print(f"{what}: {above:.0f} MB ÷ {below:.0f} MB = {above / below:.2f}, against a target of {most:g}")
    sys.exit(any(above / below > most for _, above, below, most in rows))


if __name__ == "__main__":
    main()
