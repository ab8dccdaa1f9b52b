"""Repeated documents, and validation text that is also trained on. The references are Python's sets."""

import json
import random
import shutil
from collections import Counter
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from argonne import prepare as command
from argonne.data.corpus import prepare_corpus
from argonne.data.options import DataOptions
from argonne.data.store import duplicates, overlap
from argonne.data.tokenizer.files import save_tokenizer
from argonne.errors import UserError
from tests.data.samples import (
    held_out,
    ids_of,
    own_tokenizer,
    prepare,
    prose,
    stored_ids,
    take,
    targets_of,
    wide_tokenizer,
    write_jsonl,
)

pytestmark = pytest.mark.usefixtures("cache")

both_ways = pytest.mark.parametrize("streaming", [False, True], ids=["store", "stream"])
with_fixtures = settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=5, deadline=None)


def paragraph(number, words=20):
    """No two have a word in common, so a token says where it is from."""
    return " ".join(f"w{5 + 20 * number + index}" for index in range(words))


def trained_on(corpus, tokenizer):
    batches = take(corpus, tokenizer, 3 * corpus.sequences_per_epoch(64), 64)
    return set(targets_of([batch for batch, _ in batches])) - {2}


def test_100_paragraphs_ten_times_are_900_duplicates(tmp_path, capsys):
    texts = [prose(30, seed) for seed in range(100)]
    save_tokenizer(own_tokenizer(), tmp_path / "tokenizer")

    def report(documents, *flags):
        path = write_jsonl(tmp_path / "a.jsonl", documents)
        command.main(["--data", str(path), "--tokenizer", str(tmp_path / "tokenizer"), "--json", *flags])
        return json.loads(capsys.readouterr().out)

    kept, dropped, clean = report(10 * texts), report(10 * texts, "--dedup"), report(texts)
    assert [(run["documents"], run["duplicates"]) for run in (kept, dropped, clean)] == [
        (1000, 900),
        (100, 900),
        (100, 0),
    ]
    for name in ("sha256", "tokens", "text_bytes", "lengths"):
        assert dropped[name] == clean[name]


@both_ways
@pytest.mark.parametrize("order", ["rounds", "together", "shuffled"])
def test_no_held_out_document_is_trained_on_and_all_the_others_are(tmp_path, streaming, order):
    numbers = sorted(10 * list(range(100))) if order == "together" else 10 * list(range(100))
    random.Random(0).shuffle(numbers if order == "shuffled" else [])
    path = write_jsonl(tmp_path / "a.jsonl", map(paragraph, numbers))
    corpus, tokenizer = prepare(path, using=wide_tokenizer(), streaming=streaming)
    held = set(held_out(corpus, tokenizer)) - {2}
    assert 20 <= len(held) <= 120
    assert trained_on(corpus, tokenizer) == set(range(5, 2005)) - held
    assert prepare(path, using=tokenizer, streaming=streaming, known=corpus)[0] == corpus


