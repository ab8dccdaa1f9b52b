"""Other tools' token files give their ids and nothing else, or one line that says why not."""

import gzip
import json
import struct
from pathlib import Path

import numpy as np
import pytest

from argonne.data.corpus import scoring_batches
from argonne.data.options import DataOptions
from argonne.data.readers import token_files
from argonne.data.store import parts
from argonne.data.tokenizer.files import save_tokenizer
from argonne.errors import UserError
from tests.data.samples import (
    held_out,
    ids_of,
    own_tokenizer,
    prepare,
    some_documents,
    stored_ids,
    take,
    targets_of,
    wide_tokenizer,
    write_jsonl,
)
from tests.runs import train

pytestmark = pytest.mark.usefixtures("cache")


def some_ids(count=3000, seed=0, top=5000):
    """Documents of 50 ids, and the start of one more."""
    ids = np.random.default_rng(seed).integers(3, top, count)
    ids[49:-1:50] = 2
    return ids.tolist()


IDS = some_ids()


def bare(path, ids, dtype="<u2"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(np.array(ids, dtype).tobytes())
    return path


def llmc(path, ids, dtype="<u2"):
    magic = (20240520, 1) if dtype == "<u2" else (20240801, 7)
    path.write_bytes(struct.pack("<3i", *magic, len(ids)).ljust(1024, b"\0") + np.array(ids, dtype).tobytes())
    return path


def megatron(path, ids, dtype="<u2"):
    """Two sequences in one document."""
    width = np.dtype(dtype).itemsize
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, {2: 8, 4: 4}[width], 2, 2)
    path.with_suffix(".idx").write_bytes(header + struct.pack("<2i4q", 7, len(ids) - 7, 0, 7 * width, 0, 2))
    return bare(path, ids, dtype)


def datatrove(path, ids, dtype="<u2"):
    Path(f"{path}.metadata").write_text(f"some/tokenizer|{np.dtype(dtype).itemsize}\n{len(ids)}\n3.00 kT")
    bare(Path(f"{path}.index"), [len(ids)], "<u8")
    return bare(path, ids, dtype)


def npy(path, ids, dtype="<u2"):
    with path.open("wb") as file:
        np.save(file, np.asarray(ids, dtype))
    return path


KINDS = [
    (bare, "train.bin", "<u2"),
    (bare, "train.bin", "<u4"),
    (bare, "train.bin", "<i8"),
    (bare, "part-0.npy", "<u4"),  # as OLMo's have no header
    (bare, "00000.ds", "<u2"),
    (llmc, "fineweb_train_000001.bin", "<u2"),
    (llmc, "fineweb_train_000001.bin", "<u4"),
    (llmc, "no suffix", "<u2"),
    (megatron, "corpus_text_document.bin", "<u2"),
    (megatron, "corpus_text_document.bin", "<i4"),
    (datatrove, "00000_shuffled.ds", "<u2"),
    (datatrove, "00000_shuffled.ds", "<u4"),
    (npy, "ids.npy", "<u2"),
    (npy, "ids.dat", ">i8"),
]


