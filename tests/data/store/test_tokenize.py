import json
from pathlib import Path

import pytest

from argonne import files
from argonne.data.options import ReadOptions
from argonne.data.readers import documents
from argonne.data.store import parts, tokenize, write
from argonne.data.store.tokenize import estimate_size
from argonne.errors import UserError
from argonne.prepare import summarize
from tests.data.samples import (
    family_tokenizer,
    ids_of,
    own_tokenizer,
    prepare,
    prose,
    some_documents,
    stored_ids,
    wide_tokenizer,
    write_jsonl,
)

pytestmark = pytest.mark.usefixtures("cache")


@pytest.mark.parametrize("family", ["own", "prepend", "metaspace", "prefix space", "digit groups"])
def test_a_long_document_has_the_tokens_it_has_whole(tmp_path, small_pieces, family):
    tokenizer = own_tokenizer() if family == "own" else family_tokenizer(family)
    texts = [prose(3000), "雪雪🙂。" * 300, "river" * 200 + " " * 500 + "1999" * 200 + "\n" * 300 + prose(100)]
    for index, text in enumerate(texts):
        (tmp_path / f"{index}.txt").write_text(text)
    for path in (tmp_path / "*.txt", write_jsonl(tmp_path / "a.jsonl", texts)):
        corpus, _ = prepare(path, using=tokenizer)
        assert stored_ids(corpus) == ids_of(texts, tokenizer)
        assert (summarize(corpus)["documents"], summarize(corpus)["text_bytes"]) == (3, len("".join(texts).encode()))


def test_text_with_no_word_ends_is_still_cut_and_loses_nothing(small_pieces, monkeypatch):
    monkeypatch.setattr(documents, "_LONGEST_WORD", 500)
    text, tokenizer = "riverstone" * 1000, own_tokenizer()
    chunks = list(documents.split_document([(text, 0, 1)], documents.FileOffset(), tokenizer, version=3))
    assert max(chunk.size for chunk in chunks) < 1000
    assert tokenize.encode(chunks, tokenizer).ids.tolist() == ids_of([text], tokenizer)


@pytest.mark.parametrize(("size", "width"), [(65_536, 2), (65_537, 4)])
def test_the_id_width_fits_the_vocabulary(tmp_path, size, width):
    corpus, _ = prepare(write_jsonl(tmp_path / "a.jsonl", [f"w7 w{size - 1}"]), using=wide_tokenizer(size))
    assert stored_ids(corpus) == [7, size - 1, 2]
    assert Path(corpus.sources[0].folder, "tokens.bin").stat().st_size == 3 * width


def test_token_ids_are_documents_and_are_checked(tmp_path):
    tokenizer = family_tokenizer("prepend")
    path = write_jsonl(tmp_path / "a.jsonl", [[7, 8], [1, 9, 2], []], "input_ids")
    assert stored_ids(prepare(path, using=tokenizer)[0]) == [1, 7, 8, 2, 1, 9, 2]
    for ids, message in [([7, 200], "id 200 is outside"), ([-1], "id -1 is outside"), ([1.5], "it holds neither")]:
        with pytest.raises(UserError, match=f"line 2: {message}"):
            prepare(write_jsonl(path, [[7], ids], "input_ids"), using=tokenizer)


def test_the_key_covers_content_reading_and_tokenizer_but_not_paths(tmp_path):
    texts, tokenizer = some_documents(10), own_tokenizer()
    path = write_jsonl(tmp_path / "a.jsonl", texts)
    first = prepare(path, using=tokenizer)[0]
    assert (
        prepare(write_jsonl(tmp_path / "b/c.jsonl", texts), using=tokenizer)[0].sources[0].folder
        == first.sources[0].folder
    )
    other = family_tokenizer("metaspace")
    assert stored_ids(prepare(path, using=other)[0]) == ids_of(texts, other)
    assert stored_ids(prepare(path, using=tokenizer, max_documents=3)[0]) == ids_of(texts[:3], tokenizer)
    edited = prepare(write_jsonl(path, texts[::-1]), using=tokenizer)[0]
    assert stored_ids(edited) == ids_of(texts[::-1], tokenizer)
    assert edited.fingerprint != first.fingerprint


