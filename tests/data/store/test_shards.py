"""Stores of shards. The reference is each document encoded by itself, and a store of one shard."""

import csv
import gzip
import hashlib
import json
import os
import resource
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from argonne import prepare as command
from argonne.data.corpus import prepare_corpus
from argonne.data.options import DataOptions, ReadOptions
from argonne.data.store import base, merge, parts, shards, write
from argonne.data.store.tokens import TokenStore
from argonne.data.tokenizer import train
from argonne.data.tokenizer.files import load_tokenizer, save_tokenizer
from argonne.errors import UserError
from argonne.prepare import summarize
from tests.data.samples import (
    held_out,
    ids_of,
    own_tokenizer,
    prepare,
    prose,
    some_documents,
    stored_ids,
    take,
    targets_of,
    write_jsonl,
)

pytestmark = pytest.mark.usefixtures("cache")

FIXTURES = Path(__file__).parents[2] / "fixtures"
RELEASED = FIXTURES / "released-stores"
RELEASED_FINGERPRINT = "768ab66fa41027cef4367e4a43db2cb2e9cadad304249e28c46848eb4e52aa9d"  # as both releases gave it


def write_files(folder, numbers, documents=8):
    texts = {number: [prose(12, 1000 * number + index) for index in range(documents)] for number in numbers}
    for number, some in texts.items():
        write_jsonl(folder / f"{number:03}.jsonl", some)
    return [text for some in texts.values() for text in some]


def batches_of(corpus, tokenizer):
    return targets_of([batch for batch, _ in take(corpus, tokenizer, 20, 16, 2)]), held_out(corpus, tokenizer)


def count_shards(corpus):
    return len(corpus.sources[0].store.manifest.token_files())


def zero(path, start, size):
    with path.open("r+b") as file:
        file.seek(start)
        file.write(bytes(size))


@pytest.fixture
def tokenized(monkeypatch):
    """The names of the files that have been tokenized."""
    names = []

    def write_shard(part, *others):
        names.extend(file.name for file in part.files)
        return write.write_shard(part, *others)

    monkeypatch.setattr(shards, "write_shard", write_shard)
    return names


@pytest.fixture
def run(tmp_path, capsys):
    """`prepare --store`, which returns its JSON."""

    def run(*flags, data="d", store="s"):
        command.main(["--data", str(tmp_path / data), "--store", str(tmp_path / store), "--json", *map(str, flags)])
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def given(tmp_path):
    save_tokenizer(own_tokenizer(), tmp_path / "tokenizer")
    return "--tokenizer", tmp_path / "tokenizer"


def test_shards_give_what_one_file_of_the_same_documents_gives(tmp_path):
    texts, tokenizer = write_files(tmp_path / "d", range(3), 30), own_tokenizer()
    write_jsonl(tmp_path / "d/001-empty.jsonl", [None])
    shutil.copy(tmp_path / "d/000.jsonl", tmp_path / "d/copy.jsonl")
    many, _ = prepare(tmp_path / "d", using=tokenizer)
    one, _ = prepare(write_jsonl(tmp_path / "all.jsonl", [None, *texts, *texts[:30]]), using=tokenizer)
    assert (count_shards(many), count_shards(one), many.duplicates) == (5, 1, 30)
    assert stored_ids(many) == ids_of(texts + texts[:30], tokenizer)
    assert many.fingerprint == one.fingerprint
    assert batches_of(many, tokenizer) == batches_of(one, tokenizer)
    places = dict.fromkeys(["stores", "command"])
    assert summarize(many) | places == summarize(one) | places


def test_dedup_works_across_shards_and_each_token_knows_its_file(tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "UNGROUPED_FILES", 1)
    texts, tokenizer = [prose(20, seed) for seed in range(9)], own_tokenizer()
    contents = {"a": texts[:4], "b": [], "c": texts[2:7], "d": texts[:2], "e": texts[6:]}
    kept = {"a": texts[:4], "c": texts[4:7], "e": texts[7:]}
    paths = [write_jsonl(tmp_path / f"{name}.jsonl", some or [None]) for name, some in contents.items()]
    for dedup, expected in {False: contents, True: kept}.items():
        corpus, _ = prepare(*paths, using=tokenizer, dedup=dedup)
        assert corpus.duplicates == 5
        assert stored_ids(corpus) == [id_ for some in expected.values() for id_ in ids_of(some, tokenizer)]
        store = corpus.sources[0].store
        owners = [name for name, some in expected.items() for _ in ids_of(some, tokenizer)]
        assert [Path(store.file_at(token)).stem for token in range(len(owners))] == owners


