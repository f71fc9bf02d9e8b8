"""Rows in any layout to one record type.

Start at the end: `Layout` looks a row's columns up in `LAYOUTS`. A new layout is a function and a line there.
"""

import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

from bs4 import BeautifulSoup, CData, NavigableString, Tag

from leandpo.data import conversations, values
from leandpo.data.conversations import CHAT_COLUMNS, TEMPLATE_ARGUMENTS, Record, Response, history, record_of
from leandpo.data.messages import ASSISTANT, Text, as_turns, is_reply, text, transcript, words
from leandpo.data.values import LISTS, Filtered, Row, Skip, flag, number, optional, structured, word
from leandpo.errors import UserError

MAX_RESPONSES = 1000  # their pairs grow as the square
TOO_MANY = f"over {MAX_RESPONSES:,} responses to one prompt"
MAX_TAGS = 20_000  # the HTML parser's time can grow as their square
BLOCKS = {"p", "pre", "li", "br", "tr", "blockquote", "h1", "h2", "h3", "h4"}
LIST_OF_TEXTS = re.compile(r"""\[\s*(["']|null|None).*\]""", re.DOTALL)
TIES = {"tie", "equal", "same", "draw", "both", "neither", "tie (bothbad)"}

# Where a row has several of these columns, the first counts.
PROMPTS = ("prompt", "instruction", "question", "input", "messages", "conversations", "context")
RESPONSES = ("completion", "response", "output", "answer", "chosen", "messages", "conversations")
# Where a row has several of these, the user must choose.
WINNERS = ("winner", "label", "preference", "choice", "verdict", "better_response_id", "safer_response_id")
SCORES = ("score", "rating", "reward", "helpfulness", "correctness", "coherence", "complexity", "verbosity")


# ---- Layouts. Each takes a row, the names of the columns that matched, and `build`, which joins texts to the prompt.

Names = Sequence[str]
Build = Callable[[list[Text]], Record]


def ranked(record: Record, scores: Sequence[float], has_scores: bool = False) -> Record:
    for response, score in zip(record.responses, scores, strict=True):
        response.score = score
    record.has_scores = has_scores
    return record


def chosen_and_rejected(row: Row, names: Names, build: Build) -> Record:
    return ranked(build([text(row, name) for name in names]), [1, 0])


def next_steps(row: Row, names: Names, build: Build) -> Record:
    """Step-DPO: two next steps of a solution, after the steps that they share. Neither ends the reply."""
    record = chosen_and_rejected(row, names[:2], build)
    record.steps = transcript(text(row, names[2])) if optional(row, names[2]) else ""
    record.responses[0].cut = record.responses[1].cut = True
    return record


def response_and_rejected(row: Row, names: Names, build: Build) -> Record:
    """ms-swift: the chosen reply, or a conversation that ends with it, and what could stand for that reply."""
    if not optional(row, names[1]):
        return one_response(row, names[:1], build)
    chosen, rejected = (text(row, name) for name in names)
    turns = as_turns(rejected, "assistant")
    if isinstance(chosen, list) and not any(turn["role"] == "user" for turn in turns):
        rejected = chosen[:-1] + turns
    return ranked(build([chosen, rejected]), [1, 0])


def two_sides(row: Row, names: Names, build: Build) -> Record:
    """Two responses. Or, as Chatbot Arena keeps them, a list of the user's turns and a list of each side's replies."""
    cells = [row.get(name) for name in ("prompt", *names[:2])]
    is_listed = [LIST_OF_TEXTS.fullmatch(str(value).strip()) for value in cells]
    if not is_listed[0] or not any(is_listed[1:]):
        return build([text(row, name) for name in names[:2]])
    questions, *sides = lists = list(map(values.from_json, cells))
    if not all(isinstance(turns, list) and len(turns) == len(questions) for turns in lists):
        raise Skip("lists of turns that are not JSON, or differ in length")
    if not all(isinstance(turn, str) for turns in lists for turn in turns):
        raise Skip("missing value")
    exchanges = [[list(exchange) for exchange in zip(questions, side, strict=True)] for side in sides]
    return conversations.split_conversations(row, history(row), [history({"history": side}) for side in exchanges])


