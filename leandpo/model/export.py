"""A model or adapter as other tools open it: its weights, its tokenizer, and the start model's side files."""

import json
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from huggingface_hub import is_offline_mode, snapshot_download, try_to_load_from_cache
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from leandpo import reward_model
from leandpo.architecture import skeleton
from leandpo.chat_template import stop_token_ids
from leandpo.data.tokenization import load_tokenizer
from leandpo.errors import UserError
from leandpo.files import follow_umask, read_json
from leandpo.model import adapters
from leandpo.model.loading import skipped_weights
from leandpo.model.weights import Source, has_tokenizer

GENERATION_CONFIG, PROCESSORS_TEMPLATE = "generation_config.json", "chat_template.json"
# Converters such as llama.cpp's read these, and transformers no longer saves them.
VOCABULARY = ["*.model", "*.model.v*", "*.tiktoken", "tekken.json", "vocab.*", "merges.txt"]
# By name, since data or keys that lie beside a model must not be published with its checkpoints.
SETTINGS = ["*_config.json", PROCESSORS_TEMPLATE, "normalizer.json", "*.jinja", "LICEN[CS]E*", "NOTICE*", "USE_POLICY*"]
LEFT_BEHIND = [
    *("adapter_config.json", "*quant*_config.json"),  # they describe the old weights
    *("tokenizer_config.json", "chat_template.jinja"),  # they would overrule the tokenizer as it was trained
]


class Export:
    """It reads what it needs of the start model at once, so that no save depends on that folder or on the network."""

    def __init__(
        self, source: Source, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, peft_model: Any = None
    ) -> None:
        self.source, self.model, self.tokenizer, self.peft_model = source, model, tokenizer, peft_model
        self.side_files = _side_files(source, tokenizer)
        self.skipped_weights = {} if peft_model else skipped_weights(source, model)

    def write(self, folder: Path, weights: dict[str, Tensor], head: dict[str, Tensor], reading: dict[str, Any]) -> None:
        """`weights` are gathered. A reward model has a `head` too, and its way of `reading` a text."""
        if self.peft_model:
            adapters.save_adapter(self.peft_model, weights, folder, self.source.base)
        else:
            # An unsharded stand-in knows the names and ties that the hub's files use.
            dtype = next(iter(weights.values())).dtype
            stand_in: Any = skeleton(self.model.config, self.source.trust_remote_code, dtype)
            # Whatever transformers renamed or restacked as it loaded the model is undone, and nothing else.
            stand_in._weight_conversions = getattr(self.model, "_weight_conversions", None)
            stand_in.generation_config = GenerationConfig()
            stand_in.save_pretrained(folder, state_dict=weights | self.skipped_weights | head)
            if reading:
                reward_model.describe_as_classifier(folder, self.tokenizer, reading)
        self.tokenizer.save_pretrained(folder)
        for name, content in self.side_files.items():
            if name == GENERATION_CONFIG or not (folder / name).exists():
                (folder / name).write_bytes(content)
        follow_umask(folder)


def _side_files(source: Source, tokenizer: PreTrainedTokenizerBase) -> dict[str, bytes]:
    files: dict[str, bytes] = {}
    for name in filter(None, [source.base, source.adapter]):
        files |= _read(name, SETTINGS)
    if hasattr(source.config(), "auto_map") or any(b'"auto_map"' in content for content in files.values()):
        files |= _read(source.base, ["*.py"])
    files |= _read(tokenizer.name_or_path, VOCABULARY)
    with_template = [name for name in files if name.endswith(".json") and b'"chat_template"' in files[name]]
    if with_template and not _has_own_template(source, tokenizer):  # a processor would prefer theirs to the trained one
        for name in with_template:
            settings = {key: value for key, value in json.loads(files[name]).items() if key != "chat_template"}
            files[name] = json.dumps(settings, indent=2).encode()
        files.pop(PROCESSORS_TEMPLATE, None)
    return files | {GENERATION_CONFIG: json.dumps(_generation_settings(source, tokenizer, files), indent=2).encode()}


def _read(name: str, wanted: list[str]) -> dict[str, bytes]:
    def is_among(file: Path, patterns: list[str]) -> bool:
        return file.is_file() and any(fnmatch(file.name, pattern) for pattern in patterns)

    folder = Path(name) if Path(name).is_dir() else _download(name, wanted)
    files = [file for file in sorted(folder.iterdir()) if is_among(file, wanted)] if folder else []
    return {file.name: file.read_bytes() for file in files if not is_among(file, LEFT_BEHIND)}


def _download(name: str, wanted: list[str]) -> Path | None:
    """To the folder of the commit whose model or tokenizer was loaded."""
    configs = ["config.json", "tokenizer_config.json"]  # asked for again, as the hub warns if nothing matches
    loaded = [try_to_load_from_cache(name, file) for file in configs]
    folder = next((Path(file).parent for file in loaded if isinstance(file, str)), None)
    if folder and not is_offline_mode():
        try:
            snapshot_download(name, revision=folder.name, allow_patterns=configs + wanted, ignore_patterns="*/*")
        except Exception as error:  # the network fails in many ways, and none should stop a run
            print(f"WARNING: checkpoints get only the downloaded side files of {name} ({type(error).__name__}).")
    return folder


def _has_own_template(source: Source, tokenizer: PreTrainedTokenizerBase) -> bool:
    name = next(filter(has_tokenizer, filter(None, [source.adapter, source.base])), None)
    own = load_tokenizer(name, trust_remote_code=source.trust_remote_code) if name else None
    return own is not None and own.chat_template == tokenizer.chat_template


def _generation_settings(source: Source, tokenizer: PreTrainedTokenizerBase, files: dict[str, bytes]) -> dict:
    """As plain JSON: transformers refuses to save many published settings, such as a temperature without do_sample."""
    if GENERATION_CONFIG in files:
        try:
            settings = json.loads(files[GENERATION_CONFIG])
        except ValueError:
            raise UserError(f"the {GENERATION_CONFIG} of {source.adapter or source.base} is not valid JSON") from None
    else:  # older models keep them in their config
        config = read_json((source.hub_folder() or Path(source.base)) / "config.json")
        settings = GenerationConfig.from_model_config(config).to_diff_dict()
    settings.pop("_from_model_config", None)  # which would let a loader make them anew
    stops = settings.get("eos_token_id")
    stops = stops if isinstance(stops, list) else [] if stops is None else [stops]
    settings["eos_token_id"] = list(dict.fromkeys([*stops, *stop_token_ids(tokenizer)]))
    ends = {key: getattr(tokenizer, key) for key in ("bos_token_id", "pad_token_id") if settings.get(key) is None}
    return settings | ends
