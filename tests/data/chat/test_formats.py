import csv
import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from argonne.data.chat.formats import Columns, Conversation, conversation_records, recognise
from argonne.data.options import ReadOptions
from argonne.data.readers.base import SkipCounter
from argonne.data.readers.sources import find_files
from argonne.errors import UserError
from tests.data.chat.styles import CALL, CHAT, TOOL_CHAT, TOOLS, assistant, user, write_rows

PAIR = [user("Q"), assistant("A")]
SYSTEM = {"role": "system", "content": "S"}
ANY = Columns()
NAN = float("nan")


def read(path):
    files = find_files([path], ReadOptions(version=3))
    return [recognise(row.values, ANY)[0] for row in conversation_records(files, SkipCounter(), ReadOptions())]


@pytest.mark.parametrize(
    ("row", "messages"),
    [
        ({"messages": PAIR, "id": 7}, PAIR),
        ({"Messages ": json.dumps(PAIR), "system": "S"}, [SYSTEM, *PAIR]),
        ({"messages": PAIR, "prompt": "other", "response": "other"}, PAIR),
        ({"anything": PAIR}, PAIR),
        ({"messages": [user([{"type": "text", "text": "Q"}]), assistant("A", tool_calls=None)]}, PAIR),
        ({"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]}, PAIR),
        ({"instruction": "Q", "input": "", "output": "A"}, PAIR),
        ({"instruction": "Q", "input": "I", "output": "A"}, [user("Q\n\nI"), assistant("A")]),
        ({"instruction": "Q", "context": "I", "response": "A"}, [user("Q\n\nI"), assistant("A")]),
        ({"instruction": "Q", "output": "A", "history": [["Q", "A"]]}, PAIR * 2),
        ({"prompt": "Q", "completion": "A"}, PAIR),
        ({"input": "Q", "output": "A"}, PAIR),
        ({"question": "Q", "answer": 0}, [user("Q"), assistant("0")]),
        ({"messages": None, "instruction": None, "question": "Q", "output": None, "answer": "A"}, PAIR),
        (
            {"prompt": [*PAIR, user("Q")], "completion": [assistant("A")]},
            [user("Q"), assistant("A", weight=0), *PAIR],
        ),
        ({"text": "<|user|>Q<|end|><|bot|>A<|end|>"}, PAIR),
        ({"text": "<|system|> S <|end|>\n<|user|>\nQ<|end|>\n<|assistant|>A<|end|><|endoftext|>"}, [SYSTEM, *PAIR]),
        ({"instruction": "Q", "input": NAN, "output": "A", "system": NAN, "tools": NAN}, PAIR),
        ({"question": "Q", "answer": NAN}, []),
        ({"question": "Q", "answer": None}, []),
        ({"question": " ", "answer": "A"}, []),
        ({"messages": [], "id": 7}, []),
        ({"text": None}, []),
    ],
)
def test_shapes(row, messages):
    assert recognise(row, ANY)[0] == Conversation(messages)


def test_nan_as_a_message_is_no_content():
    with pytest.raises(UserError, match='assistant has no "content"'):
        recognise({"messages": [user("Q"), assistant(NAN)]}, ANY)


def test_a_run_of_release_0_1_0_still_reads_nan_as_text():
    assert recognise({"question": "Q", "answer": NAN}, ANY, version=1)[0].messages[-1] == assistant("NaN")


def test_named_columns_come_first():
    row = {"messages": CHAT, "English": "Q", "French": "A", "log": PAIR}
    assert recognise(row, Columns("English", "french")) == (Conversation(PAIR), "english and french")
    assert recognise(row, Columns(text="log")) == (Conversation(PAIR), "log")
    with pytest.raises(UserError, match=r"no column 'German'.*english, french"):
        recognise(row, Columns("English", "German"))


def test_tool_use_reads_the_same_in_each_dialect():
    expected = Conversation(TOOL_CHAT[:4], TOOLS)
    call = {"type": "function", "function": {"name": "add", "arguments": json.dumps(CALL["arguments"])}}
    openai = [TOOL_CHAT[0], assistant(None, tool_calls=[call]), *TOOL_CHAT[2:4]]
    older = [TOOL_CHAT[0], assistant(None, function_call=CALL), {**TOOL_CHAT[2], "role": "function"}, TOOL_CHAT[3]]
    turns = {"human": "Add them.", "function_call": json.dumps(CALL), "observation": 'a "3"', "gpt": "It is 3."}
    sharegpt = [{"from": speaker, "value": text} for speaker, text in turns.items()]
    for row in (
        {"messages": openai, "tools": TOOLS},
        {"messages": older, "functions": [TOOLS[0]["function"]]},
        {"conversations": sharegpt, "tools": json.dumps(TOOLS)},
    ):
        assert recognise(row, ANY)[0] == expected


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"title": "a", "text": "b"}, "title, text.*--prompt-column"),
        ({"chosen": PAIR, "rejected": PAIR}, "chosen, rejected"),
        ({"messages": ["Q", "A"]}, "list of messages"),
        ({"messages": "[{"}, "not valid JSON"),
        ({"messages": [{"role": "narrator", "content": "x"}]}, "role 'narrator'"),
        ({"messages": [{"role": "user", "text": "x"}]}, 'no "content"'),
        ({"messages": [user([{"type": "image_url", "image_url": "x"}])]}, "Only text"),
        ({"messages": [assistant("", tool_calls=[{"function": {}}])]}, "needs a name"),
        ({"messages": [assistant("", tool_calls=[{"name": "f", "arguments": "{a"}])]}, "arguments is not valid"),
        ({"messages": PAIR, "tools": [1]}, "JSON schemas"),
        ({"question": "Q", "answer": {"a": 1}}, "answer must be text"),
        ({"text": "<|user|>Q<|bot|>A<|end|>"}, "never closed"),
        ({"text": "<|user|>Q<|end|>lost<|bot|>A<|end|>"}, "'lost' is outside"),
    ],
)
def test_bad_rows(row, message):
    with pytest.raises(UserError, match=message):
        recognise(row, ANY)


