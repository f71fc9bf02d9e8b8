"""Where a model's weights and tokenizer come from. Nothing here loads weights, so mistakes are found at once."""

import glob
import hashlib
import os
import pickle
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from omegaconf import DictConfig
from safetensors import SafetensorError, safe_open
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel
from transformers.utils import cached_file

from leandpo import checksums
from leandpo.architecture import body_name, length_limit, skeleton, text_only_class
from leandpo.chat_template import adopt_stop_tokens
from leandpo.data.tokenization import Tokenizer, load_tokenizer
from leandpo.errors import UserError, refuse_if
from leandpo.files import read_json
from leandpo.model.checkpoint_info import (
    ADAPTER_CONFIG,
    BESIDE_THE_MODEL,
    CHECKPOINT_INFO,
    FINAL,
    WAS_FINAL,
    AdapterBase,
    check_whole,
)

PEFT_PREFIX = "base_model.model."  # of the names in peft's files


@dataclass(frozen=True)
class Source:
    """A model in up to three layers, each applied over the last."""

    base: str  # a hub name or a folder: the architecture, and the weights unless `state` replaces them
    state: str | None = None  # a policy.pt
    adapter: str | None = None  # a peft folder
    trust_remote_code: bool = False
    from_archive: bool = False  # whether base or state came from an archive, which an adapter then has to remember
    resumed: str | None = field(default=None, compare=False)  # a checkpoint whose weights are about to replace these

    def config(self) -> PreTrainedConfig:
        refuse_if(is_missing_folder(self.base), f"cannot open the model {self.base!r}: there is no such folder")
        try:
            config = AutoConfig.from_pretrained(self.base, trust_remote_code=self.trust_remote_code)
        except (OSError, ValueError) as error:
            if "trust_remote_code" in str(error):
                raise UserError(f"{self.base} runs its own code: to allow it, model.trust_remote_code=true") from None
            reason = str(error).splitlines()[0]
            if not Path(self.base).is_dir():
                reason = f"there is no such folder, and the hub says: {reason}"
            raise UserError(f"cannot open the model {self.base!r}: {reason}") from None
        if config.model_type == "dbrx":  # its files keep the rotary base where transformers does not look for it
            config.rope_parameters["rope_theta"] = config.attn_config.rope_theta
        if (quantization := getattr(config, "quantization_config", None) or {}).get("quant_method") == "mxfp4":
            quantization["dequantize"] = True  # gpt-oss is published only in that form, which cannot be trained
        if (text_only := text_only_class(config)) and self._was_trained_as(text_only, config):
            config.architectures = [text_only]
        return config

    def _was_trained_as(self, text_only: str, config: PreTrainedConfig) -> bool:
        """A vision-language model that was trained in that class has other names for its weights."""
        if self.resumed and (file := Path(self.resumed) / "config.json").exists():
            return read_json(file).get("architectures") == [text_only]
        names = _names_in(self.resumed or self.adapter or self.state)
        body = body_name(skeleton(config, self.trust_remote_code)) if names else ""
        return bool(names) and not any(name.startswith(f"{body}.") for name in names)

    def skeleton(self) -> PreTrainedModel:
        return skeleton(self.config(), self.trust_remote_code)

    def hub_folder(self) -> Path | None:
        """Where a hub model's files are kept. It is named for their commit."""
        return None if Path(self.base).is_dir() else Path(str(cached_file(self.base, "config.json"))).parent

    def revision(self) -> str | None:
        return folder.name if (folder := self.hub_folder()) else None

    def check_whole(self) -> None:
        for folder in map(Path, filter(None, [self.base, self.adapter])):
            reads_policy_pt = self.state == str(folder / "policy.pt")
            check_whole(folder, unused=("resume/",) if reads_policy_pt else BESIDE_THE_MODEL)

    def fingerprint(self) -> str:
        """A hash of the weights' content, wherever they lie. A damaged checkpoint of ours is refused here."""
        self.check_whole()
        return self._hash(self.revision())

    def has_fingerprint(self, fingerprint: str) -> bool:
        """A hub name and the folder that its commit was downloaded to are the same weights."""
        if self.fingerprint() == fingerprint:
            return True
        if folder := self.hub_folder():
            return replace(self, base=str(folder)).fingerprint() == fingerprint
        return self._hash(Path(self.base).resolve().name) == fingerprint

    def _hash(self, commit: str | None) -> str:
        digest = hashlib.sha256((commit or "").encode())
        files = [Path(self.state)] if self.state else []
        for folder in filter(None, [None if commit else self.base, self.adapter]):
            for pattern in ["config.json", ADAPTER_CONFIG, "*.py", "*.safetensors", "*model*.bin"]:
                files += sorted(Path(folder).glob(pattern))
        for path in files:
            digest.update(checksums.sha256_of(path))
        return digest.hexdigest()


