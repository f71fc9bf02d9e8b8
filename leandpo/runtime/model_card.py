"""A checkpoint's README.md, which says how it was made, in the form that the hub reads.

It is written to be published: a local path is cut to its name, and secrets are left out.
"""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from leandpo.batching import is_online
from leandpo.data.splits import dataset_names, dataset_options
from leandpo.errors import printable
from leandpo.model.adapters import has_adapter
from leandpo.model.weights import Source
from leandpo.redaction import redacted, redacted_tree
from leandpo.runtime.job import Job
from leandpo.runtime.settings import settings_of, without_places

FILE, TAG, HOW = "README.md", "leandpo", "\n## How it was made\n"
# By the card's library_name and pipeline_tag.
KINDS = {
    "transformers text-generation": "A language model, which `AutoModelForCausalLM.from_pretrained` opens.",
    "transformers text-classification": "A reward model, which `AutoModelForSequenceClassification` opens.",
    "peft text-generation": "A LoRA adapter, which peft's `AutoPeftModelForCausalLM.from_pretrained` opens.",
    "peft text-classification": "A reward model as a LoRA adapter and `loss.pt`, which leandpo's `merge.py` joins.",
}


class ModelCard:
    def __init__(self, job: Job, is_classifier: bool) -> None:
        config, start = job.config, job.policy
        sources = [dataset_options(name, config.sources) for name in dataset_names(config.datasets)]
        # The hub refuses a base_model that is a folder. An adapter may name only the very weights under it.
        base = start.base if _is_on_the_hub(start.base) else _read(Path(start.base))[0].get("base_model")
        base = None if has_adapter(config) and (start.state or base != start.base) else base
        self.front_matter = {
            "library_name": "peft" if has_adapter(config) else "transformers",
            "pipeline_tag": "text-classification" if is_classifier else "text-generation",
            "base_model": base,
            "datasets": [each.path for each in sources if not each.loader and _is_on_the_hub(each.path)],
            "tags": [TAG, *re.findall(r"^[\w-]+$", redacted(str(config.loss.get("name"))))],
        }
        self.facts = {
            "name": re.sub(r"(?<==)[^,]*/", "", str(config.exp_name)),  # a sweep adds its values as they were typed
            "start weights": _model(start),
            "went on from": _place(config.resume_from),
            "reference": job.reference and _model(job.reference),
            "frozen models": {name: _model(source) for name, source in job.frozen.items()},
            "tokenizer": _place(config.model.tokenizer_name_or_path),
            "chat template": config.model.chat_template and "set for this run, and saved with the tokenizer",
            "data": [f"{each.loader or _place(each.path)} (split {each.split})" for each in sources],
            "reward model": is_online(config) and _place(config.online.reward_model),
            "libraries": dict(config.run_info.versions),
            "commit": config.run_info.git_commit,
        }
        self.settings = redacted_tree(without_places(settings_of(config)))

    def write(self, folder: Path, progress: str, metrics: Mapping[str, float]) -> None:
        text = _block({name: fact for name, fact in self.facts.items() if fact} | {"trained for": progress})
        if metrics:
            text += "\n## On held-out data\n" + _block({name: float(f"{each:.4g}") for name, each in metrics.items()})
        _write(folder, self.front_matter, f"{text}\n## The settings that decide its updates\n{_block(self.settings)}")


def write_for_merged(adapter: Path, folder: Path) -> None:
    """The adapter's card, for the plain model that merge.py made of it. Another tool's adapter leaves it none."""
    front_matter, how = _read(adapter)
    if front_matter:
        merged = "\nIt was trained as a LoRA adapter, and then merged into its base.\n"
        _write(folder, front_matter | {"library_name": "transformers"}, merged + how)


def _write(folder: Path, front_matter: dict[str, Any], how: str) -> None:
    kind = KINDS.get(f"{front_matter['library_name']} {front_matter.get('pipeline_tag')}", "")
    front = yaml.safe_dump({key: value for key, value in front_matter.items() if value}, sort_keys=False)
    (folder / FILE).write_text(f"---\n{front}---\n\n# Trained with leandpo\n\n{kind}\n{HOW}{how}", encoding="utf-8")


def _read(folder: Path) -> tuple[dict[str, Any], str]:
    """The front matter of a card of ours, and how the model was made. Both are empty for any other, or a spoilt one."""
    with suppress(OSError, ValueError, TypeError, LookupError, yaml.YAMLError):
        _, front, body = (folder / FILE).read_text(encoding="utf-8").split("---\n", 2)
        if TAG in (front_matter := yaml.safe_load(front))["tags"]:
            return front_matter, body.split(HOW, 1)[1]
    return {}, ""


def _block(values: Mapping[str, Any]) -> str:
    """Indented, so that Markdown and HTML have no effect in it, and no text can close it."""
    lines = (f"{key}: {json.dumps(value, ensure_ascii=False, default=str)}" for key, value in values.items())
    return "\n" + redacted("".join(f"    {printable(line)}\n" for line in lines))


def _is_on_the_hub(name: Any) -> bool:
    return bool(name and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", redacted(name), re.ASCII)) and not os.path.exists(name)


def _model(source: Source) -> str:
    layers = " under ".join(str(_place(each)) for each in (source.base, source.state, source.adapter) if each)
    return f"{layers} (the base at commit {commit})" if (commit := source.revision()) else layers


def _place(name: str | None) -> str | None:
    if name is None or _is_on_the_hub(str(name)):
        return name
    # A checkpoint's own name says nothing without its run's.
    end = re.findall(r"[^/]*(?:/(?:LATEST|BEST|step-[\w-]+))?(?:/policy\.pt)?$", os.path.abspath(str(name)))[0]
    return f"the local {end}"
