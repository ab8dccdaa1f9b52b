"""Tokenizing each distinct word once, against `tokenizers` on each whole text."""

import random
import sys
from functools import cache
from itertools import pairwise

import numpy as np
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import models, normalizers, pre_tokenizers, trainers

from argonne.data.tokenizer import Tokenizer, words
from argonne.data.tokenizer.patterns import PRE_TOKENIZERS
from tests.data.samples import family_tokenizer, ids_of, own_tokenizer, prepare, some_documents, stored_ids, write_jsonl

PIECES = [*"aAzZ019@[`{_'/.,\0\t\r\n\x1c\x7f\x85\xa0é\u0301рт\u1680\u2003\u2028\u3000雪🙂٣", "'s", "'LL", *[" "] * 6]
TEXTS = st.lists(st.lists(st.sampled_from(PIECES), max_size=30).map("".join), min_size=1, max_size=8)
FAMILIES = pytest.mark.parametrize("name", PRE_TOKENIZERS.values())


@pytest.fixture(autouse=True, scope="module")
def short_batches():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(words, "SHORTEST_BATCH", 1)
        patch.setattr(words, "_WORDS_IN_A_TEXT", 7)
        yield


def pre_tokenizer_of(rules):
    steps = []
    for rule in rules:
        if rule == "Digits":
            steps.append(pre_tokenizers.Digits(individual_digits=True))
        elif rule != "ByteLevel":
            steps.append(pre_tokenizers.Split(tokenizers.Regex(rule), "isolated"))
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex="ByteLevel" in rules)
    return pre_tokenizers.Sequence([*steps, as_bytes])


@cache
def trained(name, has_every_byte=True):
    ((rules, ignore_merges),) = [key for key in PRE_TOKENIZERS if PRE_TOKENIZERS[key] == name]
    backend = tokenizers.Tokenizer(models.BPE(ignore_merges=ignore_merges))
    backend.pre_tokenizer = pre_tokenizer_of(rules)
    alphabet = pre_tokenizers.ByteLevel.alphabet() if has_every_byte else []
    trainer = trainers.BpeTrainer(vocab_size=2000, initial_alphabet=alphabet, special_tokens=["</s>"])
    backend.train_from_iterator(["".join(random.Random(0).choices(PIECES, k=20_000))], trainer)
    return Tokenizer(backend.to_str(), 0)


def edited(tokenizer, edit):
    backend = tokenizers.Tokenizer.from_str(tokenizer.definition)
    edit(backend)
    return Tokenizer(backend.to_str(), 0)


def assert_own_ids(texts, tokenizer):
    assert [ids.tolist() for ids in words.encode_texts(texts, tokenizer)] == list(map(tokenizer.encode, texts))


@FAMILIES
@settings(max_examples=60)
@given(TEXTS)
def test_each_text_gets_its_own_ids(name, texts):
    texts = [*texts, "a few more words, " * 3, *texts]
    assert trained(name).splits_words
    assert words._encode_by_words(texts, trained(name))
    assert_own_ids(texts, trained(name))


@FAMILIES
def test_a_text_is_cut_only_where_its_pre_tokenizer_splits_it(name):
    def split(text):
        return [word for word, _ in trained(name).backend.pre_tokenizer.pre_tokenize_str(text.decode())]

    whitespace = [char for char in map(chr, range(sys.maxunicode)) if char.isspace()]
    data = "".join(random.Random(1).choices([*PIECES * 3, *whitespace, *" " * 30], k=30_000)).encode()
    cuts = np.flatnonzero(words._word_starts(data))
    assert len(cuts) > 3000
    assert [word for start, stop in pairwise([0, *cuts, None]) for word in split(data[start:stop])] == split(data)


def test_a_repeated_word_is_tokenized_once(monkeypatch):
    seen = []
    whole = words._encode_whole
    monkeypatch.setattr(words, "_encode_whole", lambda texts, tokenizer: whole(seen.extend(texts) or texts, tokenizer))
    assert_own_ids([" река течёт, a river" * 50, " a river"], own_tokenizer())
    assert "".join(seen) == " река течёт, a river"


@pytest.mark.parametrize("texts", [["> a", "<think> b"], ["a", "<think", "a", "> b"], ["a </s> b c"]])
def test_an_added_token_is_matched_just_where_the_text_has_it(texts):
    assert_own_ids(texts, edited(trained("qwen2"), lambda backend: backend.add_tokens(["<think>"])))


def test_bytes_without_a_token_shift_no_word():
    assert_own_ids(["a q a z", "z qq a"], trained("smollm", has_every_byte=False))


@pytest.mark.parametrize("family", ["prepend", "metaspace", "prefix space", "normalized"])
def test_other_tokenizers_get_whole_texts(family):
    if family == "normalized":
        tokenizer = edited(trained("qwen2"), lambda backend: setattr(backend, "normalizer", normalizers.NFC()))
    else:
        tokenizer = family_tokenizer(family)
    assert not tokenizer.splits_words
    assert_own_ids(["a river, a\u0301 river"], tokenizer)


def test_a_store_has_the_same_ids(tmp_path, small_pieces):
    texts = [*some_documents(20), " ".join(some_documents(20))]
    corpus, _ = prepare(write_jsonl(tmp_path / "a.jsonl", texts), using=own_tokenizer())
    assert stored_ids(corpus) == ids_of(texts, own_tokenizer())
