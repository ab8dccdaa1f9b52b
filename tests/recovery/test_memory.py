"""Real allocation failures, under RLIMIT_DATA. The models are thin with very wide MLPs: much memory for little work."""

import resource
import threading
from unittest.mock import Mock

import psutil
import pytest

from argonne import oom
from argonne.errors import RunFailed
from argonne.launch import supervisor
from argonne.training.run_dir import RunState
from tests.recovery.commands import STEADY, copy_of, pretrain, saved_steps, train

ROOM = 150_000_000  # above what a worker needs for a tiny model
THIN = STEADY | {"n_embd": 16, "mlp_width": 4096, "steps": 3, "checkpoint_every": 1, "sample_every": 3}
WIDE_BATCH = THIN | {"block_size": 128, "batch_size": 32, "micro_batch_size": 32}  # about 400 MB of activations
LONG = THIN | {"block_size": 512, "batch_size": 1, "micro_batch_size": 1, "eval_tokens": 64}


@pytest.mark.parametrize("limit", [None, 10**9])
def test_pythons_own_failure_to_allocate_is_an_oom_only_under_a_limit(monkeypatch, limit):
    monkeypatch.setattr(oom, "process_memory_limit", lambda: limit)
    assert bool(oom.oom_message(SystemError("error return without exception set"))) == bool(limit)


@pytest.fixture(scope="module")
def cap(new_run):
    run = new_run(pp=2, steps=1_000_000, **STEADY).start()
    assert run.wait_for_step(22)  # it has saved, evaluated and sampled
    needed = max(worker.memory_info().data for worker in run.workers())
    run.end()
    return {resource.RLIMIT_DATA: needed + ROOM}


@pytest.fixture(scope="module")
def uncapped(new_run):
    run = new_run(**WIDE_BATCH)
    train(run)
    assert not run.events()
    return run


def assert_same_training(run, uncapped, tolerance=1e-4):
    assert run.wait() == 0, run.output
    for ours, theirs in zip(run.result()["metrics"], uncapped.result()["metrics"], strict=True):
        assert ours.pop("val_text", None) == theirs.pop("val_text", None)
        assert ours == pytest.approx(theirs, abs=tolerance, rel=tolerance)
        assert [ours.get(name) for name in ("step", "lr", "tokens")] == [
            theirs.get(n) for n in ("step", "lr", "tokens")
        ]
    assert run.events("backoff")
    assert not run.events("restart")
    assert "Traceback" not in run.output
    assert not run.survivors()


def test_one_worker_backs_off_in_place_and_a_resume_remembers_the_size(new_run, uncapped, cap):
    run = new_run(**WIDE_BATCH).start(cap)
    assert_same_training(run, uncapped)
    assert (run.out / "logs/rank0.log").read_text().count("memory after imports") == 1
    size = RunState.read(run.out).plan.micro_batch_size
    assert size < 32

    resumed = copy_of(run, new_run(**WIDE_BATCH), killed_after=2)
    assert train(resumed).step == 3
    assert RunState.read(resumed.out).plan.micro_batch_size == size


@pytest.mark.slow
def test_two_stages_back_off_and_say_what_they_repeat(new_run, uncapped, cap):
    run = new_run(pp=2, **WIDE_BATCH | {"micro_batch_size": 16}).start(cap)
    assert_same_training(run, uncapped)
    assert "which repeats 0 steps" in run.events("backoff")[0]["detail"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("features", "layout"),
    [
        ({"optimizer": "muon"}, {"dp": 2, "fsdp": True, "micro_batch_size": 16}),
        ({"optimizer": "muon", "streaming": True}, {}),
        ({"streaming": True}, {"pp": 2, "pp_schedule": "zero-bubble", "micro_batch_size": 16}),
    ],
    ids=["Muon with FSDP", "Muon on a stream", "zero-bubble on a stream"],
)
def test_a_backoff_beside_other_features(new_run, cap, features, layout):
    plain = new_run(**WIDE_BATCH | features)
    train(plain)
    assert_same_training(new_run(**WIDE_BATCH | features | layout).start(cap), plain)


