"""Every tokenizer, store and stream is validated on the same text, and the hash tells when it isn't."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from argonne.data.corpus import prepare_corpus
from argonne.data.options import DataOptions
from argonne.data.scored_text import text_hash, tokens_within
from tests.data.samples import ids_of, own_tokenizer, prose, some_documents, targets_of, write_jsonl
from tests.inference.spelling import byte_tokenizer, sentencepiece_tokenizer

BYTES = byte_tokenizer()


def text_of(ids, tokenizer):
    return tokenizer.backend.decode(list(ids), skip_special_tokens=True)


def hash_of(documents, tokenizer=BYTES):
    return text_hash([np.array(ids_of(documents, tokenizer))], tokenizer)


@given(st.integers(0, 99), st.integers(12, 900))
def test_two_vocabularies_are_cut_at_the_same_place(seed, size):
    documents = some_documents(8, seed)
    texts = set()
    for tokenizer in (BYTES, own_tokenizer()):
        ids = np.array(ids_of(documents, tokenizer))
        texts.add(text_of(ids[: tokens_within(np.array_split(ids, 5), tokenizer, size)], tokenizer))
    (text,) = texts
    whole = "".join(documents)
    assert whole.startswith(text)
    assert min(size, len(whole.encode())) - 30 < len(text.encode()) <= size


def test_text_with_no_spaces_is_cut_at_the_size():
    assert tokens_within([np.array(BYTES.encode("acgt" * 900))], BYTES, 2001) == 2001


def test_the_hash_follows_the_documents_and_not_their_order_or_their_tokens():
    documents = some_documents(5)
    expected = hash_of(documents)
    assert hash_of(documents[::-1], own_tokenizer()) == hash_of(documents, sentencepiece_tokenizer()) == expected
    for other in (documents[1:], [*documents, documents[0]], [documents[0][::-1], *documents[1:]]):
        assert hash_of(other) != expected


def validated(tmp_path, tokenizer, version, streaming=False):
    """The labels of each curve, by its name."""
    (tmp_path / "long.txt").write_text(prose(900), encoding="utf-8")
    items = (str(tmp_path / "long.txt"), str(write_jsonl(tmp_path / "short.jsonl", ["one", "two"])))
    data = (str(write_jsonl(tmp_path / "train.jsonl", some_documents(9, seed=5))),)
    options = DataOptions(data, items, eval_tokens=200, streaming=streaming)
    corpus, _ = prepare_corpus(options, tokenizer, version=version)
    return {name: targets_of([batch]) for name, batch in corpus.validation(tokenizer, 8, 1000)}


@pytest.mark.parametrize("streaming", [False, True])
def test_each_item_of_val_data_is_scored_apart_on_the_same_text_for_any_tokenizer(tmp_path, streaming):
    found = [
        {name: text_of(ids, tokenizer) for name, ids in validated(tmp_path, tokenizer, 3, streaming).items()}
        for tokenizer in (BYTES, own_tokenizer())
    ]
    assert found[0] == found[1]
    assert found[0][str(tmp_path / "short.jsonl")] == "onetwo"
    assert 380 < len(found[0][str(tmp_path / "long.txt")].encode()) <= 400


def test_a_released_run_still_pools_its_items_and_counts_tokens(tmp_path):
    (ids,) = validated(tmp_path, own_tokenizer(), version=2).values()
    assert ids == own_tokenizer().encode(prose(900))[:200]
