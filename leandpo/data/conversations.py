"""Where a row's prompt ends and its responses begin, wherever the row keeps its turns."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from os.path import commonprefix
from typing import Any

from leandpo.chat_template import MARKER, Message
from leandpo.data import messages
from leandpo.data.messages import ASSISTANT, SPEAKER, Text, as_turns, is_blank, is_reply, message, text, tool, words
from leandpo.data.values import Place, Row, Skip, from_json, optional, structured
from leandpo.errors import UserError

OTHERS_TURN = "a turn that is not the assistant's would be scored"
CHAT_COLUMNS = ("system", "history", "tools")  # any of these makes every row of the file a chat
TEMPLATE_ARGUMENTS = "chat_template_kwargs"  # the column
PHRASE = re.compile(r"[^\s\d]\s|\?|[^\0-\x7f]")  # and no id, date or single word
MARKED = re.compile(
    rf"{MARKER}|\[/INST]|<start_of_turn>|\n\nHuman:"  # any model's, anywhere
    r"|(\n|### ?)(Assistant|ASSISTANT|Response|Answer|A):\s*$"  # the header of a reply
)
SEPARATORS = (":", "：", "=", ">", "→")  # at a prompt's end, as in "TL;DR:" and "2 + 2 ="


@dataclass(slots=True)
class Response:
    text: Text
    score: float = 0.0  # higher is better
    cut: bool = False  # it breaks off, and so gets no EOS
    token_columns: dict[str, Any] = field(default_factory=dict)


@dataclass(slots=True)
class Record:
    """What a row holds, whatever its layout. Once `select` has picked its responses, one example."""

    prompt: Text
    responses: list[Response]
    tools: list[Any] | None = None
    has_scores: bool = False  # they are the data's own numbers, which a loss may read, and not just an order
    pairs: list[tuple[int, int]] | None = None  # (better, worse). None: every two responses whose scores differ
    competes: bool = False  # by its best score, with the other rows that have the same prompt
    label: bool | None = None  # unpaired data: whether the one response is desirable
    steps: str = ""  # the start of every response, which is given and not scored
    template_arguments: dict[str, Any] = field(default_factory=dict)  # such as enable_thinking
    columns: dict[str, float] = field(default_factory=dict)  # those that the loss reads
    id: int = 0  # a hash of the prompt's words, which decides its side of the hold-out
    place: Place = field(default=Place("", 0), compare=False)
    row: Row = field(default_factory=dict, compare=False)

    @property
    def texts(self) -> list[Any]:
        return [response.text for response in self.responses]

    @property
    def best(self) -> Response:
        return max(self.responses, key=lambda response: response.score)

    def reworded(self, prompt: Text, texts: Sequence[Text]) -> "Record":
        responses = [replace(old, text=new) for old, new in zip(self.responses, texts, strict=True)]
        return replace(self, prompt=prompt, responses=responses)


def record_of(row: Row, responses: list[Any], prompt_column: str | None, chat: bool) -> Record:
    """Join the row's prompt, wherever it is kept, to its responses."""
    earlier = history(row)
    if prompt_column is None and all(isinstance(response, str) for response in responses):
        if (earlier or structured(row, "tools")) and all(map(SPEAKER.match, responses)):
            responses = list(map(turns_in, responses))
        elif not earlier or is_reply(earlier[-1]):  # else the question is the history's last turn
            return split_transcripts(row, responses)
    whole = all(isinstance(turns, list) and any(turn["role"] == "user" for turn in turns) for turns in responses)
    if prompt_column is None or (whole and not isinstance(row.get(prompt_column) or None, list)):
        return split_conversations(row, earlier, responses)  # prompt text beside these only repeats a turn
    prompt = text(row, prompt_column)
    if prompt_column == "instruction" and optional(row, "input", []) != [] and str(row["input"]).strip():
        prompt = f"{words(row, 'instruction')}\n\n{words(row, 'input')}"
    if is_blank(prompt):
        raise Skip("empty prompt")
    if not chat and prompt_column == "prompt" and all(isinstance(value, str) for value in (prompt, *responses)):
        return Record(prompt, list(map(Response, responses)))
    return split_conversations(row, joined(earlier, as_turns(prompt, "user")), responses)


