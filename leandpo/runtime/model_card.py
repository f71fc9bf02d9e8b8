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
from omegaconf import DictConfig, OmegaConf

from leandpo import checksums
from leandpo.batching import is_online
from leandpo.data.splits import dataset_names, dataset_options
from leandpo.errors import printable
from leandpo.files import atomically
from leandpo.model.adapters import has_adapter
from leandpo.model.precision import Precision
from leandpo.model.weights import Source
from leandpo.redaction import redacted, redacted_tree
from leandpo.reference import moves
from leandpo.runtime.checkpoints import Progress
from leandpo.runtime.job import Job, describe_learning_rate
from leandpo.runtime.settings import settings_of, without_places

FILE, TAG, HOW = "README.md", "leandpo", "## How it was made"
HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
# By whether it is an adapter, and whether it is a reward model.
KINDS = {
    (False, False): "A language model, which `AutoModelForCausalLM.from_pretrained` opens.",
    (False, True): "A reward model, which `AutoModelForSequenceClassification.from_pretrained` opens.",
    (True, False): "A LoRA adapter, which peft's `AutoPeftModelForCausalLM.from_pretrained` opens.",
    (True, True): "A reward model as a LoRA adapter, with its head in `loss.pt`. leandpo's `merge.py` joins them.",
}


class ModelCard:
    def __init__(self, job: Job, n_updates: int, is_classifier: bool) -> None:
        config, loss = job.config, str(job.config.loss.get("name") or job.config.loss._target_)
        sources = {name: dataset_options(name, config.sources) for name in dataset_names(config.datasets)}
        front_matter = {
            "library_name": "peft" if has_adapter(config) else "transformers",
            "pipeline_tag": "text-classification" if is_classifier else "text-generation",
            "base_model": _base_on_the_hub(job.policy, has_adapter(config)),
            "datasets": [each.path for each in sources.values() if not each.loader and _is_on_the_hub(each.path)],
            "tags": [TAG, *([loss] if re.fullmatch(r"[\w-]+", redacted(loss)) else [])],
        }
        data = [
            f"{_code(each.loader) if each.loader else _place(each.path)} (split {_code(each.split)})"
            for each in sources.values()
        ]
        facts = {
            "Start weights": _model(job.policy),
            "Reference": _reference(job),
            "Frozen models": ", ".join(f"{_code(name)}: {_model(source)}" for name, source in job.frozen.items()),
            "Tokenizer": (tokenizer := config.model.tokenizer_name_or_path) and _place(tokenizer),
            "Chat template": config.model.get("chat_template") and "set for this run, and saved with the tokenizer",
            "Data": ", ".join(data),
            "Responses": is_online(config) and f"its own samples, scored by {_reward(config.online)}",
            "Loss": _code(loss),
            "Trainer": not (trainer := str(config.trainer._target_)).startswith("trainers.") and _code(trainer),
            "Learning rate": describe_learning_rate(config, n_updates),
            "Computed in": str(Precision.of_policy(config.model).compute).removeprefix("torch."),
            "Libraries": ", ".join(_code(f"{name} {each}") for name, each in config.run_info.versions.items()),
            "Commit": config.run_info.git_commit and _code(config.run_info.git_commit),
        }
        self.front_matter = {key: value for key, value in front_matter.items() if value}
        # The default name holds only the last parts of paths, but a sweep adds its values as they were typed.
        self.title = _code(re.sub(r"(?<==)[^,]*/", "", str(config.exp_name)))
        self.facts = {name: fact for name, fact in facts.items() if fact}  # as Markdown
        self.settings, self.n_updates = _settings_in_use(config), n_updates

    def write(self, folder: Path, progress: Progress, metrics: Mapping[str, float] | None = None) -> None:
        """A checkpoint is saved before it is evaluated, so only the last is written again, with its `metrics`."""
        updates = f"{progress.updates:,} of the run's {self.n_updates:,}, on {progress.examples:,} examples"
        parts = [HOW, "\n".join(f"- {name}: {fact}" for name, fact in (self.facts | {"Updates": updates}).items())]
        if metrics:
            parts += ["## On held-out data", _block({name: float(f"{value:.4g}") for name, value in metrics.items()})]
        parts += ["## Settings", "The config keys that decide the updates, apart from paths:", _block(self.settings)]
        with atomically(folder / FILE) as unfinished:
            unfinished.write_text(_text(self.front_matter, f"# {self.title}", "\n\n".join(parts)), encoding="utf-8")
        if known := checksums.read(folder):
            checksums.write(folder, known | checksums.of_files(folder, [FILE]))


