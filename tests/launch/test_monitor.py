"""Where a run goes besides its folder, through the `train` command: the Hub, the trackers and the report."""

import json
import random
import signal
import subprocess
import sys

import pytest

from argonne.reporting.page import render_page
from argonne.reporting.runs import read_runs
from argonne.reporting.sweep import Sweep
from tests.interop.hub_server import PATIENCE, serve
from tests.launch.tracked import keep_wandb_offline, read_tensorboard, read_wandb
from tests.runs import warnings_in

TINY = "--n-layer 2 --n-embd 16 --n-head 2 --block-size 16 --batch-size 4 --vocab-size 300 --device cpu --threads 1"
PUSH = "--steps 4 --checkpoint-every 2 --push-to-hub ada/tiny --push-checkpoints checkpoints"


@pytest.fixture
def hub(monkeypatch, tmp_path_factory):
    with serve(monkeypatch, tmp_path_factory.mktemp("home")) as server:
        yield server


@pytest.fixture
def out(tmp_path):
    words = random.Random(0).choices(["the", "cat", "sat", "on", "a", "mat", "and", "slept.\n"], k=5000)
    (tmp_path / "text.txt").write_text(" ".join(words))
    return tmp_path / "run"


def start(out, flags):
    command = [sys.executable, "-m", "argonne.train", "--data", out.parent / "text.txt", "--out", out]
    command += f"{TINY} --no-compile --log-every 1 {flags}".split()
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def finish(process, code=0):
    said = process.communicate()[1]
    assert process.returncode == code and "Traceback" not in said, said
    return said


def logged(out, column):
    rows = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    return {row["step"]: row[column] for row in rows if column in row}


def assert_model_is_on_main(hub, out):
    files = {path.name: path.read_bytes() for path in (out / "final").iterdir()}
    assert hub.repos["ada/tiny"].branches["main"] == files | {".gitattributes": b""}


def test_a_run_pushes_each_checkpoint_and_then_its_model(hub, out):
    arrived, go = hub.hold("branch")  # until training is over
    process = start(out, PUSH)
    assert any("Waiting for the push" in line for line in process.stderr)
    assert arrived.wait(PATIENCE)
    go.set()
    assert not warnings_in(finish(process))

    repo, losses = hub.repos["ada/tiny"], logged(out, "loss")
    first, second, model = repo.commits
    assert repo.private and (first.branch, second.branch, model.branch) == ("checkpoints", "checkpoints", "main")
    assert set(first.files) == {".gitattributes", "checkpoint_step_2.pth"}
    assert second.files == {
        ".gitattributes": b"",
        "checkpoint_step_4.pth": (out / "checkpoint_step_4.pth").read_bytes(),
    }
    assert f"{losses[4]:.4f}" in second.message and f"{logged(out, 'val_loss')[4]:.4f}" in model.message
    assert_model_is_on_main(hub, out)
    assert not list(out.glob(".uploading*"))


def test_a_bad_token_is_refused_before_any_work(hub, out, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    (error,) = finish(start(out, PUSH), code=2).splitlines()
    assert error.startswith("error: the Hub does not accept your token")
    assert not out.exists() and not hub.repos


@pytest.mark.slow
def test_failed_uploads_lose_nothing_and_the_advice_works(hub, out):
    hub.refusals["commit"] = [403] * 3
    said = finish(start(out, PUSH), code=1)
    assert "checkpoint_step_4.pth is saved, but was not pushed" in said
    assert list(logged(out, "loss")) == [1, 2, 3, 4] and (out / "checkpoint_step_4.pth").exists()
    assert not hub.repos["ada/tiny"].commits

    hub.refusals.clear()
    advice = said.partition("Run the same command, or: ")[2].splitlines()[0]
    subprocess.run([sys.executable, "-m", *advice.split()], check=True)
    assert hub.repos["ada/tiny"].branches["main"]["model.safetensors"] == (out / "final/model.safetensors").read_bytes()


@pytest.mark.slow
def test_a_pushed_checkpoint_resumes_elsewhere(hub, out):
    finish(start(out, f"{PUSH} --public"))
    elsewhere = out.with_name("elsewhere")
    elsewhere.mkdir()
    (elsewhere / "checkpoint_step_2.pth").write_bytes(hub.repos["ada/tiny"].commits[0].files["checkpoint_step_2.pth"])
    finish(start(elsewhere, "--steps 4"))
    assert logged(elsewhere, "loss") == {step: logged(out, "loss")[step] for step in (3, 4)}
    assert not hub.repos["ada/tiny"].private


@pytest.mark.slow
def test_the_trackers_and_the_report_follow_a_pipeline_across_a_resume(out, monkeypatch, tmp_path_factory):
    keep_wandb_offline(monkeypatch, tmp_path_factory.mktemp("home"))
    flags = "--pp 2 --warmup-steps 1 --track tensorboard wandb"
    process = start(out, f"{flags} --steps 100000")
    assert any(line.startswith("step 1/") for line in process.stderr)
    process.send_signal(signal.SIGTERM)
    finish(process, code=75)
    assert read_runs([out])[0].status == "stopped"
    steps = max(logged(out, "loss")) + 40
    assert not warnings_in(finish(start(out, f"{flags} --steps {steps}")))

    losses, board = logged(out, "loss"), read_tensorboard(out)
    assert [step for step, _ in board["train/loss"]] == list(losses) == list(range(1, steps + 1))
    assert dict(board["train/loss"]) == pytest.approx(losses)
    assert {"settings", "samples", "val/bpb", "speed/idle/1", "events/stop", "events/resume"} <= set(board)
    (first_id, settings, first), (second_id, _, second) = read_wandb(out)
    assert first_id == second_id and settings["pp"] == 2
    assert first["train/loss"] + second["train/loss"] == list(losses.items())

    (run,) = read_runs([out])
    assert (run.status, run.problems, run.curves["loss"]) == ("finished", [], losses)
    _, workers = run.timeline
    assert len(workers) == 2 and run.samples
    assert render_page(Sweep([run])).count("<figure") == 15  # two charts on four axes, six more, and the timeline