def test_a_run_of_the_release_keeps_its_leaking_holdout(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", map(paragraph, 10 * list(range(100))))
    options = DataOptions(data=(str(path),))
    known, tokenizer = prepare_corpus(options, wide_tokenizer(), version=1)
    assert (known.train_tokens, known.val_tokens) == (21_000 - 1050, 1050)
    assert prepare_corpus(options, tokenizer, known)[0] == known


@both_ways
def test_what_one_source_holds_out_no_other_trains_on(tmp_path, streaming):
    first = write_jsonl(tmp_path / "a.jsonl", map(paragraph, range(100)))
    second = write_jsonl(tmp_path / "b.jsonl", map(paragraph, reversed(range(100))))
    corpus, tokenizer = prepare(first, second, mix=[1, 1], using=wide_tokenizer(), streaming=streaming)
    assert trained_on(corpus, tokenizer) == set(range(5, 2005)) - set(held_out(corpus, tokenizer))
    assert len({name for name, _ in corpus.validation(tokenizer, 8, 4)}) == 2


@with_fixtures
@given(st.lists(st.lists(st.integers(0, 30), min_size=2, max_size=70), min_size=1, max_size=2), st.booleans())
def test_short_and_long_repeats_across_blocks_and_sources(tmp_path, small_pieces, monkeypatch, sources, released):
    monkeypatch.setattr(duplicates, "BLOCK_DOCUMENTS", 8)
    monkeypatch.setattr(duplicates, "_COPIED_TOKENS", 50)
    tokenizer = wide_tokenizer()
    sources = [[40 + 5 * index, *numbers] for index, numbers in enumerate(sources)]  # each has one of its own
    texts = [[paragraph(5 * number, 20 if number % 5 else 100) for number in numbers] for numbers in sources]
    paths = [write_jsonl(tmp_path / f"{index}.jsonl", source) for index, source in enumerate(texts)]
    stores = [prepare(path, using=tokenizer)[0].sources[0].folder for path in paths]
    if released:
        stores = [shutil.copytree(store, f"{store}-old", dirs_exist_ok=True) for store in stores]
        for store in stores:
            Path(store, "documents.bin").unlink()
    everything = [text for source in texts for text in source]

    corpus, _ = prepare(*stores)
    assert corpus.duplicates == len(everything) - len(set(everything))
    held, counts = set(held_out(corpus, tokenizer)) - {2}, Counter(ids_of(everything, tokenizer))
    trained = Counter(
        np.concatenate([ids for source in corpus.sources for ids in source.train_ids(tokenizer)]).tolist()
    )
    assert {id_: count for id_, count in trained.items() if id_ != 2} == {
        id_: count for id_, count in counts.items() if id_ != 2 and id_ not in held
    }

    distinct, _ = prepare(*stores, dedup=True)
    ids = [id_ for source in distinct.sources for id_ in stored_ids(prepare(source.folder)[0])]
    assert ids == ids_of(dict.fromkeys(everything), tokenizer)


@pytest.mark.parametrize("values", [3, 500, 10**6])
def test_the_sort_on_disk_finds_what_a_set_finds(tmp_path, monkeypatch, values):
    monkeypatch.setattr(duplicates, "BLOCK_DOCUMENTS", 8)
    monkeypatch.setattr(duplicates, "_MAX_BUCKETS", 11)
    hashes = np.random.default_rng(0).integers(values, size=1500).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    tables = np.split(hashes.view([("hash", "<u8")]), [701, 704])
    repeats = duplicates.find_repeats(tables, [values], tmp_path)
    found = np.flatnonzero(np.concatenate([one.mask(0, len(one.table)) for one in repeats]))
    first = {value: number for number, value in reversed(list(enumerate(hashes.tolist())))}
    assert found.tolist() == sorted(set(range(1500)) - set(first.values()))
    assert sum(one.count() for one in repeats) == len(found)
    assert not list(tmp_path.glob("duplicates/*/*"))
    (saved,) = tmp_path.glob(f"duplicates/{'?' * 24}")
    saved.write_bytes(bytes(saved.stat().st_size))
    assert sum(one.count() for one in duplicates.find_repeats(tables, [values], tmp_path)) == len(found)


def test_a_store_without_duplicates_holds_out_whole_documents_and_resumes_alone(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", map(paragraph, sorted(2 * list(range(190)))))
    corpus, tokenizer = prepare(path, using=wide_tokenizer(), dedup=True, eval_tokens=105)
    documents = [list(ids) for is_end, ids in groupby(held_out(corpus, tokenizer), (2).__eq__) if not is_end]
    assert {(ids[0] % 20, len(ids)) for ids in documents} == {(5, 20)} and 4 <= len(documents) <= 5
    path.unlink()
    assert prepare(path, using=tokenizer, dedup=True, eval_tokens=105, known=corpus)[0] == corpus


def test_what_dedup_cannot_do_is_refused(tmp_path):
    paths = [write_jsonl(tmp_path / name, map(paragraph, range(5))) for name in ("a.jsonl", "b.jsonl")]
    with pytest.raises(UserError, match=r"leaves nothing of .*b\.jsonl"):
        prepare(*paths, mix=[1, 1], using=wide_tokenizer(), dedup=True)
    with pytest.raises(UserError, match="a stream doesn't"):
        prepare(*paths, dedup=True, streaming=True)


@both_ways
def test_validation_data_that_is_trained_on_is_measured_and_warned_of(tmp_path, streaming, capsys):
    path = write_jsonl(tmp_path / "v.jsonl", map(paragraph, range(50)))
    changed = write_jsonl(tmp_path / "c.jsonl", [f"w4000 {paragraph(number, 18)} w4001" for number in range(50)])
    assert prepare(path, val_data=changed, using=wide_tokenizer(), streaming=streaming)[0].val_overlap == 18 / 21
    assert "warning: 86% of the validation text" in capsys.readouterr().err
    # One 13-gram is shared, and one 12-gram.
    other = write_jsonl(tmp_path / "o.jsonl", [f"w4000 {paragraph(3, 13)} w4001 {paragraph(7, 12)} w4002"])
    corpus, _ = prepare(path, val_data=other, using=wide_tokenizer(), streaming=streaming)
    assert corpus.val_overlap == 13 / 29 and "44.8% of the validation text" in corpus.describe()
    assert "warning" not in capsys.readouterr().err


def test_repeats_inside_one_document_are_warned_of(tmp_path, capsys):
    (tmp_path / "a.txt").write_text("\n\n".join(map(paragraph, 10 * list(range(20)))))
    prepare(tmp_path / "a.txt", using=wide_tokenizer())
    assert "of the validation text is in the training text" in capsys.readouterr().err


@pytest.mark.parametrize("cached", [0, 10**9])
def test_overlaps_are_those_of_a_set_of_13_grams(tmp_path, cache, monkeypatch, cached):
    monkeypatch.setattr(overlap, "_BLOCK_TOKENS", 17)
    monkeypatch.setattr(overlap, "_CACHED_TOKENS", cached)
    rng = np.random.default_rng(0)
    train, texts = rng.integers(5, 7, 2000), [rng.integers(5, 7, length) for length in (40, 5, 13, 0, 90)]
    path = write_jsonl(tmp_path / "a.jsonl", [train.tolist()], "input_ids")
    corpus, tokenizer = prepare(path, val_data=write_jsonl(tmp_path / "v.jsonl", ["w9"]), using=wide_tokenizer())
    grams = {tuple(train[start : start + 13]) for start in range(2000)}
    expected = [
        [
            any(
                tuple(text[start : start + 13]) in grams
                for start in range(max(0, at - 12), min(at, len(text) - 13) + 1)
            )
            for at in range(len(text))
        ]
        for text in texts
    ]
    assert 0 < sum(map(sum, expected)) < 140
    assert [found.tolist() for found in overlap.overlapping(texts, corpus.sources, tokenizer, cache)] == expected
