"""Checkpoints that are never pruned, and their mean."""

import shutil
from pathlib import Path

import pytest
import torch

from argonne import export
from argonne.checkpoint.format import list_checkpoints
from argonne.checkpoint.load import open_model, read_checkpoint
from argonne.errors import UserError
from tests.recovery.commands import pretrain, snapshot, tune
from tests.recovery.test_pushes import ADDS_A_PARAMETER

pytestmark = pytest.mark.usefixtures("here")
FEW = {"keep_checkpoints": 1, "checkpoint_every": 1, "eval_every": 0, "lr_schedule": "constant", "lr": 0.01}


def saved(out="run"):
    return sorted(list_checkpoints(Path(out)))


def test_milestones_outlive_pruning_and_a_change_of_the_flag_and_can_be_averaged():
    Path("run.yaml").write_text("keep_every: 3\n")
    pretrain(**FEW | {"checkpoint_every": 2}, config="run.yaml", steps=7, embedding_norm=False)
    assert saved() == [3, 6, 7]
    pretrain(**FEW, keep_every=5, steps=11)
    assert saved() == [3, 6, 10, 11]

    names = [f"run/checkpoint_step_{step}.pth" for step in (3, 6, 10)]
    export.main([*names, "--out", "mean"])
    parts = [read_checkpoint(Path(name)).weights for name in names]
    expected = {name: sum(part[name] for part in parts) / 3 for name in parts[0]}
    torch.testing.assert_close(dict(open_model("mean").weights), expected, atol=1e-7, rtol=0)
    assert "loss" not in Path("mean/README.md").read_text()


@pytest.mark.slow
def test_a_fine_tune_keeps_its_milestones_in_a_copy_that_lacks_the_hidden_files():
    pretrain()
    tune(**FEW | {"checkpoint_every": 0}, keep_every=2, shard_above=1, steps=5)
    shutil.copytree("tuned", "copy", ignore=shutil.ignore_patterns(".*"))
    tune(**FEW, out="copy", steps=7)
    assert {2, 4, 6, 7} <= set(saved("copy")) <= {2, 4, 5, 6, 7}


def test_milestones_count_towards_the_disk_that_a_run_needs(monkeypatch):
    monkeypatch.setattr("argonne.files.free_space", lambda path: 10**8)
    with pytest.raises(UserError, match=r"the checkpoints will take.*Raise --keep-every"):
        pretrain(steps=10**4, keep_every=1)


@pytest.mark.slow
@pytest.mark.parametrize("schedule", ["constant", "wsd"])
def test_a_finished_edited_model_survives_its_run_s_extension(schedule):
    Path("plugin.py").write_text(ADDS_A_PARAMETER)
    flags = FEW | {"plugin": "plugin.py", "lr_schedule": schedule}
    pretrain(**flags, steps=5)
    finished = Path("run/checkpoint_step_5.pth").read_bytes()
    for steps in (15, 25):
        pretrain(**flags, steps=steps)
    assert finished in [path.read_bytes() for path in Path("run").glob("checkpoint_step_5*")]
    assert list(Path("run").glob("checkpoint_step_15*")) and not list(Path("run").glob("checkpoint_step_7*"))


def test_an_export_may_not_take_the_place_of_another_run_s_model():
    pretrain()
    shutil.copytree("run", "other")
    Path("link").symlink_to("other/final")
    before = snapshot(Path("other"))
    for out in ("other/final", "link", "other/checkpoint_step_9", "other/final.of-2-steps"):
        with pytest.raises(UserError, match="belongs to a run"):
            export.main(["run", "--out", out])
    with pytest.raises(UserError, match="belongs to a run"):
        export.main(["other/checkpoint_step_2.pth", "--out", "other/final"])
    assert snapshot(Path("other")) == before
    assert export.main(["other", "--out", "other/final"]) == 0