def history(row: Row) -> list[Message]:
    """Earlier turns, kept as messages or as [question, answer] pairs."""
    turns = []
    for item in structured(row, "history"):
        if isinstance(item, list) and len(item) == 2:
            turns += [{"role": "user", "content": item[0]}, {"role": "assistant", "content": item[1]}]
        else:
            turns.append(item)
    return list(map(message, turns))


def turns_in(dialogue: str) -> list[Message]:
    _, *parts = SPEAKER.split(dialogue)
    return [message({"from": role, "value": said}) for role, said in zip(parts[::2], parts[1::2], strict=True)]


def joined(first: list[Message], second: list[Message]) -> list[Message]:
    """One conversation, where the second part may repeat all of the first, or its end."""
    if any(second[start : start + len(first)] == first for start in range(len(second) - len(first) + 1)):
        return second
    overlap = next(size for size in range(len(second), -1, -1) if not size or first[-size:] == second[:size])
    return first + second[overlap:]


def split_conversations(row: Row, prompt: list[Message], responses: Sequence[Text]) -> Record:
    replies = [as_turns(response, "assistant") for response in responses]
    if not all(replies):
        raise Skip("empty response")
    if any(prompt[-1:] == turns[-1:] for turns in replies):  # a messages column that ends with the chosen reply
        prompt = prompt[:-1]
    if prompt and is_reply(prompt[-1]) and all(is_reply(turns[0]) for turns in replies):
        raise Skip("the prompt ends in a reply that has begun (move its words to the start of each response)")
    conversations = [joined(prompt, turns) for turns in replies]
    shared, last = 0, min(map(len, conversations)) - 1
    while shared < last and all(turns[shared] == conversations[0][shared] for turns in conversations):
        shared += 1
    # Several have to part at the assistant's turn. One alone may end with another's, as `check_turns` decides.
    at_fork = [turns[shared : shared + 1] for turns in conversations] if len(conversations) > 1 else conversations
    if not all(any(map(is_reply, turns)) for turns in at_fork):
        raise Skip(OTHERS_TURN)
    context = [turn for turn in conversations[0][:shared] if turn["role"] != "system" or turn["content"].strip()]
    if is_blank(context):
        raise Skip("empty prompt")
    system = message({"role": "system", "content": optional(row, "system")})
    if system["content"].strip() and system not in context:
        context.insert(0, system)
    tools = structured(row["input"] if isinstance(row.get("input"), dict) else row, "tools")
    return Record(context, [Response(turns[shared:]) for turns in conversations], list(map(tool, tools)) or None)


def split_transcripts(row: Row, texts: list[str]) -> Record:
    """The prompt ends at the last "Assistant:" that the texts share, or else before the first word they differ in."""
    shared = commonprefix(texts) if len(texts) > 1 or ASSISTANT in texts[0] else ""
    if ASSISTANT in shared:
        end = shared.rindex(ASSISTANT) + len(ASSISTANT)
    else:
        end = len(shared[: max(shared.rfind(" "), shared.rfind("\n"), 0)].rstrip())
        others = [column for column in row if may_hold_the_prompt(row, column, texts, end > 0)]
        if others and len(set(texts)) == len(texts) and all(texts):
            raise UserError(
                f"no prompt column, and the responses hold no prompt. If it is one of {', '.join(others)}, name it "
                "with columns: {prompt: NAME}; if there is none, drop each of those with columns: {NAME: null}"
            )
    system = message({"role": "system", "content": optional(row, "system")})["content"]
    start = f"\n\nSystem: {system}" if system.strip() else ""
    return Record(start + texts[0][:end], [Response(whole[end:]) for whole in texts])


