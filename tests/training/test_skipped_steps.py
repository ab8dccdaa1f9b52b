import shutil
from pathlib import Path

import pytest

from argonne.errors import UserError
from tests.recovery.commands import pretrain
from tests.runs import column, rows

STILL = {"lr": 1e-12, "steps": 8, "eval_every": 4}  # so that a loss tells which batch it was


@pytest.mark.slow
def test_the_other_steps_keep_their_batches_and_the_ranges_are_kept_for_a_resume(here):
    whole = column(pretrain(**STILL, out="whole").out, "loss")
    Path("skip.yaml").write_text("skip_steps: [1-2, 5, 7-8]")
    out = pretrain(**STILL, config="skip.yaml", keep_checkpoints=0).out
    expected = pytest.approx({step: whole[step] for step in (3, 4, 6)})
    assert column(out, "loss") == expected
    assert list(column(out, "val_loss")) == [4, 8] and (out / "final").is_dir()
    assert [(row["event"], row["step"]) for row in rows(out, "events")] == [("skip", 1), ("skip", 5), ("skip", 7)]

    for name, flags, trained in (("kept", {}, [6]), ("replaced", {"skip_steps": 6}, [5, 7, 8])):
        Path(name).mkdir()
        shutil.copy(out / "checkpoint_step_4.pth", name)
        again = pretrain(**STILL, out=name, **flags).out
        assert column(again, "loss") == pytest.approx({step: whole[step] for step in trained})
    assert pretrain(**STILL, out="replaced", skip_steps=["1-2", "6"]).status == "finished"


def test_a_step_that_is_trained_on_takes_a_branch_from_before_it(here):
    pretrain(**STILL)
    with pytest.raises(UserError, match=r"step 6, which run/checkpoint_step_8.pth is trained on.*--branch-from run,"):
        pretrain(**STILL, skip_steps="6-7")
    out = pretrain(**STILL, skip_steps="6-7", branch_from="run", out="branch").out
    assert list(column(out, "loss")) == [5, 8]
    assert pretrain(**STILL, skip_steps="6-7", branch_from="run", out="branch").status == "finished"
    with pytest.raises(UserError, match="No earlier one is left, so start a new run"):
        pretrain(**STILL, skip_steps="2", branch_from="run", out="other")


@pytest.mark.parametrize("word", ["7-5", "0", "-3", "3-", "a-b", "1,2", "1-2-3", "", "9" * 5000], ids=lambda it: it[:5])
def test_a_bad_range_is_refused(here, word):
    with pytest.raises(UserError, match=r"--skip-steps has .* takes FIRST-LAST"):
        pretrain(skip_steps=word)
