"""What a model needs beside its weights, carried from the start model to each checkpoint."""

import json
from collections.abc import Mapping
from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub import is_offline_mode, snapshot_download, try_to_load_from_cache
from transformers import GenerationConfig, PreTrainedTokenizerBase

from leandpo.data.tokenization import load_tokenizer
from leandpo.errors import UserError
from leandpo.files import read_json
from leandpo.model.weights import Source, has_tokenizer
from leandpo.stop_tokens import stop_token_ids

GENERATION_CONFIG, PROCESSORS_TEMPLATE = "generation_config.json", "chat_template.json"
# Converters such as llama.cpp's read these, and transformers no longer saves them.
VOCABULARY = ["*.model", "*.model.v*", "*.tiktoken", "tekken.json", "vocab.*", "merges.txt"]
# By name, since data or keys that lie beside a model must not be published with its checkpoints.
SETTINGS = ["*_config.json", PROCESSORS_TEMPLATE, "normalizer.json", "*.jinja", "LICEN[CS]E*", "NOTICE*", "USE_POLICY*"]
LEFT_BEHIND = [
    *("adapter_config.json", "*quant*_config.json"),  # they describe the old weights
    *("tokenizer_config.json", "chat_template.jinja"),  # they would overrule the tokenizer as it was trained
]


def read(source: Source, tokenizer: PreTrainedTokenizerBase) -> dict[str, bytes]:
    """By name. A run keeps them in memory, so that no save depends on the network or on the start model's folder."""
    files: dict[str, bytes] = {}
    for name in filter(None, [source.base, source.adapter]):
        files |= _read(name, SETTINGS, LEFT_BEHIND)
    if hasattr(source.config(), "auto_map") or any(b'"auto_map"' in content for content in files.values()):
        files |= _read(source.base, ["*.py"], [])
    files |= _read(tokenizer.name_or_path, VOCABULARY, LEFT_BEHIND)
    with_template = [name for name in files if name.endswith(".json") and b'"chat_template"' in files[name]]
    if (with_template or PROCESSORS_TEMPLATE in files) and not _has_own_template(source, tokenizer):
        for name in with_template:  # a processor would prefer theirs to the one that was trained
            files[name] = _without_template(files[name])
        files.pop(PROCESSORS_TEMPLATE, None)
    files[GENERATION_CONFIG] = json.dumps(_generation_settings(source, tokenizer, files), indent=2).encode()
    return files


def write(folder: Path, files: Mapping[str, bytes]) -> None:
    """After the model and the tokenizer, whose own files stay."""
    for name, content in files.items():
        if name == GENERATION_CONFIG or not (folder / name).exists():
            (folder / name).write_bytes(content)


def _read(name: str, wanted: list[str], unwanted: list[str]) -> dict[str, bytes]:
    def is_among(file: Path, patterns: list[str]) -> bool:
        return any(fnmatch(file.name, pattern) for pattern in patterns)

    folder = Path(name) if Path(name).is_dir() else _download(name, wanted)
    files = [file for file in sorted(folder.iterdir()) if file.is_file()] if folder else []
    return {file.name: file.read_bytes() for file in files if is_among(file, wanted) and not is_among(file, unwanted)}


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


def _without_template(settings: bytes) -> bytes:
    kept = {key: value for key, value in json.loads(settings).items() if key != "chat_template"}
    return json.dumps(kept, indent=2).encode()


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
    for key in ("bos_token_id", "pad_token_id"):
        if settings.get(key) is None:
            settings[key] = getattr(tokenizer, key)
    return settings
