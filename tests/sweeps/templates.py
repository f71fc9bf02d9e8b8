"""Every chat template that TRL ships, on seven kinds of row: the scored tokens are each reply and one stop token, or
the data report counts the row.

    python -m sweeps.templates [NAME ...]
"""

import json
import re
import sys
import tempfile
from collections import Counter
from contextlib import redirect_stdout
from importlib.util import find_spec
from io import StringIO
from itertools import groupby
from operator import itemgetter
from os.path import commonprefix
from pathlib import Path
from typing import Any, NamedTuple

from omegaconf import OmegaConf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import GenerationConfig, PreTrainedTokenizerFast

from leandpo.chat_template import STOPPED_CLOCK
from leandpo.data.tokenization import load_tokenizer
from leandpo.errors import UserError
from leandpo.examples import NOT_SCORED
from preference_datasets import prepare_data

FOLDER = Path(str(getattr(find_spec("trl"), "origin", ""))).parent / "chat_templates"


class Family(NamedTuple):
    stops: str  # as in the generation settings, EOS first
    ends_text: str
    ends_call: str | None = None  # if it is another


# By the start of a template's name, the first that fits. The endings were read off each template, and are the oracle.
# TRL ships no vocabularies, so the stop lists stand in for the real models'.
FAMILIES = {
    "cohere": Family("<|END_OF_TURN_TOKEN|>", "<|END_OF_TURN_TOKEN|>"),
    "deepseek": Family("<｜end▁of▁sentence｜>", "<｜end▁of▁sentence｜>"),
    "gemma4_v2": Family("<eos> <turn|>", "<turn|>"),
    "gemma4_v6": Family("<eos> <turn|>", "<turn|>"),
    "gemma4": Family("<eos> <turn|> <|tool_response>", "<turn|>", "<|tool_response>"),
    "diffusion_gemma": Family("<eos> <turn|> <|tool_response>", "<turn|>", "<|tool_response>"),
    "gemma": Family("<eos> <end_of_turn>", "<end_of_turn>"),
    "glm": Family("<|endoftext|> <|user|> <|observation|>", "<|user|>", "<|observation|>"),
    "gptoss": Family("<|return|> <|call|> <|endoftext|>", "<|return|>", "<|call|>"),
    "idefics": Family("<|end_of_text|> <end_of_utterance>", "<end_of_utterance>"),
    "inkling": Family("<|content_model_end_sampling|>", "<|content_model_end_sampling|>"),
    "laguna": Family("<|EOS|> </assistant>", "</assistant>"),
    "lfm2": Family("<|im_end|>", "<|im_end|>"),
    "llama3": Family("<|eot_id|> <|eom_id|> <|end_of_text|>", "<|eot_id|>"),
    "llava": Family("</s>", "</s>"),
    "mistral": Family("</s>", "</s>"),
    "muse": Family("<|end_of_text|> <|eot|>", "<|eot|>"),
    "nemotron": Family("</s> <|im_end|>", "<|im_end|>"),
    "olmo3_instruct_training": Family("<|endoftext|> <|im_end|>", "<|im_end|>"),
    "olmo3_instruct_v2_training": Family("<|endoftext|> <|im_end|>", "<|im_end|>"),
    "olmo3_instruct_v3_training": Family("<|endoftext|> <|im_end|>", "<|im_end|>"),
    "olmo3": Family("<|endoftext|> <|im_end|>", "<|endoftext|>"),
    "phi3": Family("<|endoftext|> <|end|> <|assistant|>", "<|end|>"),
    "phi4_mini": Family("<|endoftext|> <|end|>", "<|end|>"),
    "phi4": Family("<|im_end|> <|endoftext|>", "<|im_end|>"),
    "qwen2_5_base": Family("<|endoftext|>", "<|im_end|>"),
    "qwen2_base": Family("<|endoftext|>", "<|im_end|>"),
    "qwen": Family("<|im_end|> <|endoftext|>", "<|im_end|>"),
    "smollm": Family("<|im_end|>", "<|im_end|>"),
    "smolvlm": Family("<end_of_utterance>", "<end_of_utterance>"),
}
SPECIAL = r"<[|｜][\w▁]+[|｜]?>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?(?:INST|TOOL_\w+)\]|\[gMASK\]|<sop>"