def test_shards_divide_the_documents_and_the_skips(tmp_path):
    texts, tokenizer = some_documents(9), own_tokenizer()
    write_jsonl(tmp_path / "d/0.jsonl", [None, *texts[:4], ""])
    write_jsonl(tmp_path / "d/1.jsonl", [*texts[4:], None])
    shards = [prepare(tmp_path / "d", using=tokenizer, skip_documents=n, max_documents=4)[0] for n in (0, 4, 8)]
    assert [stored_ids(shard) for shard in shards] == [ids_of(texts[n : n + 4], tokenizer) for n in (0, 4, 8)]
    assert [summarize(shard)["skipped"] for shard in shards] == [1, 1, 1]
    with pytest.raises(UserError, match="no documents after the first 9"):
        prepare(tmp_path / "d", using=tokenizer, skip_documents=9)


@pytest.mark.parametrize("failure", [KeyboardInterrupt, SystemError])
def test_an_interrupted_prepare_goes_on_where_it_stopped(tmp_path, small_pieces, monkeypatch, failure):
    write_jsonl(tmp_path / "d/0.jsonl", [*some_documents(20), None, prose(600), "", *some_documents(9)])
    (tmp_path / "d/1.txt").write_text(prose(900))
    monkeypatch.setattr(parts, "UNGROUPED_FILES", 0)
    whole = prepare(tmp_path / "d", using=own_tokenizer(), cache_dir=tmp_path / "whole")[0]
    advance, calls = write._advance, []

    def fail_every_fourth(*arguments):
        calls.append(None)
        if len(calls) % 4 == 0:
            raise failure
        return advance(*arguments)

    monkeypatch.setattr(write, "_advance", fail_every_fourth)
    monkeypatch.setattr(write, "SAVE_EVERY_S", 0 if failure is SystemError else 1e9)
    for _ in range(20):
        try:
            resumed = prepare(tmp_path / "d", using=own_tokenizer())[0]
            break
        except failure:
            with next(tmp_path.glob("cache/stores/*.partial/tokens.bin")).open("ab") as file:
                file.write(b"written after the last save")
    assert len(calls) > 12
    for name in ("tokens.bin", "spare.bin", "documents.bin", "files.json", "store.json"):
        assert Path(resumed.sources[0].folder, name).read_bytes() == Path(whole.sources[0].folder, name).read_bytes()


def test_a_store_that_will_not_fit_is_refused_before_tokenizing(tmp_path, monkeypatch, cache):
    monkeypatch.setattr(files, "free_space", lambda path: 100)
    with pytest.raises(UserError, match=r"will take about .* has 100 B free"):
        prepare(write_jsonl(tmp_path / "a.jsonl", some_documents(50)), using=own_tokenizer())
    assert not list(cache.rglob("tokens.bin"))


def test_the_size_of_a_text_file_s_first_documents_is_not_that_of_the_file(tmp_path):
    texts = some_documents(1000)
    (tmp_path / "a.txt").write_text("@@".join(texts))
    reading = ReadOptions(separator="@@", max_documents=200, version=3)
    _, tokens = estimate_size([tmp_path / "a.txt"], reading, own_tokenizer())
    assert tokens == pytest.approx(len(ids_of(texts[:200], own_tokenizer())), rel=0.15)


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.json"])
def test_the_size_is_estimated_from_the_start(tmp_path, monkeypatch, name):
    monkeypatch.setattr("argonne.data.store.tokenize._HEAD_CHARS", 20_000)
    texts, path = some_documents(1000), tmp_path / name
    write_jsonl(tmp_path / "a.jsonl", texts)
    (tmp_path / "a.txt").write_text("\n".join(texts), "utf-16")
    (tmp_path / "a.json").write_text(json.dumps(texts, ensure_ascii=False))
    tokens = estimate_size([path], ReadOptions(), own_tokenizer())[1]
    assert tokens == pytest.approx(len(ids_of(texts, own_tokenizer())), rel=0.15)
