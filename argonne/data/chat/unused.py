"""Finding the parts of a conversation that don't reach the model as they were given, so that each can be reported."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from argonne.data.chat.messages import MASKS, REASONING
from argonne.data.chat.template import PLACEHOLDER, Message, RenderError, Template, Variables

Unused = set[tuple[str, str]]  # one of the headings below, and a part of a conversation
LEFT_OUT = "left out by the chat template"
OVERRULED = "not taken as given"
UNREAD = "columns not read"

THINK_TAG = "</?think>"
_STRUCTURE = {"role", "content", "tool_calls", "weight", MASKS, *REASONING}
_MOST_SHOWN = 12


def left_out(template: Template, text: str, messages: list[Message], variables: Variables) -> Unused:
    """The parts of a conversation that the template left out of `text`, found by changing each and rendering again.

    Raises for the parts that answers depend on: tools, tool calls and the turns of others.
    """
    lost = set()

    def ignores(index: int, **changes: Any) -> bool:
        changed = [*messages[:index], messages[index] | changes, *messages[index + 1 :]]
        return template.try_render(changed, variables) == text

    for name, value in variables.items():
        if name == "tools":
            if value and template.try_render(messages, variables | {name: None}) == text:
                if not _lists_tools(messages[0], value):
                    raise _refusal("tool schemas")
                lost.add("tools, which the system message names")
        elif not template.reads(name):
            lost.add(f"the variable {name!r}")

    for index, message in enumerate(messages):
        content = message["content"].strip()
        calls = message.get("tool_calls", [])
        if any(call["function"]["name"] not in text for call in calls):
            raise _refusal("tool calls")
        if message["role"] != "assistant" and content not in text:
            if ignores(index, content=PLACEHOLDER):
                raise _refusal(f"{message['role']} messages")
            if message["role"] != "tool":  # results are often quoted as JSON
                lost.add(f"part of a {message['role']} message")
        if "reasoning_content" in message and ignores(index, **dict.fromkeys(REASONING, PLACEHOLDER)):
            lost.add("reasoning")
        if calls and content and ignores(index, content=PLACEHOLDER):
            lost.add("text beside a tool call")
        for number, call in enumerate(calls):
            other = call | {"function": call["function"] | {"arguments": {PLACEHOLDER: PLACEHOLDER}}}
            if ignores(index, tool_calls=[*calls[:number], other, *calls[number + 1 :]]):
                lost.add("a tool call or its arguments")
    lost.update(_missing_text(text, messages, besides_calls="text beside a tool call" not in lost))

    for name in {name for message in messages for name in message} - _STRUCTURE:
        without = [{key: value for key, value in message.items() if key != name} for message in messages]
        if (
            any(message.get(name) not in (None, "", [], {}) for message in messages)
            and template.try_render(without, variables) == text
        ):
            lost.add(f"the field {name!r}")
    quoted = template.special_tokens_in([[message["content"], message.get("thinking")] for message in messages])
    return {(LEFT_OUT, part) for part in lost} | {
        (OVERRULED, f"{token} in a message, which is plain text unless --add-tokens names it") for token in quoted
    }


def require_reasoning(template: Template, text: str, messages: list[Message], variables: Variables) -> None:
    """Raise if the last answer that is learnt loses its reasoning. Many templates drop an earlier one's by design."""
    learnt = [
        at for at, message in enumerate(messages) if message["role"] == "assistant" and message.get("weight") != 0
    ]
    for index in learnt[-1:]:
        answer = messages[index]
        thought, closing, said = answer["content"].rpartition("</think>")
        changes = []
        if answer.get("reasoning_content", "").strip():
            changes.append(dict.fromkeys(REASONING, PLACEHOLDER))
        if re.sub(THINK_TAG, "", thought).strip():
            changes.append({"content": thought + PLACEHOLDER + closing + said})
        for change in changes:
            if template.try_render([*messages[:index], answer | change, *messages[index + 1 :]], variables) == text:
                raise RenderError(
                    "the chat template leaves out this answer's reasoning. To train on it, pass a --chat-template "
                    "that keeps it, such as `default`. To leave it out, pass --drop-reasoning."
                )


def _missing_text(text: str, messages: list[Message], besides_calls: bool) -> Iterator[str]:
    """Which kinds of the answers' text are missing. Templates may cut an answer at its tags, and trim the pieces."""
    needed: Counter[tuple[str, str]] = Counter()
    for message in messages:
        if message["role"] == "assistant" and (besides_calls or "tool_calls" not in message):
            *thoughts, said = re.split(THINK_TAG, message["content"])
            needed.update(("reasoning", thought.strip()) for thought in thoughts)
            needed["part of an answer", said.strip()] += 1
    return (kind for (kind, piece), count in needed.items() if piece and text.count(piece) < count)


def _lists_tools(message: Message, tools: list[dict[str, Any]]) -> bool:
    """Whether this is a system message that already describes the tools."""
    names = [inner.get("name") if isinstance(inner := tool.get("function"), dict) else None for tool in tools]
    return message["role"] == "system" and all(
        name and re.search(f"""["']{re.escape(str(name))}["']""", message["content"]) for name in names
    )


def _refusal(what: str) -> RenderError:
    return RenderError(
        f"this conversation has {what}, which the chat template leaves out. "
        "Pass a --chat-template that shows them, such as `default`."
    )


def describe_unused(counts: Mapping[tuple[str, str], int]) -> list[str]:
    """A line for each heading, with the number of conversations that have each part."""
    commonest_first = sorted(counts.items(), key=lambda item: (-item[1], item))
    lines = []
    for heading in (LEFT_OUT, OVERRULED, UNREAD):
        parts = [f"{part} (in {count:,})" for (kind, part), count in commonest_first if kind == heading]
        if len(parts) > _MOST_SHOWN:
            parts[_MOST_SHOWN:] = [f"and {len(parts) - _MOST_SHOWN:,} more"]
        if parts:
            lines.append(f"{heading}: {'; '.join(parts)}")
    return lines
