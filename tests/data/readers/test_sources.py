import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from argonne.data.corpus import scoring_batches
from argonne.data.options import DATA_VERSION, DataOptions, ReadOptions
from argonne.data.readers.sources import find_files
from argonne.errors import UserError
from tests.data.samples import (
    held_out,
    ids_of,
    own_tokenizer,
    prepare,
    read_documents,
    some_documents,
    stored_ids,
    targets_of,
    write_jsonl,
)

LATEST = ReadOptions(version=DATA_VERSION)
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:" + "0a" * 32 + "\nsize 123456789\n"


def make(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(b"\x89PNG\0\0\0\0\1" if name.endswith(".png") else name.encode())


def found(folder, *items, split="train", **reading):
    return [
        str(file.relative_to(folder))
        for file in find_files([folder / item for item in items], replace(LATEST, **reading), split)
    ]


def test_items_keep_their_order_and_globs_are_sorted(tmp_path, capsys):
    make(tmp_path, "z.txt", "d/b.txt", "d/a.txt", "d/e/c.txt", "odd[1].txt")
    assert found(tmp_path, "z.txt", "d/*.txt", "odd[1].txt") == ["z.txt", "d/a.txt", "d/b.txt", "odd[1].txt"]
    assert found(tmp_path, "d/**") == found(tmp_path, "d") == ["d/a.txt", "d/b.txt", "d/e/c.txt"]
    assert not capsys.readouterr().err


def test_a_file_given_twice_is_read_once_with_a_warning(tmp_path, capsys):
    make(tmp_path, "a.txt")
    assert found(tmp_path, "a.txt", "*.txt") == ["a.txt"]
    assert "given twice" in capsys.readouterr().err


def test_a_dataset_folder_leaves_out_its_readme_and_scripts(tmp_path, capsys):
    make(tmp_path, "README.md", "LICENSE", "get.sh", "a.jsonl", "b.PARQUET", "c.txt", ".git/config")
    assert found(tmp_path, ".") == ["a.jsonl", "b.PARQUET", "c.txt"]
    assert "leaving out 3 of 6 files" in capsys.readouterr().err


def test_a_source_tree_is_read_as_text(tmp_path):
    make(tmp_path, "Makefile", "README.md", "a.py", "b/c.rs", "package.json", "logo.png", "__pycache__/a.pyc")
    (tmp_path / "package.json").write_text('{\n  "name": "a"\n}')
    (tmp_path / "b/up").symlink_to(tmp_path)
    assert found(tmp_path, ".") == ["Makefile", "README.md", "a.py", "b/c.rs"]


def test_a_source_tree_has_no_splits_and_its_fixtures_are_not_its_data(tmp_path):
    texts = ["a.c", "docs/testing.md", "eval.py", "requirements/dev.txt", "test/b.c", "train.py"]
    make(tmp_path, *texts, "tests/rows.csv")
    assert found(tmp_path, ".") == texts


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.csv", "text\na"), ("a.json", '["a"]'), ("a.json", '{\n"data": ["a"]}'), ("a.json", '{"b": "a"}\n{"b": "c"}')],
)
def test_scripts_do_not_outvote_a_table(tmp_path, name, content):
    make(tmp_path, "get.sh", "clean.py", "count.py", "requirements.txt")
    (tmp_path / name).write_text(content)
    assert found(tmp_path, ".") == [name]


def test_a_folder_of_books_gives_the_books(tmp_path):
    books = ["a blood test.txt", "the night train.txt", "war and peace.txt"]
    make(tmp_path, *books, "README.md", "LICENSE.txt", "metadata.csv", "download.py", "cover.png")
    assert found(tmp_path, ".") == books


def test_leaving_out_most_of_a_folder_is_a_question_that_format_answers(tmp_path):
    make(tmp_path, "index.csv")
    (tmp_path / "wiki.raw").write_text("word " * 10_000)
    with pytest.raises(UserError, match=r"unclear whether .*wiki\.raw is data.*--format text"):
        found(tmp_path, ".")
    assert found(tmp_path, ".", format="text") == ["wiki.raw"]
    assert found(tmp_path, ".", format="csv") == ["index.csv"]


@pytest.mark.parametrize("name", ["train.parquet", "train.jsonl.gz", "train.txt", "wiki.raw"])
def test_a_git_lfs_pointer_is_named(tmp_path, name):
    make(tmp_path, "README.md")
    (tmp_path / name).write_text(POINTER)
    with pytest.raises(UserError, match=f"{name} is a Git LFS pointer.*git lfs pull"):
        found(tmp_path, ".")


def test_a_clone_with_only_a_card_a_script_and_an_archive_holds_no_data(tmp_path):
    make(tmp_path, "load.py", "dataset_infos.json")
    (tmp_path / "README.md").write_text("---\nlicense: mit\n---\nA dataset")
    (tmp_path / "data.zip").write_bytes(b"PK\3\4\x14\0\0\0\x08\0\0\0\1")
    with pytest.raises(UserError, match=r"holds no data.*Unpack"):
        found(tmp_path, ".")