def test_a_new_file_is_all_that_is_tokenized_in_the_cache(tmp_path, tokenized):
    texts = write_files(tmp_path / "d", [2])
    for number in (1, 3, 0):
        prepare(tmp_path / "d", using=own_tokenizer())
        new = write_files(tmp_path / "d", [number])
        texts = new + texts if number < 2 else texts + new
    assert stored_ids(prepare(tmp_path / "d", using=own_tokenizer())[0]) == ids_of(texts, own_tokenizer())
    alone, _ = prepare(tmp_path / "d/003.jsonl", using=own_tokenizer())
    assert prepare(alone.sources[0].folder)[1].fingerprint == own_tokenizer().fingerprint
    assert tokenized == ["002.jsonl", "001.jsonl", "003.jsonl", "000.jsonl"]


def test_a_store_of_the_cache_can_be_moved_by_itself(tmp_path, cache):
    texts = write_files(tmp_path / "d", range(3))
    moved = shutil.move(prepare(tmp_path / "d", using=own_tokenizer())[0].sources[0].folder, tmp_path / "moved")
    shutil.rmtree(cache)
    assert stored_ids(prepare(moved)[0]) == ids_of(texts, own_tokenizer())


def test_a_stored_run_s_files_are_one_shard(tmp_path):
    write_files(tmp_path / "d", range(3))
    corpus, _ = prepare_corpus(DataOptions(data=(str(tmp_path / "d"),)), own_tokenizer(), version=2)
    assert count_shards(corpus) == 1


@pytest.mark.slow
def test_100_000_tiny_files_make_few_shards_and_a_new_one_changes_two_at_most():
    def keys(numbers):
        stamps = {Path(f"{number}.jsonl"): [1500, 0, 0] for number in numbers}
        hashes = [("jsonl", hashlib.sha256(b"%d" % number).hexdigest()) for number in numbers]
        divided = parts.divide(parts.Part(stamps, hashes, ReadOptions(version=3), ""), None, None)
        assert [file for part in divided for file in part.files] == list(stamps)
        return {tuple(part.files) for part in divided}

    numbers = list(range(100_000))
    before = keys(numbers)
    assert 100 < len(before) < 200
    assert len(keys([*numbers[:500], -1, *numbers[500:]]) - before) == 1
    assert len(keys([-1, *numbers]) - before) == 2


def write_as(path, rows):
    if path.suffix == ".parquet":
        pq.write_table(pa.table({"text": rows}), path, row_group_size=7, compression="none")
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([["id", "text"], *enumerate(rows)])
    elif path.suffix == ".txt":
        path.write_text("".join(filter(None, rows)))
    elif path.suffix == ".json":
        path.write_text(json.dumps(rows))
    elif path.suffix == ".gz":
        path.write_bytes(gzip.compress(write_jsonl(path, rows).read_bytes(), 0))
    else:
        write_jsonl(path, rows)


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.csv", "a.txt", "a.json", "a.jsonl.gz"])
def test_a_huge_file_is_cut_where_it_can_be_and_nothing_changes(tmp_path, small_pieces, monkeypatch, name):
    rows = [text if index % 3 else None for index, text in enumerate(some_documents(50))]
    rows[20:20] = [prose(300), *[None] * 100]
    write_as(tmp_path / name, rows)
    whole, tokenizer = prepare(tmp_path / name, using=own_tokenizer(), cache_dir=tmp_path / "whole")
    monkeypatch.setattr(parts, "SHARD_BYTES", 1100)
    cut, _ = prepare(tmp_path / name, using=tokenizer)
    assert count_shards(cut) == 1 if name.endswith((".json", ".gz")) else count_shards(cut) > 3
    texts = list(filter(None, rows))
    assert stored_ids(cut) == ids_of(["".join(texts)] if name == "a.txt" else texts, tokenizer)
    places = dict.fromkeys(["stores", "command"])
    assert summarize(cut) | places == summarize(whole) | places
    assert batches_of(cut, tokenizer) == batches_of(whole, tokenizer)


