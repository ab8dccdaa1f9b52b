import hashlib
import json
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from argonne.data.corpus import prepare_corpus
from argonne.data.options import DataOptions
from argonne.data.store import base
from argonne.data.store import tokens as store
from argonne.data.store.holdout import LOWEST
from argonne.data.store.passages import PASSAGE
from argonne.errors import UserError
from argonne.prepare import format_summary, summarize
from tests.data.samples import (
    held_out,
    ids_of,
    own_tokenizer,
    prepare,
    some_documents,
    stored_ids,
    take,
    targets_of,
    write_jsonl,
)

pytestmark = pytest.mark.usefixtures("cache")

FIXTURE = Path(__file__).parents[2] / "fixtures/store-v1"


def test_the_summary_covers_all_the_input(tmp_path):
    tokenizer = own_tokenizer()
    corpus, _ = prepare(write_jsonl(tmp_path / "a.jsonl", ["a", None, "", "b c d e"]), using=tokenizer)
    ids, report = ids_of(["a", "b c d e"], tokenizer), json.loads(json.dumps(summarize(corpus)))
    assert (report["documents"], report["tokens"], report["skipped"]) == (2, len(ids), 2)
    assert report["sha256"] == hashlib.sha256(np.array(ids, "<u2").tobytes()).hexdigest()
    assert (report["lengths"]["shortest"], report["lengths"]["longest"]) == (2, len(ids) - 2)
    assert "skipped 2 rows: 2 empty" in format_summary(summarize(corpus))
    assert "skipped 2 rows: 2 empty" in corpus.describe()


