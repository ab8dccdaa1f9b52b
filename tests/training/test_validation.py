"""What a real run logs about its validation text."""

import json

import pytest

from argonne import evaluate
from tests.data.samples import prose, some_documents, write_jsonl
from tests.inference.models import tiny_model
from tests.runs import checked_run, rows, write_text

pytestmark = pytest.mark.slow

SHORT = {"steps": 4, "eval_every": 2, "sample_every": 0, "batch_size": 4, "lr": 0.01, "device": "cpu", "threads": 1}


def evaluations(**flags):
    checked_run(**SHORT | {"init_from": "base", "precision": "fp32", "compile": False} | flags)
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


def test_a_mix_with_one_val_data_gives_its_sources_no_loss(tmp_path, capsys):
    logged = evaluations(data=["train.txt", "replay.txt"], mix=[1, 1], val_data="domain.txt", out=tmp_path / "run")
    assert [set(source) for source in logged[4]["sources"].values()] == [{"tokens", "epochs"}] * 2
    assert logged[4]["val_bytes"] == (tmp_path / "domain.txt").stat().st_size
    assert "not finite" not in capsys.readouterr().err
