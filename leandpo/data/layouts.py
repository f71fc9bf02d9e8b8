"""Rows in any layout to one record type.

Start at the end: `find_layout` looks a file's columns up in `LAYOUTS`. A new layout is a function and a line there.
"""

import math
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

from leandpo.data.conversations import CHAT_COLUMNS, Record, as_chat, history, is_read, record, split_conversations
from leandpo.data.html_text import html_to_text
from leandpo.data.messages import ASSISTANT, Message, Text, as_turns, text, transcript, words
from leandpo.data.rows import TEMPLATE_ARGUMENTS, Row
from leandpo.data.values import Filtered, Skip, arguments, flag, from_json, number, optional, required, structured, word
from leandpo.errors import UserError

MAX_RESPONSES = 1000  # their pairs grow as the square
TOO_MANY = f"over {MAX_RESPONSES:,} responses to one prompt"
LIST_OF_TEXTS = re.compile(r"""\[\s*(["']|null|None).*\]""", re.DOTALL)
TIES = {"tie", "equal", "same", "draw", "both", "neither", "tie (bothbad)"}

# Where a row has several of these columns, the first counts.
PROMPTS = ("prompt", "instruction", "question", "input", "messages", "conversations", "context")
RESPONSES = ("completion", "response", "output", "answer", "chosen", "messages", "conversations")
# Where a row has several of these, the user must choose.
WINNERS = ("winner", "label", "preference", "choice", "verdict", "better_response_id", "safer_response_id")
SCORES = ("score", "rating", "reward", "helpfulness", "correctness", "coherence", "complexity", "verbosity")


# ---- Layouts. Each takes a row, the names of the columns that matched, and `record` bound to the row.

Build = Callable[[list[Text]], Record]


def ranked(base: Record, scores: Sequence[float]) -> Record:
    indices = range(len(scores))
    base.pairs = [(i, j) for i in indices for j in indices if scores[i] > scores[j]]
    base.ties = math.comb(len(scores), 2) - len(base.pairs)
    base.sft_target = scores.index(max(scores))
    return base


def scored(base: Record, scores: Sequence[float]) -> Record:
    """Where the data's numbers say more than which response is better, so that a loss may read them."""
    base.scores = list(scores)
    return ranked(base, scores)


def candidates_in(row: Row, column: str) -> list[Any]:
    if len(items := structured(row, column)) > MAX_RESPONSES:
        raise Skip(TOO_MANY)
    return items


def chosen_and_rejected(row: Row, names: Sequence[str], build: Build) -> Record:
    return ranked(build([text(row, name) for name in names]), [1, 0])


def next_steps(row: Row, names: Sequence[str], build: Build) -> Record:
    """Step-DPO: two next steps of a solution, after the steps that they share. Neither ends the reply."""
    base = chosen_and_rejected(row, names[:2], build)
    base.steps = transcript(text(row, names[2])) if optional(row, names[2]) else ""
    base.cut = [True, True]
    return base


def response_and_rejected(row: Row, names: Sequence[str], build: Build) -> Record:
    """ms-swift: the chosen reply, or a conversation that ends with it, and what could stand for that reply."""
    if not optional(row, names[1]):
        return one_response(row, names[:1], build)
    chosen, rejected = (text(row, name) for name in names)
    turns = as_turns(rejected, "assistant")
    if isinstance(chosen, list) and not any(turn["role"] == "user" for turn in turns):
        rejected = chosen[:-1] + turns
    return ranked(build([chosen, rejected]), [1, 0])


def two_sides(row: Row, names: Sequence[str], build: Build) -> Record:
    """Two responses. Or, as Chatbot Arena keeps them, a list of the user's turns and a list of each side's replies."""
    values = [row.get(name) for name in ("prompt", *names[:2])]
    is_listed = [bool(LIST_OF_TEXTS.fullmatch(str(value).strip())) for value in values]
    if not is_listed[0] or not any(is_listed[1:]):
        return build([text(row, name) for name in names[:2]])
    lists = list(map(from_json, values))
    if not all(isinstance(turns, list) and len(turns) == len(lists[0]) for turns in lists):
        raise Skip("lists of turns that are not JSON, or differ in length")
    if not all(isinstance(turn, str) for turns in lists for turn in turns):
        raise Skip("missing value")
    first: list[Message] = []
    second: list[Message] = []
    for question, first_reply, second_reply in zip(*lists, strict=True):
        first += as_turns(question, "user") + as_turns(first_reply, "assistant")
        second += as_turns(question, "user") + as_turns(second_reply, "assistant")
    return split_conversations(row, history(row), [first, second])