def sides_and_scores(row: Row, names: Names, build: Build) -> Record:
    """A score for each, or one signed strength that is positive when the second is better."""
    given = [number(row, name) for name in names[2:]]
    scores = given if len(given) == 2 else [0.0, *given]
    if scores[0] == scores[1]:
        raise Filtered("tied")
    return ranked(two_sides(row, names, build), scores, has_scores=True)


def sides_and_winner(row: Row, names: Names, build: Build) -> Record:
    """The winner is named as its column ends: a or b, 0 or 1, 1 or 2. So a 1 is never taken for the wrong one."""
    verdict, first, second = word(row, names[2]), names[0][-1], names[1][-1]
    if not verdict or verdict in TIES:
        raise Filtered("tied") if verdict else values.missing(row, names[2])
    if (winner := re.sub(r"^(response|model)[_ ]?|[()]|\.0$", "", verdict)) not in (first, second):
        hint = "Map the responses to names that end as the winners do, such as response_0 and response_1"
        raise UserError(f"{names[2]} holds {verdict!r:.40}, not {first}, {second} or tie. {hint}")
    return ranked(two_sides(row, names, build), [winner == first, winner == second])


def candidates_in(row: Row, column: str) -> list[Any]:
    if not 0 < len(items := structured(row, column)) <= MAX_RESPONSES:
        raise Skip(TOO_MANY) if items else values.missing(row, column)
    return items


def scored_responses(row: Row, names: Names, build: Build) -> Record:
    """Two lists of the same length, or one list of objects that each hold a response and its score."""
    items = candidates_in(row, names[0])
    if len(names) == 2:
        if len(scores := structured(row, names[1])) != len(items):
            raise UserError(f"{len(items)} {names[0]} but {len(scores)} {names[1]}: give each response one score")
        items = [{"response": item, "score": score} for item, score in zip(items, scores, strict=True)]
    keys = items[0] if all(isinstance(item, dict) for item in items) else {}
    response = next((key for key in ("text", "content", *RESPONSES) if key in keys), None)
    score = choose(("score", "overall_score", *SCORES[1:]), keys)
    if response is None or score is None:
        raise UserError(
            f"{names[0]} needs a scores column beside it, or objects that hold a response and a score. Name their "
            f"fields as in columns: {{responses: {names[0]}.{response or 'text'}, scores: -{names[0]}.rank}}, "
            "with the minus only where lower is better. If they come best first, set best_first: true"
        )
    record = build([text(item, response) for item in items])
    return ranked(record, [number(item, score) for item in items], has_scores=True)


def best_first(row: Row, names: Names, build: Build) -> Record:
    """The last response scores 0, the one before it 1, and so on."""
    scores = list(range(len(structured(row, names[0]))))
    return scored_responses(row | {"scores": scores[::-1]}, [names[0], "scores"], build)


def one_response(row: Row, names: Names, build: Build) -> Record:
    record = build([text(row, names[0])])
    if names[-1] == "label":
        record.label = flag(row, "label")
        if record.label is None:
            raise values.missing(row, "label")
    elif len(names) == 2:
        record.competes = True
        ranked(record, [number(row, names[1]) or 0.0], has_scores=True)  # and never -0.0, which is stored otherwise
    return record


def plain_text(row: Row, names: Names, build: Build) -> Record:
    if isinstance(whole := text(row, "text"), str):
        return Record("", [Response(whole)])
    return conversations.split_conversations(row, [], [whole])


def only_prompt(row: Row, names: Names, build: Build) -> Record:
    """To sample from. Its response is blank, unless a conversation ends with one."""
    turns = as_turns(text(row, names[0]), "user")
    return build([turns[-1:] if names[0] in RESPONSES and turns and is_reply(turns[-1]) else ""])


def listed_pairs(row: Row, names: Names, build: Build) -> Record:
    """What a fork's loader returns for one prompt."""
    responses, pairs = structured(row, "responses"), structured(row, "pairs")
    target = values.required(row, "sft_target")
    indices = range(len(responses))
    if not all(isinstance(pair, list) and len(pair) == 2 and all(each in indices for each in pair) for pair in pairs):
        raise UserError(f"pairs must hold (better, worse) indices into the {len(responses)} responses")
    responses = responses if target in responses else [*responses, target]
    record = build([text({"responses": response}, "responses") for response in responses])
    record.pairs = [(int(better), int(worse)) for better, worse in pairs]
    return ranked(record, [response == target for response in responses])


