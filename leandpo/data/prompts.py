"""Prompts to sample from: a dataset's distinct ones as text, their tokens, and a model's reply as text."""

import heapq
import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from leandpo import checksums
from leandpo.chat_template import ChatTemplate, Message
from leandpo.checksums import stable_hash
from leandpo.data.conversations import Record, Response, as_chat
from leandpo.data.messages import ASSISTANT, Text, as_turns, transcript
from leandpo.data.records import Reading, Report, hold_out, pool_scores, prompt_key, read_whole, select
from leandpo.data.splits import Splits
from leandpo.data.tokenization import Encoder, Ids, Tokenizer
from leandpo.data.values import Place, Row, Skip, TooLong
from leandpo.sampling import SAMPLE_TOKENS, sample_length

HELD_OUT, TRAINED = "held_out.jsonl", "trained_ids.npy"
MEASURED = 1000  # responses: the one with the most tokens is looked for among so many with the most bytes


@dataclass(frozen=True)
class Prompt:
    """Still as text, so that models with different tokenizers can answer the same ones."""

    id: int  # a hash of its words
    text: Text
    chosen: str | None  # the response that SFT would train on, if the data has one
    tools: list[Any] | None = None
    keep_start: bool = False
    template_arguments: dict[str, Any] = field(default_factory=dict)
    row: Row = field(default_factory=dict, compare=False, repr=False)  # the data's columns, for a reward function
    place: Place = field(default=Place("", 0), compare=False, repr=False)

    @property
    def key(self) -> int:
        """Tells prompts apart. Several may share an `id`, which only decides the side of the hold-out."""
        return prompt_key(self.text or self.id, self.tools, self.template_arguments)

    def followed_by(self, response: str) -> str:
        """As one plain text."""
        return self.text + response if isinstance(self.text, str) else f"{transcript(self.text)}{ASSISTANT} {response}"

    def messages(self) -> list[Message]:
        with suppress(Skip):  # such as an empty prompt
            return as_turns(as_chat(Record(self.text, [Response(" reply")])).prompt, "user")
        return as_turns(self.text, "user")

    def as_line(self, with_row: bool) -> str:
        stored = {name: value for name, value in vars(self).items() if name != "place" and (with_row or name != "row")}
        return json.dumps(stored, default=str) + "\n"


Sides = tuple[list[Prompt], set[int]]  # the held-out prompts, and the ids of those that were trained on


@dataclass(frozen=True)
class TokenizedPrompt:
    """A prompt as one tokenizer reads it."""

    prompt: Prompt
    tokens: Ids
    room: int = 0  # the most tokens in a sample of it


def read_sides(datasets: Sequence[Splits]) -> tuple[list[Prompt], list[Prompt]]:
    """The training and the held-out prompts, in the order of the files. It prints the data report."""
    readings = hold_out([list(map(read_whole, splits)) for splits in datasets])
    sides = distinct_prompts(readings, held_out=False), distinct_prompts(readings, held_out=True)
    for reading in readings:
        n_trained, n_held = (np.isin(reading.ids, ids).sum() for ids in (reading.trained, reading.held))
        is_whole = reading.split.source.holdout == 1  # evaluation picks from it later
        outcome = "as prompts" if is_whole else f"{n_trained:,} for training, {n_held:,} held out"
        print(reading.report.describe(outcome, "only for a reward function"))
    return sides


