"""Tokenizers that others made: what they would lose, which token ends a document, and how many bytes they stand for."""

import json
from dataclasses import replace

import pytest
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers

from argonne.data.chat.conversations import prepare_conversations
from argonne.data.chat.options import ChatOptions
from argonne.data.chat.template import encode_chat_prompt
from argonne.data.corpus import prepare_corpus, scoring_batches
from argonne.data.options import DataOptions
from argonne.data.tokenizer import Tokenizer
from argonne.data.tokenizer.files import load_tokenizer, save_tokenizer
from argonne.data.tokenizer.settings import is_same_tokenizer
from argonne.errors import UserError
from argonne.inference.scores import Score
from tests.data.samples import ids_of, own_tokenizer, prepare, some_documents, stored_ids, targets_of, write_jsonl

pytestmark = pytest.mark.usefixtures("cache")

BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
LATIN = [*map(chr, range(33, 127)), "\n"]


def bpe(tokens, **options):
    vocabulary = {token: id_ for id_, token in enumerate(["<unk>", "<s>", "</s>", *tokens])}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, [], **options))
    backend.add_special_tokens(["<unk>", "<s>", "</s>"])
    return backend


def options_for(path, **options):
    return DataOptions(data=(str(path),), **options)


@pytest.mark.parametrize("streaming", [False, True])
def test_characters_that_would_vanish_are_shown(tmp_path, streaming):
    backend = bpe(LATIN)
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = Tokenizer(backend.to_str(), end_id=2)
    texts = [f"plain\x00 words {number}" for number in range(30)]
    prepare(write_jsonl(tmp_path / "a.jsonl", texts), using=tokenizer, streaming=streaming)
    path = write_jsonl(tmp_path / "a.jsonl", [*texts, "he said привет"])
    with pytest.raises(UserError, match=r"a\.jsonl has characters .*'привет'.*--tokenizer"):
        prepare(path, using=tokenizer, streaming=streaming)
    prepare_corpus(options_for(path, streaming=streaming), tokenizer, version=2)  # such a run goes on as it began


def test_characters_that_would_vanish_from_a_conversation_are_shown(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"prompt": "Hello?", "completion": "Да"}))
    tokenizer = Tokenizer(bpe([*LATIN, " "]).to_str(), end_id=2)
    with pytest.raises(UserError, match=r"line 1 has characters .*'Да'"):
        prepare_conversations(options_for(tmp_path / "a.jsonl"), ChatOptions(), tokenizer, 64)


def test_bytes_or_an_unknown_token_lose_nothing_in_silence():
    for backend in (bpe(BYTES, byte_fallback=True), bpe(LATIN, unk_token="<unk>")):
        Tokenizer(backend.to_str(), end_id=2).check_characters("привет", "a.txt")


@pytest.mark.parametrize("begin_id", [None, 1])
@pytest.mark.parametrize("kind", ["prepend", "metaspace", "▁ as bytes", "prefix space", "no prefix"])
def test_bits_per_byte_divide_by_the_text_s_bytes(tmp_path, kind, begin_id):
    backend = bpe(BYTES + LATIN + ["▁"] * (kind != "▁ as bytes"), byte_fallback=True)
    if kind == "prepend":
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    elif kind == "prefix space":
        backend = bpe(pre_tokenizers.ByteLevel.alphabet())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never" if kind == "no prefix" else "first")
    tokenizer = Tokenizer(backend.to_str(), end_id=2, begin_id=begin_id)
    texts = ["文 斁", *some_documents(30)]  # the last two bytes of 斁 are those of ▁
    batches = scoring_batches(options_for(write_jsonl(tmp_path / "a.jsonl", texts)), tokenizer, 16, 3)
    assert sum(Score.of(0.0, batch, tokenizer).bytes for batch in batches) == len("".join(texts).encode())


@pytest.fixture
def base(tmp_path):
    """Its tokenizer ends a turn with id 3, and its config.json a document with id 2."""
    template = "{% for message in messages %}{{ message.content + eos_token }}{% endfor %}"
    definition = own_tokenizer().definition.replace("<unk>", "<|im_end|>").replace("<|end_of_text|>", "<|endoftext|>")
    save_tokenizer(Tokenizer(definition, end_id=3, chat_template=template), tmp_path / "base")
    (tmp_path / "base/config.json").write_text('{"eos_token_id": 2}')
    return tmp_path / "base"


def test_documents_end_with_the_model_s_end_token_and_turns_with_the_tokenizer_s(base, tmp_path):
    texts, named = some_documents(20), load_tokenizer(base)
    path = write_jsonl(tmp_path / "a.jsonl", texts)
    corpus, tokenizer = prepare(path, tokenizer=str(base))
    expected = ids_of(texts, own_tokenizer())
    assert stored_ids(corpus) == targets_of(scoring_batches(options_for(path), named, 16, 3)) == expected
    assert (tokenizer.end_id, tokenizer.stop_ids) == (2, (3,))
    assert prepare(corpus.sources[0].folder, tokenizer=str(base))[1] == tokenizer
    save_tokenizer(tokenizer, tmp_path / "out")
    for one in (named, tokenizer, load_tokenizer(tmp_path / "out")):
        assert encode_chat_prompt(one, [{"role": "user", "content": "a"}]) == [*named.encode("a"), 3]
        assert is_same_tokenizer(named, one)


def test_an_earlier_release_s_run_and_store_keep_their_end_token(base, tmp_path):
    texts = some_documents(20)
    options = options_for(write_jsonl(tmp_path / "a.jsonl", texts), tokenizer=str(base))
    corpus, _ = prepare_corpus(options, version=2)
    expected = ids_of(texts, replace(own_tokenizer(), end_id=3))
    assert stored_ids(corpus) == stored_ids(prepare(corpus.sources[0].folder, tokenizer=str(base))[0]) == expected


def test_a_config_s_default_id_is_no_end_token(base, tmp_path):
    (base / "config.json").write_text('{"eos_token_id": 1}')
    assert prepare(write_jsonl(tmp_path / "a.jsonl", some_documents(20)), tokenizer=str(base))[1].end_id == 3
