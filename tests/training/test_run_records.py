"""What a run logs and stores is what it did."""

import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
import yaml

from argonne.checkpoint.format import list_checkpoints
from argonne.errors import RunFailed, UserError
from argonne.launch.run import run_from_keywords
from argonne.settings.flags import with_config
from argonne.settings.options import TrainOptions
from tests.job.test_branch import begin
from tests.recovery.commands import pretrain
from tests.runs import column, rows, train

LION = "import torch\ndef make_optimizer(named, lr):\n    return torch.optim.SGD([p for _, p in named], lr)\n"


def exit_at(step, code=0, rank=0):
    def on_step(trainer, metrics):
        if (trainer.step, trainer.rank) == (step, rank):
            metrics["last_words"] = 1
            sys.exit(code)

    return on_step


@pytest.mark.slow
def test_sys_exit_in_on_step_saves_and_stops_and_the_worst_figures_span_the_resume(here):
    each = pretrain(steps=8, lr=0.5, out="each").out
    flags = {"steps": 8, "lr": 0.5, "log_every": 4, "checkpoint_every": 0, "on_step": exit_at(7)}
    stopped = pretrain(**flags)
    assert (stopped.status, stopped.step, list(list_checkpoints(stopped.out))) == ("stopped", 7, [7])
    assert column(stopped.out, "last_words") == {7: 1}
    assert rows(stopped.out, "events") == [{"step": 7, "event": "stop", "detail": "on_step called sys.exit"}]
    assert pretrain(**flags).status == "finished"
    for name in ("loss", "grad_norm"):
        values = list(column(each, name).values())
        assert column(stopped.out, f"{name}_max") == {4: max(values[:4]), 8: max(values[4:])}
        assert max(values[4:]) != values[-1]


def test_an_exit_with_an_error_is_a_failure(here):
    with pytest.raises(UserError, match="on_step failed: SystemExit: no good"):
        pretrain(on_step=exit_at(1, "no good"))


@pytest.mark.slow
def test_one_rank_s_exit_stops_all(story, tmp_path):
    stopped = train(story, tmp_path, pp=2, on_step=exit_at(3, rank=1))
    assert (stopped.status, list(list_checkpoints(tmp_path))) == ("stopped", [3])


@pytest.mark.slow
def test_a_worker_that_exits_quietly_is_a_failure(story, tmp_path):
    with pytest.raises(RunFailed, match="exited before the run's end"):
        train(story, tmp_path, on_step=lambda trainer, metrics: os._exit(0))


@pytest.mark.parametrize(
    "flag",
    [{"weight_decay": 0.3}, {"optimizer": "muon"}, {"beta1": 0.5}, {"beta2": 0.5}, {"embedding_lr": 0.1}],
    ids=str,
)
def test_a_flag_that_a_plugin_s_optimizer_leaves_idle_is_refused(here, flag):
    with pytest.raises(UserError, match=f"--{next(iter(flag)).replace('_', '-')} has no effect"):
        pretrain(**{"optimizer": None} | flag, make_optimizer=torch.optim.SGD)


def test_the_records_name_a_plugin_s_optimizer(here):
    Path("lion.py").write_text(LION)
    out = pretrain(plugin="lion.py", optimizer=None).out
    card = (out / "final/README.md").read_text()
    assert "| optimizer | make_optimizer in lion.py |" in card and "weight_decay" not in card
    assert not {"optimizer", "weight_decay", "beta1", "beta2"} & set(yaml.safe_load((out / "config.yaml").read_text()))
    assert column(run_from_keywords(config=out / "config.yaml", out="again").out, "loss") == column(out, "loss")
    with pytest.raises(UserError, match="--weight-decay has no effect"):
        run_from_keywords(branch_from="run", out="branch", steps=6, plugin="lion.py", weight_decay=0.3)


@pytest.mark.slow
def test_a_branch_s_config_names_its_step_whatever_the_parent_does_next(here):
    pretrain()
    pretrain(branch_from="run", out="branch", steps=6)
    expected = column(here / "branch", "loss")
    pretrain(steps=8, keep_checkpoints=0)
    assert column(run_from_keywords(config="branch/config.yaml", out="again").out, "loss") == expected
    shutil.rmtree("run")  # the branch's own copy serves
    for _ in range(2):
        assert column(run_from_keywords(config="branch/config.yaml", out="later").out, "loss") == expected


@pytest.mark.parametrize(
    "schedule", ["linear", *(pytest.param(name, marks=pytest.mark.slow) for name in ("cosine", "wsd"))]
)
def test_a_branch_with_another_batch_goes_on_with_the_schedule_by_tokens(here, schedule):
    """Each branch's lr is its parent's at the same count of tokens, to within one of the larger steps."""
    flags = {"tokens": 25600, "steps": None, "lr": 0.01, "lr_schedule": schedule, "decay_share": 0.6}
    pretrain(**flags, batch_size=8, skip_steps="2-49", on_step=exit_at(50), checkpoint_every=0, optimizer=None)
    parent = begin(here / "run").recipe
    source = here / "run"
    for batch_size in (16, 4):  # the second is a branch of the first
        out = here / f"batch{batch_size}"
        recipe = begin(out, branch_from=source, batch_size=batch_size, tokens=25600).recipe
        source = out
        assert recipe.steps == 50 + 50 * 8 // batch_size
        settings = with_config(TrainOptions, {"config": str(out / "config.yaml")})
        assert begin(here / f"again{batch_size}", **settings).recipe == recipe == begin(out).recipe
        for step in range(51, recipe.steps + 1):
            assert recipe.lr_at(step) == pytest.approx(parent.lr_at(50 + (step - 50) * batch_size / 8), abs=2e-4)
    by_steps = begin(here / "by_steps", branch_from=here / "run", batch_size=16).recipe
    assert by_steps.lr_at(51) == parent.lr_at(51)
