"""A checkpoint's README.md, as the hub's client and a Markdown parser read it."""

import shutil
from dataclasses import replace
from importlib.metadata import version

import helpers
import pytest
import torch
from huggingface_hub import ModelCard as HubCard
from markdown_it import MarkdownIt

from leandpo import checksums
from leandpo.model.weights import Source
from leandpo.runtime.model_card import ModelCard
from merge import merge

TOKEN = "hf_" + "a1" * 17


def card_in(folder):
    card = HubCard.load(folder / "README.md")
    return card.data.to_dict(), card.text


@pytest.fixture
def job_of(arguments):
    def make(*overrides):
        jobs = []
        helpers.run_with(arguments(*overrides), jobs.append)
        return jobs[0]

    return make


def test_each_checkpoint_says_how_it_was_made_and_the_last_how_it_did(run, tiny, tmp_path):
    done = run("eval_every=14", "loss.beta=0.25", "warmup_steps=0.1", f"model.reference={tiny(seed=1)}")
    (front, early), (_, last) = card_in(done.folder / "step-14"), card_in(done.folder / "LATEST")
    assert front == {"library_name": "transformers", "pipeline_tag": "text-generation", "tags": ["leandpo", "dpo"]}
    facts = [f'start weights: "the local {tiny().name}"', f'reference: "the local {tiny(seed=1).name}"']
    facts += ["loss.beta: 0.25", "lr: 0.02", f'"torch": "{version("torch")}"']
    assert all(fact in text for fact in facts for text in (early, last))
    assert "2 of the run's 3 updates, on 14 examples" in early and "loss/eval" not in early
    assert "3 of the run's 3" in last and f"loss/eval: {done.series('loss/eval')[-1]:.4g}" in last
    assert not any(part in last for part in [str(tmp_path.parent), "worker_timeout", "sources.", "online."])
    assert checksums.read(done.folder / "LATEST")["README.md"] == checksums.hash_of(done.folder / "LATEST/README.md")


def test_an_adapter_and_a_reward_model_say_what_opens_them(run, tmp_path):
    adapter = run("adapter=lora", "loss=reward_model", "n_examples=7").folder / "LATEST"
    merge(str(adapter), tmp_path / "merged", None, torch.float32, False)
    (front, text), (merged_front, merged_text) = card_in(adapter), card_in(tmp_path / "merged")
    assert (front["library_name"], front["pipeline_tag"]) == ("peft", "text-classification") and "merge.py" in text
    assert merged_front == front | {"library_name": "transformers"} and "merge.py" not in merged_text
    assert all(part in merged_text for part in ["ForSequenceClassification", "merged into its base", "adapter.r: 16"])


def test_a_moving_reference_and_a_users_tokenizer_template_and_trainer_are_named(job_of, tiny, tmp_path):
    def text_of(job):
        ModelCard(job, False).write(tmp_path, "1 update", {})
        return card_in(tmp_path)[1]

    plain = text_of(job := job_of())
    assert not any(name in plain for name in ["tokenizer:", "chat template:", "trainer._target_"])
    job.config.reference_update.every, job.config.trainer._target_ = 2, "mine.Curriculum"
    job.config.model.chat_template, job.config.model.tokenizer_name_or_path = "chatml", "owner/tokenizer"
    facts = ["reference_update.every: 2", "owner/tokenizer", "chat template:"]
    assert all(fact in text_of(job) for fact in [*facts, "mine.Curriculum"])


def test_only_names_on_the_hub_are_in_the_front_matter(job_of, tmp_path, monkeypatch):
    job = job_of()
    monkeypatch.setattr(Source, "revision", lambda source: "0abc" if source.base == "owner/model" else None)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data/mine").mkdir(parents=True)
    job.config.datasets = ["hh", "owner/pairs", "data/mine"]

    def write(name, start, adapter="none"):
        job.config.adapter.name = adapter
        (tmp_path / name).mkdir(parents=True)
        ModelCard(replace(job, policy=start, reference=None), False).write(tmp_path / name, "1 update", {})
        return card_in(tmp_path / name)

    front, text = write("sft/LATEST", Source("owner/model"))
    assert (front["base_model"], front["datasets"]) == ("owner/model", ["Anthropic/hh-rlhf", "owner/pairs"])
    assert "owner/model (the base at commit 0abc)" in text and "the local mine" in text
    front, text = write("dpo", Source("sft/LATEST"))
    assert front["base_model"] == "owner/model" and 'start weights: "the local sft/LATEST"' in text
    assert write("lora", Source("owner/model"), "lora")[0]["base_model"] == "owner/model"
    for name, other_weights in {"a": Source("sft/LATEST"), "b": Source("owner/model", "sft/LATEST/policy.pt")}.items():
        assert "base_model" not in write(name, other_weights, "lora")[0]
    (tmp_path / "sft/LATEST/README.md").write_text("---\n[\n---\n")
    assert "base_model" not in write("after an edit", Source("sft/LATEST"))[0]


def test_a_users_text_stays_text_and_no_secret_is_in_it(job_of, pairs, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_KEY", "in-the-environment")
    text = "``x`` <b>\n---\n# Title [a](b) \x1b[2J é"
    job = job_of(f"+hub.hf_token={TOKEN}", "+api_key=short", "+note=in-the-environment")
    job.config.exp_name, job.config.note = f"{text} {TOKEN}", f"{text} in-the-environment"
    job.config.datasets, job.config.loss.name = [str(shutil.copytree(pairs, tmp_path / text))], text
    ModelCard(job, False).write(tmp_path, "1 update", {})
    front, body = card_in(tmp_path)
    assert front["tags"] == ["leandpo"] and body.count("<b>") == 4 and "\x1b" not in body
    assert not any(secret in body for secret in [TOKEN, "short", "in-the-environment"])
    html = MarkdownIt().render(body)
    assert html.count("<h1>") == 1 and not any(tag in html for tag in ["<b>", "<a ", "<hr", "<secret>"])
