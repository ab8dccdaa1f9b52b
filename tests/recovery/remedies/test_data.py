"""The remedies for pretraining data and tokenizers."""

import gzip
import os
import shutil
from functools import partial
from pathlib import Path
from unittest import mock

import datasets
import pytest
import tokenizers
from datasets import Dataset, DatasetDict

from argonne.checkpoint.format import list_checkpoints
from argonne.checkpoint.logs import read_log
from argonne.errors import ArgonneError
from tests.interop import tokenizer_kinds
from tests.recovery.commands import pretrain
from tests.recovery.remedies.cases import (
    CASE,
    LINES,
    OTHERS,
    TOKENIZER,
    WEIGHTS,
    D,
    case,
    cut,
    edit,
    follow,
    full_disk,
    keep,
    move,
    prepare,
    rows,
    store,
    texts,
    train,
    write,
)

pytestmark = pytest.mark.slow
CSV = "".join(f'"{line}",x\n' for line in LINES)
RUSSIAN = "text\n" + "".join(f"Паром номер {number} красит чайники и лиса их считает\n" for number in range(99))
IDS = [{"input_ids": list(range(start, 99)), "labels": [-100] * 5 + list(range(start + 5, 99))} for start in range(9)]
CARD = "---\nconfigs:\n- config_name: default\n  data_files: d.csv\n  column_names: [text, b]\n---\n"
OWN, SAVED = {"tokenizer": "own", "vocab_size": None}, {"data": "saved"}


def two_splits():
    DatasetDict(dict.fromkeys(["first", "second"], Dataset.from_dict({"text": LINES}))).save_to_disk("splits")


def saved():
    Dataset.from_dict({"text": LINES}).save_to_disk("saved")


def gzipped(name):
    return lambda: write(f"{name}.gz", gzip.compress(Path(name).read_bytes()))()


def parquet():
    Dataset.from_dict({"text": LINES}).to_parquet("d.parquet")


def short_rows():
    for module in ("base", "text"):
        OTHERS.enter_context(mock.patch(f"argonne.data.readers.{module}.MAX_RECORD_BYTES", 2000))


def words(*special):
    """A tokenizer of whole words, in own/."""
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token="?"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.train(["text.txt"], tokenizers.trainers.WordLevelTrainer(special_tokens=["?", *special]))
    write("own/tokenizer.json", backend.to_str())()


def merges():
    os.mkdir("own")
    tokenizers.Tokenizer.from_file("run/final/tokenizer.json").model.save("own")


def pieces():
    os.mkdir("own")
    tokenizer_kinds.sentencepiece(Path("own"))


def without_the_last_merges():
    lines = Path("own/merges.txt").read_text().splitlines(keepends=True)
    Path("own/merges.txt").write_text("".join(lines[:-5]))