def two_responses_and_scores(row: Row, names: Sequence[str], build: Build) -> Record:
    """A score for each, or one signed strength that is positive when the second is better."""
    scores = [number(row, name) for name in names[2:]]
    if len(scores) == 1:
        scores.insert(0, 0.0)
    if scores[0] == scores[1]:
        raise Filtered("tied")
    return scored(two_sides(row, names, build), scores)


def two_responses_and_winner(row: Row, names: Sequence[str], build: Build) -> Record:
    """The winner is named as its column ends: a or b, 0 or 1, 1 or 2. So a 1 is never taken for the wrong one."""
    verdict = word(row, names[2])
    if not verdict or verdict in TIES:
        raise Filtered("tied") if verdict else Skip("missing value")
    winner = re.sub(r"^(response|model)[_ ]?|[()]|\.0$", "", verdict)
    first, second = names[0][-1], names[1][-1]
    if winner not in (first, second):
        raise UserError(
            f"{names[2]} holds {verdict!r:.40}, not {first}, {second} or tie. Map the responses to names that end "
            "as the winners do: response_a and response_b, response_0 and response_1, or response_1 and response_2"
        )
    return ranked(two_sides(row, names, build), [winner == first, winner == second])


def scored_responses(row: Row, names: Sequence[str], build: Build) -> Record:
    """Two lists of the same length, or one list of objects that each hold a response and its score."""
    items = candidates_in(row, names[0])
    if len(names) == 2:
        scores = structured(row, names[1])
        if len(scores) != len(items):
            raise UserError(f"{len(items)} {names[0]} but {len(scores)} {names[1]}: give each response one score")
        items = [{"response": item, "score": score} for item, score in zip(items, scores, strict=True)]
    if not items:
        raise Skip("missing value")
    keys = items[0] if all(isinstance(item, dict) for item in items) else {}
    response = next((key for key in ("text", "content", *RESPONSES) if key in keys), None)
    score = choose(("score", "overall_score", *SCORES[1:]), keys)
    if response is None or score is None:
        raise UserError(
            f"{names[0]} needs a scores column beside it, or objects that hold a response and a score. Name their "
            f"fields as in columns: {{responses: {names[0]}.{response or 'text'}, scores: -{names[0]}.rank}}, "
            "with the minus only where lower is better. If they come best first, set best_first: true"
        )
    return scored(build([text(item, response) for item in items]), [number(item, score) for item in items])


def flag_for_each(row: Row, column: str, n_responses: int) -> list[bool | None]:
    flags = [] if optional(row, column) is None else structured(row, column)
    if flags and len(flags) != n_responses:
        raise UserError(f"{column} needs true or false for each of the {n_responses} responses, not {len(flags)}")
    return [flag({column: value}, column) for value in flags]


def one_response(row: Row, names: Sequence[str], build: Build) -> Record:
    base = build([text(row, names[0])])
    if names[-1] == "label":
        base.label = flag(row, "label")
        if base.label is None:
            raise Skip("missing value")
    elif len(names) == 2:
        base.score = number(row, names[1])
    return base


def plain_text(row: Row, names: Sequence[str], build: Build) -> Record:
    whole = text(row, "text")
    return Record("", [whole]) if isinstance(whole, str) else split_conversations(row, [], [whole])


