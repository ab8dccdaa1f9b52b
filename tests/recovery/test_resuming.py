import math
import shutil

import pytest

from argonne.checkpoint.load import read_checkpoint
from argonne.checkpoint.logs import read_log
from argonne.data.tokenizer.files import save_tokenizer
from argonne.data.tokenizer.train import train_tokenizer
from argonne.errors import UserError
from argonne.records import from_dict
from argonne.training.job import TrainState
from tests.recovery.commands import STEADY, STEPS, copy_of, saved_steps, snapshot, train
from tools.driver import made_up_text


def rates(run):
    return [row["lr"] for row in read_log(run.out, "metrics") if "lr" in row]


def test_a_resume_late_in_an_epoch_with_moved_data_is_bit_identical(new_run, undisturbed, text, tmp_path):
    state = from_dict(TrainState, read_checkpoint(undisturbed.out / "checkpoint_step_10.pth").header.state)
    assert 0.8 < 10 * state.recipe.batch_size / state.data.sequences_per_epoch(state.recipe.block_size) < 1
    run = copy_of(undisturbed, new_run(data=shutil.copy(text, tmp_path / "moved.txt")), killed_after=10)
    assert train(run).status == "finished"
    assert run.differences(undisturbed) == []
    assert [(event["event"], event["step"]) for event in run.events()] == [("resume", 10)]


@pytest.mark.slow
def test_a_resume_needs_only_out_when_the_store_is_there_and_the_source_is_gone(new_run, undisturbed, text, tmp_path):
    first = new_run(data=shutil.copy(text, tmp_path / "text.txt"), keep_checkpoints=0)
    train(first)
    (tmp_path / "text.txt").unlink()
    run = copy_of(first, new_run(), killed_after=20)
    run.options = {"out": run.out, "threads": 1, "micro_batch_size": 2, "device": "cpu"}
    assert run.start(env={"HF_HUB_OFFLINE": "1"}).wait() == 0, run.output
    assert run.differences(undisturbed) == []


def test_a_finished_run_says_so_and_changes_nothing(new_run, undisturbed, capsys):
    run = copy_of(undisturbed, new_run())
    before = snapshot(run.out)
    assert train(run).status == "finished"
    assert f"finished at step {STEPS}" in capsys.readouterr().out
    assert snapshot(run.out) == before


@pytest.mark.parametrize(
    ("change", "difference"),
    [
        ({"n_layer": 3}, "--n-layer 2, not 3"),
        ({"arch": "classic"}, "--arch modern, not classic"),
        ({"block_size": 16}, "--block-size 32, not 16"),
        ({"batch_size": 8}, "--batch-size 4, not 8"),
        ({"vocab_size": 310}, "--vocab-size 300, not 310"),
        ({"seed": 1}, "--seed 0, not 1"),
        ({"optimizer": "muon"}, "--optimizer adamw, not muon"),
        ("data", "other data"),
        ("tokenizer", "another tokenizer"),
    ],
)
def test_a_change_is_refused_with_the_difference_and_the_way_on(new_run, undisturbed, tmp_path, change, difference):
    other = made_up_text(tmp_path / "other.txt", words=500, seed=1)
    if change == "data":
        change = {"data": other}
    elif change == "tokenizer":
        save_tokenizer(train_tokenizer([other.read_text()], 300), tmp_path)
        change = {"tokenizer": tmp_path, "vocab_size": None}
    run = copy_of(undisturbed, new_run(), killed_after=20)
    before = snapshot(run.out)
    with pytest.raises(UserError, match=rf"{difference}.*another --out.*--init-from"):
        train(run, **change)
    assert snapshot(run.out) == before


def test_other_weights_are_refused_with_both_mixes(new_run, tmp_path):
    run, data = new_run(), [made_up_text(tmp_path / f"{seed}.txt", words=500, seed=seed) for seed in (1, 2)]
    train(run, data=data, mix=[3, 1], steps=1)
    with pytest.raises(UserError, match=r"other data \(--mix was 3 1, and is 1 2.5 now"):
        train(run, data=data, mix=[1, 2.5], steps=2)


def test_fewer_steps_than_were_taken_are_refused(new_run, undisturbed):
    with pytest.raises(UserError, match="at step 40, beyond 30"):
        train(copy_of(undisturbed, new_run()), steps=30)


def test_more_steps_extend_a_run_on_the_schedule_for_the_new_total(new_run, undisturbed, capsys):
    run = copy_of(undisturbed, new_run())
    assert train(run, steps=50).step == 50
    peak, before = max(rates(undisturbed)), rates(undisturbed)
    after = [peak * (1 + math.cos(math.pi * (step - 2) / 49)) / 2 for step in range(41, 51)]
    assert rates(run) == pytest.approx(before + after)
    assert f"jumps from {before[-1]:.3g} at step 40 to {after[0]:.3g}" in capsys.readouterr().err
    assert run.result()["weights"] != undisturbed.result()["weights"]


@pytest.mark.slow
def test_an_extended_wsd_run_is_the_run_that_was_long_from_the_start(new_run):
    short, long = (new_run(lr_schedule="wsd", steps=steps, keep_checkpoints=1) for steps in (STEPS, 60))
    for run in (short, long):
        train(run)
    assert 32 in saved_steps(short)  # the last at the full rate
    first_weights = short.result()["weights"]
    train(short, steps=60)
    assert short.differences(long) == []
    assert (short.out / "final.of-40-steps/model.safetensors").read_bytes() == first_weights


@pytest.fixture(scope="module")
def two_replicas(new_run):
    run = new_run(dp=2, micro_batch_size=1, keep_checkpoints=0, steps=20, **STEADY)
    train(run)
    return run


@pytest.mark.parametrize(
    "layout",
    [{"dp": 1}, *(pytest.param(layout, marks=pytest.mark.slow) for layout in ({"dp": 4}, {"dp": 1, "pp": 2}))],
    ids=str,
)
def test_another_layout_goes_on_with_the_same_batches(new_run, two_replicas, layout):
    run = copy_of(two_replicas, new_run(steps=20, micro_batch_size=1, **STEADY | layout), killed_after=10)
    train(run)
    assert run.events("resume")[0]["step"] == 10
    assert run.losses == pytest.approx(two_replicas.losses, abs=1e-4)


@pytest.mark.slow
def test_saved_compiled_and_resumed_uncompiled(new_run):
    compiled = new_run(compile=True, steps=20, **STEADY)
    train(compiled)
    checkpoint = read_checkpoint(compiled.out / "checkpoint_step_10.pth")
    assert set(checkpoint.weights) == set(checkpoint.header.config.parameter_shapes())
    run = copy_of(compiled, new_run(compile=False, steps=20, **STEADY), killed_after=10)
    train(run)
    assert run.losses == pytest.approx(compiled.losses, abs=1e-4)


@pytest.mark.slow
def test_the_fp16_loss_scale_is_resumed(new_run):
    whole = new_run(precision="fp16", steps=20)
    train(whole)
    run = copy_of(whole, new_run(precision="fp16", steps=20), killed_after=10)
    train(run)
    assert run.differences(whole) == []
    state = read_checkpoint(run.out / "checkpoint_step_20.pth").header.state
    assert state["progress"]["loss_scale"]["calm_steps"] == 20


@pytest.mark.slow
def test_samples_evaluations_and_saves_leave_the_weights_alone(new_run, undisturbed):
    run = new_run(sample_every=0, eval_every=0, checkpoint_every=0)
    train(run)
    assert run.result()["weights"] == undisturbed.result()["weights"]
