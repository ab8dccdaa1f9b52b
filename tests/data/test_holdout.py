"""What is held out follows from the text. No two documents have a word in common, so a token says where it is from."""

import json
import random
import shutil
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from argonne.data.corpus import Corpus, prepare_corpus
from argonne.data.options import DataOptions
from argonne.data.store import holdout, parts, passage_index, passages, write
from argonne.data.store.checksums import ShardedArray
from argonne.errors import UserError
from argonne.job.branch import branch_data
from argonne.job.data import parent_data, prepare_data, resumed_data
from argonne.records import from_dict
from argonne.training.job import Progress
from tests.data.samples import (
    family_tokenizer,
    held_out,
    own_tokenizer,
    prepare,
    prose,
    some_documents,
    take,
    targets_of,
    wide_tokenizer,
    write_jsonl,
)

pytestmark = pytest.mark.usefixtures("cache")

both_ways = pytest.mark.parametrize("streaming", [False, True], ids=["store", "stream"])


def words(first, count):
    return " ".join(f"w{id_}" for id_ in range(first, first + count))


SHORT = [words(5 + 10 * number, 10) for number in range(300)]
LONG = [words(3005 + 400 * number, 400) for number in range(4)]


def ids_in(texts):
    return {int(word[1:]) for text in texts for word in text.split()}