def listed_pairs(row: Row, names: Sequence[str], build: Build) -> Record:
    """What a fork's loader returns for one prompt."""
    responses, pairs = list(structured(row, "responses")), structured(row, "pairs")
    indices = set(range(len(responses)))

    def is_index(value: Any) -> bool:
        return isinstance(value, int | float) and value in indices

    if not all(isinstance(pair, list) and len(pair) == 2 and all(map(is_index, pair)) for pair in pairs):
        raise UserError(f"pairs must hold (better, worse) indices into the {len(responses)} responses")
    target = required(row, "sft_target")
    if target not in responses:
        responses.append(target)
    base = build([text({"responses": response}, "responses") for response in responses])
    base.pairs, base.sft_target = [(int(better), int(worse)) for better, worse in pairs], responses.index(target)
    base.ties = int(not pairs and len(responses) > 1)  # the loader's own filter took them all
    return base


def shp(row: Row, names: Sequence[str], build: Build) -> Record:
    """Stanford Human Preferences. A pair counts when one answer has at least twice the other's score."""
    if number(row, "labels") not in (0, 1):
        raise UserError(f"labels holds {row['labels']!r}, not 1 (A wins) or 0 (B wins)")
    order = "ab" if number(row, "labels") == 1 else "ba"
    answers: list[Text] = [f" {words(row, f'human_ref_{side}')}" for side in order]
    base = Record(f"\n\nHuman: {words(row, 'history')}{ASSISTANT}", answers, pairs=[(0, 1)])
    if "score_a" in names:
        scores = [number(row, f"score_{side}") for side in order]
        base.score, base.sft_target = max(scores), scores.index(max(scores))
        base.scores = scores if scores[0] > scores[1] else None
        if max(scores) <= 0 or max(scores) < 2 * min(scores):
            base.pairs, base.ties = [], 1
    return base


def stack_exchange(row: Row, names: Sequence[str], build: Build) -> Record:
    answers = candidates_in(row, "answers")
    if not answers:
        raise Skip("missing value")
    if not all(isinstance(answer, dict) and "pm_score" in answer for answer in answers):
        return scored_responses(row, ["answers"], build)
    prompt = f"\n\nHuman: {html_to_text(words(row, 'question'))}{ASSISTANT}"
    base = Record(prompt, [f" {html_to_text(words(answer, 'text'))}" for answer in answers])
    return scored(base, [number(answer, "pm_score") for answer in answers])


# ---- The table. The first layout whose columns are all there wins; a tuple stands for any one of its names.

Layout = Callable[[Row, Sequence[str], Build], Record]
SIDES = [(f"{gap}{first}", f"{gap}{second}") for gap in ("_", "") for first, second in ("ab", "01", "12")]
BESIDE_A_RESPONSE: list[tuple[Layout, list[Any]]] = [
    (one_response, ["label"]),
    (one_response, [SCORES]),
    (response_and_rejected, ["rejected_response"]),
    (response_and_rejected, ["rejected_messages"]),
    (one_response, []),
]
LAYOUTS: list[tuple[Layout, list[Any]]] = [
    (listed_pairs, ["responses", "pairs", "sft_target"]),
    (shp, ["history", "human_ref_a", "human_ref_b", "labels", "score_a", "score_b"]),
    (shp, ["history", "human_ref_a", "human_ref_b", "labels"]),
    (stack_exchange, ["question", "answers"]),
    (next_steps, ["chosen", "rejected", "initial_reason_steps"]),
    (chosen_and_rejected, ["chosen", "rejected"]),
    (chosen_and_rejected, ["chosen_response", "rejected_response"]),
    (chosen_and_rejected, ["preferred_output", "non_preferred_output"]),
    (chosen_and_rejected, ["chosen_messages", "rejected_messages"]),  # LLaMA-Factory
    *[(two_responses_and_winner, [f"response{a}", f"response{b}", WINNERS]) for a, b in SIDES],
    *[(two_responses_and_scores, [f"response{a}", f"response{b}", f"score{a}", f"score{b}"]) for a, b in SIDES],
    (two_responses_and_scores, ["response_1", "response_2", "preference_strength"]),  # HelpSteer2
    (two_responses_and_scores, ["response1", "response2", "overall_preference"]),  # HelpSteer3
    (two_responses_and_scores, ["response_a", "response_b", "winner_model_a", "winner_model_b"]),  # Chatbot Arena
    *[(scored_responses, [name, ("scores", "ratings", "rewards")]) for name in ("responses", "completions")],
    *[(scored_responses, [name]) for name in ("responses", "completions")],
    *[(layout, [name, *others]) for name in RESPONSES for layout, others in BESIDE_A_RESPONSE],
    (plain_text, ["text"]),
]


