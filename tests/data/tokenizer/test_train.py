import copy
import gzip
import pickle

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from argonne.data.corpus import prepare_corpus
from argonne.data.options import DataOptions, ReadOptions
from argonne.data.readers.documents import FileOffset, split_document
from argonne.data.tokenizer import train
from argonne.data.tokenizer.files import load_tokenizer
from argonne.data.tokenizer.train import auto_vocab_size, train_tokenizer
from argonne.errors import UserError
from tests.data.samples import held_out, own_tokenizer, prepare, prose, some_documents, stored_ids, write_jsonl
from tests.interop.tokenizer_kinds import AWKWARD, split_by_regex

pytestmark = pytest.mark.usefixtures("cache")


def test_a_new_tokenizer_has_the_special_tokens_and_every_byte():
    tokenizer = train_tokenizer(["abc abc"], 1000)
    specials = ["<|start_of_text|>", "<pad>", "<|end_of_text|>", "<unk>", "<mask>"]
    assert [tokenizer.backend.id_to_token(id_) for id_ in range(5)] == specials
    assert (tokenizer.vocab_size, tokenizer.end_id, tokenizer.begin_id) == (5 + 256 + 2, 2, None)
    assert tokenizer.decode(tokenizer.encode("a\r\n\n\t雪🙂")) == "a\r\n\n\t雪🙂"


@pytest.mark.parametrize("sentence", ["भारत एक विशाल देश है जिसमें कई भाषाएँ बोली जाती हैं", "ذَهَبَ الوَلَدُ إِلَى المَدْرَسَةِ"])
def test_a_word_keeps_its_combining_marks_unless_an_earlier_release_began_the_run(tmp_path, sentence):
    options = DataOptions(data=(str(write_jsonl(tmp_path / "a.jsonl", [f"{sentence} {n}" for n in range(50)])),))
    new, old = (prepare_corpus(options, version=version)[1] for version in (3, 2))
    assert [new.decode([id_]).strip() for id_ in new.encode(sentence)] == sentence.split()
    assert len(old.encode(sentence)) > 3 * len(sentence.split())


def test_a_long_document_is_not_cut_before_a_mark(small_pieces):
    text = "भाषाएँ,किताबें।\nवृक्षों.\nदेश," * 300
    tokenizer = train_tokenizer([text], 400)
    chunks = list(split_document([(text, 0, 1)], FileOffset(), None, version=3))
    assert len(chunks) > 20
    assert [id_ for chunk in chunks for id_ in tokenizer.encode(train._text(chunk))] == tokenizer.encode(text)


def test_text_without_marks_is_split_as_by_qwen_2_s_pattern_which_ollama_0_24_always_uses():
    qwen = split_by_regex("").backend.pre_tokenizer
    for text in (*AWKWARD[:4], prose(300)):
        assert own_tokenizer().backend.pre_tokenizer.pre_tokenize_str(text) == qwen.pre_tokenize_str(text)


@given(st.text())
def test_any_text_round_trips_and_its_bytes_are_counted(text):
    tokenizer = own_tokenizer()
    assert tokenizer.decode(tokenizer.encode(text)) == text
    assert tokenizer.byte_lengths[tokenizer.encode(text)].sum() == len(text.encode())


def test_a_quoted_end_token_is_text_also_after_reloading(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["it ends with <|end_of_text|>, they say"])
    corpus, tokenizer = prepare(path)
    reloaded = [
        prepare(path)[1],
        prepare(corpus.sources[0].folder)[1],
        load_tokenizer(corpus.sources[0].folder),
        pickle.loads(pickle.dumps(tokenizer)),
        copy.deepcopy(tokenizer),
    ]
    for index, other in enumerate(reloaded):
        ids = stored_ids(prepare(path, using=other, cache_dir=tmp_path / str(index))[0])
        assert ids == stored_ids(corpus)
        assert ids.index(tokenizer.end_id) == len(ids) - 1


def test_the_vocabulary_follows_the_amount_of_text():
    assert [auto_vocab_size(size) for size in (0, 10**6, 10**8, 10**9, 10**12)] == [512, 1024, 8192, 32768, 32768]


@pytest.fixture
def learnt_from(monkeypatch):
    texts = []
    monkeypatch.setattr(
        train, "train_tokenizer", lambda sample, *rest: train_tokenizer(texts.extend(sample) or sample, *rest)
    )
    return texts


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(("documents", "words"), [(1, 300), (1, 3000), (3, 100), (300, 10)])
def test_the_tokenizer_never_sees_the_holdout(tmp_path, small_pieces, learnt_from, documents, words, streaming):
    texts = [" ".join(f"w{10_000 + words * row + word}x" for word in range(words)) for row in range(documents)]
    corpus, tokenizer = prepare(write_jsonl(tmp_path / "a.jsonl", texts), streaming=streaming)
    held = {word for word in tokenizer.decode(held_out(corpus, tokenizer)).split() if len(word) == 7}
    seen = {word for text in learnt_from for word in text.split()}
    assert len(held) > 5 and len(seen) > 0.8 * documents * words
    assert not held & seen


def test_the_tokenizer_sees_all_of_the_data_and_none_of_the_validation_data(tmp_path, learnt_from):
    texts = some_documents(50)
    prepare(write_jsonl(tmp_path / "a.jsonl", texts), val_data=write_jsonl(tmp_path / "b.jsonl", ["unseen"] * 50))
    assert learnt_from == texts


@pytest.mark.parametrize("whole", [True, False])
def test_the_sample_is_bounded_and_drawn_from_all_of_every_file(tmp_path, small_pieces, monkeypatch, whole):
    monkeypatch.setattr(train, "READ_WHOLE_BYTES", 10**9 * whole)
    monkeypatch.setattr(train, "_SAMPLE_POINTS", 40)
    rows = {name: [f"{name}{'early' if row < 500 else 'late'} é words\n" for row in range(1000)] for name in "abcd"}
    (tmp_path / "a.txt").write_text("".join(rows["a"]))
    write_jsonl(tmp_path / "b.jsonl", rows["b"])
    pq.write_table(pa.table({"text": rows["c"]}), tmp_path / "c.parquet", use_dictionary=False, compression="none")
    (tmp_path / "d.txt.gz").write_bytes(gzip.compress("".join(rows["d"]).encode(), compresslevel=0))
    texts, total = train.sample_text(sorted(tmp_path.glob("*.*")), ReadOptions(), "nothing", 8000)
    sample = "".join(texts)
    assert total == pytest.approx(sum(len(row) for lines in rows.values() for row in lines), rel=0.01)
    assert 3000 < len(sample) < 8100 and "\n" in sample
    assert all(mark in sample for mark in ("aearly", "alate", "bearly", "blate", "cearly", "clate", "dearly"))


def test_a_vocabulary_size_that_cannot_be_had_is_refused(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [prose(200)])
    with pytest.raises(UserError, match="--vocab-size is 100, but must be at least 261"):
        prepare(path, vocab_size=100)
    corpus, tokenizer = prepare(path, vocab_size=280)
    assert tokenizer.vocab_size == 280
    with pytest.raises(UserError, match="has 280 tokens"):
        prepare(path, vocab_size=300, tokenizer=corpus.sources[0].folder)