def turn(role: str, content: str, **more: Any) -> dict[str, Any]:
    return {"role": role, "content": content, **more}


def call(value: str) -> dict[str, Any]:
    function = {"name": "lookup", "arguments": {"key": value}}
    return turn("assistant", "", tool_calls=[{"type": "function", "id": "abcdef123", "function": function}])


# Words that start with CONTEXT must be in the context, and those that start with REPLY must be scored.
PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "What to find"}}}
TOOLS = [{"type": "function", "function": {"name": "lookup", "description": "CONTEXT4", "parameters": PARAMETERS}}]
WORDS = r"(?:CONTEXT|REPLY)\d"
ASKED, ANSWER = turn("user", "CONTEXT1"), turn("assistant", "REPLY1")
RESULT = turn("tool", "CONTEXT3", name="lookup", tool_call_id="abcdef123")
ROWS: dict[str, dict[str, Any]] = {
    "one turn": {"messages": [ASKED, ANSWER]},
    "several": {"messages": [turn("system", "CONTEXT0"), ASKED, turn("assistant", "CONTEXT2"), ASKED, ANSWER]},
    "reasoning": {"messages": [ASKED, ANSWER | {"reasoning_content": "REPLY0"}]},
    "tool call": {"messages": [ASKED, call("REPLY1")], "tools": TOOLS},
    "tool result": {"messages": [ASKED, call("CONTEXT2"), RESULT, ANSWER], "tools": TOOLS},
}
SECOND, THIRD, AGAIN = turn("assistant", "REPLY2"), turn("assistant", "REPLY3"), turn("user", "CONTEXT5")
WITH_ALL_TURNS: dict[str, dict[str, Any]] = {
    "all turns": {"messages": [turn("system", "CONTEXT0"), ASKED, ANSWER, AGAIN, SECOND, ASKED, THIRD]},
    "all turns, with tools": {"messages": [ASKED, call("REPLY1"), RESULT, SECOND, AGAIN, THIRD], "tools": TOOLS},
}


def family_of(name: str) -> Family:
    return next(family for start, family in FAMILIES.items() if name.startswith(start))