def known_columns() -> set[str]:
    entries = [PROMPTS, CHAT_COLUMNS, *(entry for _, wanted in LAYOUTS for entry in wanted)]
    return {name for entry in entries for name in ([entry] if isinstance(entry, str) else entry)}


def choose(candidates: Sequence[str], columns: Collection[str]) -> str | None:
    """The one candidate that is there. The first is the name to map a choice to, so it outranks the others."""
    found = [name for name in candidates if name in columns]
    if len(found) > 1 and found[0] != candidates[0]:
        raise UserError(
            f"any of {', '.join(found)} could be the {candidates[0]}. "
            f"Choose one, as in columns: {{{candidates[0]}: {found[0]}}}"
        )
    return found[0] if found else None


def match(wanted: Sequence[Any], columns: Collection[str]) -> list[str]:
    names = []
    for entry in wanted:
        name = choose([entry] if isinstance(entry, str) else entry, columns)
        if name is None:
            return []
        names.append(name)
    return names


def response_columns(columns: Collection[str]) -> list[str]:
    """Those that hold a row's responses, as they are and in their order. Empty for a layout that rewrites them."""
    layout, wanted = next(entry for entry in LAYOUTS if match(entry[1], columns))
    two = (chosen_and_rejected, next_steps, response_and_rejected, two_responses_and_winner, two_responses_and_scores)
    count = 2 if layout in two else int(layout in (scored_responses, one_response, plain_text))
    return match(wanted, columns)[:count]


def find_layout(
    columns: Collection[str], chat: bool, usual_prompt: str | None = None
) -> tuple[Callable[[Row], Record], list[str]] | None:
    """The function that turns rows with these columns into records, and the columns that it reads.

    Rows that lack the `usual_prompt` column of their dataset miss a value: another name may mean another form.
    """
    found = next((entry for entry in LAYOUTS if match(entry[1], columns)), None)
    if found is None:
        return None
    layout, names = found[0], match(found[1], columns)
    candidates = [] if layout in (plain_text, shp) else [name for name in PROMPTS if name not in names]
    prompt = usual_prompt if candidates and usual_prompt and usual_prompt not in columns else prompt_column(columns)
    extras = [*CHAT_COLUMNS, *(["input"] if prompt == "instruction" else [])] if candidates else []
    has_chat_column = any(name in columns for name in CHAT_COLUMNS)
    has_response_columns = layout in (chosen_and_rejected, one_response, response_and_rejected, scored_responses)
    cut_flags = [f"{name}_cut" for name in names if has_response_columns]
    asking = [name for name in (*PROMPTS, "conversation") if name in columns and name not in names]

    def to_record(row: Row) -> Record:
        base = layout(row, names, lambda responses: record(row, responses, prompt, has_chat_column))
        base.template_arguments = arguments(row, TEMPLATE_ARGUMENTS)
        if lost := next((name for name in asking if not is_read(row.get(name), base, name == prompt)), None):
            raise Skip(f"its {lost} would not be read (join it to the prompt, or set columns: {{{lost}: null}})")
        base = as_chat(base) if chat else base
        if layout is scored_responses:
            is_cut = flag_for_each(row, cut_flags[0], len(base.responses))
        else:
            is_cut = [flag(row, name) for name in cut_flags]
        for index, value in enumerate(is_cut[: len(base.cut)]):
            base.cut[index] = bool(value)
        return base

    return to_record, [name for name in columns if name in (*names, prompt, *extras, *cut_flags, TEMPLATE_ARGUMENTS)]


def prompt_column(columns: Collection[str]) -> str | None:
    layout, wanted = next(entry for entry in LAYOUTS if match(entry[1], columns))
    others = [name for name in PROMPTS if name in columns and name not in match(wanted, columns)]
    return "question" if layout is stack_exchange else None if layout in (plain_text, shp) else next(iter(others), None)
