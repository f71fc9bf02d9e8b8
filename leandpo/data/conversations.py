"""Where a row's prompt ends and its responses begin, wherever the row keeps its turns."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from leandpo.data import messages
from leandpo.data.messages import ASSISTANT, SPEAKER, Message, Text, as_turns, is_blank, message, text, tool, words
from leandpo.data.rows import TEMPLATE_ARGUMENTS, Row
from leandpo.data.values import Skip, from_json, optional, structured
from leandpo.errors import UserError

OTHERS_TURN = "a turn that is not the assistant's would be scored"
BEGUN = "the prompt ends in a reply that has begun (move its words to the start of each response)"
PHRASE = re.compile(r"[^\s\d]\s|\?|[^\0-\x7f]")  # and no id, date or single word
CHAT_COLUMNS = ("system", "history", "tools")  # any of these makes every row of the file a chat


@dataclass
class Record:
    prompt: Text
    responses: list[Text]
    pairs: list[tuple[int, int]] = field(default_factory=list)  # (better, worse), as indices into responses
    sft_target: int = 0
    ties: int = 0  # pairs left out because their scores are equal or too close
    label: bool | None = None  # unpaired data: whether the one response is desirable
    score: float | None = None  # of the SFT target, where it competes with other rows that have the same prompt
    tools: list[Any] | None = None
    columns: dict[str, float] = field(default_factory=dict)
    cut: list[bool] = field(default_factory=list)  # for each response, whether it breaks off, and so gets no EOS
    template_arguments: dict[str, Any] = field(default_factory=dict)  # for the chat template, such as enable_thinking
    steps: str = ""  # the start of every response, which is given and not scored
    scores: list[float] | None = None  # one per response, where the data has more than a preference
    token_columns: list[dict[str, Any]] = field(default_factory=list)  # one per response, if the loss reads any

    def __post_init__(self) -> None:
        self.cut = self.cut or [False] * len(self.responses)

    def only(self, indices: Sequence[int]) -> "Record":
        """With just these responses, in this order."""
        lists = {name: getattr(self, name) for name in ("responses", "cut", "scores", "token_columns")}
        picked: Any = {name: items and [items[index] for index in indices] for name, items in lists.items()}
        return replace(self, **picked)


def record(row: Row, responses: list[Text], prompt_column: str | None, chat: bool) -> Record:
    """Join the row's prompt, wherever it is kept, to its responses."""
    earlier = history(row)
    if prompt_column is None and all(isinstance(response, str) for response in responses):
        if (earlier or structured(row, "tools")) and all(SPEAKER.match(str(response)) for response in responses):
            responses = [turns_in(str(response)) for response in responses]
        elif not earlier or earlier[-1]["role"] == "assistant":  # else the question is the history's last turn
            return split_transcripts(row, [str(response) for response in responses])
    whole = all(isinstance(turns, list) and any(turn["role"] == "user" for turn in turns) for turns in responses)
    if prompt_column is None or (whole and not isinstance(row.get(prompt_column) or None, list)):
        return split_conversations(row, earlier, responses)  # prompt text beside these only repeats a turn
    prompt = text(row, prompt_column)
    if prompt_column == "instruction" and optional(row, "input", []) != [] and str(row["input"]).strip():
        prompt = f"{words(row, 'instruction')}\n\n{words(row, 'input')}"
    if is_blank(prompt):
        raise Skip("empty prompt")
    chat = chat or prompt_column != "prompt" or any(optional(row, column) for column in CHAT_COLUMNS)
    if not chat and all(isinstance(value, str) for value in (prompt, *responses)):
        return Record(prompt, responses)
    return split_conversations(row, joined(earlier, as_turns(prompt, "user")), responses)


def joined(first: list[Message], second: list[Message]) -> list[Message]:
    """One conversation, where the second part may repeat all of the first, or its end."""
    if any(second[start : start + len(first)] == first for start in range(len(second) - len(first) + 1)):
        return second
    overlap = next(size for size in range(len(second), -1, -1) if not size or first[-size:] == second[:size])
    return first + second[overlap:]


def as_chat(base: Record) -> Record:
    """Plain text as messages: a Human/Assistant transcript turn by turn, and any other prompt as one user turn."""
    if not isinstance(base.prompt, str):
        return base
    if not (SPEAKER.match(base.prompt) and ASSISTANT in base.prompt):
        chat = split_conversations({}, as_turns(base.prompt, "user"), base.responses)
    elif base.prompt.rstrip().endswith(ASSISTANT):
        chat = split_conversations({}, [], [turns_in(f"{base.prompt}{response}") for response in base.responses])
    else:
        chat = split_conversations({}, turns_in(base.prompt), base.responses)
    return replace(base, prompt=chat.prompt, responses=chat.responses)


def turns_in(dialogue: str) -> list[Message]:
    _, *parts = SPEAKER.split(dialogue)
    return [message({"from": role, "value": said}) for role, said in zip(parts[::2], parts[1::2], strict=True)]


def repeats_its_prompt(plain: Record) -> bool:
    start, responses = str(plain.prompt).rstrip(), map(str, plain.responses)
    return bool(start) and all(response.startswith(start) and response != start for response in responses)


def with_steps(example: Record) -> Record:
    """They end a plain prompt, and start a chat's replies. Not before now, so that a problem is held out whole."""
    if not example.steps:
        return example
    if isinstance(example.prompt, str):
        return replace(example, prompt=f"{example.prompt}\n{example.steps}", steps="")
    replies = [as_turns(response, "assistant") for response in example.responses]
    begun: list[Text] = [[first | {"content": example.steps + first["content"]}, *rest] for first, *rest in replies]
    return replace(example, responses=begun)