def test_cut_documents_are_duplicates_only_if_all_of_them_is_the_same(tmp_path, small_pieces, monkeypatch):
    monkeypatch.setattr(parts, "SHARD_BYTES", 1000)
    text = prose(400)
    for name, first in {"a": "the", "b": "and", "c": "the"}.items():
        (tmp_path / f"{name}.txt").write_text(f"{first} {text}")
    corpus, tokenizer = prepare(tmp_path / "*.txt", using=own_tokenizer(), dedup=True)
    assert stored_ids(corpus) == ids_of([f"the {text}", f"and {text}"], tokenizer)


def test_a_broken_row_in_a_later_shard_is_named_by_its_line(tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "SHARD_BYTES", 2000)
    path = write_jsonl(tmp_path / "a.jsonl", some_documents(40))
    path.write_text(path.read_text() + "{broken\n")
    with pytest.raises(UserError, match=r"a\.jsonl, line 41: "):
        prepare(path, using=own_tokenizer())


def test_an_interrupted_prepare_redoes_only_its_unfinished_shards(tmp_path, run, given, tokenized, monkeypatch):
    texts = write_files(tmp_path / "d", range(4))
    finish = write.finish_store

    def finish_two(*arguments):
        if len(tokenized) == 3:
            raise SystemError
        return finish(*arguments)

    monkeypatch.setattr(write, "finish_store", finish_two)
    with pytest.raises(SystemError):
        run(*given)
    with pytest.raises(UserError, match="s is not finished"):
        prepare(tmp_path / "s")
    run(*given)
    assert len(tokenized) == 5 and tokenized[2] == tokenized[3]
    assert stored_ids(prepare(tmp_path / "s")[0]) == ids_of(texts, own_tokenizer())


def test_a_store_grows_with_its_own_tokenizer_and_a_run_keeps_it_as_it_was(tmp_path, run, tokenized, capsys):
    texts = write_files(tmp_path / "d", [0, 2], 30)
    assert run()["stores"] == [str(tmp_path / "s")]
    began, tokenizer = prepare(tmp_path / "s")
    assert load_tokenizer(tmp_path / "s").fingerprint == tokenizer.fingerprint
    expected = batches_of(began, tokenizer)

    texts[30:30] = write_files(tmp_path / "d", [1], 30)
    assert run()["documents"] == 90 and tokenized[2:] == ["001.jsonl"]
    assert batches_of(began, tokenizer) == expected
    moved = shutil.move(tmp_path / "s", tmp_path / "moved")
    resumed, _ = prepare(moved, using=tokenizer, known=began)
    assert (resumed.fingerprint, batches_of(resumed, tokenizer)) == (began.fingerprint, expected)
    assert "this run keeps it as it was" in capsys.readouterr().err
    assert stored_ids(prepare(moved)[0]) == ids_of(texts, tokenizer)


def test_a_store_inside_its_data_is_not_read_as_data(tmp_path, run, given):
    write_files(tmp_path / "d", range(2))
    assert run(*given, store="d/s") == run(*given, store="d/s")


def test_a_store_holds_the_copy_without_duplicates(tmp_path, run, given, cache):
    texts = write_files(tmp_path / "d", range(2))
    write_jsonl(tmp_path / "d/more.jsonl", texts[3:11])
    assert run(*given, "--dedup")["duplicates"] == 8
    assert not cache.exists()
    assert stored_ids(prepare(tmp_path / "s")[0]) == ids_of(texts, own_tokenizer())


@pytest.mark.parametrize("name", ["notes.txt", "store.json", "stores/a"])
def test_a_folder_with_someone_s_files_is_left_alone(tmp_path, run, given, name):
    write_files(tmp_path / "d", [0])
    theirs = write_jsonl(tmp_path / "s" / name, ["mine"])
    before = sorted(tmp_path.rglob("*")), theirs.read_bytes()
    with pytest.raises(UserError, match="Give --store a new or an empty folder"):
        run(*given)
    assert (sorted(tmp_path.rglob("*")), theirs.read_bytes()) == before


