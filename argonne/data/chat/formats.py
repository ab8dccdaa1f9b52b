"""Reading conversations in the common dataset formats, as the messages that chat templates expect."""

import math
import re
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

from argonne.data.chat.loss_masks import apply_loss_flags
from argonne.data.chat.messages import is_message, parse_json, read_messages, read_text, read_tools
from argonne.data.chat.template import Message, Tools, Variables
from argonne.data.chat.unused import UNREAD, Unused
from argonne.data.options import DATA_VERSION, ReadOptions
from argonne.data.readers.base import File, Record, SkipCounter, format_of
from argonne.data.readers.csv import parse_cell
from argonne.data.readers.documents import read_records
from argonne.data.readers.text import open_text
from argonne.data.readers.token_files import is_token_file
from argonne.errors import UserError

_LISTS = ("messages", "conversations", "conversation", "chat", "dialog", "dialogue", "turns")
_PROMPTS = ("instruction", "prompt", "question", "query", "problem", "input", "user")
_RESPONSES = ("output", "response", "completion", "answer", "solution", "assistant")
_CONTEXTS = ("input", "context")  # appended to the prompt, as in Alpaca
_NESTED = ("tools", "functions", "history", "documents", "chat_template_kwargs")

_OPENING = re.compile(r"<\|(system|user|bot|assistant|tool)\|>")
_CLOSING = "<|end|>"
_GAP = r"(?:\s|<\|end_?of_?text\|>|<\|start_?of_?text\|>|\ufeff)*"
_TURN_BOUNDARY = re.compile(f"{re.escape(_CLOSING)}({_GAP})(?={_OPENING.pattern})")


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: Tools = None
    variables: Variables = field(default_factory=dict)  # for the template
    unused: Unused = field(default_factory=set, compare=False)

    @property
    def template_variables(self) -> Variables:
        return {"tools": self.tools} | self.variables


@dataclass(frozen=True)
class Columns:
    """The columns that the user named."""

    prompt: str | None = None
    response: str | None = None
    text: str | None = None


def _without_nan(value: Any, depth: int = 3) -> Any:
    """NaN becomes None in a record's cells, and in the fields of its messages."""
    if isinstance(value, dict) and depth:
        return {name: _without_nan(item, depth - 1) for name, item in value.items()}
    if isinstance(value, list) and depth:
        return [_without_nan(item, depth - 1) for item in value]
    return None if isinstance(value, float) and math.isnan(value) else value


def _as_list(value: Any) -> Any:
    """A dict of lists as the list of dicts that it stands for, which is how `datasets` stores a `Sequence`."""
    if not isinstance(value, dict) or not all(isinstance(column, list) for column in value.values()):
        return value
    if len(set(map(len, value.values()))) > 1:
        raise UserError(f"the lists {', '.join(value)} differ in length. Give each an entry for every message.")
    rows = (zip(value, row, strict=True) for row in zip(*value.values(), strict=True))
    return [
        {name: _as_list(item) if name == "tool_calls" else item for name, item in row if item is not None}
        for row in rows
    ]


def recognise(record: dict[str, Any], named: Columns, version: int = DATA_VERSION) -> tuple[Conversation, str]:
    """Return a record's conversation and the names of the columns used. Empty cells give no messages."""
    record = {name.strip().lower(): value for name, value in record.items()}
    if version > 1:  # pandas writes NaN for an empty cell, and version 1 trained on it as the text "NaN"
        record = _without_nan(record)
    if version > 2:
        record = {
            name: _as_list(value) if is_message(value) or name in _NESTED[:2] else value
            for name, value in record.items()
        }
    messages, used = _find_messages(record, named)
    if version == 2:  # which didn't know this flag
        messages = [{name: message[name] for name in message if name != "loss_mask"} for message in messages]
    system = _first(record, ("system", "system_prompt"))
    tools = _first(record, ("tools", "functions"))
    read = {*used, tools}
    if system and record[system] and messages and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": read_text(record[system], "system")})
    if system and messages and record[system] == messages[0]["content"]:
        read.add(system)
    conversation = Conversation(messages, read_tools(record[tools]) if tools else None)
    if version > 1 and messages:  # version 1 knew no loss flag but `weight`, and no other column
        if len(used) > 1 and not isinstance(record[used[0]], list):
            read.add("history")
        conversation = _with_extra_columns(conversation, {name: record[name] for name in record.keys() - read}, used)
    return conversation, " and ".join(used)


