import os
import random
import resource
import shutil
import subprocess
import sys

import pytest
import torch

from argonne.checkpoint.load import newest_checkpoint, read_checkpoint
from argonne.checkpoint.logs import read_log
from argonne.errors import UserError
from tests.recovery.commands import copy_of, saved_steps, train
from tools.bench.ours import as_flags


def flip(path, position, bit=0):
    data = bytearray(path.read_bytes())
    data[position] ^= 1 << bit
    path.write_bytes(data)


def test_truncated_and_flipped_checkpoints_are_passed_over_and_kept(new_run, undisturbed, capsys):
    run = copy_of(undisturbed, new_run(), killed_after=30)
    truncated, flipped = run.out / "checkpoint_step_20.pth", run.out / "checkpoint_step_30.pth"
    os.truncate(truncated, truncated.stat().st_size // 2)
    flip(flipped, flipped.read_bytes().index(read_checkpoint(flipped).weights["head.norm.weight"].numpy().tobytes()))
    damaged = {f"{path.name}.damaged": path.read_bytes() for path in (truncated, flipped)}

    train(run)
    warnings = capsys.readouterr().err
    assert all(f"warning: {path} is damaged" in warnings for path in (truncated, flipped))
    assert run.events("resume")[0]["step"] == 10
    assert run.differences(undisturbed) == []
    assert {name: (run.out / name).read_bytes() for name in damaged} == damaged


def test_a_flipped_bit_anywhere_is_caught_or_harmless(undisturbed, tmp_path):
    good = read_checkpoint(undisturbed.out / "checkpoint_step_10.pth")
    data, generator = good.path.read_bytes(), random.Random(0)
    directory = data.index(b"PK\x01\x02")  # the zip's own records have no checksum
    for start in [0, directory] * 100:
        position, bit = generator.randrange(start, len(data)), generator.randrange(8)
        path = shutil.copy(good.path, tmp_path / good.path.name)
        flip(path, position, bit)
        try:
            found = newest_checkpoint(tmp_path)
        except UserError as error:
            assert "is damaged" in str(error), (position, bit)
        else:
            assert found.header == good.header
            for ours, theirs in ((found.weights, good.weights), (found.optimizer, good.optimizer)):
                assert all(torch.equal(ours[name], theirs[name]) for name in theirs), (position, bit)
        path.unlink()


def test_a_run_with_no_whole_checkpoint_does_not_start_over(new_run, undisturbed):
    run = copy_of(undisturbed, new_run(), killed_after=10)
    os.truncate(run.out / "checkpoint_step_10.pth", 1000)
    with pytest.raises(UserError, match=r"no intact checkpoint.*another --out"):
        train(run)
    assert run.losses == undisturbed.losses


@pytest.mark.slow
@pytest.mark.parametrize("part", ["optimizer-00001.safetensors", "manifest.json"])
def test_a_damaged_shard_is_passed_over(new_run, undisturbed_stages, part):
    sharded = new_run(pp=2, shard_above=1)
    train(sharded)
    run = copy_of(sharded, new_run(pp=2, shard_above=1), killed_after=30)
    flip(run.out / "checkpoint_step_30" / part, -3)
    train(run)
    assert run.events("resume")[0]["step"] == 20
    assert run.differences(undisturbed_stages) == []


def test_a_pickle_that_would_run_code_is_refused(new_run):
    run = new_run()

    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(run.home / "ran"),)

    run.out.mkdir()
    torch.save({"format_version": 1, "weights": MakesAFolder()}, run.out / "checkpoint_step_10.pth")
    with pytest.raises(UserError, match="could run code"):
        train(run)
    assert not (run.home / "ran").exists()


def test_pruning_spares_the_best(new_run, tmp_path):
    (tmp_path / "other.txt").write_text("XYZW QXWZ " * 50)  # only grows less likely with training
    run = new_run(val_data=tmp_path / "other.txt", keep_checkpoints=2, checkpoint_every=5, eval_every=5)
    train(run)
    evaluations = [row for row in read_log(run.out, "metrics") if "val_loss" in row]
    best = min(evaluations, key=lambda row: row["val_loss"])["step"]
    assert best < 35
    assert saved_steps(run) == [best, 35, 40]


@pytest.mark.slow
def test_checkpoints_are_also_written_by_the_clock(new_run):
    run = new_run(checkpoint_every=1000, checkpoint_minutes=1e-6, keep_checkpoints=0, steps=5)
    train(run)
    assert saved_steps(run) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("pp", [1, 2])
@pytest.mark.slow
def test_a_quota_costs_no_checkpoint_and_the_message_says_what_to_free(new_run, request, pp):
    whole = request.getfixturevalue("undisturbed" if pp == 1 else "undisturbed_stages")
    run = copy_of(whole, new_run(pp=pp, keep_checkpoints=1), killed_after=20)
    limit = (run.out / "checkpoint_step_20.pth").stat().st_size // 4
    assert run.start({resource.RLIMIT_FSIZE: limit}).wait() == 1
    assert "checkpoint_step_30.pth could not be written" in run.output
    assert "a resume does not need checkpoint_step_10.pth" in run.output
    assert "Traceback" not in run.output
    assert saved_steps(run) == [10, 20]  # none is pruned before the new one is whole
    assert not run.temporaries()
    train(run)
    assert run.differences(whole) == []


FILL_THE_DISK = """
mount -t tmpfs -o size=8m none disk || exit 99
"$@" --out disk/run & trainer=$!
until [ -e disk/run/checkpoint_step_20.pth ] || ! kill -0 $trainer; do sleep 0.01; done
while kill -0 $trainer; do cat /dev/zero >> disk/filler; sleep 0.01; done 2> /dev/null &
wait $trainer; code=$?
cp -r disk/run out; exit $code
"""


@pytest.mark.slow
def test_a_disk_that_fills_up_ends_the_run_in_words_and_leaves_its_checkpoints(new_run):
    private = ["unshare", "--mount", "--map-root-user"]
    if not shutil.which("unshare") or subprocess.run([*private, "true"]).returncode:
        pytest.skip("needs a mount namespace")
    run = new_run(steps=2000)
    (run.home / "disk").mkdir()
    command = [sys.executable, "-m", "argonne.train", *as_flags(run.options | {"out": None})]
    done = subprocess.run(
        [*private, "sh", "-c", FILL_THE_DISK, "sh", *command], cwd=run.home, capture_output=True, text=True
    )
    if done.returncode == 99:
        pytest.skip("needs a tmpfs")
    assert done.returncode == 1
    assert "No space left" in done.stderr
    assert "same command" in done.stderr
    assert "Traceback" not in done.stderr
    assert newest_checkpoint(run.out).header.step == saved_steps(run)[-1] >= 20
    assert not run.temporaries()