def test_every_file_format_gives_the_same_conversations(tmp_path):
    other = [
        user("Q"),
        assistant("", tool_calls=[{"type": "function", "function": {"name": "f", "arguments": {"c": 2}}}]),
    ]
    rows = [{"messages": TOOL_CHAT, "tools": TOOLS}, {"messages": other, "tools": None}]
    write_rows(tmp_path / "a.jsonl", rows)
    (tmp_path / "a.json.gz").write_bytes(gzip.compress(json.dumps(rows, indent=2).encode()))
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    with open(tmp_path / "a.csv", "w", newline="") as file:
        csv.writer(file).writerows([rows[0].keys(), *(map(json.dumps, row.values()) for row in rows)])
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder" / "1.json").write_text(json.dumps(rows[0], indent=2))
    (tmp_path / "folder" / "2.json").write_text(json.dumps(other))
    for name in ("a.jsonl", "a.json.gz", "a.parquet", "a.csv", "folder"):
        assert read(tmp_path / name) == [Conversation(TOOL_CHAT, TOOLS), Conversation(other)], name


@pytest.mark.parametrize(
    ("between_turns", "between_conversations"),
    [("", "\n"), ("", "\r\n"), ("\n", "\n\n"), ("\n", "<|endoftext|>\n"), (" ", "\n\n\n")],
)
def test_a_text_file_is_split_into_conversations(tmp_path, between_turns, between_conversations):
    turns = ["<|user|>Q<|end|>", "<|bot|>A<|end|>"]
    conversations = [turns * 2, turns, ["<|system|>S<|end|>", *turns]]
    (tmp_path / "a.txt").write_text(between_conversations.join(map(between_turns.join, conversations)) + "\n")
    assert read(tmp_path / "a.txt") == [Conversation(PAIR * 2), Conversation(PAIR), Conversation([SYSTEM, *PAIR])]