def _with_extra_columns(conversation: Conversation, rest: dict[str, Any], used: list[str]) -> Conversation:
    """Apply the messages' loss flags and the row's other columns, `rest`. Unused columns are recorded."""
    rest = {name: value for name, value in rest.items() if not _is_empty(value)}
    variables = copy(parse_json(rest.pop("chat_template_kwargs", {}), "chat_template_kwargs") or {})
    if not isinstance(variables, dict) or not variables.keys().isdisjoint(("messages", "add_generation_prompt")):
        raise UserError('chat_template_kwargs must hold a template\'s own variables, as in {"enable_thinking": false}.')
    if isinstance(documents := rest.get("documents"), list) and all(isinstance(item, dict) for item in documents):
        variables["documents"] = rest.pop("documents")

    unused: Unused = set()
    messages = apply_loss_flags(conversation.messages, unused)
    verdict = "label" if used == ["prompt", "completion"] else "kto_tag"  # TRL's name, and LlamaFactory's
    if isinstance(rest.get(verdict), bool) and not rest.pop(verdict):
        messages = [message | {"weight": 0} for message in messages]
    tools = read_tools(variables.pop("tools", None)) or conversation.tools
    tools = tools and [_with_parsed_parameters(tool) for tool in tools]
    return Conversation(messages, tools, variables, unused | {(UNREAD, name) for name in rest})


def _with_parsed_parameters(tool: dict[str, Any]) -> dict[str, Any]:
    """axolotl's datasets store a schema's `parameters` as JSON text, so that Arrow doesn't merge their keys."""
    if not isinstance(function := tool.get("function"), dict) or not function.get("parameters"):
        return tool
    return tool | {"function": function | {"parameters": parse_json(function["parameters"], "a tool's parameters")}}


def _find_messages(record: dict[str, Any], named: Columns) -> tuple[list[Message], list[str]]:
    if named.text:
        return _from_cell(record, _column(record, named.text))
    is_named = named.prompt or named.response
    for name in () if is_named else _LISTS:
        if _holds_messages(record.get(name)) or (name in _LISTS[:2] and record.get(name)):
            return _from_cell(record, name)
    response = _column(record, named.response) if named.response else _first(record, _RESPONSES)
    prompt = _column(record, named.prompt) if named.prompt else _first(record, _PROMPTS)
    if prompt and response:
        contexts = [name for name in _CONTEXTS if not named.prompt and name != prompt and record.get(name)]
        return _from_pair(record, [prompt, *contexts], response), [prompt, *contexts, response]
    if not is_named:
        cells = [name for name in record if _holds_messages(record[name])]
        if len(cells) == 1:
            return _from_cell(record, cells[0])
        if all(map(_is_empty, record.values())) or record.keys() & _LISTS[:2]:
            return [], []
    raise UserError(
        f"no conversation is recognised in the columns: {', '.join(record)}. Give `messages`, or text marked "
        "<|user|>...<|end|><|bot|>...<|end|>, or name two columns with --prompt-column and --response-column. "
        "Plain prose is for `train`."
    )


def _column(record: dict[str, Any], name: str) -> str:
    if (column := name.strip().lower()) not in record:
        raise UserError(f"there is no column {name!r}. Name one of: {', '.join(record)}.")
    return column


def _first(record: dict[str, Any], names: tuple[str, ...]) -> str | None:
    """The first of `names` that the record has. Non-empty ones go first, since a table may mix several formats."""
    present = [name for name in names if name in record]
    return min(present, key=lambda name: _is_empty(record[name]), default=None)