def as_chat(plain: Record) -> Record:
    """Plain text as messages: a Human/Assistant transcript turn by turn, and any other prompt as one user turn."""
    if not isinstance(prompt := plain.prompt, str):
        return plain
    if not (SPEAKER.match(prompt) and ASSISTANT in prompt):
        chat = split_conversations({}, as_turns(prompt, "user"), plain.texts)
    elif prompt.rstrip().endswith(ASSISTANT):
        chat = split_conversations({}, [], [turns_in(prompt + response) for response in plain.texts])
    else:
        chat = split_conversations({}, turns_in(prompt), plain.texts)
    return plain.reworded(chat.prompt, chat.texts)


def with_steps(example: Record) -> Record:
    """They end a plain prompt, and start a chat's replies. Not before now, so that a problem is held out whole."""
    if not example.steps:
        return example
    if isinstance(example.prompt, str):
        return replace(example, prompt=f"{example.prompt}\n{example.steps}")
    replies = [[first | {"content": example.steps + first["content"]}, *rest] for first, *rest in example.texts]
    return example.reworded(example.prompt, replies)


def check_turns(record: Record, all_turns: bool) -> None:
    """Only score_turns=all can leave others' turns unscored. It drops those after the assistant's last one."""
    for turns in record.texts:
        if isinstance(turns, str) or all(map(is_reply, turns)):
            continue
        if not all_turns:
            raise Skip(f"{OTHERS_TURN} (score_turns=all leaves it out)")
        while not is_reply(turns[-1]):
            turns.pop()
            if not turns:
                if len(record.responses) > 1 or isinstance(record.prompt, str) or len(record.prompt) < 2:
                    raise Skip(OTHERS_TURN)
                turns.append(record.prompt.pop())


# ---- So that no row trains without its prompt


def texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from texts_in(item)
    elif isinstance(value, str) and value.strip():
        yield value


def may_hold_the_prompt(row: Row, column: str, texts: list[str], begin_alike: bool) -> bool:
    """Where the texts begin alike, that may be their prompt, and a single word beside them an id or a source."""
    unread = [said for said in texts_in(row[column]) if said not in texts and column != TEMPLATE_ARGUMENTS]
    if not begin_alike:
        return bool(unread)
    return column != "system" and any(PHRASE.search(said) and said not in texts[0] for said in unread)


def is_read(value: Any, record: Record, is_prompt: bool) -> bool:
    """Whether a record has the words of a column. Or the column has the user's, in a format of its own."""
    if is_prompt and (not isinstance(value, str) or value == record.prompt):
        return True
    if isinstance(value := value if is_prompt else from_json(value), str):
        texts = [value]
    else:  # passages or turns. The last of several turns may be another answer, and a single word is a role
        is_chat = isinstance(value, list) and len(value) > 1 and isinstance(value[-1], dict)
        texts = list(filter(PHRASE.search, texts_in(value[:-1] if is_chat else value)))
    questions = [turn["content"] for turn in as_turns(record.prompt, "") if turn["role"] == "user"]
    whole = messages.transcript(record.prompt) + messages.transcript(record.texts[0])
    whole, *questions = ("".join(each.split()) for each in (whole, *questions))
    unread = [asked for each in texts if (asked := "".join(each.split())) not in whole]
    return all(any(question in asked for question in questions) for asked in unread)


# ---- Bare questions, which would run into their answers


def is_unmarked(prompt: Text, markers: Collection[str]) -> bool:
    """Whether it is plain text that no chat template has written: not the one with these `markers`, nor another."""
    if not (prompt and isinstance(prompt, str)):
        return False
    return not MARKED.search(prompt) and not any(marker in prompt for marker in markers)


def repeats_its_prompt(plain: Record) -> bool:
    start = str(plain.prompt).rstrip()
    return bool(start) and all(response.startswith(start) and response != start for response in plain.texts)


def runs_on(plain: Record) -> bool:
    """Whether nothing would stand between the prompt and an answer: one of its own, or one yet to be sampled."""
    end, answers = str(plain.prompt)[-1], list(filter(None, plain.texts)) or ["?"]
    is_apart = end.isspace() or end in SEPARATORS or repeats_its_prompt(plain)
    return not is_apart and any(re.match(r"[^\s,.;]", answer) for answer in answers)