def shp(row: Row, names: Names, build: Build) -> Record:
    """Stanford Human Preferences. A pair counts when one answer has at least twice the other's score."""
    if number(row, "labels") not in (0, 1):
        raise UserError(f"labels holds {row['labels']!r}, not 1 (A wins) or 0 (B wins)")
    order = "ab" if number(row, "labels") == 1 else "ba"
    record = as_transcript(words(row, "history"), [words(row, f"human_ref_{side}") for side in order])
    if "score_a" not in names:
        return ranked(record, [1, 0])
    scores = [number(row, f"score_{side}") for side in order]
    record.competes, record.pairs = True, [(0, 1)] if max(scores) > 0 and max(scores) >= 2 * min(scores) else []
    return ranked(record, scores, has_scores=scores[0] > scores[1])


def stack_exchange(row: Row, names: Names, build: Build) -> Record:
    answers = candidates_in(row, "answers")
    if not all(isinstance(answer, dict) and "pm_score" in answer for answer in answers):
        return scored_responses(row, ["answers"], build)
    question, texts = html_to_text(words(row, "question")), [html_to_text(words(each, "text")) for each in answers]
    return ranked(as_transcript(question, texts), [number(each, "pm_score") for each in answers], has_scores=True)


def as_transcript(question: str, answers: list[str]) -> Record:
    return Record(f"\n\nHuman: {question}{ASSISTANT}", [Response(f" {answer}") for answer in answers])


def html_to_text(html: str) -> str:
    """A line break follows each block. They are added on one walk, as each edit of the tree would search it."""
    if html.count("<") > MAX_TAGS:
        raise Skip(f"over {MAX_TAGS:,} HTML tags in one post")
    texts, waiting = [], list[Any]([BeautifulSoup(f"<div>{html}</div>", "html.parser")])
    while waiting:
        if isinstance(node := waiting.pop(), Tag):
            if node.name in BLOCKS and not (isinstance(node.next_sibling, str) and node.next_sibling.startswith("\n")):
                waiting.append("\n")
            waiting += reversed(node.contents)
        elif type(node) in (str, NavigableString, CData):  # not comments, scripts or styles
            texts.append(node)
    return "".join(texts).strip()


# ---- The table. The first layout whose columns are all there wins; a tuple stands for any one of its names.

Entry = tuple[Callable[[Row, Names, Build], Record], list[Any]]
SIDES = [(f"{gap}{first}", f"{gap}{second}") for gap in ("_", "") for first, second in ("ab", "01", "12")]
BESIDE_A_RESPONSE: list[Entry] = [
    (one_response, ["label"]),
    (one_response, [SCORES]),
    (response_and_rejected, ["rejected_response"]),
    (response_and_rejected, ["rejected_messages"]),
    (one_response, []),
]
LAYOUTS: list[Entry] = [
    (listed_pairs, ["responses", "pairs", "sft_target"]),
    (shp, ["history", "human_ref_a", "human_ref_b", "labels", "score_a", "score_b"]),
    (shp, ["history", "human_ref_a", "human_ref_b", "labels"]),
    (stack_exchange, ["question", "answers"]),
    (next_steps, ["chosen", "rejected", "initial_reason_steps"]),
    (chosen_and_rejected, ["chosen", "rejected"]),
    (chosen_and_rejected, ["chosen_response", "rejected_response"]),
    (chosen_and_rejected, ["preferred_output", "non_preferred_output"]),
    (chosen_and_rejected, ["chosen_messages", "rejected_messages"]),  # LLaMA-Factory
    *[(sides_and_winner, [f"response{a}", f"response{b}", WINNERS]) for a, b in SIDES],
    *[(sides_and_scores, [f"response{a}", f"response{b}", f"score{a}", f"score{b}"]) for a, b in SIDES],
    (sides_and_scores, ["response_1", "response_2", "preference_strength"]),  # HelpSteer2
    (sides_and_scores, ["response1", "response2", "overall_preference"]),  # HelpSteer3
    (sides_and_scores, ["response_a", "response_b", "winner_model_a", "winner_model_b"]),  # Chatbot Arena
    *[(scored_responses, [name, ("scores", "ratings", "rewards")]) for name in LISTS],
    *[(scored_responses, [name]) for name in LISTS],
    *[(layout, [name, *others]) for name in RESPONSES for layout, others in BESIDE_A_RESPONSE],
    (plain_text, ["text"]),
]
BEST_FIRST: list[Entry] = [(best_first, [name]) for name in LISTS]
WITHOUT_RESPONSES: list[Entry] = [(only_prompt, [name]) for name in PROMPTS]
# The layouts whose first one or two columns hold the responses as they are, so that other columns can describe them.
ONE_COLUMN = [best_first, scored_responses, one_response, plain_text]
TWO_COLUMNS = [chosen_and_rejected, next_steps, response_and_rejected, sides_and_winner, sides_and_scores]