def test_the_printed_command_trains_on_the_same_corpus(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", some_documents(60))
    corpus, tokenizer = prepare(path, cache_dir=tmp_path / "my cache", max_documents=50)
    *command, folder = shlex.split(format_summary(summarize(corpus)).splitlines()[-1])
    assert command == ["python", "-m", "argonne.train", "--data"]
    path.unlink()
    again, brought = prepare(shutil.move(folder, tmp_path / "moved"))
    assert (again.fingerprint, brought) == (corpus.fingerprint, tokenizer)
    with pytest.raises(UserError, match="another tokenizer"):
        prepare(tmp_path / "moved", using=own_tokenizer())
    with pytest.raises(UserError, match="already tokenized"):
        prepare(tmp_path / "moved", skip_documents=5)


def test_a_resume_needs_no_source_files(tmp_path, cache):
    path = write_jsonl(tmp_path / "a.jsonl", some_documents(60))
    known, tokenizer = prepare(path)
    path.unlink()
    assert prepare(path, using=tokenizer, known=known)[0] == known
    moved = shutil.move(cache, tmp_path / "moved")
    assert prepare(path, using=tokenizer, known=known, cache_dir=moved)[0].fingerprint == known.fingerprint
    with pytest.raises(UserError, match="no file matches"):
        prepare(path, using=tokenizer, known=known)


def test_runs_that_share_a_cache_do_the_work_once_and_without_heavy_imports(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", some_documents(2000))
    script = (
        "import sys; from argonne.data.corpus import DataOptions, prepare_corpus;"
        "print(prepare_corpus(DataOptions(data=(sys.argv[1],)))[0].fingerprint);"
        "assert not {'torch', 'datasets', 'pyarrow'} & set(sys.modules)"
    )
    command, root = [sys.executable, "-c", script, path], Path(__file__).parents[3]
    runs = [
        subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) for _ in "ab"
    ]
    (first, said), (second, also_said) = (run.communicate() for run in runs)
    assert [run.returncode for run in runs] == [0, 0]
    assert first == second
    assert (said + also_said).count("training a tokenizer") == (said + also_said).count(" into ") == 1


def test_a_damaged_store_is_refused_when_given_and_made_again_in_the_cache(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", some_documents(10))
    corpus, _ = prepare(path)
    ids, folder = stored_ids(corpus), Path(corpus.sources[0].folder)
    (folder / "tokens.bin").write_bytes(b"\0\0")
    with pytest.raises(UserError, match=r"tokens\.bin is truncated"):
        prepare(folder)
    assert stored_ids(prepare(path)[0]) == ids


def test_a_cache_that_cannot_be_written_is_named(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["a"])
    with pytest.raises(UserError, match="another --cache-dir"):
        prepare(path, cache_dir=path)


def test_a_store_of_100_billion_tokens_opens_and_resumes_at_once(tmp_path):
    small, tokenizer = prepare(write_jsonl(tmp_path / "a.jsonl", ["a b"]), using=own_tokenizer())
    opened, tokens = store.TokenStore(small.sources[0].folder), 10**11
    index = replace(opened.manifest, counts=replace(opened.manifest.counts, tokens=tokens))
    base.write_versioned(opened.folder / "store.json", index)
    numbers = np.arange(LOWEST)  # of documents of 1,000 tokens
    lowest = np.rec.fromarrays([numbers * (2**64 // 10**8), numbers * 10**5, [1000] * LOWEST, [4000] * LOWEST], PASSAGE)
    lowest.tofile(opened.folder / "lowest.bin")
    try:
        (opened.folder / "tokens.bin.crc").unlink()
        with (opened.folder / "tokens.bin").open("r+b") as file:
            file.truncate(2 * tokens)
        corpus, _ = prepare(opened.folder)
        late = corpus.sequences_per_epoch(16) - 2
        batch, cursor = take(corpus, tokenizer, 1, 16, 4, cursor={"sources": [{"rows": late, "tokens": 16 * late}]})[0]
    finally:
        (opened.folder / "tokens.bin").unlink()
    assert (corpus.train_tokens, corpus.val_tokens) == (tokens - 10**7, 10**7)
    assert batch.labelled == 64 and cursor["sources"][0]["rows"] == late + 4


def test_a_version_1_store_and_cursor_give_the_same_batches_as_ever():
    expected = json.loads((FIXTURE / "expected.json").read_text())
    corpus, tokenizer = prepare_corpus(DataOptions((str(FIXTURE),)), version=1)
    assert corpus.fingerprint == expected["fingerprint"]
    assert held_out(corpus, tokenizer) == expected["held_out"]
    batches = take(corpus, tokenizer, 3, batch_size=2, seed=7, cursor=expected["cursor"])
    assert targets_of([batch for batch, _ in batches]) == expected["targets"]


def test_a_newer_store_is_refused(tmp_path):
    index = shutil.copytree(FIXTURE, tmp_path / "store") / "store.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"format": 3}))
    with pytest.raises(UserError, match=r"format 3.*Upgrade"):
        prepare(index.parent)


def zero(path, start, size):
    with path.open("r+b") as file:
        file.seek(start)
        file.write(bytes(size))


@pytest.mark.parametrize("name", ["tokens.bin", "spare.bin", "documents.bin"])
def test_zeroed_bytes_in_a_small_store_are_found_when_it_is_opened(tmp_path, name, capsys):
    path = write_jsonl(tmp_path / "a.jsonl", some_documents(2000))
    corpus, tokenizer = prepare(path)
    file = Path(corpus.sources[0].folder, name)
    whole = file.read_bytes()
    zero(file, len(whole) // 2, min(32_000, len(whole) // 4))
    with pytest.raises(UserError, match=f"{name} is truncated or damaged.*rerun the command that made it"):
        prepare(file.parent)
    assert prepare(path, using=tokenizer, known=corpus)[0] == corpus
    assert file.read_bytes() == whole and "will be rebuilt" in capsys.readouterr().err


def test_zeroed_bytes_in_a_large_store_are_never_trained_on_and_the_same_command_rebuilds_it(tmp_path, monkeypatch):
    monkeypatch.setattr(base, "CHECK_WHOLE_BYTES", 0)
    path = write_jsonl(tmp_path / "a.jsonl", some_documents(2000))
    corpus, tokenizer = prepare(path)
    count = corpus.sequences_per_epoch(64)
    expected = targets_of([batch for batch, _ in take(corpus, tokenizer, count, 64)])
    zero(Path(corpus.sources[0].folder, "tokens.bin"), 70_000, 100)
    assert prepare(path, using=tokenizer, known=corpus)[0] == corpus  # a resume reads no tokens
    taken = []
    with pytest.raises(UserError, match="the block at byte 65536 fails its checksum"):
        taken.extend(batch for batch, _ in corpus.batches(tokenizer, 64, 1, 0, None))
    assert [id_ for batch in taken for id_ in targets_of([batch])] == expected[: sum(b.labelled for b in taken)]
    rebuilt, _ = prepare(path, using=tokenizer, known=corpus)
    assert targets_of([batch for batch, _ in take(rebuilt, tokenizer, count, 64)]) == expected


def test_zeroed_bytes_in_a_store_from_before_block_checksums_are_found(tmp_path):
    zero(shutil.copytree(FIXTURE, tmp_path / "store") / "tokens.bin", 40, 20)
    with pytest.raises(UserError, match="fails its checksum"):
        prepare(tmp_path / "store")