def _names_in(path: str | None) -> list[str]:
    """Of the weights in a policy.pt, or of those that an adapter folder adapts. Damage is reported as they load."""
    try:
        if path and Path(path).is_file():
            return list(torch.load(path, map_location="meta", weights_only=True, mmap=True)["state"])
        names = safe_open(Path(path) / "adapter_model.safetensors", "pt").keys() if path else []
    except (OSError, RuntimeError, LookupError, TypeError, pickle.UnpicklingError, SafetensorError):
        return []
    return [name.removeprefix(PEFT_PREFIX) for name in names]


def is_missing_folder(name: str) -> bool:
    """Whether it is not there, and could be no hub name."""
    return not Path(name).exists() and (name.startswith((".", "/", "~")) or name.count("/") > 1 or not name.isascii())


def check_base(source: Source, allowed: bool, flag: str = "allow_other_base=true") -> None:
    """An adapter fits any base of its shape, and on another than its own gives other numbers."""
    if source.adapter is None:
        return
    own, base = AdapterBase.of(Path(source.adapter)), replace(source, adapter=None)
    trained_on, put_on = own.archive or own.name, source.state or source.base
    if own.fingerprint is None:
        print(f"{source.adapter} names its base only as {trained_on}, so it is put on {put_on} unchecked.")
    elif not base.has_fingerprint(own.fingerprint):
        problem = f"{source.adapter} was trained on other weights than {put_on} now holds"
        way = f"Get its base with `hf download {own.name} --revision {own.revision}`"
        way = way if own.revision else f"Put back the base that was at {trained_on}"
        refuse_if(not allowed, f"{problem}. {way}, or insist with {flag}")
        print(f"WARNING: {problem}.")


def policy_source(model: DictConfig) -> Source:
    if model.archive is not None and not Path(model.archive).expanduser().exists():
        raise UserError(f"model.archive={model.archive} does not exist")
    return find_weights(model.archive, model.name_or_path, model.trust_remote_code)


def reference_source(model: DictConfig) -> Source:
    return policy_source(model) if model.reference is None else _frozen_source(model, "reference", model.reference)


def frozen_sources(model: DictConfig) -> dict[str, Source]:
    named = model.frozen or {}
    is_named = isinstance(named, DictConfig | dict) and all(isinstance(v, str | int | None) for v in named.values())
    refuse_if(not is_named, "model.frozen takes a name for each model, as in +model.frozen.teacher=<a model>")
    given = {str(name): str(value) for name, value in named.items() if value is not None}
    return {name: _frozen_source(model, f"frozen.{name}", value) for name, value in given.items()}


def length_of_run(config: DictConfig) -> int:
    if config.max_length is not None:
        return config.max_length
    sources = [policy_source(config.model), reference_source(config.model), *frozen_sources(config.model).values()]
    return length_limit(None, *(source.config() for source in dict.fromkeys(sources)))


def _frozen_source(model: DictConfig, key: str, given: str) -> Source:
    if (path := Path(given).expanduser()).exists():
        if key != "reference" and (path / ADAPTER_CONFIG).exists():
            with suppress(UserError):  # unless its base is gone, the policy's has nothing to do with it
                return find_weights(given, None, model.trust_remote_code)
        # A bare policy.pt borrows the policy's architecture. An adapter knows its own base, and needs those weights.
        name = model.name_or_path or (None if (path / ADAPTER_CONFIG).exists() else policy_source(model).base)
        return find_weights(given, name, model.trust_remote_code)
    refuse_if(given.endswith(".pt"), f"model.{key}={given} does not exist")
    return Source(given, trust_remote_code=model.trust_remote_code)


