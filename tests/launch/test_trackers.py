"""The real TensorBoard and W&B (offline), read back from what they stored."""

import sys
from contextlib import nullcontext

import pytest

from argonne.errors import RunFailed, UserError
from argonne.job.resolve import check_trackers
from argonne.launch.run import run_from_keywords
from argonne.launch.trackers import Trackers
from argonne.training.heartbeat import Failure
from argonne.training.run_dir import append_log
from tests.interop.hub_server import serve
from tests.launch.tracked import keep_wandb_offline, read_tensorboard, read_wandb, wandb_exit_codes
from tests.runs import TINY

SETTINGS = {"lr": 0.001, "data": ["a.txt", "b.txt"], "mix": None}
SAMPLE = "<b>雪</b>\n\n# not a heading \x1b[2J"


@pytest.fixture
def wandb(monkeypatch, tmp_path_factory):
    keep_wandb_offline(monkeypatch, tmp_path_factory.mktemp("home"))
    import wandb

    yield wandb
    wandb.teardown()


def train(name, out, after, losses, settings=SETTINGS):
    trackers = Trackers([name], out, "run7", settings)
    trackers.rewind(after)
    for step, loss in enumerate(losses, after + 1):
        trackers.metrics({"step": step, "loss": loss})
    return trackers


def test_unknown_and_missing_trackers_are_refused(monkeypatch, tmp_path):
    check_trackers(["tensorboard", "wandb"])
    with pytest.raises(UserError, match="track is 'mlflow', but must be 'tensorboard' or 'wandb'"):
        run_from_keywords(track=["mlflow"], out=tmp_path)
    (tmp_path / "wandb").mkdir()  # W&B's own folder of logs imports as an empty package
    monkeypatch.delitem(sys.modules, "wandb", raising=False)
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    with pytest.raises(UserError, match="pip install wandb"):
        check_trackers(["wandb"])


def test_tensorboard_gets_everything_without_being_closed(tmp_path, capfd):
    trackers = train("tensorboard", tmp_path, 0, [4.0])
    trackers.metrics({"step": 2, "loss": None, "grad_norm": float("inf"), "idle": [0.25, 0.5], "peak_memory": 1024})
    trackers.metrics({"step": 2, "val_loss": 3.5, "sources": {"web": {"val_loss": 3.0}}})
    trackers.sample(2, "Say ", SAMPLE)
    trackers.event(2, "skip", "not finite")
    assert read_tensorboard(tmp_path) == {
        "settings": [(0, "    data:\n    - a.txt\n    - b.txt\n    lr: 0.001\n    mix: null\n")],
        "train/loss": [(1, 4.0)],
        "speed/idle/0": [(2, 0.25)],
        "speed/idle/1": [(2, 0.5)],
        "memory/peak_bytes": [(2, 1024)],
        "val/loss": [(2, 3.5)],
        "sources/web/val_loss": [(2, 3.0)],
        "samples": [(2, "    Say <b>雪</b>\n    \n    # not a heading \\x1b[2J")],
        "events/skip": [(2, "    not finite")],
    }
    trackers.close()
    assert capfd.readouterr() == ("", "")


def test_tensorboard_shows_one_curve_across_a_resume_and_a_rollback(tmp_path):
    train("tensorboard", tmp_path, 0, [5.0, 4.0, 9.0, 9.0]).close()
    trackers = train("tensorboard", tmp_path, 2, [3.0, 8.0, 8.0])
    trackers.rewind(3)
    trackers.metrics({"step": 4, "loss": 2.0})
    trackers.close()
    assert read_tensorboard(tmp_path)["train/loss"] == [(1, 5.0), (2, 4.0), (3, 3.0), (4, 2.0)]