def save_tokenizer(name: str, folder: Path) -> Path:
    """Bytes and the template's own tokens, with generation settings beside them."""
    template, stops = (FOLDER / f"{name}.jinja").read_text(), family_of(name).stops.split()
    core = Tokenizer(models.BPE({byte: i for i, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(["<s>", *stops, *sorted(set(re.findall(SPECIAL, template)))])
    core.add_tokens(["<think>", "</think>"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token=stops[0])
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    GenerationConfig(eos_token_id=tokenizer.convert_tokens_to_ids(stops)).save_pretrained(folder)
    return folder


def plainly_rendered(tokenizer: Any, turns: list[dict[str, Any]], row: dict[str, Any], **options: Any) -> str:
    """By transformers alone, but on our date. Empty if the template refuses."""
    template = STOPPED_CLOCK + tokenizer.chat_template if "strftime_now" in tokenizer.chat_template else None
    try:
        return str(tokenizer.apply_chat_template(turns, row.get("tools"), None, template, tokenize=False, **options))
    except Exception:  # a template may raise anything
        return ""


def is_written_whole(tokenizer: Any, row: dict[str, Any]) -> bool:
    """Then there is no reason to skip it."""
    asked = plainly_rendered(tokenizer, row["messages"][:-1], row, add_generation_prompt=True)
    whole = plainly_rendered(tokenizer, row["messages"], row)
    return all(
        word in (asked if "CONTEXT" in word else whole) and word in whole for word in re.findall(WORDS, str(row))
    )


def outcome(name: str, tokenizer: Any, row: dict[str, Any], folder: Path, score_turns: str = "last") -> str:
    """One of "scored", "counted: <why>" and "WRONG: <how>"."""
    (folder / "row.jsonl").write_text(json.dumps(row))
    options = {
        "datasets": [str(folder / "row.jsonl")],
        "n_eval_examples": 0,
        "max_length": 20_000,
        "max_responses": None,
    }
    config: Any = OmegaConf.create({"sources": {}, "max_prompt_length": None, "score_turns": score_turns, **options})
    try:
        with redirect_stdout(StringIO()) as report:
            (example,) = prepare_data(config, tokenizer, "chosen", [], folder).train
    except UserError as error:
        reason = re.search(r" 1 skipped, (.*): row 1", str(error))
        return f"counted: {reason[1]}" if reason and not is_written_whole(tokenizer, row) else f"WRONG: {error}"
    if score_turns == "all":
        return outcome_of_turns(name, tokenizer, row, example)
    context, reply = (tokenizer.decode(ids) for ids in (example.prompt, *example.responses))
    # What a server would send, as far as the whole conversation agrees with it, must not be scored.
    asked = plainly_rendered(tokenizer, row["messages"][:-1], row, add_generation_prompt=True)
    if len(context) < len(asked) and (context + reply).startswith(asked):
        return f"WRONG: scores its header, in {reply!r}"

    family = family_of(name)
    expected = (family.ends_call if row["messages"][-1].get("tool_calls") else None) or family.ends_text
    stops = sum(reply.count(stop) for stop in {*family.stops.split(), expected})
    if not reply.endswith(expected) or stops != 1 or "CONTEXT" in reply or "REPLY" in context:
        return f"WRONG: scores {reply!r}"
    missing = [word for word in re.findall(WORDS, str(row)) if word not in context + reply]
    notes = re.findall(r"^  1 (.*chat template.*): row 1$", report.getvalue(), re.MULTILINE)
    if bool(missing) != bool(notes):
        return f"WRONG: loses {missing}, and reports {notes}"
    return f"counted: {notes[0]}" if notes else "scored"


def outcome_of_turns(name: str, tokenizer: Any, row: dict[str, Any], example: Any) -> str:
    runs = groupby(zip(example.turns[0], example.responses[0], strict=True), itemgetter(0))
    texts = [(number, tokenizer.decode([token for _, token in run])) for number, run in runs]
    replies, gaps = ([text for number, text in texts if (number == NOT_SCORED) == is_gap] for is_gap in (False, True))
    if [re.findall(WORDS, reply) for reply in replies] != [["REPLY1"], ["REPLY2"], ["REPLY3"]]:
        return f"WRONG: scores {replies}"
    family = family_of(name)
    stops = {*family.stops.split(), family.ends_text}
    places = [index for index, each in enumerate(row["messages"]) if each["role"] == "assistant"]
    for place, reply, before, after in zip(places, replies, ["", *gaps], [*gaps, ""], strict=True):
        # A template may close an earlier turn with no stop token at all.
        is_closed = any(stop in reply + after.partition("CONTEXT")[0] for stop in stops)
        if sum(map(reply.count, stops)) != is_closed or reply.endswith(tuple(stops)) != is_closed:
            return f"WRONG: does not end at its one stop token, in {reply!r} before {after!r}"
        asked = plainly_rendered(tokenizer, row["messages"][:place], row, add_generation_prompt=True)
        header, written = (re.split(WORDS, text)[-1] for text in (asked, before))
        shared = commonprefix([tokenizer.encode(header), tokenizer.encode(written + reply)])
        if before and "CONTEXT" in asked and tokenizer.encode(written) != shared:  # some take only lists of parts
            return f"WRONG: does not start where a server's header {header!r} ends, in {reply!r} after {written!r}"
    return "scored"


def outcomes(name: str) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        tokenizer = load_tokenizer(str(save_tokenizer(name, Path(folder))))
        last = {kind: outcome(name, tokenizer, row, Path(folder)) for kind, row in ROWS.items()}
        return last | {kind: outcome(name, tokenizer, row, Path(folder), "all") for kind, row in WITH_ALL_TURNS.items()}


def main(names: list[str]) -> None:
    counts: Counter[tuple[str, str]] = Counter()
    for name in names:
        for kind, result in outcomes(name).items():
            counts[kind, result.partition(":")[0]] += 1
            if result != "scored":
                print(f"{name}, {kind}: {result}")
    print(f"\n{len(names)} templates\n\n| row | scored | counted | wrong |\n|---|---|---|---|")
    for kind in ROWS | WITH_ALL_TURNS:
        print(f"| {kind} | {counts[kind, 'scored']} | {counts[kind, 'counted']} | {counts[kind, 'WRONG']} |")
    sys.exit(any(result == "WRONG" for _, result in counts))


if __name__ == "__main__":
    main(sys.argv[1:] or sorted(file.stem for file in FOLDER.glob("*.jinja")))