# fmt: off
DATA = [
    *case(train, {"data": None}, "there is no data", {"data": "text.txt"}),
    *case(train, {"block_size": 64, **D}, "Give more data, or a smaller", texts("text"), {"block_size": 8},
          given=rows("d.jsonl", [{"text": "a b"}, {"text": "c d"}, {"text": "e f"}, {"text": "g h"}])),
    *case(train, {"data": ["text.txt", "d.jsonl"], "mix": [1]}, "Give one for each", {"mix": [1, 2]},
          given=texts("text")),
    *case(train, {"data": ["text.txt"] * 2, "mix": [1, 2]}, "Give it once", {"data": "text.txt", "mix": [3]}),
    *case(train, {"data": ["store", "d.jsonl"]}, "Give each a weight", {"mix": [1, 1]}, given=[store, texts("text")]),
    *case(train, {"data": "store", "max_documents": 1}, "already tokenized", {"data": "text.txt"}, given=store),
    *case(train, {"data": "store", **TOKENIZER}, "made with another tokenizer", {"data": "text.txt"},
          given=[store, partial(shutil.rmtree, "run"), partial(pretrain, vocab_size=280)]),
    *case(train, {"data": "store"}, "Copy the store again", move("whole", "store/tokens.bin"),
          given=[store, cut("store/tokens.bin")]),
    *case(train, TOKENIZER | {"vocab_size": 280}, "Drop --vocab-size", {"vocab_size": None}),
    *case(train, {"tokenizer": "text.txt", "vocab_size": None}, "Give a tokenizer.json or its folder",
          TOKENIZER, {"tokenizer": "run/final/tokenizer.json"}),
    *case(train, TOKENIZER, "Correct it in tokenizer_config.json", move("whole", "run/final/tokenizer_config.json"),
          given=[partial(shutil.copy, "run/final/tokenizer_config.json", "whole"),
                 edit("run/final/tokenizer_config.json", eos_token="<none>")]),
    *case(train, D, "Repair the row, or pass", texts("text"), {"skip_bad_rows": True}, given=texts("text", tail="{\n")),
    *case(train, D, "Choose one with --text-column, or join", {"text_column": "a"}, {"text_column": "{a} {b}"},
          given=texts("a", "b")),
    *case(train, D | {"text_column": "b"}, "Give --text-column one of", {"text_column": "a"}, given=texts("a")),
    *case(train, D | {"text_column": "{a} {"}, "Double a brace", {"text_column": "{a} {{"}, given=texts("a")),
    *case(train, D | {"skip_documents": 99}, "Lower --skip-documents", {"skip_documents": 9}, given=texts("text")),
    *case(train, D | {"vocab_size": None}, "the tokenizer that made them", TOKENIZER,
          given=rows("d.jsonl", [{"input_ids": list(range(start, 99))} for start in range(9)])),
    *case(train, {"data": ["text.txt", "d.jsonl"], "text_column": ["text", "a"]}, "Give --mix as many", {"mix": [1, 1]},
          given=texts("a")),
    *case(train, {"data": "d.jsonl.gz"}, "Copy or download it again", move("whole", "d.jsonl.gz"),
          given=[texts("text"), lambda: write("d.jsonl.gz", gzip.compress(Path("d.jsonl").read_bytes()))(),
                 cut("d.jsonl.gz")]),
    *case(train, {"data": "d.csv"}, "Rename one of them", write("d.csv", "text,b\n" + CSV),
          given=write("d.csv", "text,text\n" + CSV)),
    *case(train, {"data": "d.csv", "encoding": "russian-ish"}, "Give a name such as", {"encoding": "cp1251"},
          given=write("d.csv", RUSSIAN.encode("cp1251"))),
    *case(train, {"dedup": True, "streaming": True}, "Drop one of them", {"dedup": None}, {"streaming": None}),
    *case(train, {"data": ["d.jsonl", "e.jsonl"], "mix": [1, 1], "dedup": True}, "Leave it out", D | {"mix": None},
          given=[texts("text"), texts("text", "b", name="e.jsonl")]),
    *case(train, {"data": "d.csv"}, "Add a first line", write("d.csv", "text,b\n" + CSV),
          given=write("d.csv", "1,2\n3,4\n")),
    *case(train, {"data": "splits"}, "Give the folder of the one to read", {"data": "splits/first"},
          given=two_splits),
    *case(train, {"data": "pipe"}, "save it to one first", {"data": "text.txt"}, given=partial(os.mkfifo, "pipe")),
    *case(prepare, {"streaming": True}, "Drop --streaming", {"streaming": None}),
    *case(train, {"data": "txet.txt"}, "Check the path", {"data": "text.txt"}),
    *case(train, D, "Name one with --text-column", {"text_column": "{a} and {b}"},
          given=rows("d.jsonl", [{"a": number, "b": number * 7} for number in range(99)])),
    *case(train, D, "Check --data and --text-column", {"text_column": "a"},
          given=rows("d.jsonl", [{"text": "", "a": line} for line in LINES])),
    *case(train, D | TOKENIZER, "or pass --text-column input_ids", {"text_column": "input_ids"},
          given=rows("d.jsonl", IDS)),
    *case(train, {"data": ["text.txt", "d.jsonl"], "mix": [1, 1], "text_column": ["text", "a"], "val_data": "text.txt"},
          "Give --val-data as many", {"val_data": ["v.txt", "v.jsonl"]},
          given=[texts("a"), write("v.txt", "A fox."), rows("v.jsonl", [{"a": "A kettle."}])]),
    *case(train, D | {"val_data": "d.jsonl"}, "Give --data other text", {"data": "text.txt"}, given=texts("text")),
    *case(train, {"data": "d.txt"}, "pass --encoding cp1251", {"encoding": "cp1251"},
          given=write("d.txt", RUSSIAN.encode("cp1251"))),
    *case(train, {"data": "d.txt"}, "Pass --format parquet", {"format": "parquet"},
          given=[parquet, move("d.parquet", "d.txt")]),
    *case(train, {"data": "d.parquet.gz"}, "Decompress it first", {"data": "d.parquet"},
          given=[parquet, gzipped("d.parquet")]),
    *case(train, {"data": "mixed"}, "or with a glob", {"data": "mixed/*.jsonl"},
          given=[texts("text", name="mixed/d.jsonl"), write("mixed/notes.dat", CSV * 9)]),
    *case(train, {"data": "saved/state.json"}, "Give its folder", SAVED, given=saved),
    *case(train, SAVED, "Save the dataset again", saved, given=[saved, edit("saved/state.json", _data_files=None)]),
    *case(train, SAVED, "Copy the folder again", move("whole", "saved/data-00000-of-00001.arrow"),
          given=[saved, move("saved/data-00000-of-00001.arrow", "whole")]),
    *case(train, {"data": "hf://set"}, "does not name a dataset. Write", {"data": "hf://./set"},
          given=texts("text", name="set/train.jsonl")),
    *case(train, {"data": "hf://./set"}, "Add :split=NAME with one of: test", {"data": "hf://./set:split=test"},
          given=texts("text", name="set/test.jsonl")),
    *case(train, {"data": "hf://./set", "streaming": True}, "column_names. Drop --streaming",
          {"streaming": None}, given=[write("set/d.csv", CSV), write("set/README.md", CARD)]),
    *case(train, {"data": "hf://./tes"}, "/tes. Write hf://", {"data": "hf://./set"},
          given=texts("text", name="set/train.jsonl")),
    *case(train, {"data": "hf://./set:config=fr"}, "can't be loaded", {"data": "hf://./set:config=default"},
          given=texts("text", name="set/train.jsonl")),
    *case(train, D, "or save it as a text file", [move("d.jsonl", "d.txt"), {"data": "d.txt"}], texts("text"),
          given=[rows("d.jsonl", [{"text": " ".join(LINES)}]), short_rows]),
    *case(train, {"cache_dir": "cache"}, "Free some space, choose another --cache-dir or --store, or use --streaming",
          OTHERS.close, {"cache_dir": "other"}, {"streaming": True}, given=full_disk("cache")),
]
TOKENIZERS = [
    *case(train, OWN, "no token to end a document with", partial(words, "<|endoftext|>"),
          write("own/tokenizer_config.json", '{"eos_token": "?"}'), given=words),
    *case(train, OWN, "it needs tokenizer.json", partial(shutil.copy, "run/final/tokenizer.json", "own"),
          given=partial(os.mkdir, "own")),
    *case(train, OWN, "is cut short", move("whole", "own/merges.txt"),
          given=[merges, keep("own/merges.txt"), without_the_last_merges]),
    *case(train, OWN | {"tokenizer": "own/spm.model"}, "must be named tokenizer.model",
          [move("own/spm.model", "own/tokenizer.model"), OWN],
          given=[pieces, move("own/tokenizer.model", "own/spm.model")]),
    *case(train, OWN, "or is damaged. Copy it again", move("whole", "own/tokenizer.model"),
          given=[pieces, cut("own/tokenizer.model")]),
    *case(train, OWN, "Put a tokenizer.json there", partial(shutil.copy, "run/final/tokenizer.json", "own"),
          given=[merges, write("own/tokenizer_config.json", '{"tokenizer_class": "T5Tokenizer", "extra_ids": "x"}')]),
    *case(train, OWN | {"tokenizer": WEIGHTS}, "can't be read as text", TOKENIZER),
]
# fmt: on


