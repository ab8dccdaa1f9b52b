"""What a real run logs about its validation text."""

import json

import pytest

from argonne import evaluate, finetune, report
from argonne.reporting.plots import Plots
from argonne.reporting.runs import read_runs
from tests.data.chat.styles import write_rows
from tests.data.samples import prose, some_documents, write_jsonl
from tests.inference.models import tiny_model
from tests.runs import TINY, as_arguments, checked_run, column, rows, write_text

pytestmark = pytest.mark.slow

SHORT = {"steps": 4, "eval_every": 2, "sample_every": 0, "batch_size": 4, "lr": 0.01, "device": "cpu", "threads": 1}
SHORT |= {"precision": "fp32", "compile": False}


def evaluations(**flags):
    checked_run(**SHORT | {"init_from": "base"} | flags)
    return {row["step"]: row for row in rows(flags["out"]) if "val_loss" in row}


def evaluated(capsys, *words):
    capsys.readouterr()
    assert evaluate.main([*words, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.fixture(autouse=True)
def texts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_model().save_pretrained("base")
    write_text(tmp_path / "train.txt", 100)
    write_text(tmp_path / "domain.txt", 9, seed=1)
    write_jsonl(tmp_path / "general.jsonl", some_documents(6))
    (tmp_path / "replay.txt").write_text(prose(300, seed=9), encoding="utf-8")


def test_continued_pretraining_has_a_curve_for_each_item_from_step_0(tmp_path, capsys):
    items = ["domain.txt", "general.jsonl"]
    logged = evaluations(data="train.txt", val_data=items, out=tmp_path / "run")
    assert list(logged) == [0, 2, 4]
    for step, model in ((0, "base"), (4, "run")):
        for item in items:
            expected = evaluated(capsys, model, "--data", item)["val_loss"]
            assert logged[step]["sources"][item]["val_loss"] == pytest.approx(expected, abs=1e-4)
    assert len({row["val_text"] for row in logged.values()}) == 1
    (run,) = read_runs([tmp_path / "run"])
    drawn = {chart.title: chart.lines[0].series.curve for chart in Plots([run], {run: "red"}).others()}
    for item in items:
        assert drawn[item] == {step: row["sources"][item]["val_loss"] for step, row in logged.items()}


def test_a_mix_with_one_val_data_gives_its_sources_no_loss(tmp_path, capsys):
    logged = evaluations(data=["train.txt", "replay.txt"], mix=[1, 1], val_data="domain.txt", out=tmp_path / "run")
    assert [set(source) for source in logged[4]["sources"].values()] == [{"tokens", "epochs"}] * 2
    assert logged[4]["val_bytes"] == (tmp_path / "domain.txt").stat().st_size
    assert "not finite" not in capsys.readouterr().err


def test_evaluate_gives_what_a_run_with_document_masks_and_short_sequences_logged(tmp_path, capsys):
    flags = {"data": "train.txt", "val_data": "general.jsonl", "document_masks": True, "block_size": 12}
    logged = evaluations(**flags, out=tmp_path / "run")[4]["val_loss"]
    for model in ("run", "run/checkpoint_step_4.pth", "run/final"):
        assert evaluated(capsys, model, "--data", "general.jsonl")["val_loss"] == pytest.approx(logged, abs=1e-5)
    unmasked = evaluated(capsys, "run", "--data", "general.jsonl", "--no-document-masks")
    assert unmasked["val_loss"] != pytest.approx(logged, abs=1e-3)


def test_a_fine_tune_has_a_curve_for_each_item_which_evaluate_repeats(tmp_path, capsys):
    tiny_model(block_size=128).save_pretrained("base")
    for name, first in (("train", 0), ("sums", 20), ("more", 30)):
        pairs = [{"question": f"{n}+1?", "answer": f"<<{n}+1>> {n + 1}"} for n in range(first, first + 8)]
        write_rows(tmp_path / f"{name}.jsonl", pairs)
    items = ["sums.jsonl", "more.jsonl"]
    flags = ["--model", "base", "--data", "train.jsonl", "--val-data", *items, "--mask-between", "<<", ">>"]
    assert finetune.main([*flags, "--out", "run", *as_arguments(SHORT)]) == 0
    first, *_, last = (row for row in rows(tmp_path / "run") if "val_loss" in row)
    assert (first["step"], list(first["sources"])) == (0, items)
    for item, expected in evaluated(capsys, "run", "--data", *items)["sources"].items():
        assert last["sources"][item]["val_loss"] == pytest.approx(expected["val_loss"], abs=1e-4)


def test_report_ranks_two_vocabularies_and_a_stream_on_one_text_but_not_a_rewritten_one(tmp_path, capsys):
    flags = TINY | SHORT | {"data": "train.txt", "val_data": "replay.txt", "eval_tokens": 100, "n_layer": 1}
    changes = {"small": {}, "large": {"vocab_size": 330}, "streamed": {"streaming": True}, "rewritten": {}}
    for name, change in changes.items():
        if name == "rewritten":
            (tmp_path / "replay.txt").write_text(prose(300, seed=10), encoding="utf-8")
        checked_run(**flags | change, out=name)
    capsys.readouterr()
    assert report.main([*changes, "--json"]) == 0
    runs = {run["name"]: run for run in json.loads(capsys.readouterr().out)}
    assert runs.pop("rewritten")["rank"] is None
    assert runs["small"]["parameters"] < runs["large"]["parameters"]
    assert [run["rank"] for run in runs.values()] == [1, 2, 3]
    (size,) = {column(tmp_path / name, "val_bytes")[4] for name in runs}
    assert 370 < size <= 400