@pytest.mark.slow
def test_in_bf16_it_backs_off_no_further_than_it_must(new_run, cap):
    """Under about half of these limits, the allocation that fails is oneDNN's, on a CPU that has bf16."""
    options = WIDE_BATCH | {"precision": "bf16"}
    plain = new_run(**options)
    train(plain)
    for less in range(0, 60_000_000, 6_000_000):
        run = new_run(**options).start({resource.RLIMIT_DATA: cap[resource.RLIMIT_DATA] - less})
        assert_same_training(run, plain, tolerance=2**-8)  # one rounding of a bf16 number
        assert RunState.read(run.out).plan.micro_batch_size > 1


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 1])
def test_one_rank_runs_out_part_way_through_a_run(new_run, uncapped, cap, rank):
    options = WIDE_BATCH | {"pp": 2, "micro_batch_size": 32}
    run = copy_of(uncapped, new_run(**options), killed_after=1).start()
    assert run.wait_until(run.workers)
    run.workers()[rank].rlimit(resource.RLIMIT_DATA, (cap[resource.RLIMIT_DATA],) * 2)
    assert_same_training(run, uncapped)
    (backoff,) = run.events("backoff")
    assert backoff["detail"].startswith(f"worker {rank} ran out of memory")
    assert "from step 1" in backoff["detail"]


@pytest.mark.slow
def test_at_micro_batch_one_activation_checkpointing_is_turned_on(new_run, cap):
    plain, run = (new_run(n_layer=16, activation_checkpointing=False, **LONG) for _ in range(2))
    train(plain)
    assert_same_training(run.start(cap), plain)
    assert "activation checkpointing" in run.events("backoff")[-1]["detail"]


@pytest.mark.parametrize(
    ("model", "when"),
    [
        (LONG | {"mlp_width": 65536}, "even with micro-batch 1"),
        pytest.param(LONG | {"mlp_width": 65536, "pp": 2}, "even with micro-batch 1", marks=pytest.mark.slow),
        pytest.param(THIN | {"n_embd": 1024, "n_layer": 4}, "for its weights", marks=pytest.mark.slow),
    ],
    ids=["activations", "activations of two stages", "weights"],
)
def test_when_nothing_fits_it_says_what_was_needed_what_there_was_and_what_to_change(new_run, cap, model, when):
    run = new_run(**model).start(cap)
    assert run.wait() == 1
    message = run.output.splitlines()[-1]
    assert all(words in message for words in (f"out of memory {when}", "it needs", "it had", "--pp", "--block-size"))
    assert "Traceback" not in run.output
    assert not run.survivors()


@pytest.mark.slow
def test_a_worker_that_the_kernel_kills_for_memory_is_a_backoff(new_run, monkeypatch):
    """A real kill by the kernel would need a control group. Here the kill is real, and the kernel's count is not."""
    run, kills = new_run(steps=200), []
    monkeypatch.setattr(supervisor, "oom_kill_count", lambda: len(kills))

    def kill_the_worker():
        while not saved_steps(run):
            threading.Event().wait(0.01)
        worker = max(psutil.Process().children(), key=psutil.Process.create_time)
        assert "argonne.launch.worker" in worker.cmdline()
        kills.append(worker)
        worker.kill()

    threading.Thread(target=kill_the_worker, daemon=True).start()
    assert train(run).status == "finished"
    assert [event["event"] for event in run.events()] == ["backoff"]
    assert RunState.read(run.out).plan.micro_batch_size == 1
    assert len(run.losses) == 200


LOCKED = "NCCL error\nLast error:\nCall to ibv_reg_mr_iova2 failed with error Cannot allocate memory"


@pytest.mark.parametrize(
    ("where", "said", "advice"),
    [
        ("parallel.mesh.Mesh._group", LOCKED, "ulimit -l"),
        ("parallel.engine.manual_seed", LOCKED, "ulimit -l"),
        ("parallel.mesh.Mesh._group", "Failed to CUDA calloc 10485760 bytes", "while it made its process groups"),
    ],
    ids=["locked memory in a group", "locked memory in a step", "memory for a group"],
)
def test_what_no_smaller_plan_would_mend_leaves_the_stored_plan_alone(here, monkeypatch, where, said, advice):
    error = RuntimeError("a stage failed")
    error.__cause__ = RuntimeError(said)
    monkeypatch.setattr(f"argonne.{where}", Mock(side_effect=error))
    with pytest.raises(RunFailed, match=advice):
        pretrain(micro_batch_size=2)
    plan = RunState.read(here / "run").plan
    assert plan.micro_batch_size == 2 and not plan.activation_checkpointing
