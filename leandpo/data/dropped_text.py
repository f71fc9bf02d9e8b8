"""What a chat template leaves out. A row that loses words is skipped, and a lost field of reasoning is counted.

Finding a text in the result proves little, as a tool's name or a short result may stand elsewhere too. So where there
is doubt, the conversation is rendered once more with a mark of its own in each place.
"""

import re
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

from leandpo.chat_template import MARK, Message, TemplateFailure
from leandpo.data.values import Skip

REASONING = ("reasoning_content", "thinking", "reasoning")
TAG = re.compile(r"<[^<>\s]+>")  # such as <think>, which a template may move, or a sample's stop token
TOOLS = "tools or tool calls"

Render = Callable[[list[Message], list[Any] | None], str]  # turns and tools


def check_prompt(render: Render, turns: list[Message], tools: list[Any] | None, rendered: str) -> None:
    if turns[0]["role"] == "system" and turns[0]["content"].strip() not in rendered:
        raise Skip("the chat template drops the system text")
    uses_tools = tools or any(turn.get("tool_calls") or turn["role"] == "tool" for turn in turns)
    if uses_tools or not _in_order((turn["content"] for turn in turns if turn["role"] != "assistant"), rendered):
        for what, _ in _lost(render, turns, tools):
            if what != "reasoning":
                raise Skip(f"the chat template drops {what}")


def check_replies(render: Render, chat: Any, texts: list[str], note: Callable[[str], None]) -> None:
    """Of a record. `texts` are the context, then each whole text."""
    prompt, (context, *wholes) = chat.prompt, texts
    for turns, whole in zip(chat.responses, wholes, strict=True):
        # The prompt may hold the same words, so look only after its last ones.
        last_words = prompt[-1]["content"].strip()
        reply = whole[context.rfind(last_words) + len(last_words) :] if last_words and last_words in context else whole
        *earlier, last = (re.findall(r"\w+", TAG.sub(" ", turn["content"])) for turn in turns)
        if not _in_order(last, reply):
            raise Skip("the chat template drops words of the reply (set model.chat_template)")
        has_reasoning = any(turn.get(key) for turn in turns for key in REASONING)
        lost = [index for _, index in _lost(render, prompt + turns, chat.tools)] if has_reasoning else []
        if any(index >= len(prompt) for index in lost) or not _in_order(chain(*earlier), reply):
            note("responses whose reasoning the chat template drops")


def _in_order(parts: Iterable[str], text: str) -> bool:
    position = 0
    for part in map(str.strip, parts):
        if (position := text.find(part, position)) < 0:
            return False
        position += len(part)
    return True


def _lost(render: Render, turns: list[Message], tools: list[Any] | None) -> list[tuple[str, int]]:
    """What the template does not write, each with the index of its turn."""
    places: dict[str, tuple[str, int]] = {}

    def mark(what: str, index: int) -> str:
        text = f"{MARK}_{len(places)}_"
        places[text] = what, index
        return text

    def marked_function(item: Any, index: int, key: str) -> Any:
        if not isinstance(item, dict):
            return item
        if isinstance(item.get("function"), dict):
            return item | {"function": marked_function(item["function"], index, key)}
        if isinstance(item.get("arguments"), dict):
            item = item | {"arguments": item["arguments"] | {"x": mark(TOOLS, index)}}
        return item | {key: mark(TOOLS, index)}

    def marked(turn: Message, index: int) -> Message:
        turn = dict(turn)
        if turn["role"] != "assistant" and turn["content"].strip():
            turn["content"] = mark(f"the {turn['role']} text", index)
        if keys := [key for key in REASONING if turn.get(key)]:
            turn |= dict.fromkeys(keys, mark("reasoning", index))
        if turn.get("tool_calls"):
            turn["tool_calls"] = [marked_function(call, index, "name") for call in turn["tool_calls"]]
        return turn

    marked_tools = tools and [marked_function(tool, 0, "description") for tool in tools]
    try:
        rendered = render([marked(turn, index) for index, turn in enumerate(turns)], marked_tools)
    except TemplateFailure:  # it looks into what was marked, so it does read that
        return []
    written = set(re.findall(rf"{MARK}_\d+_", rendered))
    return [place for text, place in places.items() if text not in written]