def find_weights(archive: str | None, name: str | None, trust_remote_code: bool) -> Source:
    """What a policy.pt, a model folder or an adapter folder amounts to, given the model it was trained from."""
    if archive is None:
        if name is None:
            raise UserError("no model: choose a preset, such as model=pythia28, or set model.name_or_path")
        if is_missing_folder(os.path.expanduser(name)):  # as typed: Path would drop a leading ./
            raise UserError(f"cannot open the model {name!r}: there is no such folder")
        folder = Path(name).expanduser()
        if (folder / "LATEST").exists() and not (folder / "config.json").exists():
            raise UserError(f"{name} is a run folder: name one of its checkpoints, such as {folder / 'LATEST'}")
        return Source(str(folder), trust_remote_code=trust_remote_code)
    path = Path(archive).expanduser().resolve()
    if path.is_file():
        # The model beside one of our own has the vocabulary that the run ended with.
        base = str(path.parent) if (path.parent / CHECKPOINT_INFO).exists() else name
        return replace(find_weights(None, base, trust_remote_code), state=str(path), from_archive=True)
    if (path / ADAPTER_CONFIG).exists():
        return replace(_under_adapter(path, name, trust_remote_code), adapter=str(path))
    if (path / "config.json").exists():
        return Source(str(path), trust_remote_code=trust_remote_code, from_archive=True)
    if (path / "policy.pt").exists():
        return find_weights(str(path / "policy.pt"), name, trust_remote_code)
    raise UserError(f"{archive} is not a checkpoint: name a policy.pt, or a folder such as <run>/LATEST")


def _under_adapter(adapter: Path, name: str | None, trust_remote_code: bool) -> Source:
    """This only finds the place, and `check_base` looks at what is there. Content decides between two places."""
    stayed, moved = AdapterBase.of(adapter), AdapterBase.of(adapter, moved=True)
    if moved != stayed:
        base = _base_at(moved, adapter, name, trust_remote_code)
        is_only_one = not Path(stayed.archive or stayed.name).exists()
        if is_only_one or (moved.fingerprint and base.has_fingerprint(moved.fingerprint)):
            return base
    return _base_at(stayed, adapter, name, trust_remote_code)


def _base_at(own: AdapterBase, adapter: Path, name: str | None, trust_remote_code: bool) -> Source:
    own = replace(own, **{key: as_earlier_end(getattr(own, key), own.fingerprint) for key in ("name", "archive")})
    name = as_earlier_end(name, own.fingerprint)
    archive = own.archive if own.archive and Path(own.archive).exists() else None
    is_gone = archive != own.archive or (not archive and is_missing_folder(own.name or ""))
    if is_gone and (name is None or (own.archive and not own.fingerprint)):
        advice = "put it back, or say where it is now with model.name_or_path, or merge.py --base"
        raise UserError(f"{adapter} was trained on top of {own.archive or own.name}, which is gone: {advice}")
    base = find_weights(archive, name or own.name, trust_remote_code)
    if own.revision and base.base == own.name and base.config() and base.revision() != own.revision:
        downloaded = try_to_load_from_cache(own.name, "config.json", revision=own.revision)  # the hub has moved on
        return replace(base, base=str(Path(downloaded).parent)) if isinstance(downloaded, str) else base
    return base


def as_earlier_end(path: str | None, fingerprint: str | None) -> Any:
    """Where those weights are now: a run that was made longer has its old LATEST under another name."""
    run_dir, _, file = str(path).rpartition(f"/{FINAL}")
    if not (run_dir and fingerprint):
        return path
    for mark in sorted(glob.glob(f"*/{WAS_FINAL}", root_dir=run_dir)):  # Path.glob fails on another user's folder
        with suppress(UserError):  # it is damaged, or lacks that file
            if find_weights(end := f"{Path(run_dir, mark).parent}{file}", None, False).has_fingerprint(fingerprint):
                return end
    return path


def has_tokenizer(name: str) -> bool:
    return not Path(name).is_dir() or any(Path(name).glob("tokenizer*"))


def tokenizer_for(model: DictConfig) -> Tokenizer:
    """The tokenizer that the start weights were trained with, unless the config names another."""
    source = policy_source(model)
    source.config()  # an unknown model is reported as that, not as a missing tokenizer
    candidates = filter(None, [source.adapter, source.base, model.name_or_path])
    name = model.tokenizer_name_or_path or next(filter(has_tokenizer, candidates), None)
    if name is None:
        raise UserError(f"{source.base} holds no tokenizer: set model.tokenizer_name_or_path")
    refuse_if(is_missing_folder(name), f"cannot load a tokenizer from {name}: there is no such folder")
    options = {key: model[key] for key in ("chat_template", "eos_token", "pad_token", "trust_remote_code")}
    tokenizer = load_tokenizer(name, **options)
    if name != source.base:  # a tokenizer's folder need not say what the model stops at
        adopt_stop_tokens(tokenizer, source.base)
    return tokenizer


def vocabulary_of(source: Source) -> dict[str, int] | None:
    """The tokens that a model's base was trained with, if it says."""
    if not has_tokenizer(source.base):
        return None
    return load_tokenizer(source.base, trust_remote_code=source.trust_remote_code).get_vocab()
