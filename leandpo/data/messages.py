"""Messages, tool calls and tools in any dialect to OpenAI's form, which is what chat templates read."""

import json
import re
from typing import Any

from leandpo.chat_template import Message
from leandpo.data.values import Row, from_json, required, structured, word
from leandpo.errors import UserError

Text = str | list[Message]  # a string is used verbatim; messages go through the chat template

ASSISTANT = "\n\nAssistant:"
SPEAKER = re.compile(r"\n\n(Human|Assistant|System): ?")
CALLERS = ("function_call", "tool_call")  # the roles whose text is a call, as JSON
ROLES = {
    "human": "user",
    **dict.fromkeys(["gpt", "model", "bot", *CALLERS], "assistant"),
    **dict.fromkeys(["observation", "tool_response", "function"], "tool"),
}
ARGUMENTS = ("arguments", "parameters", "args")  # a call's, in each dialect
MEDIA = re.compile(
    r"(.*_)?(image|img|picture|photo|audio|video|pixel_value)s?(_?(path|url|file|name|file_?name|list|bytes|base64|\d+)s?)?"
)


def check_no_media(fields: Row) -> None:
    """Of a row or a message. A flag or a count, such as has_image, holds none."""
    for name, value in fields.items():
        is_binary = isinstance(value, dict) and value.keys() == {"bytes", "path"}  # as `datasets` stores them
        if is_binary or (MEDIA.fullmatch(name) and not re.fullmatch(r"true|false|[\d.]*|\[]|{}", word(fields, name))):
            hint = f"If the text does not need that column, drop it with columns: {{{name}: null}}"
            raise UserError(f"{name} holds images, audio or video, and only text can be trained on. {hint}")


def text(row: Row, column: str) -> Text:
    value = required(row, column)
    if isinstance(value, dict):
        value = value.get("messages", [value])
    if isinstance(value, list):
        return messages(value)
    if not isinstance(value, str) and type(value) is not int:  # 1.50 and true have already lost their spelling
        raise UserError(f"{column} holds {value!r:.40}, not text or messages: put it in quotes")
    if re.match(r"""\[\s*'?\{\s*["'](role["']|from["']|content["'].*["']role["'])""", str(value), re.DOTALL):
        raise UserError(f"{column} holds messages saved as a string: save them as lists, in JSON Lines or Parquet")
    return str(value)


def words(row: Row, column: str) -> str:
    """For a text that is joined to others."""
    if not isinstance(value := text(row, column), str):
        raise UserError(f"{column} holds messages, where this layout takes text: put the whole conversation in prompt")
    return value


def messages(items: list[Any]) -> list[Message]:
    turns: list[Message] = []
    for item in items:
        turn = message(item)
        if role_of(item) in CALLERS and "tool_calls" in turn and turns and is_reply(turns[-1]):
            turns[-1].setdefault("tool_calls", []).extend(turn["tool_calls"])  # one turn, written a call at a time
            turns[-1] = turn | turns[-1]
        else:
            turns.append(turn)
    return turns


def role_of(item: dict[str, Any]) -> str:
    return str(item.get("from") or item["role"]).strip().lower()


def message(item: Any) -> Message:
    if not isinstance(item, dict) or not (item.get("role") or item.get("from")):
        raise UserError(f"{item!r:.40} is not a message: it needs role and content, or from and value")
    check_no_media(item)
    turn = {key: value for key, value in item.items() if value is not None and key != "from"}  # Arrow adds nulls
    role, content = role_of(item), turn.pop("value", turn.get("content", ""))
    if role in CALLERS and (calls := function_calls(content)):
        turn["tool_calls"], content = calls, ""
    elif calls := function_calls(turn.get("function_call")):  # OpenAI's older form
        turn.setdefault("tool_calls", calls)
    if isinstance(content, list):
        turn |= from_parts(content)
        content = turn["content"]
    content = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)  # a tool's result
    if "tool_calls" in turn:
        turn["tool_calls"] = [tool_call(call) for call in structured(turn, "tool_calls")]
    return turn | {"role": ROLES.get(role, role), "content": content}


def from_parts(parts: list[Any]) -> Message:
    """OpenAI's parts hold a text. LLaMA-Factory's hold a value, which may also be reasoning or a call."""
    texts, thoughts, calls = [], [], []
    for part in parts:
        part = part if isinstance(part, dict) else {}
        kind, value = part.get("type"), part.get("value")
        if isinstance(part.get("text"), str) and not MEDIA.fullmatch(str(kind)):
            texts.append(part["text"])
        elif kind == "text" and isinstance(value, str):
            texts.append(value)
        elif kind == "reasoning" and isinstance(value, str):
            thoughts.append(value)
        elif kind == "tool_call" and (found := function_calls(value)):
            calls += found
        else:
            raise UserError("a message has a part that is not text: only text can be trained on")
    extras = {"reasoning_content": "".join(thoughts), "tool_calls": calls}
    return {"content": "".join(texts)} | {key: value for key, value in extras.items() if value}


def function_calls(value: Any) -> list[Any]:
    """One {name, arguments} or a list of them. Anything else gives none, so a malformed call stays the text it is."""
    value = from_json(value)
    calls = []
    for call in value if isinstance(value, list) else [value]:
        if not isinstance(call, dict) or not call.get("name"):
            return []
        others = [key for key in call if key not in ("name", "id", "type")]
        if len(others) > 1 or not set(others) <= set(ARGUMENTS):
            return []
        function = {"name": call["name"], "arguments": call[others[0]] if others else {}}
        calls.append({"type": "function", "function": function} | ({"id": call["id"]} if "id" in call else {}))
    return calls


def tool_call(call: Any) -> Any:
    """OpenAI keeps a call's arguments as JSON text. Chat templates expect an object, and would quote the text again."""
    if isinstance(call, dict) and "function" in call:
        return call | {"function": tool_call(call["function"])}
    if isinstance(call, dict) and "arguments" in call:
        return call | {"arguments": from_json(call["arguments"])}
    return call


def tool(schema: Any) -> Any:
    """ShareGPT lists the bare schemas of functions."""
    is_bare = isinstance(schema, dict) and "name" in schema and "function" not in schema
    if not is_bare or schema.get("type", "function") != "function":  # another type is a server's own tool
        return schema
    return {"type": "function", "function": {key: value for key, value in schema.items() if key != "type"}}


def as_turns(value: Text, role: str) -> list[Message]:
    return [{"role": role, "content": value}] if isinstance(value, str) else value


def is_reply(turn: Message) -> bool:
    return turn["role"] == "assistant"


def is_blank(value: Text) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return not any(turn["content"].strip() or turn.get("tool_calls") for turn in value)


def transcript(text: Text) -> str:
    if isinstance(text, str):
        return text
    return "".join(
        f"\n\n{'Human' if turn['role'] == 'user' else turn['role'].capitalize()}: {turn['content']}"
        + "".join(map(json.dumps, turn.get("tool_calls", [])))
        for turn in text
    )