@pytest.mark.parametrize(("write", "name", "dtype"), KINDS)
def test_a_token_file_gives_its_ids_as_a_file_a_glob_or_a_folder(tmp_path, monkeypatch, write, name, dtype):
    monkeypatch.setattr(token_files, "BLOCK_TOKENS", 33 if dtype == "<u2" else 777)
    (tmp_path / "d").mkdir()
    path = write(tmp_path / "d" / name, IDS, dtype)
    for item in (path, tmp_path / "d/*", tmp_path / "d"):
        corpus, tokenizer = prepare(item, using=wide_tokenizer())
        assert stored_ids(corpus) == IDS
    assert corpus.sources[0].store.manifest.counts.documents == 60
    assert not list(tmp_path.glob("cache/**/tokens.bin"))
    assert targets_of(scoring_batches(DataOptions(data=(str(path),)), tokenizer, 64, 8)) == IDS


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("item", ["", "*.bin"])
@pytest.mark.parametrize(("write", "name"), [(bare, "{}.bin"), (llmc, "fineweb_{}_000000.bin")])
def test_the_validation_file_beside_them_is_validated_on(tmp_path, write, name, item, streaming):
    folder = tmp_path / "d"
    folder.mkdir()
    validation = some_ids(300, seed=1)
    write(folder / name.format("train"), IDS)
    write(folder / name.format("val"), validation)
    for other in ("input.txt", "prepare.py", "readme.md", "meta.pkl"):
        (folder / other).write_text("some words\n" * 500)
    (folder / "tokenizer.json").write_text(wide_tokenizer().definition)
    corpus, tokenizer = prepare(folder / item, using=wide_tokenizer(), streaming=streaming)
    assert held_out(corpus, tokenizer) == validation
    assert sorted(targets_of([batch for batch, _ in take(corpus, tokenizer, 30, block_size=100)])) == sorted(IDS)


def test_an_end_token_that_opens_a_file_is_no_document_and_no_leak(tmp_path):
    tokenizer = own_tokenizer()
    files = [[tokenizer.end_id, *ids_of([f"{seed} a", f"{seed} b"], tokenizer)] for seed in range(3)]
    for name, ids in zip(["train_0", "train_1", "val_0"], files, strict=True):
        llmc(tmp_path / f"fineweb_{name}.bin", ids)
    corpus, _ = prepare(tmp_path / "*.bin", using=tokenizer)
    (source,) = corpus.sources
    assert np.concatenate(list(source.train_ids(tokenizer))).tolist() == files[0] + files[1]
    assert (source.store.manifest.counts.documents, corpus.duplicates, source.left_out) == (4, 0, 0)
    assert "0 a" in corpus.preview(tokenizer).splitlines()[1]


def test_token_files_may_be_named_with_their_indexes_or_by_megatron_s_prefix(tmp_path):
    megatron(tmp_path / "a_text_document.bin", IDS)
    datatrove(tmp_path / "b.ds", IDS)
    for items in (sorted(tmp_path.glob("a_*")), sorted(tmp_path.glob("b.*")), [tmp_path / "a_text_document"]):
        assert stored_ids(prepare(*items, using=wide_tokenizer())[0]) == IDS


def test_a_stream_of_token_files_resumes_exactly(tmp_path, small_pieces, monkeypatch):
    monkeypatch.setattr(token_files, "BLOCK_TOKENS", 33)
    corpus, tokenizer = prepare(bare(tmp_path / "a.bin", IDS), using=wide_tokenizer(), streaming=True)
    batches, cursors = zip(*take(corpus, tokenizer, 50, block_size=100), strict=True)
    for step in (7, 22, 31):
        resumed = take(corpus, tokenizer, 49 - step, block_size=100, cursor=cursors[step])
        assert targets_of([batch for batch, _ in resumed]) == targets_of(batches[step + 1 :])


def test_token_files_mix_with_text_and_a_width_is_for_them_alone(tmp_path):
    tokenizer, texts = own_tokenizer(), some_documents(40)
    ids = ids_of(some_documents(40, seed=1), tokenizer)
    paths = bare(tmp_path / "a.tokens", ids), write_jsonl(tmp_path / "b.jsonl", texts)
    corpus, _ = prepare(*paths, mix=[1, 1], using=tokenizer, format="uint16")
    assert [source.store.ids()[:].tolist() for source in corpus.sources] == [ids, ids_of(texts, tokenizer)]
    assert stored_ids(prepare(*paths, using=tokenizer, format="tokens")[0]) == ids + ids_of(texts, tokenizer)