def test_wandb_gets_everything_and_goes_on_in_the_same_run(wandb, tmp_path, capfd):
    train("wandb", tmp_path, 0, [5.0, 4.0, 9.0]).close()
    trackers = train("wandb", tmp_path, 2, [3.0, 8.0], SETTINGS | {"lr": 0.002})
    trackers.rewind(3)
    trackers.metrics({"step": 4, "loss": 2.0})
    trackers.sample(4, "Say ", SAMPLE)
    trackers.event(4, "stop", "time limit")
    trackers.close()
    (first_id, first_settings, first), (second_id, second_settings, second) = read_wandb(tmp_path)
    assert first_id == second_id == "run7"
    assert (first_settings["data"], first_settings["lr"], second_settings["lr"]) == (["a.txt", "b.txt"], 0.001, 0.002)
    assert first["train/loss"] == [(1, 5.0), (2, 4.0), (3, 9.0)]
    assert second["train/loss"] == [(3, 3.0), (4, 8.0), (4, 2.0)]
    assert "Say &lt;b&gt;雪&lt;/b&gt;" in dict(second["samples"])[4]
    assert "time limit" in dict(second["events/stop"])[4]
    assert capfd.readouterr() == ("", f"W&B: offline, in {tmp_path / 'wandb'}\n" * 2)


@pytest.mark.slow
def test_wandb_does_not_record_the_command_line(wandb, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "argv", ["argonne", "train", "--on-exit", "notify SECRET-KEY"])
    train("wandb", tmp_path, 0, [5.0]).close()
    assert read_wandb(tmp_path)[0][2]["train/loss"] == [(1, 5.0)]
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"SECRET-KEY" in path.read_bytes()]


def test_wandb_without_a_key_logs_offline_and_never_prompts(wandb, monkeypatch, tmp_path, capfd):
    with serve(monkeypatch, tmp_path) as server:  # which fails the test if anything at all is asked of it
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        monkeypatch.delenv("WANDB_MODE")
        train("wandb", tmp_path, 0, [5.0]).close()
    assert "warning: wandb is logging offline: you are not logged in" in capfd.readouterr().err
    assert read_wandb(tmp_path)[0][2]["train/loss"] == [(1, 5.0)]


def test_a_failing_tracker_is_one_warning_and_the_other_goes_on(wandb, tmp_path, capsys):
    (tmp_path / "tensorboard").write_text("a file where its folder should be")
    trackers = Trackers(["tensorboard", "wandb"], tmp_path, "run7", SETTINGS)
    trackers.rewind(0)
    trackers.metrics({"step": 1, "loss": 5.0})
    trackers.close()
    trackers.close()
    assert capsys.readouterr().err.count("warning: tensorboard failed, so the run goes on without it") == 1
    assert read_wandb(tmp_path)[0][2]["train/loss"] == [(1, 5.0)]


def test_a_tracker_that_cannot_start_is_a_warning(monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(sys.modules, "wandb", None)
    train("wandb", tmp_path, 0, [5.0]).close()
    assert capsys.readouterr().err.count("warning: wandb failed") == 1


def test_tensorboard_s_events_outlive_a_rollback_and_a_resume(tmp_path):
    trackers = train("tensorboard", tmp_path, 0, [5.0, 4.0, 9.0])
    trackers.event(**append_log(tmp_path, "events", {"step": 3, "event": "rollback", "detail": "back to step 1"}))
    for _ in range(2):
        trackers.rewind(1)
        trackers.metrics({"step": 2, "loss": 3.0})
        trackers.close()
        board = read_tensorboard(tmp_path)
        assert (board["events/rollback"], board["train/loss"]) == ([(3, "    back to step 1")], [(1, 5.0), (2, 3.0)])
        trackers = Trackers(["tensorboard"], tmp_path, "run7", SETTINGS)


@pytest.mark.parametrize("failed", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_wandb_is_told_whether_the_run_failed(wandb, tmp_path, story, monkeypatch, failed):
    if failed:
        monkeypatch.setattr("argonne.launch.supervisor.run_workers", lambda *_: Failure("crash", 0, "it broke"))
    with pytest.raises(RunFailed, match="it broke") if failed else nullcontext():
        run_from_keywords(**TINY, data=story, out=tmp_path, track="wandb")
    assert wandb_exit_codes(tmp_path) == [int(failed)]
