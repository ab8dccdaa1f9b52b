"""Inputs that could train on other text than the user meant: each gives the right text, or says why it can't."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from argonne import prepare as command
from argonne import train
from argonne.data.chat.formats import Columns, conversation_records, recognise
from argonne.data.corpus import prepare_corpus
from argonne.data.options import DataOptions, ReadOptions
from argonne.data.readers.base import SkipCounter
from argonne.data.tokenizer import Tokenizer
from argonne.data.tokenizer.files import save_tokenizer
from argonne.errors import UserError
from tests.data.samples import (
    held_out,
    ids_of,
    own_tokenizer,
    prepare,
    read_documents,
    some_documents,
    stored_ids,
    wide_tokenizer,
    write_jsonl,
)

pytestmark = pytest.mark.usefixtures("cache")

TINY = "--n-layer 1 --n-head 1 --n-embd 8 --block-size 16 --batch-size 2 --dry-run --hardware 1xA100-40GB"


def write_rows(path, *rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.parametrize("pattern", ["data/{}-00000-of-00001.parquet", "{}/0.parquet", "wiki.{}.parquet"])
def test_a_folder_s_splits_are_honoured(tmp_path, pattern, capsys):
    splits = {"train": some_documents(30), "validation": some_documents(5, 1), "test": some_documents(7, 2)}
    for name, texts in splits.items():
        (path := tmp_path / "d" / pattern.format(name)).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table({"text": texts}), path)
    corpus, tokenizer = prepare(tmp_path / "d", using=own_tokenizer())
    assert stored_ids(corpus) == ids_of(splits["train"], tokenizer) and corpus.train_tokens == corpus.sources[0].tokens
    assert held_out(corpus, tokenizer) == ids_of(splits["validation"], tokenizer)
    assert "warning" not in capsys.readouterr().err

    options = DataOptions(data=(str(tmp_path / "d"),))
    released, _ = prepare_corpus(options, tokenizer, version=1)
    assert command.summarize(released)["documents"] == 42
    assert prepare_corpus(options, tokenizer, released)[0] == released
    (tmp_path / "d").rename(tmp_path / "gone")
    assert prepare(tmp_path / "d", using=tokenizer, known=corpus)[0] == corpus


@pytest.mark.parametrize(
    ("name", "pattern"), [("{}.jsonl", "*"), ("wiki.{}.txt", "*.txt"), ("{}/0.jsonl", "*/*"), ("{}/0.txt", "*")]
)
def test_the_splits_that_a_shell_expands_are_not_trained_on_together(tmp_path, name, pattern):
    for split in ("train", "test"):
        (path := tmp_path / "d" / name.format(split)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f'"{split}"')
    test, train = sorted((tmp_path / "d").glob(pattern))
    with pytest.raises(UserError, match=f"{test} is named like data that is not for training"):
        read_documents(test, train)
    assert read_documents(tmp_path / "d" / pattern) == read_documents(train)
    assert read_documents(test, train, version=2) == read_documents(test) + read_documents(train)


def test_titles_are_no_splits(tmp_path):
    titles = ["The Great Train Robbery", "The Acid Test", "Emma"]
    for title in titles:
        (tmp_path / f"{title}.txt").write_text(title)
    assert read_documents(*(tmp_path / f"{title}.txt" for title in titles)) == titles


def test_mix_trains_on_a_test_split_on_purpose(tmp_path):
    paths = [write_jsonl(tmp_path / f"{name}.jsonl", some_documents(9, len(name))) for name in ("train", "test")]
    corpus, _ = prepare(*paths, using=own_tokenizer(), mix=(1, 1))
    assert command.summarize(corpus)["documents"] == 18


@pytest.mark.parametrize(
    "row",
    [
        {"input_ids": [5, 6, 7, 0, 0], "attention_mask": [1, 1, 1, 0, 0], "labels": [5, 6, 7, -100, -100]},
        {"input_ids": [2, 2, 5, 6, 7], "attention_mask": [0, 0, 1, 1, 1]},
        {"input_ids": [5, 6, 7, 2, 2], "attention_mask": [1, 1, 1, 1, 0], "labels": [5, 6, 7, -100, -100]},
        {"input_ids": [5, 6, 7, 9, 9], "labels": [5, 6, 7, -100, -100]},
        {"input_ids": [9, 9, 5, 6, 7], "labels": [-100, -100, 5, 6, 7]},
        {"input_ids": [5, 6, 7], "labels": [6, 7, -100]},
        {"input_ids": [5, 6, 7], "labels": 1},
        {"input_ids": [5, 6, 7, 2, 1, 1]},
        {"input_ids": [5, 6, 7, 2, 2, 2]},
    ],
)
def test_padding_is_not_trained_on(tmp_path, row):
    tokenizer = Tokenizer(wide_tokenizer().definition, end_id=2, pad_id=1)
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "a.parquet")
    (tmp_path / "a.csv").write_text(f"{','.join(row)}\n" + ",".join(f'"{cell}"' for cell in row.values()))
    for path in (write_rows(tmp_path / "a.jsonl", row), tmp_path / "a.parquet", tmp_path / "a.csv"):
        assert stored_ids(prepare(path, using=tokenizer)[0]) == [5, 6, 7, 2]


@pytest.mark.parametrize(("rows", "ends", "begin_id"), [(94, 39, None), (94, 39, 1), (101, 0, None)])
def test_packed_rows_get_no_more_end_tokens(tmp_path, rows, ends, begin_id):
    tokenizer = Tokenizer(wide_tokenizer().definition, end_id=2, begin_id=begin_id)
    ids = [5 + index % 4000 for index in range(rows * 128 - 9)]
    for place in [127, 256, *range(300, 11_400, 300)][:ends]:  # also at a row's end, and at its start
        ids[place] = 2
    path = write_jsonl(tmp_path / "a.jsonl", [ids[at : at + 128] for at in range(0, len(ids), 128)], "input_ids")
    assert stored_ids(prepare(path, using=tokenizer)[0]) == ids and ids.count(2) == ends


def test_labels_that_mask_a_prompt_are_refused_unless_the_column_is_named(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", {"input_ids": [5, 6, 7, 8], "labels": [-100, -100, 7, 8]})
    with pytest.raises(UserError, match=r"line 1: its labels leave out more than padding.*--text-column input_ids"):
        prepare(path, using=wide_tokenizer())
    assert stored_ids(prepare(path, using=wide_tokenizer(), text_column="input_ids")[0]) == [5, 6, 7, 8, 2]


def test_mostly_empty_data_is_warned_of(tmp_path, capsys):
    prepare(write_jsonl(tmp_path / "a.jsonl", ["a b c", None, ""]), using=own_tokenizer())
    assert "warning: most of" in capsys.readouterr().err


@pytest.mark.parametrize("streaming", [False, True])
def test_each_source_has_its_own_column_or_template_and_is_shown(tmp_path, streaming):
    first = write_rows(tmp_path / "a.jsonl", {"text": "one\ntwo\x1b\nthree\nfour"}, {"text": "b"})
    rows = [{"Title": "T", "content": "body {x}", "n": 1}, {"Title": None, "content": "c", "n": 2}]
    second = write_rows(tmp_path / "b.jsonl", *rows, dict.fromkeys(rows[0]))
    columns = ["text", "{{{n}}} {title}\\n{content}"]
    val = [write_rows(tmp_path / "c.jsonl", {"text": "v"}), write_rows(tmp_path / "d.jsonl", rows[0] | {"n": 3})]
    corpus, tokenizer = prepare(first, second, mix=[1, 1], text_column=columns, val_data=val, streaming=streaming)
    assert held_out(corpus, tokenizer) == ids_of(["v", "{3} T\nbody {x}"], tokenizer)
    assert corpus.preview(tokenizer).splitlines() == [
        f"{first} starts:",
        *("   1 | one", "     | two\\x1b", "     | three", "     | …", "   2 | b<|end_of_text|>"),
        f"{second} starts:",
        *("   1 | {1} T", "     | body {x}<|end_of_text|>", "   2 | {2} ", "     | c<|end_of_text|>"),
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"text_column": ["q", "a"]}, "Give --mix as many weights"),
        ({"text_column": "{q}{answer}"}, "no column 'answer'"),
        ({"text_column": "{q.__class__}"}, "no column 'q.__class__'"),
        ({"text_column": "{q"}, "is not a template"),
        ({"text_column": "{q:>9999999999}"}, "nothing else"),
        ({"text_column": "{q}{list}"}, "line 1: its 'list' is not text"),
        ({}, r"--text-column '\{q\}\\n\{a\}'"),
        ({"encoding": "base64"}, "--encoding base64 is unknown"),
    ],
)
def test_a_wrong_column_template_or_encoding_is_named(tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        prepare(write_rows(tmp_path / "a.jsonl", {"q": "x", "a": "y", "list": [1]}), **options)


def test_the_commands_show_the_text_the_repeats_and_the_leaked_benchmark(tmp_path, capsys):
    question = "Which of these walks under the bright stone?"
    path = write_jsonl(tmp_path / "a.jsonl", [f"Quiz. {question} A river", *some_documents(30)])
    rows = [{"query": query, "choices": ["A river", "A night"], "gold": 0} for query in (question, "Why?")]
    save_tokenizer(own_tokenizer(), tmp_path / "tokenizer")
    data = ["--data", str(path), "--tokenizer", str(tmp_path / "tokenizer")]
    command.main(data)
    assert f"1 | Quiz. {question}" in capsys.readouterr().out
    flags = [*data, *TINY.split(), "--out", str(tmp_path / "run")]
    train.main([*flags, "--epochs", "84188", "--eval-tasks", str(write_rows(tmp_path / "quiz.jsonl", *rows))])
    shown, said = capsys.readouterr()
    assert f"1 | Quiz. {question}" in shown
    assert "a.jsonl 84,188 times" in said and "quiz: 1 of 2 examples overlap the training text" in said
    train.main([*flags, "--epochs", "3"])
    assert "warning" not in capsys.readouterr().err


def conversations(path):
    return [
        recognise(record.values, Columns())[0] for record in conversation_records([path], SkipCounter(), ReadOptions())
    ]


def calling(arguments):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    return [{"role": "user", "content": "It's 1 2 {a} {b}"}, {"role": "assistant", "content": "", "tool_calls": [call]}]


@pytest.mark.parametrize("whole_messages", [False, True])
def test_json_columns_come_back_as_datasets_gives_them(tmp_path, whole_messages):
    import datasets

    rows = [{"messages": calling(arguments)} for arguments in ({"when": 7}, {"when": "7", "x": None}, {"when": [7]})]
    features = datasets.Features(messages=datasets.List(datasets.Json())) if whole_messages else None
    table = datasets.Dataset.from_list(rows, features, on_mixed_types="use_json")
    table.to_parquet(tmp_path / "a.parquet")
    table.save_to_disk(tmp_path / "saved")
    expected = [recognise(row, Columns())[0] for row in table]
    assert expected[0].messages[1]["tool_calls"][0]["function"]["arguments"] == {"when": 7}
    assert conversations(tmp_path / "a.parquet") == conversations(next(tmp_path.glob("saved/*.arrow"))) == expected


@pytest.mark.parametrize("through_parquet", [False, True], ids=["lists", "arrays"])
def test_message_lists_from_pandas_are_conversations(tmp_path, through_parquet):
    import pandas as pd

    question, answer = calling({"a": [1, 2]})
    for row in (
        {"messages": [question, answer]},
        {"prompt": [question], "completion": [{"role": "assistant", "content": 'a "b"\n\\c'}]},
        {"prompt": "A list, please", "completion": "[{'a': 1}]"},
    ):
        frame = pd.DataFrame([row])
        (pa.Table.from_pandas(frame).to_pandas() if through_parquet else frame).to_csv(tmp_path / "a.csv")
        assert conversations(tmp_path / "a.csv") == [recognise(row, Columns())[0]]


def test_datatrove_s_output_is_our_input(tmp_path):
    from datatrove.data import Document
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.filters import LambdaFilter
    from datatrove.pipeline.writers import JsonlWriter, ParquetWriter

    texts = some_documents(20)
    documents = [Document(text, str(index), metadata={"url": "x"}) for index, text in enumerate(texts)]
    writers = [JsonlWriter(str(tmp_path / "jsonl")), ParquetWriter(str(tmp_path / "parquet"))]
    pipeline = [documents, LambdaFilter(lambda document: len(document.text) > 60), *writers]
    LocalPipelineExecutor(pipeline, logging_dir=str(tmp_path / "logs")).run()
    kept = [text for text in texts if len(text) > 60]
    assert 0 < len(kept) < 20
    for folder in ("jsonl", "parquet"):
        assert stored_ids(prepare(tmp_path / folder, using=own_tokenizer())[0]) == ids_of(kept, own_tokenizer())