def test_flags_that_a_store_cannot_follow_are_refused(tmp_path, run, given):
    write_files(tmp_path / "d", [0])
    run("--vocab-size", 5000)
    run("--vocab-size", 5000)  # the text gave fewer tokens than that
    for flags, message in [
        (given, "another tokenizer"),
        (["--vocab-size", 400], "another tokenizer"),
        (["--jobs", 0], "--jobs is 0"),
        (["--streaming"], "Drop --streaming"),
        (["--executor-args", "time=5"], "Give --executor slurm"),
        (["--data", "a", "b", "--mix", 1, 1], "--store holds one source"),
        (["--data", tmp_path / "s"], "already tokenized"),
    ]:
        with pytest.raises(UserError, match=message):
            run(*flags)


def test_a_glob_of_stores_is_one_source(tmp_path, run, given):
    texts = write_files(tmp_path / "a", [0, 1]) + write_files(tmp_path / "b", [1])
    run(*given, data="a", store="stores/a")
    shutil.move(prepare(tmp_path / "b", using=own_tokenizer())[0].sources[0].folder, tmp_path / "stores/b")
    for pattern in ("stores/*", "stores/**"):
        corpus, tokenizer = prepare(tmp_path / pattern)
        assert (len(corpus.sources), corpus.duplicates) == (1, 8)
        assert stored_ids(corpus) == ids_of(texts, tokenizer)
    assert prepare(tmp_path / "stores/*", tmp_path / "b", mix=[3, 1])[0].shares == [0.75, 0.25]
    run(data="b", store="stores/c")
    with pytest.raises(UserError, match="different tokenizers"):
        prepare(tmp_path / "stores/*")
    (tmp_path / "stores/log.txt").write_text("a log")
    with pytest.raises(UserError, match=r"matches both the store .* and .*log\.txt"):
        prepare(tmp_path / "stores/*")


def test_a_glob_of_the_cache_s_stores_counts_no_shard_twice(tmp_path, cache):
    texts = write_files(tmp_path / "d", range(2))
    prepare(tmp_path / "d", using=own_tokenizer())
    assert stored_ids(prepare(cache / "stores/*")[0]) == ids_of(texts, own_tokenizer())


@pytest.mark.parametrize("is_large", [False, True])
def test_only_the_damaged_shard_is_tokenized_again(tmp_path, tokenized, monkeypatch, is_large):
    texts, tokenizer = write_files(tmp_path / "d", range(3)), own_tokenizer()
    corpus, _ = prepare(tmp_path / "d", using=tokenizer)
    zero(Path(corpus.sources[0].folder, "shards/00001.bin"), 10, 10)
    if is_large:
        monkeypatch.setattr(base, "CHECK_WHOLE_BYTES", 0)
        with pytest.raises(UserError, match="fails its checksum"):
            stored_ids(prepare(tmp_path / "d", using=tokenizer, known=corpus)[0])
    assert stored_ids(prepare(tmp_path / "d", using=tokenizer)[0]) == ids_of(texts, tokenizer)
    assert tokenized[3:] == ["001.jsonl"]


@pytest.mark.parametrize("files", [1, 2])
@pytest.mark.parametrize("has_checksums", [True, False], ids=["today", "0.2.0"])
def test_a_zeroed_index_of_documents_is_rebuilt(tmp_path, files, has_checksums):
    write_files(tmp_path / "d", range(files), 300)
    index = Path(prepare(tmp_path / "d", using=own_tokenizer())[0].sources[0].folder, "documents.bin")
    zero(index, 0, 4096)
    if not has_checksums:
        index.with_suffix(".bin.crc").unlink()
    assert prepare(tmp_path / "d", using=own_tokenizer())[0].duplicates == 0
    assert np.fromfile(index, "<u8").all()


