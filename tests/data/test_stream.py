import errno
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from argonne import prepare as command
from argonne.data.stream import _tokenize_start
from argonne.errors import UserError
from tests.data.samples import held_out, prepare, take, targets_of, wide_tokenizer, write_ids

pytestmark = pytest.mark.usefixtures("small_pieces")


def stream(*items, **options):
    return prepare(*items, using=wide_tokenizer(), streaming=True, **options)[0]


def targets(corpus, count, **where):
    return targets_of([batch for batch, _ in take(corpus, wide_tokenizer(), count, **where)])


def test_a_stream_stores_no_tokens(tmp_path, cache):
    corpus = stream(write_ids(tmp_path / "a.jsonl", 900), val_data=write_ids(tmp_path / "b.jsonl", 90))
    assert corpus.streaming and targets(corpus, 3)
    assert not (cache / "stores").exists()
    with pytest.raises(UserError, match="Drop --streaming"):
        command.main(["--data", str(tmp_path / "a.jsonl"), "--streaming"])


def test_files_and_sequences_are_shuffled(tmp_path):
    for index in range(8):
        write_ids(tmp_path / f"d/{index}.jsonl", 400, 500 * index + 5)
    corpus = stream(tmp_path / "d")
    ids = [[id_ for id_ in targets(corpus, 400, seed=seed) if id_ != 2] for seed in (0, 1)]
    orders = [list(dict.fromkeys(id_ // 500 for id_ in run)) for run in ids]
    assert sorted(orders[0]) == list(range(8)) != orders[0] != orders[1]
    assert np.mean(np.diff(ids[0]) < 0) > 0.04


def test_a_resume_does_not_read_what_came_before_its_window(tmp_path):
    path = write_ids(tmp_path / "a.jsonl", 4000)
    corpus = stream(path)
    whole = take(corpus, wide_tokenizer(), 310)
    content = path.read_bytes()
    start, half = len(content) // 4, len(content) // 2  # the first rows are read again, to choose the column
    written = path.stat().st_mtime_ns
    path.write_bytes(content[:start] + b"!" * (half - start) + content[half:])
    os.utime(path, ns=(written, written))
    assert targets(corpus, 10, cursor=whole[299][1]) == targets_of([batch for batch, _ in whole[300:]])


def test_moved_files_are_the_same_stream_and_edited_ones_are_not(tmp_path):
    known = stream(write_ids(tmp_path / "a.jsonl", 900))
    before = targets(known, 50)
    moved = stream(shutil.move(tmp_path / "a.jsonl", tmp_path / "b.jsonl"), known=known)
    assert (moved.fingerprint, targets(moved, 50)) == (known.fingerprint, before)
    assert stream(write_ids(tmp_path / "b.jsonl", 900, 6), known=known).fingerprint != known.fingerprint


def test_a_passing_read_error_is_retried_and_a_lasting_one_is_reported(tmp_path, monkeypatch, capsys):
    for index in range(3):
        write_ids(tmp_path / f"d/{index}.jsonl", 400, 500 * index + 5)
    corpus = stream(tmp_path / "d")
    undisturbed, real_open, opened = targets(corpus, 400), Path.open, []

    def flaky_open(path, *arguments):
        opened.append(path)
        if len(opened) in (3, 4, 9):
            raise OSError(errno.EIO, "Input/output error")
        return real_open(path, *arguments)

    monkeypatch.setattr("argonne.data.stream.RETRY_WAITS_S", (0, 0, 0))
    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", flaky_open)
        assert targets(corpus, 400) == undisturbed
    assert capsys.readouterr().err.count("Trying again") == 3
    opened[:] = [None, None]
    expected = held_out(prepare(tmp_path / "d", using=wide_tokenizer())[0], wide_tokenizer())
    _tokenize_start.cache_clear()
    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", flaky_open)
        assert held_out(corpus, wide_tokenizer()) == expected
    assert capsys.readouterr().err.count("Trying again") == 3
    shutil.rmtree(tmp_path / "d")
    with pytest.raises(UserError, match="could not be read"):
        targets(corpus, 1)


def test_files_at_an_address_stream_like_local_ones(tmp_path):
    path = write_ids(tmp_path / "a.jsonl", 900)
    local = stream(path)
    remote = replace(local, sources=(replace(local.sources[0], files=(path.as_uri(),)),))
    assert targets(remote, 150) == targets(local, 150)


def test_skipped_rows_are_reported_after_the_first_epoch(tmp_path, capsys):
    path = write_ids(tmp_path / "a.jsonl", 900)
    path.write_text(path.read_text() + "{broken\n")
    targets(stream(path, skip_bad_rows=True), 400)
    assert capsys.readouterr().err.count("skipped 1 row: 1 broken") == 1


def until_the_broken_row(tmp_path):
    """Three files, one with a broken row. Returns the stream, that file's good lines, and the last cursor given."""
    for index in range(3):
        write_ids(tmp_path / f"d/{index}.jsonl", 1500, 1500 * index + 5)
    path = tmp_path / "d/1.jsonl"
    lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join([*lines[:140], "{broken\n", *lines[140:]]))
    with pytest.MonkeyPatch.context() as patch:  # planning reads the start of each file
        patch.setattr("argonne.data.store.tokenize._HEAD_CHARS", 500)
        patch.setattr("argonne.data.stream.PLANNING_CHARS", 500)
        patch.setattr("argonne.data.stream.SAMPLE_CHARS", 2000)
        known, taken = stream(tmp_path / "d"), []
    with pytest.raises(UserError, match=r"line 141.*Repair the row, or pass --skip-bad-rows"):
        taken.extend(known.batches(wide_tokenizer(), 8, 1, 0, None))
    assert len(taken) > 70
    return known, lines, taken


@pytest.mark.parametrize("remedy", ["repair", "skip"])
def test_either_remedy_for_a_broken_row_goes_on_with_every_other_row_once(tmp_path, remedy):
    known, lines, taken = until_the_broken_row(tmp_path)
    if remedy == "repair":
        (tmp_path / "d/1.jsonl").write_text("".join(lines))
    for _ in range(2):  # and on the resume after that
        resumed = stream(tmp_path / "d", known=known, skip_bad_rows=remedy == "skip")
        assert resumed.fingerprint == known.fingerprint
        known = resumed
    later = take(resumed, wide_tokenizer(), 700, cursor=taken[-1][1])
    epoch = [batch for batch, cursor in taken + later if cursor["sources"][0]["mark"]["epoch"] == 0]
    expected = np.concatenate(list(resumed.sources[0].train_ids(wide_tokenizer())))
    assert sorted(targets_of(epoch)) == sorted(expected) and len(expected) > 4400


@pytest.mark.parametrize(("name", "line"), [("0.jsonl", 0), ("1.jsonl", 100)])
def test_a_repair_that_also_changes_what_was_read_is_other_data(tmp_path, name, line):
    known, lines, _ = until_the_broken_row(tmp_path)
    (tmp_path / "d/1.jsonl").write_text("".join(lines))
    lines = (path := tmp_path / "d" / name).read_text().splitlines(keepends=True)
    path.write_text("".join(lines[:line] + lines[line + 1 :]))
    assert stream(tmp_path / "d", known=known).fingerprint != known.fingerprint
