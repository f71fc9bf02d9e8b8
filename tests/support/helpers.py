"""Tiny models, small runs, and the oracle: transformers' own forward pass on one sequence at a time."""

import functools
import json
import multiprocessing
import os
import pickle
import random
import re
import subprocess
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from hydra import compose as hydra_compose, initialize_config_dir
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.override_parser.overrides_parser import OverridesParser
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import train
from leandpo import provenance
from leandpo.runtime import launch

ROOT = Path(__file__).parents[2]
REAL_DATA = ROOT.parent / "shared" / "data"
needs_real_data = pytest.mark.skipif(not REAL_DATA.exists(), reason="no real data beside the checkout")
launch.START_METHOD = "forkserver"
os.fsync = lambda _: None  # only a power cut would show it, and it is a tenth of a small run
# What a run prints and writes must not depend on what you have left uncommitted.
_changes = provenance.uncommitted_changes
provenance.uncommitted_changes = lambda: "" if provenance.ROOT == ROOT else _changes()

WORDS = ["the", "a", "cat", "dog", "sat", "ran", "on", "under", "mat", "tree", "yes", "no", "good", "bad", "very"]
SIZES = dict(hidden_size=32, num_hidden_layers=2, num_attention_heads=4, max_position_embeddings=2048)
GQA = dict(SIZES, intermediate_size=64, num_key_value_heads=2)
ARCHITECTURES = {
    "gpt_neox": dict(SIZES, intermediate_size=64),
    "gpt2": SIZES,
    "gptj": dict(SIZES, rotary_dim=4),
    "llama": GQA,
    "qwen2": dict(GQA, tie_word_embeddings=True),
    "qwen3": dict(GQA, head_dim=8),
    "mistral": dict(GQA, sliding_window=5),
    "gemma2": dict(GQA, head_dim=8, sliding_window=5, attn_logit_softcapping=0.5, final_logit_softcapping=2.0),
    "granite": dict(GQA, logits_scaling=4.0),
    "cohere": dict(GQA, logit_scale=0.5),
    "mixtral": dict(GQA, num_local_experts=4, router_jitter_noise=0.5),
    "dbrx": dict(
        d_model=32,
        n_layers=2,
        n_heads=4,
        max_seq_len=2048,
        attn_config=dict(kv_n_heads=2, clip_qkv=8.0, rope_theta=500000.0),
        ffn_config=dict(hidden_size=32, ffn_hidden_size=64, moe_num_experts=4, moe_top_k=2),
    ),
    "bloom": dict(hidden_size=32, n_layer=2, n_head=4),
    "lfm2": dict(GQA, layer_types=["conv", "full_attention"]),
    "qwen3_5_text": dict(GQA, head_dim=16, layer_types=["linear_attention", "full_attention"])
    | dict(linear_num_key_heads=2, linear_num_value_heads=4, linear_key_head_dim=8, linear_value_head_dim=8),
    "bamba": dict(GQA, attn_layer_indices=[1], mamba_n_heads=8, mamba_d_head=8, mamba_d_state=8),
    "jamba": dict(GQA, attn_layer_period=2, attn_layer_offset=1, num_experts=2, mamba_d_state=4),
    "gpt_oss": dict(GQA, head_dim=8, num_local_experts=4, num_experts_per_tok=2, sliding_window=5),
}


class WeightsLoaded(Exception):
    """See the fixture no_weights."""