def test_many_small_files_are_each_read_in_place_and_found_again_once_moved(tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "UNGROUPED_FILES", 1)
    monkeypatch.setattr(parts, "SHARD_BYTES", 100)
    for index in range(4):
        bare(tmp_path / f"d/{index}.bin", IDS[750 * index :][:750])
    corpus, tokenizer = prepare(tmp_path / "d", using=wide_tokenizer())
    (tmp_path / "d").rename(tmp_path / "moved")
    with pytest.raises(UserError, match=r"0\.bin is read in place, and has changed or moved"):
        prepare(corpus.sources[0].folder)
    moved, _ = prepare(tmp_path / "moved", using=tokenizer, known=corpus)
    assert (stored_ids(moved), moved.fingerprint) == (IDS, corpus.fingerprint)
    assert not list(tmp_path.glob("cache/**/tokens.bin"))


@pytest.mark.parametrize("other", [IDS[::-1], IDS[:100]])
def test_a_file_that_changes_under_a_run_is_noticed(tmp_path, other):
    corpus, tokenizer = prepare(llmc(tmp_path / "a.bin", IDS), using=wide_tokenizer())
    llmc(tmp_path / "a.bin", other)
    with pytest.raises(UserError, match=r"a\.bin is read in place, and has changed"):
        take(corpus, tokenizer, 1)
    again, _ = prepare(tmp_path / "a.bin", using=tokenizer)
    assert stored_ids(again) == other and again.fingerprint != corpus.fingerprint


@pytest.mark.slow
def test_datatrove_s_own_files_train_to_the_losses_of_their_text(tmp_path):
    from datatrove.data import Document
    from datatrove.pipeline.tokens import DocumentTokenizer, MegatronDocumentTokenizer

    texts = some_documents(400)
    save_tokenizer(own_tokenizer(), tmp_path / "tokenizer")
    settings = {"tokenizer_name_or_path": str(tmp_path / "tokenizer/tokenizer.json"), "eos_token": "<|end_of_text|>"}
    documents = [Document(text, str(index)) for index, text in enumerate(texts)]
    DocumentTokenizer(str(tmp_path / "ds"), shuffle_documents=False, **settings).run(documents)
    MegatronDocumentTokenizer(str(tmp_path / "megatron"), **settings).run(documents)
    write_jsonl(tmp_path / "text/a.jsonl", texts)

    def losses(name):
        flags = {"tokenizer": str(tmp_path / "tokenizer"), "vocab_size": 320, "n_layer": 1, "sample_every": 0}
        out = train(tmp_path / name, tmp_path / f"{name}-run", **flags).out
        rows = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
        return [row[key] for row in rows for key in ("loss", "val_loss") if key in row]

    expected = losses("text")
    assert len(expected) == 12 and None not in expected
    assert losses("ds") == losses("megatron") == expected


def test_documents_of_a_token_file_can_be_skipped(tmp_path):
    corpus, _ = prepare(bare(tmp_path / "a.bin", IDS), using=wide_tokenizer(), skip_documents=2, max_documents=30)
    assert stored_ids(corpus) == IDS[100:1600]


def test_rows_of_an_array_are_read_in_order_unless_they_are_padded(tmp_path):
    rows = np.reshape(IDS, (-1, 100))
    assert stored_ids(prepare(npy(tmp_path / "a.npy", rows), using=wide_tokenizer())[0]) == IDS
    rows[::2, 90:] = 0
    with pytest.raises(UserError, match="padded rows"):
        prepare(npy(tmp_path / "a.npy", rows), using=wide_tokenizer())


@pytest.mark.slow
def test_a_wide_vocabulary_needs_wide_ids_or_the_flag(tmp_path):
    tokenizer, wide = wide_tokenizer(65_537), [*IDS, 65_536]
    assert stored_ids(prepare(bare(tmp_path / "a.bin", wide, "<u4"), using=tokenizer)[0]) == wide
    with pytest.raises(UserError, match=r"can't be told.*--format uint16"):
        prepare(bare(tmp_path / "a.bin", IDS), using=tokenizer)
    assert stored_ids(prepare(tmp_path / "a.bin", using=tokenizer, format="uint16")[0]) == IDS


