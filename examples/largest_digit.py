"""distilgpt2 learns to name the largest of four digits from a rule alone: `make demo-online`.

It never sees a right answer. It samples, `is_right` scores the samples, and GRPO trains on them.
"""

import json
import random
import subprocess
import sys
from datetime import datetime
from itertools import combinations, permutations
from pathlib import Path
from typing import Any

RULE = "examples.largest_digit.is_right"
TRAINING = [
    *("model=distilgpt2", "loss=grpo", "n_examples=400", "batch_size=8"),
    *(f"online.reward_function={RULE}", "online.n_samples=16", "online.max_new_tokens=1"),
    *("optimizer=AdamW", "lr=3e-5", "warmup_steps=0", "lr_schedule=linear", "minimum_log_interval_secs=15"),
    *("n_eval_examples=0", "sample_during_eval=false", "wandb.enabled=false"),
]


def is_right(prompt: str, responses: list[str], row: dict[str, Any]) -> list[bool]:
    return [response.strip() == str(row["largest"]) for response in responses]


def write_questions(folder: Path) -> None:
    """No set of digits is in both splits, in any order."""
    rng, sets = random.Random(0), list(combinations(range(10), 4))
    rng.shuffle(sets)
    folder.mkdir(parents=True)
    for split, own in {"test": sets[:50], "train": sets[50:]}.items():
        orders = [order for digits in own for order in permutations(digits)]
        rows = [{"prompt": "Of {}, {}, {} and {}, the largest is".format(*o), "largest": max(o)} for o in orders]
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def call(script: str, *arguments: str) -> None:
    print("\n$ python", script, *arguments, flush=True)
    if code := subprocess.run([sys.executable, script, *arguments]).returncode:
        sys.exit(code)


def main() -> None:
    data, run = (Path(f".cache/demo/{datetime.now():%Y-%m-%d_%H-%M-%S}") / name for name in ("digits", "grpo"))
    write_questions(data)
    call("train.py", *TRAINING, f"datasets=[{data}]", f"local_run_dir={run}")
    call(
        "eval.py",
        f"run={run}",
        f"reward_function={RULE}",
        "include_start=true",
        "temperatures=[0,1]",
        "max_new_tokens=1",
    )

    rows = [json.loads(line) for line in (run / "eval.jsonl").read_text().splitlines()]
    print(f"\nAccuracy on {rows[0]['n_prompts']} held-out questions, before -> after")
    for name, temperature in {"greedy": 0, "sampled": 1}.items():
        before, after = (row["reward"] for row in rows if row["temperature"] == temperature)
        print(f"  {name:<8} {before:.3f} -> {after:.3f}")


if __name__ == "__main__":
    main()