@pytest.mark.parametrize("when", ["sampling", "reading", "saving"])
def test_rows_appended_to_a_copy_never_reach_the_original(tmp_path, monkeypatch, small_pieces, when):
    texts = some_documents(30)
    original, copy = (write_jsonl(tmp_path / name, texts) for name in ("a.jsonl", "copy.jsonl"))
    module = train if when == "sampling" else parts
    read_chunks = module.read_chunks

    def append_and_read(*arguments):
        write_jsonl(copy, [*texts, *["zzzz qqqq " * 50] * 9])
        for number, chunk in enumerate(read_chunks(*arguments)):
            yield chunk
            if when == "saving" and "qqqq" in chunk.content and number > 70:
                raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(module, "read_chunks", append_and_read)
        with pytest.raises(UserError, match=r"copy\.jsonl changed while it was being read"):
            prepare(copy)
    corpus, tokenizer = prepare(original)
    assert stored_ids(corpus) == ids_of(texts, tokenizer)
    assert "qqqq" not in tokenizer.definition


def test_a_store_of_10_000_shards_needs_few_open_files(tmp_path):
    ids = ids_of(write_files(tmp_path / "d", range(2)), own_tokenizer())
    store = prepare(tmp_path / "d", using=own_tokenizer())[0].sources[0].store
    many = replace(store.manifest, shards=5000 * store.manifest.shards)
    many.counts.tokens *= 5000
    base.write_versioned(store.folder / "store.json", many, store.version)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 100, limits[1]))
    try:
        assert TokenStore.verified(store.folder).ids()[-200 * len(ids) - 5 : -5].tolist() == 200 * (ids[-5:] + ids[:-5])
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_very_large_store_is_known_by_its_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(merge, "HASHED_TOKENS", 0)
    write_files(tmp_path / "d", range(2))
    paths = sorted((tmp_path / "d").iterdir())
    hashes = [prepare(path, using=own_tokenizer())[0].sources[0].identity for path in paths]
    corpus, _ = prepare(*paths, using=own_tokenizer())
    assert corpus.sources[0].identity == hashlib.sha256(json.dumps(hashes).encode()).hexdigest()


def fixture_texts():
    rows = [json.loads(line)["text"] for line in (RELEASED / "texts/a.jsonl").read_text().splitlines()]
    return [*rows, (RELEASED / "texts/b.txt").read_text()]


def test_a_version_2_store_gives_its_ids_and_their_files(tmp_path):
    corpus, tokenizer = prepare(shutil.copytree(FIXTURES / "store-v2", tmp_path / "s"))
    ids = ids_of(fixture_texts(), load_tokenizer(FIXTURES / "store-v1"))
    assert (count_shards(corpus), stored_ids(corpus)) == (2, ids)
    last = len(ids_of(fixture_texts()[:-1], tokenizer))
    assert [corpus.sources[0].store.file_at(token) for token in (last - 1, last)] == ["texts/a.jsonl", "texts/b.txt"]


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_a_release_s_store_is_not_tokenized_again(cache, tokenized, release):
    shutil.copytree(RELEASED / release, cache)
    tokenizer = load_tokenizer(FIXTURES / "store-v1")
    ids = ids_of(fixture_texts(), tokenizer)
    (given,) = (path.parent for path in cache.glob("stores/*/tokens.bin") if path.stat().st_size == 2 * len(ids))
    assert stored_ids(prepare(given)[0]) == ids
    assert stored_ids(prepare(RELEASED / "texts", using=tokenizer)[0]) == ids
    options = DataOptions(data=(str(RELEASED / "texts"),))
    corpus, _ = prepare_corpus(options, tokenizer, version=int(release[2]))
    assert (corpus.sources[0].folder, corpus.fingerprint) == (str(given), RELEASED_FINGERPRINT)
    assert not tokenized


def test_a_release_s_store_of_other_documents_is_not_used(cache):
    shutil.copytree(RELEASED / "0.2.0", cache)
    corpus, tokenizer = prepare(RELEASED / "stories.txt", using=load_tokenizer(FIXTURES / "store-v1"))
    assert stored_ids(corpus) == ids_of(["w30 w31 w32", "w33 w34 w35\n"], tokenizer)
