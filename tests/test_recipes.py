"""The recipes of published set-ups, in miniature: a tiny model, and made-up rows in each dataset's own layout."""

import math
from pathlib import Path

import datasets
import helpers
import pytest
import trl
from transformers import AutoTokenizer

# The source's beta, learning rate, schedule, batch size and length.
PUBLISHED = {
    "qwen3_dpo_lora": (0.1, 5e-6, "linear", 16, 1024),
    "qwen35_dpo_lora": (0.1, 5e-6, "linear", 16, 1024),
    "zephyr_sft": (None, 2e-5, "cosine", 128, 2048),
    "zephyr_dpo": (0.01, 5e-7, "cosine", 128, 1024),
    "llama3_simpo": (2.5, 1e-6, "cosine", 128, 2048),
    "tulu3_dpo": (5, 5e-7, "linear", 128, 2048),
    "gptj_tldr_dpo": (0.5, 1e-6, "constant", 64, 1024),
}


def chat(*texts):
    return [{"role": ["user", "assistant"][n % 2], "content": text} for n, text in enumerate(texts)]


def pair(prompt, **more):
    return {"prompt": prompt, "chosen": chat(prompt, "yes"), "rejected": chat(prompt, "no"), **more}


def ultrafeedback(prompt):
    return pair(prompt, prompt_id="0f", messages=chat(prompt, "yes"), score_chosen=8.0, score_rejected=3.5)


def ultrachat(prompt):
    return {"prompt": prompt, "prompt_id": "0f", "messages": chat(prompt, "yes", "why", "so")}


def on_policy(prompt):
    return pair(prompt, prompt_id="0f", all_generated_responses=["no", "yes", "so"], all_rm_scores=[0.1, 0.9, 0.5])


def tldr(prompt):
    return {"prompt": f"POST: {prompt}\n\nTL;DR:", "chosen": " yes", "rejected": " no"}


SIX_SPLITS = ["train_prefs", "test_prefs", "train_sft", "test_sft", "train_gen", "test_gen"]
HUB = {
    "HuggingFaceH4/ultrafeedback_binarized": (ultrafeedback, SIX_SPLITS),
    "HuggingFaceH4/ultrachat_200k": (ultrachat, SIX_SPLITS[2:]),
    "princeton-nlp/llama3-ultrafeedback": (on_policy, ["train", "test"]),
    "allenai/llama-3.1-tulu-3-8b-preference-mixture": (lambda prompt: pair(prompt, id="7", source="x"), ["train"]),
    "trl-lib/tldr-preference": (tldr, ["train", "validation"]),
}


def load_dataset(path, *_, **__):
    row, splits = HUB[path]
    return {split: datasets.Dataset.from_list([row(f"{split} {n}") for n in range(7)]) for split in splits}


ZEPHYR = helpers.compose(["experiment=zephyr_sft"]).model.chat_template
# In Tulu's form, only a reply ends in EOS, and nothing follows the last one.
TULU = (
    "{% for m in messages %}{{ '<|' + m.role + '|>\\n' + m.content }}{{ eos_token if m.role == 'assistant' }}"
    "{{ '\\n' if m.role != 'assistant' or not loop.last }}{% endfor %}{{ '<|assistant|>\\n' if add_generation_prompt }}"
)
EOS = "<|endoftext|>"


def model_with(folder, start, template):
    """The published model's own template, or for Zephyr and Tulu one of its form, with the token that closes a turn."""
    name, end = template
    tokenizer = AutoTokenizer.from_pretrained(start)
    tokenizer.add_special_tokens({"eos_token": end})
    tokenizer.bos_token = EOS
    file = Path(trl.__file__).parent / f"chat_templates/{name}.jinja"
    tokenizer.chat_template = {"zephyr": ZEPHYR, "tulu": TULU}.get(name) or (name and file.read_text())
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    "recipe, architecture, template, prompt, scored",
    [
        (
            *("qwen3_dpo_lora", "qwen3", ("qwen3_instruct_2507", "<|im_end|>")),
            *("user\ntrain_prefs 0<|im_end|>\n<|im_start|>assistant\n", "yes<|im_end|>"),
        ),
        (
            *("qwen35_dpo_lora", "qwen3_5_text", ("qwen3_5_think", "<|im_end|>")),
            *("train_prefs 0<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n", "yes<|im_end|>"),
        ),
        (
            *("zephyr_sft", "mistral", (None, EOS), f"<|user|>\ntrain_sft 0{EOS}\n<|assistant|>\n"),
            f"yes{EOS}so{EOS}",
        ),
        ("zephyr_dpo", "mistral", ("zephyr", EOS), f"<|user|>\ntrain_prefs 0{EOS}\n<|assistant|>\n", f"yes{EOS}"),
        (
            *("llama3_simpo", "llama", ("llama3", "<|eot_id|>")),
            *("train 0<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n", "yes<|eot_id|>"),
        ),
        ("tulu3_dpo", "llama", ("tulu", EOS), "<|user|>\ntrain 0\n<|assistant|>\n", f"yes{EOS}"),
        ("gptj_tldr_dpo", "gptj", (None, EOS), "POST: train 0\n\nTL;DR:", f" yes{EOS}"),
    ],
    ids=list(PUBLISHED),
)
def test_a_recipe_reads_its_data_and_trains(
    recipe, architecture, template, prompt, scored, tiny, tmp_path, monkeypatch, capsys
):
    """Only the model and the batch are smaller."""
    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    model = tiny(architecture)
    settings = [f"experiment={recipe}", f"model.name_or_path={model}", f"local_dirs=[{tmp_path}]", "batch_size=4"]
    settings += [f"model.tokenizer_name_or_path={model_with(tmp_path / 'tokenizer', model, template)}"]
    jobs = []

    def work(job):
        jobs.append(job)
        helpers.train.work(job)

    run = helpers.Run(helpers.run_with([*settings, "wandb.enabled=false", "sample_during_eval=false"], work))
    (job,), (beta, lr, *rest) = jobs, PUBLISHED[recipe]
    first, decode = job.data.train[0], job.tokenizer.decode
    turns = first.turns[0] if first.turns else [0] * len(first.responses[0])
    assert decode(first.prompt).endswith(prompt)
    assert decode([token for token, turn in zip(first.responses[0], turns, strict=True) if turn >= 0]) == scored
    assert (len(job.data.train), len(job.data.eval)) == ((6, 1) if recipe == "tulu3_dpo" else (7, 7))
    assert "skipped" not in capsys.readouterr().out

    config = helpers.compose([f"experiment={recipe}"])
    assert [config.loss.get("beta"), config.lr_schedule, config.batch_size, config.max_length] == [beta, *rest]
    assert run.series("lr") == pytest.approx([lr / 151, 2 * lr / 151] if "tldr" in recipe else [lr / 2, lr])
    assert all(run.series("grad_norm")) and (run.folder / "LATEST/README.md").exists()
    if recipe.endswith(("dpo", "lora")):
        assert run.series("loss/train")[0] == pytest.approx(math.log(2))


def test_simpos_margin_and_its_dpo_baseline():
    loss = helpers.compose(["experiment=llama3_simpo"]).loss
    assert loss.gamma / loss.beta == pytest.approx(0.55)
    text = (helpers.ROOT / "config/experiment/llama3_simpo.yaml").read_text()
    typed = text.partition("baseline, add ")[2].partition("\n")[0].replace("'", "").split()
    assert helpers.compose(["experiment=llama3_simpo", *typed]).loss == helpers.compose(typed[:2]).loss
