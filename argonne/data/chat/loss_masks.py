"""Loss masks from a dataset's flags, such as `weight` and `train_detail`, and joining an answer to its tool calls."""

import re
from typing import Any

from argonne.data.chat.messages import DETAILS, LOSS_FLAGS, MASKS, REASONING, parse_list, weight_of
from argonne.data.chat.template import Message
from argonne.data.chat.unused import OVERRULED, THINK_TAG, Unused
from argonne.errors import UserError

Span = tuple[int, int]  # start and end, in characters


def apply_loss_flags(messages: list[Message], unused: Unused) -> list[Message]:
    """Reduce every loss flag to a `weight` of 0 or to `MASKS`, and put each answer and its calls in one turn."""
    turns: list[Message] = []
    for message in (_read_loss_flags(message, unused) for message in messages):
        if turns and turns[-1]["role"] == message["role"] == "assistant":
            if joined := _joined(turns[-1], message):
                turns[-1] = joined
                continue
            unused.add((OVERRULED, "consecutive answers, which each end a turn"))
        turns.append(message)
    return turns


def _read_loss_flags(message: Message, unused: Unused) -> Message:
    weight = weight_of(message)
    weights = [weight]
    masks = {}
    message = {name: value for name, value in message.items() if name not in LOSS_FLAGS}
    if "training_detail" in message:
        message["train_detail"] = message.pop("training_detail")
    for field, name in DETAILS.items():
        if spans := [_read_detail(detail, name) for detail in parse_list(message.pop(name, None), name)]:
            weights += [weight for _, weight in spans]
            masks[field] = _gaps([span for span, weight in spans if weight != 0], len(message.get(field, "")))
    if message["role"] != "assistant":
        if any(weights):
            unused.add((OVERRULED, f"a loss flag on a {message['role']} turn, which needs --train-on-all"))
        return message
    if not set(weights) <= {None, 0, 1}:
        unused.add((OVERRULED, "a weight other than 0 or 1, taken as 1"))
    if not message["content"] and isinstance(message.get("refusal"), str):
        message["content"] = message.pop("refusal")
    is_all_masked = masks and all(
        masks.get(field) == [(0, len(message[field]))] for field in DETAILS if message.get(field)
    )
    if weight == 0 or (is_all_masked and "tool_calls" not in message):
        return message | {"weight": 0}
    return message | {MASKS: masks} if masks else message


def _read_detail(detail: Any, name: str) -> tuple[Span, float | None]:
    if not isinstance(detail, dict) or not all(type(detail.get(key)) is int for key in ("begin_offset", "end_offset")):
        raise UserError(f'{name} must be a list such as [{{"begin_offset": 0, "end_offset": 4, "train": false}}].')
    return (detail["begin_offset"], detail["end_offset"] + 1), weight_of(detail)


def _gaps(spans: list[Span], length: int) -> list[Span]:
    """The complement of `spans` in a text of this length."""
    gaps = []
    at = 0
    for start, end in sorted([*spans, (length, length)]):
        if at < min(start, length):
            gaps.append((at, min(start, length)))
        at = max(at, end)
    return gaps


def _joined(answer: Message, calling: Message) -> Message | None:
    """Merge an answer with the bare calls after it, if possible. Else the model learns to stop before it calls."""
    if "tool_calls" not in calling or calling["content"] or (calling.get("weight") == 0 and "weight" not in answer):
        return None
    if "reasoning_content" in answer and "reasoning_content" in calling:
        return None
    joined = calling | answer | {"tool_calls": answer.get("tool_calls", []) + calling["tool_calls"]}
    masks = calling.get(MASKS, {}) | answer.get(MASKS, {})
    if "weight" in answer and "weight" not in calling:  # only the calls are learned
        if "tool_calls" in answer:
            return None
        del joined["weight"]
        masks |= {field: [(0, len(answer[field]))] for field in DETAILS if answer.get(field)}
    return joined | {MASKS: masks} if masks else joined


def without_reasoning(message: Message) -> Message:
    if message["role"] != "assistant":
        return message
    message = {name: value for name, value in message.items() if name not in REASONING}
    if thought := re.match(r".*</think>\s*", message["content"], re.DOTALL):
        cut = thought.end()
        message["content"] = message["content"][cut:]
        if MASKS in message:
            spans = message[MASKS].get("content", ())
            message[MASKS] = {"content": [(max(0, start - cut), end - cut) for start, end in spans if end > cut]}
    return message


def masked_spans(message: Message, text: str, answer: Span, unused: Unused) -> list[Span]:
    """Where a message's `MASKS` lie in the rendered text. Templates trim a field, and lay out its reasoning anew."""
    spans = []
    at, end = answer
    for field in reversed(DETAILS):  # reasoning comes first
        value = message.get(field, "")
        shown = []  # each piece's span in the field, and how far it has moved in the text
        stop = 0
        for piece in filter(None, map(str.strip, re.split(f"({THINK_TAG})", value))):
            start = value.find(piece, stop)
            stop = start + len(piece)
            if (found := text.find(piece, at, end)) >= 0:
                shown.append((start, stop, found - start))
                at = found + len(piece)
        for first, last in message[MASKS].get(field, ()):
            inside = [(max(first, a) + shift, min(last, b) + shift) for a, b, shift in shown if a < last and first < b]
            if inside:
                spans.append((inside[0][0], inside[-1][1]))
            elif value[first:last].strip():
                unused.add((OVERRULED, "a loss flag on text that the chat template drops or rewrites"))
    return spans
