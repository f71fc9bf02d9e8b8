"""Record what a release stores, for tests/test_migrate.py. Run it in a checkout of that release:

    PYTHONPATH=.:tests:tests/support:examples python <this file> <commit>

It writes <commit>.tar.xz and <commit>.json beside itself. Never record a release again with later code.
"""

import importlib
import json
import os
import random
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import helpers
from transformers import AutoTokenizer

# Lengths and the warm-up are left at the release's defaults, unless a run is there to test them.
COMMON = ["model.name_or_path=model", "datasets=[data]", "local_dirs=[cache]", "loss=dpo", "batch_size=4"]
COMMON += ["eval_every=8", "lr=0.05", "+optimizer_kwargs.eps=1e-3", "sample_during_eval=false", "wandb.enabled=false"]
ONLINE = ["online.n_samples=3", "online.reward_function=rules.likeness", "n_eval_examples=2"]
RUNS = {
    "full": ["trainer=FSDPTrainer", "n_workers=2"],
    "lora": ["adapter=lora", "adapter.r=2", "optimizer=AdamW", "warmup_ratio=0.5", "lr=0.005", "lr_schedule=cosine"],
    "online": ["loss=rloo", *ONLINE],
    "online_chat": ["model.name_or_path=chat_model", "datasets=[questions.jsonl]", *ONLINE, "online.max_new_tokens=6"],
    "reward_model": ["loss=reward_model"],
    "moving_reference": ["reference_update.every=1", "reference_update.rate=0.5"],
    "extra_state": ["trainer=FSDPTrainer", "trainer._target_=my_trainers.AdaptiveBetaTrainer"],
    "bare_questions": ["model.name_or_path=chat_model", "datasets=[questions.jsonl]", "max_length=32"],
    "slic": ["loss=slic", "loss.sft_weight=0.2"],
    "ignored_keys": ["loss=rloo", "+learning_rate=1.0", "warmup_ratio=0.5", "warmup_steps=0", "lr=0.002"],
    "bfloat16_weights": ["model.name_or_path=chat_model", "model.policy_dtype=bfloat16", "lr=0.5", "max_length=64"],
}
RUNS = {name: list({each.partition("=")[0]: each for each in COMMON + own}.values()) for name, own in RUNS.items()}
SWEEP = ["-m", *COMMON, "loss.beta=0.1,0.5", "seed=0,1", "n_examples=8", "local_run_dir=sweep"]
EVALUATION = ["run=sweep", "include_start=true", "max_new_tokens=6", "reward_model=judge"]
TEMPLATE = "{% for m in messages %}{{ '<|' + m.role + '|>' + m.content + eos_token }}{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}<|assistant|>{% endif %}"


def write_inputs():
    sizes = dict(hidden_size=8, intermediate_size=8, num_attention_heads=2)
    helpers.save_tiny_model("model", "gpt_neox", **sizes, rotary_pct=0.5)
    helpers.save_tiny_model("chat_model", "llama", **sizes, vocab_size=291)
    tokenizer = AutoTokenizer.from_pretrained("chat_model")
    tokenizer.add_tokens(["<|user|>", "<|assistant|>"], special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained("chat_model")

    rng = random.Random(0)

    def text(first, n_words):
        return " ".join([first, *rng.choices(helpers.WORDS, k=n_words)])

    def write(file, rows):
        Path(file).parent.mkdir(exist_ok=True)
        Path(file).write_text("".join(json.dumps(row | {"weight": 1}) + "\n" for row in rows))

    # The words in a prompt and in its chosen response. The first three are past 512 tokens.
    lengths = [(3, 530), (400, 200), (520, 4), *((rng.randint(1, 9), rng.randint(1, 9)) for _ in range(17))]
    pairs = [dict(prompt=text(f"p{n}", p), chosen=text(" yes", c), rejected=" no") for n, (p, c) in enumerate(lengths)]
    write("data/train.jsonl", pairs[:16])
    write("data/test.jsonl", [*pairs[16:], pairs[3]])
    write("questions.jsonl", [dict(prompt=f"Why {n}?", chosen=text("Because", 3), rejected="No") for n in range(18)])


def store_runs():
    """Each run cut back to its first checkpoint, and in unbroken/ how it went on."""
    for name, arguments in RUNS.items():
        helpers.run([*arguments, f"local_run_dir={name}"])
        Path("unbroken", name, "LATEST").mkdir(parents=True)
        for file in [Path(name, "metrics.jsonl"), *Path(name).glob("LATEST/*model.safetensors")]:
            shutil.copy(file, "unbroken" / file)
        if name == "reward_model":
            shutil.copytree("reward_model/LATEST", "judge", ignore=shutil.ignore_patterns("resume", "policy.pt"))
        for later in [Path(name, "LATEST"), *(each for each in Path(name).glob("step-*") if each.name != "step-8")]:
            shutil.rmtree(later)
        Path(name, "printed.txt").unlink(missing_ok=True)


def store_sweep():
    helpers.command("train.py", SWEEP, check=True)
    importlib.import_module("eval").evaluate(helpers.compose(EVALUATION, "eval"))
    helpers.command("report.py", ["sweep", "--output", "report"], check=True)
    shutil.move("report/results.md", "unbroken")
    shutil.rmtree("report")


def anonymous(member):
    return member.replace(mtime=0, uid=0, gid=0, uname="", gname="", deep=False)


if __name__ == "__main__":
    output = Path(__file__).resolve().with_name(sys.argv[1])
    record = {"runs": RUNS, "sweep": SWEEP, "evaluation": EVALUATION}
    output.with_suffix(".json").write_text(json.dumps(record, indent=1) + "\n")
    with tempfile.TemporaryDirectory() as folder, tarfile.open(f"{output}.tar.xz", "w:xz") as archive:
        os.chdir(folder)
        write_inputs()
        store_runs()
        store_sweep()
        archive.add(".", filter=anonymous)
