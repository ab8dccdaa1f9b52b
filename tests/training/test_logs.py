"""Logs are searched by step, so that the cost of a save or a resume doesn't grow with them."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from argonne.checkpoint import logs
from argonne.checkpoint.format import list_checkpoints
from argonne.checkpoint.logs import read_log
from argonne.training.run_dir import rewind_log
from tests.recovery.commands import interrupted, pretrain
from tests.runs import rows

JUNK = st.sampled_from([b"", b"", b"\n", b"\0\0\0\n", b'{"step": 9\n', b"\xff[]\n"])


@given(st.lists(st.tuples(st.integers(0, 12), JUNK)), st.integers(0, 13), st.integers(0, 13), st.integers(0, 9))
def test_a_search_finds_what_reading_every_line_would(tmp_path_factory, lines, first, last, cut):
    out = tmp_path_factory.mktemp("log")
    lines.sort()
    entries = [{"step": step, "number": number} for number, (step, _) in enumerate(lines)]
    text = b"".join(junk + json.dumps(entry).encode() + b"\n" for entry, (_, junk) in zip(entries, lines, strict=True))
    (out / "metrics.jsonl").write_bytes(text + b'{"step": 13}'[:cut])
    assert read_log(out, "metrics", first, last) == [entry for entry in entries if first <= entry["step"] <= last]
    rewind_log(out, "metrics", last)
    assert read_log(out, "metrics") == [entry for entry in entries if entry["step"] <= last]
    assert (out / "metrics.jsonl").read_bytes()[-1:] in (b"", b"\n")


@pytest.mark.slow
def test_a_resume_and_its_saves_parse_few_of_500_000_lines(here, monkeypatch):
    flags = {"checkpoint_every": 1, "eval_every": 1, "keep_checkpoints": 1}
    pretrain(**flags | {"keep_checkpoints": 3})
    interrupted("run")
    path = Path("run/metrics.jsonl")
    path.write_text('{"step": 1, "loss": 5.0, "elapsed_s": 0.0}\n' * 500_000 + path.read_text())
    parsed = []
    intact_entries = logs.intact_entries

    def counted(lines):
        for entry in intact_entries(lines):
            parsed.append(entry)
            yield entry

    monkeypatch.setattr(logs, "intact_entries", counted)
    assert pretrain(**flags).status == "finished"
    assert 0 < len(parsed) < 2000
    last = [json.loads(line) for line in path.read_text().splitlines()[500_000:]]
    assert [entry["step"] for entry in last] == [1, 1, 2, 2, 3, 3, 4, 4]
    best = min(last[3::2], key=lambda entry: entry["val_loss"])
    assert set(list_checkpoints(here / "run")) == {4, best["step"]}
    assert [event["event"] for event in rows(here / "run", "events")] == ["resume"]