def _is_empty(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else value in (None, [])


def _holds_messages(value: Any) -> bool:
    if isinstance(value, str):
        return bool(_OPENING.search(value) or re.match(r'\s*\[\s*\{.*"(role|from)"\s*:', value, re.DOTALL))
    return _is_message_list(value)


def _is_message_list(value: Any) -> bool:
    return isinstance(value, list) and any(map(is_message, value[:1]))


def _from_cell(record: dict[str, Any], name: str) -> tuple[list[Message], list[str]]:
    value = record[name]
    if _is_empty(value):
        return [], []
    is_marked = isinstance(value, str) and not value.lstrip().startswith("[")
    return read_messages(_from_marked(value) if is_marked else value, name), [name]


def _from_marked(text: str) -> list[Message]:
    before, *pieces = _OPENING.split(text)
    messages = []
    outside = [before]
    for role, piece in zip(pieces[::2], pieces[1::2], strict=True):
        content, closing, after = piece.partition(_CLOSING)
        if not closing:
            raise UserError(f"a <|{role}|> turn is never closed. End it with {_CLOSING}.")
        messages.append({"role": role, "content": content.strip()})
        outside.append(after)
    for stray in outside:
        if not re.fullmatch(_GAP, stray):
            raise UserError(
                f"{stray.strip()[:40]!r} is outside any turn. Mark turns as <|user|>...<|end|><|bot|>...<|end|>."
            )
    return messages


def _from_pair(record: dict[str, Any], prompts: list[str], response: str) -> list[Message]:
    """Join a prompt and a response, each text or messages. Answers inside the prompt are not trained on."""
    asked = record[prompts[0]]
    answered = record[response]
    if _is_empty(asked) or _is_empty(answered):
        return []
    if _is_message_list(asked):
        before = [message | {"weight": 0} for message in read_messages(asked, prompts[0])]
    else:
        question = "\n\n".join(read_text(record[name], name) for name in prompts)
        before = [*_from_history(record.get("history")), {"role": "user", "content": question}]
    if _is_message_list(answered):
        return before + read_messages(answered, response)
    return [*before, {"role": "assistant", "content": read_text(answered, response)}]


def _from_history(value: Any) -> list[Message]:
    """Messages from Alpaca's `history` column of [question, answer] pairs."""
    pairs = parse_json(value or [], "history")
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        return read_messages(pairs, "history")
    return [
        {"role": role, "content": read_text(text, "history")}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def conversation_records(files: Sequence[File], skips: SkipCounter, reading: ReadOptions) -> Iterator[Record]:
    """Yield one record for each conversation in the files."""
    for file in files:
        if is_token_file(file, reading):
            raise UserError(f"{file} holds token ids, which mark no answers. To learn them all, use train --init-from.")
        file_format = format_of(file, reading.format)
        records = read_records(file, skips, reading)
        if file_format == "text":
            yield from _marked_records(file, skips, reading)
        elif file_format in ("json", "jsonl"):
            yield from _group_messages(records)
        elif file_format in ("csv", "tsv"):
            for record in records:
                yield replace(record, values={name: _from_csv(name, cell) for name, cell in record.values.items()})
        else:
            yield from records


def _from_csv(name: str, cell: str) -> Any:
    """Parse a cell that holds messages, tools or variables. Any other list may be an answer, and stays text."""
    value = parse_cell(cell)
    return value if name.lower() in _NESTED or _is_message_list(value) else cell


def _marked_records(file: File, skips: SkipCounter, reading: ReadOptions) -> Iterator[Record]:
    """Split a text file into conversations.

    One ends at an end-of-text marker, or where more line breaks precede a question than preceded the last answer.
    """
    with open_text(file, skips, reading) as source:
        text = "".join(source.blocks())
    if reading.separator:
        text = text.replace(reading.separator, "<|endoftext|>")
    start = 0
    line = 1
    usual = None  # the line breaks before the last answer
    for boundary in _TURN_BOUNDARY.finditer(text):
        gap, role = boundary.groups()
        if role not in ("system", "user"):
            usual = gap.count("\n")
        elif usual is not None and (role == "system" or gap.strip() or gap.count("\n") > usual):
            marked = text[start : boundary.end()]
            yield Record({"text": marked}, file, start, line)
            start = boundary.end()
            line += marked.count("\n")
            usual = None
    yield Record({"text": text[start:]}, file, start, line)


def _group_messages(records: Iterator[Record]) -> Iterator[Record]:
    """Merge consecutive records that are single messages, as in a file that is one list of messages."""

    def kind(record: Record) -> tuple[bool, Any]:
        values = record.values
        bare = is_message(values) and not values.keys().isdisjoint(("content", "value", "tool_calls"))
        return bare, values.get("conversation_id")

    for (bare, _), group in groupby(records, kind):
        if bare:
            members = list(group)
            yield replace(members[0], values={"messages": [member.values for member in members]})
        else:
            yield from group