def distinct_prompts(readings: Sequence[Reading], held_out: bool) -> list[Prompt]:
    """Of one side. Each has its row: of several, the first with a response, or the last."""
    prompts: dict[int, Prompt | None] = {}
    unheeded = Report("")  # what SFT would leave out
    for reading in readings:
        records, keep_start = reading.side(held_out), reading.split.source.keep_prompt_start
        for record in records:  # in their order, which scored rows lose below
            if (key := _prompt_of(record, None, keep_start).key) in prompts:
                reading.report.note("with the prompt of an earlier row, which is asked once", record.place)
            prompts.setdefault(key)
        for record in pool_scores(records, "chosen", unheeded):
            prompt = _prompt_of(record, next(select(record, "chosen", unheeded), None), keep_start)
            if re.search("[\ud800-\udfff]", prompt.followed_by(prompt.chosen or "")):
                reading.report.note("skipped, broken Unicode (half a surrogate pair)", record.place)
            elif (known := prompts[key := prompt.key]) is None or known.chosen is None:
                prompts[key] = prompt
    return list(filter(None, prompts.values()))


def _prompt_of(record: Record, target: Record | None, keep_start: bool) -> Prompt:
    text, chosen = record.prompt, transcript(target.texts[0]) if target else None
    if isinstance(text, str):  # a space belongs to the token after it, as in training
        text, spaces = text.rstrip(" "), text[len(text.rstrip(" ")) :]
        chosen = chosen and spaces + chosen
    else:
        chosen = chosen and chosen.removeprefix(ASSISTANT).lstrip()
    arguments = record.template_arguments
    return Prompt(record.id, text, chosen, record.tools, keep_start, arguments, record.row, record.place)


def in_order(prompts: Iterable[Prompt], seed: int = 0) -> list[Prompt]:
    """Shuffled. With seed 0 it is the order in which training evaluates them."""
    return sorted(prompts, key=lambda prompt: (stable_hash((prompt.id, seed)), prompt.key))


def save_prompts(folder: Path, held_out: Iterable[Prompt], trained_ids: Any) -> None:
    folder.mkdir(exist_ok=True)
    (folder / HELD_OUT).write_text("".join(prompt.as_line(with_row=False) for prompt in in_order(held_out)))
    np.save(folder / TRAINED, np.unique(trained_ids))


def load_prompts(folder: Path) -> Sides:
    lines = enumerate((folder / HELD_OUT).read_bytes().splitlines(), 1)
    held_out = [Prompt(**json.loads(line), place=Place(HELD_OUT, number)) for number, line in lines]
    return held_out, set(np.load(folder / TRAINED).tolist())


def kept_prompts(run_dir: Path) -> Sides | None:
    """None if the run has no whole record of them."""
    if not ((run_dir / HELD_OUT).exists() and (run_dir / checksums.FILE).exists()):
        return None
    if damaged := checksums.find_damage(run_dir):
        print(f"{damaged} is damaged, so it is not used.")
        return None
    return load_prompts(run_dir)


def default_new_tokens(encoder: Encoder, prompts: Sequence[Prompt]) -> int:
    """For the longest response to any of the prompts. A sample also ends at `encoder.max_length`, with its prompt."""
    longest = heapq.nlargest(MEASURED, prompts, key=lambda prompt: len((prompt.chosen or "").encode()))
    return sample_length(max((_response_length(encoder, each) for each in longest), default=0), encoder.max_length)