def write_for_merged(adapter: Path, folder: Path) -> None:
    """The adapter's card, for the plain model that merge.py made of it. Another tool's adapter leaves it none."""
    front_matter, body = _read(adapter)
    if front_matter:
        title, how = body.strip().partition("\n")[0], body[body.rindex(f"\n{HOW}") :].strip()
        how = how.replace(HOW, f"{HOW}\n\nIt was trained as a LoRA adapter, and then merged into its base.", 1)
        text = _text(front_matter | {"library_name": "transformers"}, title, how)
        (folder / FILE).write_text(text, encoding="utf-8")


def _settings_in_use(config: DictConfig) -> dict[str, Any]:
    names = set(dataset_names(config.datasets))  # each is a source's name or its path
    others = [name for name in config.sources if not {name, OmegaConf.select(config.sources, f"{name}.path")} & names]
    settings, unused = redacted_tree(without_places(settings_of(config))), [f"sources.{name}." for name in others]
    return {key: value for key, value in settings.items() if not key.startswith(tuple(unused))}


def _text(front_matter: dict[str, Any], title: str, rest: str) -> str:
    kind = KINDS[front_matter["library_name"] == "peft", front_matter.get("pipeline_tag") == "text-classification"]
    front = yaml.safe_dump(front_matter, sort_keys=False)
    return f"---\n{front}---\n\n{title}\n\n{kind} It was trained with leandpo.\n\n{rest}\n"


def _read(folder: Path) -> tuple[dict[str, Any], str]:
    """The front matter and the rest of a card of ours. Both are empty for any other, and for a spoilt one."""
    with suppress(OSError, ValueError, TypeError, LookupError, yaml.YAMLError):
        _, front, body = (folder / FILE).read_text(encoding="utf-8").split("---\n", 2)
        if TAG in (front_matter := yaml.safe_load(front))["tags"] and f"\n{HOW}" in body and "\0" not in body:
            return front_matter, body
    return {}, ""


def _is_on_the_hub(name: Any) -> bool:
    return isinstance(name, str) and bool(HUB_NAME.fullmatch(redacted(name))) and not os.path.exists(name)


def _base_on_the_hub(start: Source, is_adapter: bool) -> str | None:
    """The hub refuses a card whose base_model is a folder. An adapter may name only the very weights under it."""
    if is_adapter and start.state:
        return None
    name = start.base if is_adapter or _is_on_the_hub(start.base) else _read(Path(start.base))[0].get("base_model")
    return name if _is_on_the_hub(name) else None


def _model(source: Source) -> str:
    text = _place(source.base) + (f" at commit {_code(commit)}" if (commit := source.revision()) else "")
    text += f", with the weights of {_place(source.state)}" if source.state else ""
    return text + (f", with the adapter {_place(source.adapter)}" if source.adapter else "")


def _reference(job: Job) -> str | None:
    if not job.reference:
        return None
    start = "the start weights" if job.reference == job.policy else _model(job.reference)
    return f"{start} at first, then following the policy" if moves(job.config) else start


def _reward(online: DictConfig) -> str:
    return _code(online.reward_function) if online.reward_function else _place(str(online.reward_model))


def _place(name: str | None) -> str:
    if _is_on_the_hub(name):
        return _code(name)
    # A checkpoint's own name says nothing without its run's.
    found = re.search(r"[^/]*(/(LATEST|step-\d+))?(/policy\.pt)?$", os.path.abspath(str(name)))
    return f"the local {_code(found and found[0])}"


def _code(text: object) -> str:
    """Any text as a span of code, in which Markdown and HTML have no effect."""
    text = printable(redacted(str(text)))
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def _block(values: Mapping[str, Any]) -> str:
    """Indented, so that no text in it can close it."""
    lines = (f"{key}: {json.dumps(value, ensure_ascii=False, default=str)}" for key, value in values.items())
    return "\n".join(f"    {printable(redacted(line))}" for line in lines)