@pytest.fixture(autouse=True)
def own_datasets_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)


@pytest.mark.parametrize(CASE, DATA + TOKENIZERS)
def test_a_remedy_works(work, run, flags, given, said, remedy):
    follow(run, flags, given, said, remedy)


@pytest.mark.parametrize("remedy", ["repair", "skip"])
def test_a_stream_goes_on_from_the_step_where_it_met_a_broken_row(work, monkeypatch, remedy):
    sizes = "stream.WINDOW_CHARS", "stream.PLANNING_CHARS", "stream.SAMPLE_CHARS"
    for name in (*sizes, "store.tokenize._HEAD_CHARS", "store.tokenize.BATCH_CHARS"):
        monkeypatch.setattr(f"argonne.data.{name}", 500)
    records = [{"text": f"{number}: {line}"} for number in range(5) for line in LINES]
    rows("d.jsonl", records)()
    lines = Path("d.jsonl").read_text().splitlines(keepends=True)
    Path("d.jsonl").write_text("".join([*lines[:100], "{\n", *lines[100:]]))
    flags = D | TOKENIZER | {"streaming": True, "steps": 30, "batch_size": 8, "checkpoint_every": 0}
    with pytest.raises(ArgonneError, match=r"line 101.*Repair the row, or pass --skip-bad-rows"):
        train(**flags)
    (saved,) = list_checkpoints(Path("new"))
    if remedy == "repair":
        rows("d.jsonl", records)()
    assert train(**flags, skip_bad_rows=remedy == "skip").step == 30
    assert saved > 5 and [(event["event"], event["step"]) for event in read_log(Path("new"), "events")] == [
        ("resume", saved)
    ]