@functools.cache
def tiny_tokenizer():
    """Byte-level, so it reads any text. Its size is odd, which is the hard case for sharding."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=289, special_tokens=["<|endoftext|>"], initial_alphabet=alphabet)
    tokenizer.train_from_iterator([" " + " ".join(WORDS)], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|endoftext|>")


def save_tiny_model(folder, architecture, seed=0, **settings):
    ids = dict(vocab_size=len(tiny_tokenizer()), bos_token_id=0, eos_token_id=0, pad_token_id=None)
    config = AutoConfig.for_model(
        architecture, **{"initializer_range": 0.2, **ids, **ARCHITECTURES[architecture], **settings}
    )
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        if name.endswith("bias"):  # zeros would hide one that is lost or added twice
            weight.data.normal_(std=0.1)
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def write_pairs(folder, n_train, n_test, longest=12):
    rng = random.Random(0)

    def text(first):
        return " ".join([first, *rng.choices(WORDS, k=rng.randint(0, longest))])

    for split, count in [("train", n_train), ("test", n_test)]:
        rows = [dict(prompt=text(f"{split}{n}"), chosen=text(" yes"), rejected=text(" no")) for n in range(count)]
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def small_run(model, data, cache, folder, *overrides):
    """A command line on which later overrides replace earlier ones. SGD hides no error of scale, as Adam would."""
    defaults = [
        *(f"model.name_or_path={model}", f"datasets=[{data}]", f"local_dirs=[{cache}]", f"local_run_dir={folder}"),
        *("loss=dpo", "optimizer=SGD", "lr=0.02", "warmup_steps=0", "max_grad_norm=null", "batch_size=7"),
        *("max_length=64", "sample_during_eval=false", "wandb.enabled=false", "worker_timeout_secs=120"),
    ]
    return list({override.partition("=")[0]: override for override in [*defaults, *overrides]}.values())


def compose(arguments, name="config"):
    """Hydra reads its files once for each choice of groups, since that takes a fifth of a small run."""
    choices = tuple(each for each in arguments if re.match(r"(model|loss|trainer|adapter|experiment|hydra\..*)=", each))
    config = pickle.loads(_composed(ROOT, name, choices if name == "config" else ()))
    others = [each for each in arguments if name != "config" or each not in choices]
    ConfigLoaderImpl._apply_overrides_to_config(OverridesParser.create().parse_overrides(others), config)
    return config


@functools.cache
def _composed(root, name, choices):
    with initialize_config_dir(str(root / "config"), version_base=None):
        return pickle.dumps(hydra_compose(name, list(choices)))


@dataclass
class Run:
    folder: Path

    def read(self, name="metrics.jsonl"):
        return [json.loads(line) for line in (self.folder / name).read_text().splitlines()]

    def series(self, metric):
        return [record[metric] for record in self.read() if metric in record]

    def printed_by_workers(self):
        return (self.folder / "printed.txt").read_text()

    def weights(self, checkpoint="LATEST"):
        return weights_in(self.folder / checkpoint)


def weights_in(folder):
    return load_file(next(folder.glob("*model.safetensors")))


def recorded_work(job):
    """pytest cannot capture what the fork server's children print, so they print to a file."""
    if not multiprocessing.parent_process():
        return train.work(job)
    with open(job.run_dir / "printed.txt", "a") as file, redirect_stdout(file):
        train.work(job)


def run(arguments):
    return Run(run_with(arguments, recorded_work))


def run_with(arguments, work):
    """Run `work(job)` in each worker, in place of training. With several workers it has to be a top-level function."""
    config = compose(arguments)
    train.run(config, work)
    return Path(config.local_run_dir)


def data_of(arguments):
    jobs = []
    run_with([*arguments, "n_workers=1"], jobs.append)
    return jobs[0].data


def command(script, arguments, **options):
    """As a user would: a new interpreter, which takes seconds to start."""
    return subprocess.run([sys.executable, ROOT / script, *arguments], capture_output=True, text=True, **options)


def plain_model(folder, **options):
    if json.loads((Path(folder) / "config.json").read_text())["model_type"] == "dbrx":  # transformers would use 10000
        options["rope_parameters"] = {"rope_type": "default", "rope_theta": 500000.0}
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager", **options)


def plain_logps(model, prompt, response):
    """[len(response)], from the model's own forward pass on this one sequence."""
    logits = model(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1)[range(len(response)), response]


def relative_error(actual, expected):
    """Over all the tensors of two dicts, as one vector."""
    assert actual.keys() == expected.keys()
    difference = torch.cat([(actual[key] - expected[key]).flatten() for key in expected])
    return (difference.norm() / torch.cat([value.flatten() for value in expected.values()]).norm()).item()


def assert_same_run(actual, expected, start, tolerance=1e-4):
    """Every update's loss and gradient norm, every evaluation, and the total change from the `start` weights."""
    for metric in ["loss/train", "grad_norm", "loss/eval", "counters/examples"]:
        assert actual.series(metric) == pytest.approx(expected.series(metric), rel=tolerance), metric
    changes = [{key: value - start.get(key, 0) for key, value in run.weights().items()} for run in (actual, expected)]
    assert relative_error(*changes) < tolerance
