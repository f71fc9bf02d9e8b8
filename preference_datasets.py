"""The named datasets, and the two ways in to any dataset: `prepare_data` for training, and `get_dataset` for text.

A name in `datasets` is an entry of `sources` in config/config.yaml, a file, a folder or a hub id. Its rows pass through
leandpo/data/, where `LAYOUTS` in layouts.py picks a parser by their columns. docs/data.md shows how to add a dataset.
"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from leandpo.data.conversations import Record
from leandpo.data.messages import ASSISTANT, transcript
from leandpo.data.prepared import PreparedData, prepare
from leandpo.data.records import Reading, Report, Wanted, hold_out, pool_scores, select
from leandpo.data.splits import find_datasets, find_splits
from leandpo.data.tokenization import Encoder, Tokenizer
from leandpo.errors import refuse_if
from leandpo.examples import DataKind
from leandpo.files import CONFIG_FOLDER
from leandpo.loss_api import Needs
from leandpo.model.weights import length_of_run
from leandpo.runtime.settings import check_values

TextData = dict[str, dict[str, Any]]  # {prompt: {"responses", "pairs", "sft_target"}}


def get_hh(split: str, silent: bool = False, cache_dir: str | None = None) -> TextData:
    """`hh`: Anthropic's helpful and harmless dialogues (Bai et al. 2022), parsed by `chosen_and_rejected`.

    A row holds two transcripts. The prompt ends at the last "Assistant:" that they share, and SFT trains on the chosen.
    """
    return get_dataset("hh", split, silent, cache_dir)


def get_shp(split: str, silent: bool = False, cache_dir: str | None = None) -> TextData:
    """`shp`: Stanford Human Preferences (Ethayarajh et al. 2022), Reddit posts with two comments, parsed by `shp`.

    A pair counts if one has at least twice the other's score. SFT trains on a post's top-scored comment.
    """
    return get_dataset("shp", split, silent, cache_dir)


def get_se(split: str, silent: bool = False, cache_dir: str | None = None) -> TextData:
    """`se`: Stack Exchange's questions and answers (Lambert et al. 2023), parsed from HTML by `stack_exchange`.

    Every two answers with different scores are a pair, SFT trains on the top one, and 1% of questions are held out.
    """
    return get_dataset("se", split, silent, cache_dir)


def prepare_data(
    config: DictConfig,
    tokenizer: Tokenizer,
    kind: DataKind,
    columns: Sequence[str],
    cache_dir: Path,
    needs: Needs | None = None,
) -> PreparedData:
    """Tokenise `config.datasets`, or find them in the cache, and print the data report. `needs` are the loss's."""
    check_values(config)
    refuse_if(config.score_turns not in ("last", "all"), f"score_turns must be last or all, not {config.score_turns!r}")
    refuse_if(config.max_responses and kind != "list", "max_responses shortens lists, but the loss takes none")
    wanted = Wanted(
        kind,
        tuple(column for column in columns if (kind, column) != ("unpaired", "label")),  # which is always there
        tuple(needs.token_columns) if needs else (),
        all_turns=config.score_turns == "all",
        max_responses=config.max_responses,
        whole_texts=bool(needs and needs.classifier),
    )
    encoder = Encoder.of(config, tokenizer, length_of_run(config))
    return prepare(find_datasets(config, cache_dir), encoder, wanted, config.n_eval_examples, cache_dir)


def get_dataset(
    name: str, split: str, silent: bool = False, cache_dir: str | None = None, sources: Mapping[str, Any] | None = None
) -> TextData:
    """The "train" or "test" side of a dataset as text: {prompt: {"responses", "pairs", "sft_target"}}.

    This is the DPO paper's function and format, for scripts and notebooks: the same rows and hold-out as in training,
    all in memory, with chats as Human/Assistant transcripts. `sources` defaults to those of config.yaml.
    """
    refuse_if(split not in ("train", "test"), f"the split must be train or test, not {split}")
    if sources is None:
        sources = DictConfig(OmegaConf.load(CONFIG_FOLDER / "config.yaml")).sources
    readings = [Reading(each, Wanted(), share=1) for each in find_splits(name, sources, cache_dir, with_test=True)]
    train, *_ = hold_out([[reading.finish() for reading in readings]])
    reading = readings[-1] if split == "test" else train
    records, data = reading.side(held_out=split == "test"), TextData()
    passes: dict[DataKind, Report] = {"pairs": reading.report, "chosen": Report("")}
    for kind, report in passes.items():
        for record in pool_scores(records, kind, report):
            for prompt, responses in map(_as_text, select(record, kind, report)):
                entry = data.setdefault(prompt, {"responses": [], "pairs": [], "sft_target": responses[0]})
                entry["responses"] += [response for response in responses if response not in entry["responses"]]
                if kind == "pairs":
                    entry["pairs"].append(tuple(map(entry["responses"].index, responses)))
                else:
                    entry["sft_target"] = responses[0]
    if not silent:
        print(reading.report.describe(f"{len(data):,} {split} prompts"))
    return data


def _as_text(example: Record) -> tuple[str, list[str]]:
    prompt, responses = transcript(example.prompt), list(map(transcript, example.texts))
    if isinstance(example.prompt, str):
        return prompt, responses
    tools = f"\n\nTools: {json.dumps(example.tools)}" if example.tools else ""
    return tools + prompt + ASSISTANT, [response.removeprefix(ASSISTANT) for response in responses]