def trained_on(corpus):
    """The tokens of each source's whole first epoch, as the trainer gets them."""
    found = set()
    starts = [{} for _ in corpus.sources]
    for source, rows in zip(corpus.sources, corpus.sequences(wide_tokenizer(), 16, 0, starts), strict=True):
        for _, (row, _) in zip(range(source.tokens // 8 + 1), rows, strict=False):
            found.update(row.read().tolist())
    return found - {2}


def validated_on(corpus):
    return set(held_out(corpus, wide_tokenizer(), 64)) - {2}


def random_flags(rng, folder, pool):
    """Sources that overlap each other and any ancestor's, in a new order and under new names."""
    items = []
    for index in range(rng.randint(1, 2)):
        texts = rng.sample(pool, rng.randint(len(pool) // 2, len(pool)))
        cut = rng.randrange(1, len(texts))
        write_jsonl(folder / str(index) / f"{rng.random()}.jsonl", texts[:cut])
        write_jsonl(folder / str(index) / f"{rng.random()}.jsonl", texts[cut:] + texts[:1])
        items.append(str(folder / str(index)))
    flags = {"data": items, "streaming": rng.random() < 0.4, "eval_tokens": rng.choice([40, 10_000])}
    if len(items) > 1 and rng.random() < 0.7:
        flags["mix"] = [1, rng.randint(1, 9)]
    elif not flags["streaming"]:
        flags["dedup"] = rng.random() < 0.3
    return flags | {"block_size": 16, "batch_size": 2}


def as_stored(corpus, flags):
    corpus = from_dict(Corpus, json.loads(json.dumps(asdict(corpus))))
    recipe = SimpleNamespace(block_size=16, batch_size=2)
    return SimpleNamespace(settings=flags, state=SimpleNamespace(data=corpus, progress=Progress(), recipe=recipe))


@pytest.mark.parametrize("seed", [0, 1, 2, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 30))])
def test_no_run_validates_on_what_it_or_an_ancestor_trained_on(tmp_path, monkeypatch, seed):
    monkeypatch.setattr("argonne.data.stream.WINDOW_CHARS", 3000)
    rng = random.Random(seed)
    tokenizer = wide_tokenizer()
    is_released = seed % 3 == 2
    pool = LONG if seed % 3 == 1 else SHORT[:120] + LONG[: 0 if is_released else 1]
    flags = random_flags(rng, tmp_path / "first", pool)
    if is_released:
        flags["recipe_version"] = 2
    if seed % 4 == 3:
        flags["val_data"] = [str(write_jsonl(tmp_path / "v.jsonl", SHORT[-5:]))]
    corpus, _ = prepare_data(flags, tokenizer)
    trained = trained_on(corpus)
    ever_validated = set()
    for generation in range(3):
        parent = as_stored(corpus, flags)
        flags = random_flags(rng, tmp_path / str(generation), [*pool, *SHORT[-5 - generation :]])
        if rng.random() < 0.3:
            flags["data"] = parent.settings["data"]
            flags["mix"] = parent.settings.get("mix")
        if rng.random() < 0.7 or flags["data"] == parent.settings["data"]:
            corpus, _ = branch_data(flags | {"branch_from": "parent"}, tokenizer, parent)
        else:
            ancestor = parent_data(parent.state.data, parent.settings, flags, tokenizer)
            corpus, _ = prepare_data(flags, tokenizer, parent=ancestor)
        trained |= trained_on(corpus)
        validated = validated_on(corpus)
        assert validated.isdisjoint(trained)
        ever_validated |= validated
        resumed, _ = resumed_data(flags, tokenizer, as_stored(corpus, flags))
        assert (resumed.holdout, validated_on(resumed)) == (corpus.holdout, validated)
    assert ever_validated


@pytest.mark.parametrize("texts", [some_documents(80), [prose(3000)]], ids=["short", "long"])
def test_any_tokenizer_format_and_order_holds_out_the_same_text(tmp_path, small_pieces, texts):
    def held_text(path, tokenizer, **options):
        corpus, _ = prepare(path, using=tokenizer, **options)
        return b"".join(tokenizer.token_bytes[held_out(corpus, tokenizer)]).split(), corpus.holdout

    tokenizer = own_tokenizer()
    rows = write_jsonl(tmp_path / "a.jsonl", texts)
    expected = held_text(rows, tokenizer)
    ids = [id_ for text in texts for id_ in (*tokenizer.encode(text), tokenizer.end_id)]
    np.save(tmp_path / "a.npy", np.array(ids, np.uint16))
    assert len(expected[0]) > 20
    assert held_text(write_jsonl(tmp_path / "b.jsonl", texts[::-1]), tokenizer, streaming=True) == expected
    assert held_text(tmp_path / "a.npy", tokenizer) == expected
    assert held_text(rows, family_tokenizer("metaspace"))[1] == expected[1] or len(texts) == 1
    assert prepare(rows)[0].holdout == expected[1]


def test_text_before_a_long_document_moves_only_its_first_cuts():
    text = prose(20_000).encode()
    cuts = set(passages.find_cuts(text, 0, len(text), 1024))
    moved = {cut - 777 for cut in passages.find_cuts(b"x" * 777 + text, 0, len(text) + 777, 1024)}
    assert len(cuts) > 100 and max(cuts ^ moved, default=0) < len(text) // 5
    assert {text[cut] for cut in cuts} == {ord("\n")}


@both_ways
def test_a_file_of_val_data_is_left_out_of_its_folder(tmp_path, monkeypatch, streaming):
    monkeypatch.setattr("argonne.data.leaks.DEFAULT_EVAL_TOKENS", 1)  # so that hashes cover only its start
    write_jsonl(tmp_path / "d/a.jsonl", SHORT[:50])
    held = write_jsonl(tmp_path / "d/heldout.jsonl", SHORT[50:100])
    corpus, _ = prepare(tmp_path / "d", val_data=held, using=wide_tokenizer(), streaming=streaming, eval_tokens=20)
    assert trained_on(corpus) == ids_in(SHORT[:50])


@both_ways
def test_22_of_50_validation_documents_in_the_data_are_left_out_and_counted(tmp_path, streaming):
    data = write_jsonl(tmp_path / "a.jsonl", SHORT[:100])
    held = write_jsonl(tmp_path / "v.jsonl", SHORT[78:128])
    corpus, _ = prepare(data, val_data=held, using=wide_tokenizer(), streaming=streaming)
    assert (trained_on(corpus), validated_on(corpus)) == (ids_in(SHORT[:78]), ids_in(SHORT[78:128]))
    assert "left out: 22 documents" in corpus.describe()
    with pytest.raises(UserError, match=r"all of .*v\.jsonl is text that is scored"):
        prepare(held, val_data=held, using=wide_tokenizer(), streaming=streaming)


def test_a_branch_may_lower_the_threshold_and_never_raises_it(tmp_path):
    def branch(texts, parent, eval_tokens):
        options = DataOptions((str(write_jsonl(tmp_path / "a.jsonl", texts)),), eval_tokens=eval_tokens)
        return prepare_corpus(options, wide_tokenizer(), parent=parent)[0]

    first = branch(SHORT, None, 10_000)
    held = [text for text in SHORT if ids_in([text]) <= validated_on(first)]
    assert 13 <= len(held) <= 17
    with pytest.raises(UserError, match="is text that is scored"):
        branch(held[:1], first, 10_000)
    unheld = branch([text for text in SHORT if text not in held], first, 10_000)
    assert validated_on(unheld) == validated_on(first)
    lower = branch(SHORT, first, 20)
    assert set() < validated_on(lower) < validated_on(first)
    assert validated_on(branch(SHORT, lower, 10_000)) == validated_on(lower)


def test_5_kb_before_a_streamed_file_stop_the_stream_by_its_name(tmp_path, small_pieces):
    path = write_jsonl(tmp_path / "a.jsonl", SHORT)
    corpus, tokenizer = prepare(path, using=wide_tokenizer(), streaming=True)
    batches = corpus.batches(tokenizer, 8, 1, 0, None)
    next(batches)
    path.write_text(write_jsonl(tmp_path / "b.jsonl", LONG[:2]).read_text() + path.read_text())
    with pytest.raises(UserError, match=r"a\.jsonl has changed while it was being streamed"):
        for _ in range(100):
            next(batches)


@pytest.mark.parametrize("version", [2, 3])
def test_an_emptied_file_of_holdouts_is_rebuilt(tmp_path, cache, monkeypatch, version):
    monkeypatch.setattr(passage_index, "_CACHED_TOKENS", 0)
    options = DataOptions((str(write_jsonl(tmp_path / "a.jsonl", 2 * LONG)),))
    corpus, tokenizer = prepare_corpus(options, wide_tokenizer(), version=version)
    expected = validated_on(corpus)
    files = [path for path in cache.glob("holdouts/*") if not path.suffix]
    for path in files:
        path.write_bytes(b"")
    again, _ = prepare_corpus(options, tokenizer, corpus)
    assert files and (again, validated_on(again)) == (corpus, expected)


@pytest.mark.parametrize("name", [passage_index.PASSAGES, passage_index.LOWEST_PASSAGES])
@pytest.mark.parametrize("damage", [bytes, lambda size: b"", None], ids=["zeroed", "emptied", "deleted"])
def test_a_damaged_index_changes_no_batch(tmp_path, monkeypatch, name, damage):
    for module in (holdout, passages, passage_index):
        monkeypatch.setattr(module, "LOWEST", 64)
    corpus, tokenizer = prepare(write_jsonl(tmp_path / "a.jsonl", SHORT), using=wide_tokenizer())
    expected = validated_on(corpus)
    path = Path(corpus.sources[0].folder, name)
    if damage:
        path.write_bytes(damage(path.stat().st_size))
    else:
        path.unlink()
    if name == passage_index.PASSAGES:
        path.with_name(passage_index.LOWEST_PASSAGES).unlink()
    again, _ = prepare(tmp_path / "a.jsonl", using=tokenizer)
    assert expected and (again, validated_on(again)) == (corpus, expected)
    assert trained_on(again) == ids_in(SHORT) - expected


def test_a_large_store_gives_its_first_batch_from_its_lowest_hashes_alone(tmp_path, monkeypatch):
    for module in (holdout, passages, passage_index):
        monkeypatch.setattr(module, "LOWEST", 64)
    monkeypatch.setattr("argonne.data.store.base.CHECK_WHOLE_BYTES", 0)
    monkeypatch.setattr("argonne.data.store.overlap.SAMPLE_TOKENS", 100)
    monkeypatch.setattr("argonne.data.store.dataset._READ_TOKENS", 100)
    for index in range(3):
        write_jsonl(tmp_path / f"d/{index}.jsonl", SHORT[index::3])
    folder = prepare(tmp_path / "d", using=wide_tokenizer())[0].sources[0].folder
    Path(folder, passage_index.PASSAGES).unlink()
    read = []
    real = ShardedArray.__getitem__
    monkeypatch.setattr(ShardedArray, "__getitem__", lambda *given: read.append(real(*given)) or read[-1])
    corpus, tokenizer = prepare(folder)
    assert targets_of([batch for batch, _ in take(corpus, tokenizer, 1)])
    assert sum(map(len, read)) < corpus.train_tokens // 5


def index_of(corpus):
    return Path(corpus.sources[0].folder, passage_index.PASSAGES).read_bytes()


def test_shards_and_interruptions_inside_a_document_leave_its_passages_as_they_are(tmp_path, cache, monkeypatch):
    monkeypatch.setattr("argonne.data.store.tokenize.BATCH_CHARS", 20_000)
    monkeypatch.setattr("argonne.data.readers.text.BLOCK_BYTES", 1000)
    (path := tmp_path / "a.txt").write_text(prose(20_000))
    whole, tokenizer = prepare(path, using=own_tokenizer())
    expected = index_of(whole)
    assert len(expected) > 5 * passages.PASSAGE.itemsize

    shutil.rmtree(cache)
    advance = write._advance

    def interrupt(writer, before, *others):
        if before.counts.tokens:
            raise KeyboardInterrupt
        return advance(writer, before, *others)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(write, "_advance", interrupt)
        prepare(path, using=tokenizer)
    assert index_of(prepare(path, using=tokenizer)[0]) == expected

    shutil.rmtree(cache)
    monkeypatch.setattr(parts, "SHARD_BYTES", 25_000)
    sharded, _ = prepare(path, using=tokenizer)
    assert len(sharded.sources[0].store.manifest.shards) > 1 and index_of(sharded) == expected