def test_a_source_has_one_column(tmp_path):
    write_jsonl(tmp_path / "documents/0.jsonl", ["a", "b"])
    write_jsonl(tmp_path / "attributes/quality/0.jsonl", ["http://x", "http://y"], "id")
    assert read_documents(tmp_path) == ["a", "b"]
    with pytest.raises(UserError, match=r"0\.jsonl has its text in 'text', and an earlier file in 'id'"):
        prepare(tmp_path / "**/*.jsonl", using=own_tokenizer(), cache_dir=tmp_path / "cache")


@pytest.mark.parametrize(
    ("item", "train", "validation", "test"),
    [
        ("*.jsonl", ["train-00000-of-00001.jsonl"], "validation-00000-of-00001.jsonl", "test-00000-of-00001.jsonl"),
        ("*/*.jsonl", ["train/0.jsonl"], "validation/0.jsonl", "test/0.jsonl"),
        ("*", ["train/0.txt"], "dev/0.txt", "test/0.txt"),
        ("**", ["get.sh", "wiki.train.raw"], "wiki.valid.raw", "wiki.test.raw"),
        (".", ["shard_00.jsonl"], "val_set/0.jsonl", "test/0.jsonl"),
        (".", ["dev_blogs/0.csv", "wiki/0.csv"], "wiki/more_val.csv", "test_01/0.csv"),
        (".", ["a test.txt", "a.txt"], "valid.txt", "test/b.txt"),
        (
            ".",
            ["dev_blogs/train.jsonl", "test_prep/train.jsonl", "wiki/train.jsonl"],
            "train/val.jsonl",
            "train_data/test.jsonl",
        ),
    ],
)
def test_splits_are_found_in_folders_and_globs_by_a_file_s_own_name_first(tmp_path, item, train, validation, test):
    make(tmp_path, *train, validation, test)
    assert found(tmp_path, item) == train
    assert found(tmp_path, item, split="validation") == [validation]
    assert found(tmp_path, test) == [test]
    (tmp_path / validation).unlink()
    assert found(tmp_path, item, split="validation") == [test]


def test_splits_without_train_are_not_trained_on(tmp_path):
    make(tmp_path, "validation.jsonl", "test.jsonl")
    with pytest.raises(UserError, match="has the splits test, validation, and no `train`"):
        found(tmp_path, ".")


@pytest.mark.usefixtures("cache")
@pytest.mark.parametrize("item", [".", "*.jsonl"])
def test_the_validation_split_is_what_is_validated_on_and_evaluated(tmp_path, item):
    splits = {name: some_documents(5, seed) for seed, name in enumerate(["train", "validation", "test"])}
    for name, texts in splits.items():
        write_jsonl(tmp_path / f"d/{name}.jsonl", texts)
    corpus, tokenizer = prepare(tmp_path / "d" / item, using=own_tokenizer())
    assert stored_ids(corpus) == ids_of(splits["train"], tokenizer)
    scored = scoring_batches(DataOptions(data=(str(tmp_path / "d" / item),)), tokenizer, 8, 2)
    assert targets_of(scored) == held_out(corpus, tokenizer) == ids_of(splits["validation"], tokenizer)


def test_a_released_run_keeps_its_files(tmp_path):
    make(tmp_path, "a/README.md", "a/b.txt", "s/test.jsonl", "s/train.jsonl", "s/val.jsonl", "u/0.csv", "u/test/0.csv")
    assert found(tmp_path, "a", "u", version=2) == ["a/README.md", "a/b.txt", "u/0.csv", "u/test/0.csv"]
    assert found(tmp_path, "s", version=2) == ["s/train.jsonl"]
    assert found(tmp_path, "s", version=2, split="validation") == ["s/val.jsonl"]
    assert len(found(tmp_path, "s/*", version=2)) == len(found(tmp_path, "s", version=1)) == 3


def test_nothing_to_read_is_an_error(tmp_path):
    (tmp_path / "empty").mkdir()
    os.mkfifo(tmp_path / "pipe")
    for item, message in {"*.arrow": "no file matches", "empty": "holds no data", "pipe": "not a regular"}.items():
        with pytest.raises(UserError, match=message):
            found(tmp_path, item)


@pytest.mark.parametrize("item", [".", "**", "*"])
@pytest.mark.parametrize("out", [".", "runs/first"])
def test_what_argonne_wrote_beside_the_text_is_not_data(tmp_path, monkeypatch, item, out):
    fixtures = Path(__file__).parents[2] / "fixtures"
    shutil.copytree(fixtures / "run-v1/run", tmp_path / out, dirs_exist_ok=True)
    shutil.copytree(fixtures / "store-v1", tmp_path / "cache/stores" / ("0a" * 12))
    written = {
        f"{out}/logs/rank0.log": "a worker's output",
        f"{out}/final.of-6-steps/tokenizer.json": "{}",
        "cache/compiled/kernel.py": "pass",
        "exported/config.json": '{"argonne": {}}',
        "exported/README.md": "A model",
        "report.html": "<title>first · Argonne</title>",
    }
    theirs = {"a.txt": "text", f"{out}/notes.txt": "the user's", "other/final/b.txt": "more text"}
    for name, content in (written | theirs).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.chdir(tmp_path)
    assert set(find_files([item], LATEST)) == set(map(Path, theirs))
