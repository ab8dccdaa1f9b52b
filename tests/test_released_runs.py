"""What a release began, this code must go on with, and to the same numbers.

The fixtures were written by each release, in fp32 on a CPU. Each run was stopped midway by a signal, and its
`expected.json` has the command and what the release logged when it was given that command again. Never make them anew
with later code: they would then agree with it whatever it did.
"""

import hashlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from argonne import ArgonneConfig, ArgonneModel

RELEASED = Path(__file__).parent / "fixtures" / "released-0.1.0"
SECOND = RELEASED.with_name("released-0.2.0")
TOLERANCE = 1e-5


def checksum(tensor):
    return hashlib.sha256(tensor.numpy().tobytes()).hexdigest()[:16]


def torch_draws(draw):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return checksum(draw())


# What a seed draws depends on torch's build and on the CPU. These ask torch alone, so Argonne can't cause a skip.
same_normals = pytest.mark.skipif(
    torch_draws(lambda: torch.randn(256)) != "cc2e396b0f7eee29",
    reason="this torch draws other normal values than the one that made the fixtures",
)
same_masks = pytest.mark.skipif(
    torch_draws(lambda: torch.nn.functional.dropout(torch.ones(256), 0.5)) != "e3fc6d8eff4773b4",
    reason="this torch draws other dropout masks than the one that made the fixtures",
)


def read_log(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def run_as_released(name, home, *flags, release=RELEASED, program=("-m", "argonne")):
    """Give a copy of the fixture its command, in another folder and with an empty cache, and compare what it logs."""
    shutil.copytree(release, home, dirs_exist_ok=True)
    if (home / name / "run").exists():
        (home / name / "run").rename(home / "run")
    expected = json.loads((home / name / "expected.json").read_text())
    words = [sys.executable, *program, *expected["command"].split(), "--cache-dir", "cache", *flags]
    result = subprocess.run(words, cwd=home, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr

    later = [row for row in read_log(home / "run" / "metrics.jsonl") if row["step"] > expected["stopped_at"]]
    for key in ("lr", "loss", "grad_norm", "val_loss"):
        found = {str(row["step"]): row[key] for row in later if key in row}
        assert found == pytest.approx(expected[key], abs=1e-12 if key == "lr" else TOLERANCE), key
    return expected


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        pytest.param("muon", [], id="muon"),
        pytest.param("muon", ["--pp", "2"], id="muon-in-two-stages", marks=pytest.mark.slow),
        pytest.param("adamw-dropout", [], id="adamw-dropout", marks=same_masks),
        # The checkpoint has the base's absolute path, so a base that has moved must be named by another.
        pytest.param("lora", ["--model", "./base"], id="lora", marks=same_masks),
        pytest.param("streaming", [], id="streaming"),
    ],
)
def test_a_stopped_run_goes_on_as_the_release_did(tmp_path, name, flags):
    stopped_at = run_as_released(name, tmp_path, *flags)["stopped_at"]
    # Starting again from nothing would give these losses too.
    events = [(row["event"], row["step"]) for row in read_log(tmp_path / "run" / "events.jsonl")]
    assert events == [("stop", stopped_at), ("resume", stopped_at)]
    last = read_log(tmp_path / "run" / "metrics.jsonl")[-2]
    assert len(last["idle"]) == (2 if "--pp" in flags else 1)


@pytest.mark.parametrize(
    "name", ["plugin", *(pytest.param(name, marks=pytest.mark.slow) for name in ("mix", "stream", "experts", "branch"))]
)
def test_a_run_that_the_second_release_stopped_goes_on_as_it_did(tmp_path, name):
    stopped_at = run_as_released(name, tmp_path, release=SECOND)["stopped_at"]
    events = [(row["event"], row["step"]) for row in read_log(tmp_path / "run" / "events.jsonl")]
    assert events[-2:] == [("stop", stopped_at), ("resume", stopped_at)]


@same_normals
def test_a_run_that_the_second_release_began_and_never_saved_keeps_its_recipe(tmp_path):
    assert run_as_released("unsaved", tmp_path, release=SECOND)["stopped_at"] == 0


@same_normals
@same_masks
def test_a_new_run_with_a_tied_head_takes_the_release_s_first_steps(tmp_path):
    """That is, if it has the release's tokenizer and hold-out."""
    script = "import runpy, argonne.job.migrations as m; m.DATA_VERSION=1; runpy.run_module('argonne', {}, '__main__')"
    assert run_as_released("fresh", tmp_path, "--tie-embeddings", program=("-c", script))["stopped_at"] == 0


@pytest.fixture(params=["classic", "modern"])
def seeded(request):
    """A new model from seed 0, and what the release made of the same."""
    expected = json.loads((RELEASED / "new-models.json").read_text())[request.param]
    torch.manual_seed(0)
    model = ArgonneModel(ArgonneConfig(**expected["config"])).eval()
    return model, int(torch.randint(2**31, ())), expected


def test_a_new_model_has_the_release_s_keys_and_leaves_torch_s_generator_where_it_did(seeded):
    model, next_draw, expected = seeded
    assert list(model.state_dict()) == list(expected["weights"])
    assert next_draw == expected["next_draw"]


@same_normals
def test_a_new_model_has_the_release_s_weights_and_logits(seeded):
    model, _, expected = seeded
    assert {name: checksum(value) for name, value in model.state_dict().items()} == expected["weights"]
    logits, _ = model(torch.tensor(expected["ids"]))
    torch.testing.assert_close(logits, torch.tensor(expected["logits"]), atol=1e-6, rtol=0)