def known_columns() -> set[str]:
    entries = [PROMPTS, CHAT_COLUMNS, *(entry for _, wanted in LAYOUTS for entry in wanted)]
    return {name for entry in entries for name in ([entry] if isinstance(entry, str) else entry)}


def choose(candidates: str | Names, columns: Collection[str]) -> str | None:
    """The one candidate that is there. The first is the name to map a choice to, so it outranks the others."""
    found = [name for name in ([candidates] if isinstance(candidates, str) else candidates) if name in columns]
    if len(found) > 1 and found[0] != (name := candidates[0]):
        raise UserError(f"any of {', '.join(found)} could be the {name}: choose, as in columns: {{{name}: {found[0]}}}")
    return found[0] if found else None


def find_layout(columns: Collection[str], table: list[Entry], usual_prompt: str | None = None) -> "Layout | None":
    for function, wanted in table:
        if all(choose(entry, columns) for entry in wanted):
            return Layout(function, [str(choose(entry, columns)) for entry in wanted], columns, usual_prompt)
    return None


def check_best_first(columns: Collection[str]) -> None:
    if "scores" in columns or not (layout := find_layout(columns, LAYOUTS)) or not set(LISTS) & set(columns):
        raise UserError("best_first needs a responses column, and no scores column")
    if layout.function is not scored_responses:
        raise UserError(f"best_first reads responses, but {', '.join(layout.names)} are a layout too: drop them")


class Layout:
    """How rows with the same columns become records."""

    def __init__(self, function: Any, names: list[str], columns: Collection[str], usual_prompt: str | None) -> None:
        self.function, self.names = function, names
        self.of_responses = names[: 2 if function in TWO_COLUMNS else 1 if function in ONE_COLUMN else 0]
        self.asking = [name for name in (*PROMPTS, "conversation") if name in columns and name not in names]
        self.is_chat = any(name in columns for name in CHAT_COLUMNS)
        self.used, self.prompt = [*names, TEMPLATE_ARGUMENTS, *(f"{name}_cut" for name in self.of_responses)], None
        if function not in (plain_text, shp):
            own = names if function in (stack_exchange, only_prompt) else self.asking
            self.prompt = next((name for name in own if name in PROMPTS), None)
            if usual_prompt and usual_prompt not in columns:  # it misses a value: another name may mean another form
                self.prompt = usual_prompt
            self.used += [str(self.prompt), *CHAT_COLUMNS, *(["input"] if self.prompt == "instruction" else [])]

    def read(self, row: Row) -> Record:
        record: Record = self.function(row, self.names, lambda texts: record_of(row, texts, self.prompt, self.is_chat))
        record.template_arguments = values.arguments(row, TEMPLATE_ARGUMENTS)
        for name in self.asking:
            if not conversations.is_read(row.get(name), record, name == self.prompt):
                raise Skip(f"its {name} would not be read (join it to the prompt, or set columns: {{{name}: null}})")
        flags = values.beside(row, self.of_responses, "cut", len(record.responses))
        for response, cell in zip(record.responses, flags, strict=False):
            response.cut |= bool(flag(*cell))
        return record
