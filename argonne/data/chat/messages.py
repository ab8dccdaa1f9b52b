"""Messages and tools as OpenAI, TRL, axolotl and LlamaFactory write them, converted to transformers' format."""

import json
import re
from collections.abc import Iterable
from typing import Any

from argonne.data.chat.template import PLACEHOLDER, Arguments, Message, Tools
from argonne.errors import UserError

DETAILS = {"content": "train_detail", "reasoning_content": "reasoning_training_detail"}  # axolotl's span flags
REASONING = ("reasoning_content", "thinking", "reasoning")
MASKS = f"{PLACEHOLDER}masks"  # our own field, which no row has: for each text field, the spans not to train on

_WEIGHTS = ("weight", "loss_weight", "train", "training", "loss", "loss_mask")
LOSS_FLAGS = (*_WEIGHTS, "masked")

_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "bot", "model", "chatgpt", "function_call"),
    "tool": ("tool", "function", "observation", "function_response", "ipython"),
}
_ROLE_OF = {alias: role for role, aliases in _ROLES.items() for alias in aliases}
_PART_TYPES = ("text", "input_text", "output_text", "refusal", "reasoning", "thinking", "tool_call", "tool_response")
_FLAG_AS_TEXT = re.compile(r"true|false|[0-9](\.[0-9]+)?", re.IGNORECASE | re.ASCII)
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_THOUGHT = re.compile(r"\s*<think>.*?</think>\s*", re.DOTALL)


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or {"from", "value"} <= value.keys())


def read_messages(value: Any, name: str) -> list[Message]:
    items = parse_json(value, name)
    if not isinstance(items, list) or not all(map(is_message, items)):
        raise UserError(f'{name} must be a list of messages, such as [{{"role": "user", "content": "Hi"}}, ...].')
    return [_read_message(item) for item in items]


def read_tools(value: Any) -> Tools:
    tools = [parse_json(tool, "a tool") for tool in parse_list(value, "tools")]
    if not all(isinstance(tool, dict) for tool in tools):
        raise UserError("tools must be a list of JSON schemas.")
    return [tool if "function" in tool or "name" not in tool else _as_function(tool) for tool in tools] or None


def read_text(value: Any, name: str) -> str:
    """Convert a string, a number or a list of text parts to a string."""
    if isinstance(value, str):
        return value
    if isinstance(value, int | float):
        return json.dumps(value)
    if isinstance(value, list):
        return "".join(_text_of_part(part, name) for part in value)
    raise _not_text(value, name)


def parse_json(value: Any, name: str) -> Any:
    """Parse the value if it is a string, since tables often store nested values as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (json.JSONDecodeError, RecursionError) as error:
        raise UserError(f"{name} is not valid JSON ({error}). Correct it.") from error


def parse_list(value: Any, name: str) -> list[Any]:
    """A new list of the items that a value holds, which may be none or a single one."""
    items = parse_json(value or None, name) or []
    return [*items] if isinstance(items, list) else [items]


def weight_of(item: dict[str, Any]) -> float | None:
    """The lowest weight that a message's or a part's loss flags give it, or None if it has none."""
    weights = []
    for name in LOSS_FLAGS:
        if (flag := item.get(name)) is None or flag == "" or flag != flag:  # pandas writes NaN for an empty cell
            continue
        weight = json.loads(flag.lower()) if isinstance(flag, str) and _FLAG_AS_TEXT.fullmatch(flag) else flag
        if not isinstance(weight, int | float) or weight < 0:
            raise UserError(f"a message's {name!r} is {flag!r}. Give true, false, 1 or 0.")
        weights.append(weight if name in _WEIGHTS else not weight)
    return min(weights, default=None)


def _read_message(item: dict[str, Any]) -> Message:
    message = {key: value for key, value in item.items() if value is not None}  # tables fill absent keys with nulls
    speaker = str(message.pop("from", message.get("role"))).strip().lower()
    if speaker not in _ROLE_OF:
        raise UserError(f"a message has the role {speaker!r}. Use one of: {', '.join(_ROLES)}.")
    role = _ROLE_OF[speaker]
    content = message.pop("value", message.get("content"))
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if speaker == "function_call":
        content, calls = _split_calls(content)
    calls = parse_list(calls, "a tool call")
    if content is None and not calls and message.keys().isdisjoint(("refusal", *REASONING)):
        raise UserError(f'a message from the {role} has no "content". Give it some, or remove it.')
    if role == "tool" and isinstance(content, dict | list) and not (content and _parts(content, "text") == content):
        content = json.dumps(content, ensure_ascii=False, default=str)

    reasoning = next(filter(None, map(message.get, REASONING)), None)
    message = {key: value for key, value in message.items() if key not in REASONING or value or value == ""}
    if role == "assistant" and isinstance(content, list):
        thoughts = _parts(content, "reasoning", "thinking")
        called = _parts(content, "tool_call")
        calls += [parse_json(part.get("value", part), "a tool call") for part in called]
        content = [part for part in content if part not in called and (reasoning or part not in thoughts)]
        reasoning = reasoning or thoughts
    if calls:
        message["tool_calls"] = [_read_call(call) for call in calls]
    if reasoning:
        message |= _text_field("reasoning_content", reasoning)
        message["thinking"] = message["reasoning_content"]  # templates use either name
    return message | {"role": role} | _text_field("content", "" if content is None else content)


def _text_field(name: str, value: Any) -> Message:
    """A message's field as text. Loss flags on its parts become flags on spans, as in axolotl."""
    fields: Message = {name: read_text(value, f"a message's {name}")}
    if isinstance(value, list) and any(weight_of(part) is not None for part in value):
        details = fields[DETAILS[name]] = []
        start = 0
        for part in value:
            end = start + len(_text_of_part(part, name))
            details.append({"begin_offset": start, "end_offset": end - 1, "weight": weight_of(part)})
            start = end
    return fields


def _text_of_part(part: Any, name: str) -> str:
    if isinstance(part, dict):
        kind = part.get("type") or "text"
        for key in ("text", "value", "content", kind) if kind in _PART_TYPES else ("text",):
            if isinstance(part.get(key), str):
                return part[key]
    raise _not_text(part, name)


def _not_text(value: Any, name: str) -> UserError:
    return UserError(f"{name} must be text, but is {str(value)[:60]}. Only text can be trained on.")


def _parts(content: Iterable[Any], *types: str) -> list[dict[str, Any]]:
    return [part for part in content if isinstance(part, dict) and part.get("type") in types]


def _split_calls(value: Any) -> tuple[str, Any]:
    """The text and the calls of a `function_call` turn, which LlamaFactory lets start with reasoning or use tags."""
    if not isinstance(value, str) or value.lstrip().startswith(("{", "[")):
        return "", value
    if tagged := _TAGGED_CALL.findall(value):
        return _TAGGED_CALL.sub("", value).strip(), [parse_json(call, "a tool call") for call in tagged]
    if thought := _THOUGHT.match(value):
        return thought[0].strip(), value[thought.end() :]
    return "", value


def _read_call(call: Any) -> dict[str, Any]:
    function = call.get("function") or call if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UserError('a tool call needs a name, as in {"function": {"name": "add", "arguments": {"a": 1}}}.')
    given = function.get("arguments") or function.get("parameters") or {}
    arguments = parse_json(given, "a tool call's arguments")
    if isinstance(given, str) and isinstance(arguments, dict):
        arguments = Arguments(arguments, given)
    named = {"id": call["id"]} if call.get("id") else {}
    return named | _as_function({"name": function["name"], "arguments": arguments})


def _as_function(function: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": function}