@pytest.mark.parametrize(("dtype", "stray"), [("<u2", 5000), ("<u4", 70_000), ("<i4", -100)])
def test_an_id_outside_the_vocabulary_is_found_wherever_it_is(tmp_path, monkeypatch, dtype, stray):
    monkeypatch.setattr(token_files, "BLOCK_TOKENS", 500)
    with pytest.raises(UserError, match=rf"a\.npy has ids .*{stray}.*outside the vocabulary of 5000.*--tokenizer"):
        prepare(npy(tmp_path / "a.npy", [*IDS, stray], dtype), using=wide_tokenizer(), skip_bad_rows=True)


@pytest.mark.parametrize("streaming", [False, True])
def test_token_files_need_their_tokenizer(tmp_path, streaming):
    path = bare(tmp_path / "a.bin", some_ids(top=260))
    with pytest.raises(UserError, match=r"a\.bin holds token ids. Give --tokenizer"):
        prepare(path, streaming=streaming)
    with pytest.raises(UserError, match=r"a\.bin holds token ids. Give --tokenizer"):
        prepare(write_jsonl(tmp_path / "b.jsonl", some_documents(9)), val_data=path, streaming=streaming)


@pytest.mark.parametrize("dtype", ["<u2", "<u4"])
def test_ids_under_another_suffix_are_not_taken_for_text(tmp_path, dtype):
    path = bare(tmp_path / "a.dat", ids_of(some_documents(100), own_tokenizer()), dtype)
    with pytest.raises(UserError, match=r"a\.dat is not text.*--format"):
        prepare(path, using=own_tokenizer())


@pytest.mark.parametrize(
    ("write", "name", "lost"),
    [(bare, "a.bin", 1), (llmc, "a.bin", 2), (megatron, "a.bin", 2), (datatrove, "a.ds", 2), (npy, "a.npy", 2)],
)
def test_a_file_that_is_cut_short_is_refused(tmp_path, write, name, lost):
    path = write(tmp_path / name, IDS)
    path.write_bytes(path.read_bytes()[:-lost])
    with pytest.raises(UserError, match="truncated"):
        prepare(path, using=wide_tokenizer())


def test_what_holds_no_plain_ids_is_named(tmp_path):
    (tmp_path / "a.bin.gz").write_bytes(gzip.compress(bare(tmp_path / "a.bin", IDS).read_bytes()))
    megatron(tmp_path / "b.bin", IDS).with_suffix(".idx").write_bytes(b"MMIDIDX\0\0")
    bare(tmp_path / "c.ds.loss", [0] * len(IDS), "u1")
    for path, said in [
        (tmp_path / "a.bin.gz", "Unpack it"),
        (tmp_path / "b.bin", "index can't be read"),
        (datatrove(tmp_path / "c.ds", IDS), "loss mask.*--format tokens"),
        (npy(tmp_path / "d.npy", IDS, "<f4"), r"d\.npy holds float32.*so\.$"),
        (npy(tmp_path / "f.npy", np.reshape(IDS, (30, -1)).T), r"in C order.*so\.$"),
        (bare(tmp_path / "g.bin", IDS + [0] * 140_000), "65,536 zeros at id"),
        (npy(tmp_path / "e.npy", IDS, object), "object"),
    ]:
        with pytest.raises(UserError, match=said):
            prepare(path, using=wide_tokenizer())
    assert stored_ids(prepare(tmp_path / "c.ds", using=wide_tokenizer(), format="tokens")[0]) == IDS


def test_text_is_still_read_beside_an_array_or_under_a_binary_suffix(tmp_path):
    tokenizer, texts = own_tokenizer(), some_documents(40)
    write_jsonl(tmp_path / "d/rows.jsonl", texts)
    npy(tmp_path / "d/embeddings.npy", IDS, "<f4")
    assert stored_ids(prepare(tmp_path / "d", using=tokenizer)[0]) == ids_of(texts, tokenizer)
    (tmp_path / "notes.bin").write_text("".join(texts))
    assert stored_ids(prepare(tmp_path / "notes.bin", using=tokenizer)[0]) == ids_of(["".join(texts)], tokenizer)