def encode_prompts(
    encoder: Encoder,
    prompts: Sequence[Prompt],
    n_wanted: int,
    max_new_tokens: int | None,
    positions: int,
    max_skipped: float = 0.5,
    room: int | None = None,  # `default_new_tokens`, if the caller has it
) -> list[TokenizedPrompt]:
    """The first prompts that can be asked. Only a given `max_new_tokens` may take a sample past the run's length."""
    questions, report = list[TokenizedPrompt](), Report(prompts[0].place.file if prompts else "")
    limit = positions if max_new_tokens else min(positions, encoder.max_length)
    room = max_new_tokens or room or default_new_tokens(encoder, prompts)
    reply = f"max_new_tokens={max_new_tokens}" if max_new_tokens else "a reply"
    for prompt in prompts:
        if len(questions) == n_wanted:
            break
        report.n_rows += 1
        with report.at(prompt.place):
            whole = tokens = _tokens(encoder, prompt)[0] or encoder.start
            # By default it needs the room that it had in training, or with no response to go by, that of a short one.
            needed = max_new_tokens or _response_length(encoder, prompt) or max(1, min(SAMPLE_TOKENS, limit) // 4)
            with suppress(TooLong):  # it may not be cut
                tokens, _ = encoder.truncate(whole, [[0] * needed], prompt.keep_start, isinstance(prompt.text, list))
            share = encoder.max_length - encoder.max_prompt_length  # what a response is sure of
            if len(tokens) + (max_new_tokens or min(needed, share)) > limit:
                raise TooLong(f"{reply} does not fit after the prompt, in {limit:,} positions (see max_length)")
            if len(tokens) < len(whole):
                report.note("cut to the run's max_prompt_length, to leave room for a reply", prompt.place)
            questions.append(TokenizedPrompt(prompt, tokens, min(room, limit - len(tokens))))
    report.check(max_skipped, "Mend or remove them")
    for line in report.notes():
        print(f"  {line}")
    return questions


def _tokens(encoder: Encoder, prompt: Prompt, response: str | None = None) -> tuple[Ids, Ids]:
    """As training has them."""
    is_chat = isinstance(prompt.text, list)
    replies = [as_turns(response, "assistant") if is_chat else response] if response else []
    texts = encoder.with_arguments(prompt.template_arguments).render(prompt.text, replies, prompt.tools)
    context, *whole = (encoder.tokenizer.encode(text, add_special_tokens=False, verbose=False) for text in texts)
    context, (reply,) = encoder.split([context, *(whole or [[*context, encoder.eos]])], is_chat)
    return context, reply


def _response_length(encoder: Encoder, prompt: Prompt) -> int:
    """0 if the data has none that could be trained on."""
    with suppress(Skip):
        return len(_tokens(encoder, prompt, prompt.chosen)[1]) if prompt.chosen else 0
    return 0


@lru_cache(maxsize=2)
def _opening(tokenizer: Tokenizer) -> tuple[Ids, set[int]]:
    """The tokens that a model itself writes before its words, such as gpt-oss's channel, and the special ones."""
    asking, header, _ = ChatTemplate(tokenizer).around_reply
    ids = tokenizer.encode(header[len(asking) :] if header.startswith(asking) else "", add_special_tokens=False)
    return ids, {each for each, token in tokenizer.added_tokens_decoder.items() if token.special and each in ids}


class Unfinished(str):
    """The text of a sample that ran out of room."""

    @classmethod
    def if_cut(cls, text: str, tokens: Ids, stops: Ids) -> str:
        return text if tokens[-1] in stops else cls(text)


def text_of(tokenizer: Tokenizer, question: TokenizedPrompt, tokens: Ids, stops: Ids) -> str:
    """A reply's own words, in whole characters."""
    words, is_cut = [token for token in tokens if token not in stops], tokens[-1] not in stops
    opening, marks = _opening(tokenizer)
    if start := max((place + 1 for place, token in enumerate(words) if token in marks), default=0):
        was_still_thinking = is_cut and words[:start][-len(opening) :] != opening
        words = [] if was_still_thinking else words[start:]
    text = plain_text_of(tokenizer, question, words, stops)
    if is_cut and text.endswith("\ufffd"):  # some decoders then lose the characters before it too
        shorter = (plain_text_of(tokenizer, question, words[: len(words) - n], stops) for n in range(4))
        return max((each.rstrip("\ufffd") for each in shorter), key=len)
    return text


def plain_text_of(tokenizer: Tokenizer, question: TokenizedPrompt, tokens: Ids, stops: Ids) -> str:
    """Decoded after its prompt, since some tokenizers drop the space at the start of a text."""
    ids = [question.tokens, question.tokens + [token for token in tokens if token not in stops]]
    prompt, whole = tokenizer.batch_decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    text = whole[len(prompt) :]
    return text.lstrip() if isinstance(question.prompt.text, list) else text  # a template adds its own space