def history(row: Row) -> list[Message]:
    """Earlier turns, kept as messages or as [question, answer] pairs."""
    turns = []
    for item in structured(row, "history"):
        if isinstance(item, list) and len(item) == 2:
            turns += [message({"role": "user", "content": item[0]}), message({"role": "assistant", "content": item[1]})]
        else:
            turns.append(message(item))
    return turns


def split_conversations(row: Row, prompt: list[Message], responses: list[Text]) -> Record:
    replies = [as_turns(response, "assistant") for response in responses]
    if not all(replies):
        raise Skip("empty response")
    if any(prompt[-1:] == turns[-1:] for turns in replies):  # a messages column that ends with the chosen reply
        prompt = prompt[:-1]
    if prompt and all(turn["role"] == "assistant" for turn in [prompt[-1], *(turns[0] for turns in replies)]):
        raise Skip(BEGUN)
    conversations = [joined(prompt, turns) for turns in replies]
    shared, last = 0, min(map(len, conversations)) - 1
    while shared < last and all(turns[shared] == conversations[0][shared] for turns in conversations):
        shared += 1
    # Several have to part at the assistant's turn. One alone may end with another's, as `check_turns` decides.
    to_check = [turns[shared : shared + 1] for turns in conversations] if len(conversations) > 1 else conversations
    if not all(any(turn["role"] == "assistant" for turn in turns) for turns in to_check):
        raise Skip(OTHERS_TURN)
    context = [turn for turn in conversations[0][:shared] if turn["role"] != "system" or turn["content"].strip()]
    if is_blank(context):
        raise Skip("empty prompt")
    system = message({"role": "system", "content": optional(row, "system")})
    if system["content"].strip() and system not in context:
        context.insert(0, system)
    tools = structured(row["input"] if isinstance(row.get("input"), dict) else row, "tools")
    return Record(context, [turns[shared:] for turns in conversations], tools=list(map(tool, tools)) or None)


def check_turns(record: Record, all_turns: bool) -> None:
    """Only score_turns=all can leave others' turns unscored. It drops those after the assistant's last one."""
    for response in record.responses:
        if isinstance(response, str) or all(turn["role"] == "assistant" for turn in response):
            continue
        if not all_turns:
            raise Skip(f"{OTHERS_TURN} (score_turns=all leaves it out)")
        while response[-1]["role"] != "assistant":
            response.pop()
            if not response:
                if len(record.responses) > 1 or isinstance(record.prompt, str) or len(record.prompt) < 2:
                    raise Skip(OTHERS_TURN)
                response.append(record.prompt.pop())


def split_transcripts(row: Row, texts: list[str]) -> Record:
    """The prompt ends at the last "Assistant:" that the texts share, or else before the first word they differ in."""
    shared = os.path.commonprefix(texts) if len(texts) > 1 or ASSISTANT in texts[0] else ""
    if ASSISTANT in shared:
        end = shared.rindex(ASSISTANT) + len(ASSISTANT)
    else:
        end = len(shared[: max(shared.rfind(" "), shared.rfind("\n"), 0)].rstrip())
    others = [] if ASSISTANT in shared else [key for key in row if may_hold_the_prompt(row, key, texts, end > 0)]
    if others and len(set(texts)) == len(texts) and all(texts):
        raise UserError(
            f"no prompt column, and the responses hold no prompt. If it is one of {', '.join(others)}, name it with "
            "columns: {prompt: NAME}; if there is none, drop each of those with columns: {NAME: null}"
        )
    system = message({"role": "system", "content": optional(row, "system")})["content"]
    start = f"\n\nSystem: {system}" if system.strip() else ""
    return Record(start + texts[0][:end], [whole[end:] for whole in texts])


def may_hold_the_prompt(row: Row, column: str, texts: list[str], begin_alike: bool) -> bool:
    """Where the texts begin alike, that may be their prompt, and a single word beside them an id or a source."""
    unread = [said for said in texts_in(row[column]) if said not in texts and column != TEMPLATE_ARGUMENTS]
    if not begin_alike:
        return bool(unread)
    return column != "system" and any(PHRASE.search(said) and said not in texts[0] for said in unread)


def is_read(value: Any, base: Record, is_prompt: bool) -> bool:
    """Whether a record has the words of a column. Or the column has the user's, in a format of its own."""
    if is_prompt and (not isinstance(value, str) or value == base.prompt):
        return True
    if isinstance(value := value if is_prompt else from_json(value), str):
        texts = [value]
    else:  # passages or turns. The last of several turns may be another answer, and a single word is a role
        is_chat = isinstance(value, list) and len(value) > 1 and isinstance(value[-1], dict)
        texts = list(filter(PHRASE.search, texts_in(value[:-1] if is_chat else value)))
    questions = [turn["content"] for turn in as_turns(base.prompt, "") if turn["role"] == "user"]
    whole = "".join(map(messages.transcript, [base.prompt, *base.responses[:1]]))
    whole, *questions = ("".join(each.split()) for each in (whole, *questions))
    unread = [asked for each in texts if (asked := "".join(each.split())) not in whole]
    return all(any(question in asked for question in questions) for asked in unread)


def texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from texts_in(item)
    elif isinstance(value, str) and value.strip():
        yield value
