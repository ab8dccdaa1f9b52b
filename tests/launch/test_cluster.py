"""The same command under torchrun and srun. Two nodes are two agents on loopback."""

import os
import signal
import socket
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from argonne import finetune
from argonne.errors import RunFailed
from argonne.launch.run import run_from_keywords
from argonne.oom import oom_message
from argonne.parallel import control
from argonne.training.run_dir import RunState
from tests.launch import stand_ins
from tests.launch.tracked import read_tensorboard
from tests.runs import TINY, as_arguments, assert_same_training, column, free_port, rows, train

CHAT = Path(__file__).parents[2] / "examples" / "data" / "chat.jsonl"
LOOPBACK = {"MASTER_ADDR": "127.0.0.1", "PYTHONPATH": str(Path(__file__).parents[2])}


def start(words, log, **environment):
    with log.open("a") as output:
        return subprocess.Popen(
            list(map(str, words)), stdout=output, stderr=output, env=os.environ | LOOPBACK | environment
        )


def agents(story, out, log, restarts=0, module="argonne.train", **flags):
    port, arguments = free_port(), as_arguments(TINY | {"data": story, "out": out} | flags)
    launch = [sys.executable, "-m", "torch.distributed.run", "--nnodes", 2, "--max-restarts", restarts]
    launch += ["--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{port}", "--local-addr", "127.0.0.1"]
    return [start([*launch, "--rdzv-conf", f"is_host={node == 0}", "-m", module, *arguments], log) for node in (0, 1)]


def slurm_tasks(story, out, log, prefix=((), ()), module="argonne.train", **flags):
    step = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_JOB_ID": "7", "SLURM_STEP_NODELIST": "localhost"}
    words = [sys.executable, "-m", module, *as_arguments(TINY | {"data": story, "out": out} | flags)]
    step |= {"MASTER_PORT": str(free_port()), "SLURM_JOB_END_TIME": str(2**32)}
    return [start([*prefix[n], *words], log, **step, SLURM_PROCID=str(n), SLURM_LOCALID=str(n)) for n in (0, 1)]


def codes(processes):
    try:
        return [process.wait(300) for process in processes]
    finally:
        for process in processes:
            process.kill()


def wait_for(path, processes):
    while not path.exists():
        assert all(process.poll() is None for process in processes)
        time.sleep(0.02)


@pytest.fixture(scope="module")
def reference(story, tmp_path_factory):
    return train(story, tmp_path_factory.mktemp("reference"), steps=40).out


def test_two_torchrun_agents_train_as_one_process(story, tmp_path, reference):
    log = tmp_path / "log"
    assert codes(agents(story, tmp_path / "run", log, steps=40, pp=2)) == [0, 0], log.read_text()
    assert_same_training(tmp_path / "run", reference)
    assert log.read_text().count("Finished 40 steps") == 1


@pytest.mark.slow
def test_torchrun_restarts_a_killed_worker_from_the_last_checkpoint(story, tmp_path, reference):
    log, out = tmp_path / "log", tmp_path / "run"
    running = agents(story, out, log, restarts=3, steps=40, pp=2, checkpoint_every=2, keep_checkpoints=0)
    wait_for(out / "checkpoint_step_2.pth", running)
    psutil.Process(running[1].pid).children()[0].kill()
    assert codes(running) == [0, 0], log.read_text()
    assert "resume" in [row["event"] for row in rows(out, "events")]
    assert_same_training(out, reference)


@pytest.mark.slow
def test_under_srun_a_signal_to_one_task_stops_all_and_the_requeue_goes_on(story, tmp_path, reference):
    log, out, flags = tmp_path / "log", tmp_path / "run", {"steps": 40, "dp": 2}
    running = slurm_tasks(story, out, log, **flags)
    wait_for(out / "config.yaml", running)
    running[1].send_signal(signal.SIGUSR1)
    assert codes(running) == [75, 75], log.read_text()
    assert codes(slurm_tasks(story, out, log, **flags)) == [0, 0], log.read_text()
    assert_same_training(out, reference)


@pytest.mark.slow
def test_under_srun_a_mistake_ends_every_task_with_2(story, tmp_path):
    log = tmp_path / "log"
    assert codes(slurm_tasks(story, tmp_path / "run", log, pp=3)) == [2, 2]
    assert "multiply to 2 workers" in log.read_text() and "Traceback" not in log.read_text()


@pytest.mark.slow
def test_under_srun_a_worker_out_of_memory_leaves_the_next_backoff(story, tmp_path):
    log, out = tmp_path / "log", tmp_path / "run"
    flags = {"dp": 2, "steps": 1, "block_size": 512, "batch_size": 128, "micro_batch_size": 64, "mlp_width": 4096}
    capped = ((), ("prlimit", f"--data={15 * 10**8}"))
    assert codes(slurm_tasks(story, out, log, capped, **flags)) == [1, 1], log.read_text()
    assert RunState.read(out).plan.micro_batch_size == 32
    assert [row["event"] for row in rows(out, "events")] == ["backoff"]
    assert codes(slurm_tasks(story, out, log, **flags)) == [0, 0]
    assert "micro-batch 32" in log.read_text().rpartition("layout:")[2]


@pytest.fixture
def uneven_tasks(story, tmp_path, monkeypatch):
    monkeypatch.setenv("UNEVEN", str(tmp_path))
    flags = {"pp": 2, "pp_schedule": "1f1b", "micro_batch_size": 2, "checkpoint_every": 2, "shard_above": 0}
    start_tasks = partial(slurm_tasks, story, tmp_path / "run", tmp_path / "log", module="tests.launch.uneven_task")
    return lambda **more: codes(start_tasks(**flags | more))


@pytest.mark.slow
def test_ranks_wait_for_the_slowest_to_load_know_a_save_s_time_and_share_the_checksums(uneven_tasks, tmp_path):
    assert uneven_tasks(steps=4) == [0, 0], (tmp_path / "log").read_text()
    damaged = tmp_path / "run" / "checkpoint_step_4" / "optimizer-00001.safetensors"
    damaged.write_bytes(damaged.read_bytes()[:-4] + b"flip")

    assert uneven_tasks(steps=6, time_limit="10m") == [0, 0], (tmp_path / "log").read_text()
    assert f"{damaged.name} fails its checksum" in (tmp_path / "log").read_text()
    assert [row["step"] for row in rows(tmp_path / "run", "events")] == [2]
    first, second = ((tmp_path / f"checked by {rank}").read_text().split() for rank in (0, 1))
    assert len(first) == len(second) == 4 and not set(first) & set(second)  # two checkpoints of four files


@pytest.mark.slow
def test_a_rank_that_is_stuck_leaves_within_a_minute_of_another_s_oom(uneven_tasks, tmp_path):
    (tmp_path / "hang").touch()
    assert uneven_tasks() == [1, 1]
    assert time.time() - (tmp_path / "failed").stat().st_mtime < 60
    assert "worker 0 is leaving" in (tmp_path / "log").read_text()
    assert RunState.read(tmp_path / "run").plan.micro_batch_size == 1


@pytest.mark.slow
def test_under_torchrun_a_fine_tune_is_tracked_once_and_ends_once(reference, tmp_path):
    log, out = tmp_path / "log", tmp_path / "run"
    flags = {"model": reference, "data": CHAT, "lora_rank": 2, "block_size": 256, "steps": 4, "device": "cpu"}
    flags["precision"] = "fp32"  # bf16 rounds differently when replicas split the batch
    hook = {"track": "tensorboard", "on_exit": f"echo $ARGONNE_STATUS >> {tmp_path / 'status'}"}
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-port", free_port()]
    words = [*launch, "-m", "argonne.finetune", *as_arguments(flags | hook | {"out": out})]
    assert codes([start(words, log)]) == [0], log.read_text()
    assert finetune.main(as_arguments(flags | {"out": tmp_path / "alone"})) == 0
    assert_same_training(out, tmp_path / "alone")
    assert dict(read_tensorboard(out)["train/loss"]) == pytest.approx(column(out, "loss"))
    assert (tmp_path / "status").read_text() == "finished\n" and (out / "adapter").is_dir()


@pytest.mark.slow
def test_torchrun_does_not_restart_a_run_that_met_its_time_limit(story, tmp_path):
    log, out, status = tmp_path / "log", tmp_path / "run", tmp_path / "status"
    flags = {"steps": 10**6, "pp": 2, "time_limit": "6s", "on_exit": f"sleep 3; echo $ARGONNE_STATUS >> {status}"}
    assert codes(agents(story, out, log, restarts=2, **flags)) == [1, 1], log.read_text()
    assert [row["event"] for row in rows(out, "events")] == ["stop"]
    assert status.read_text() == "stopped\n"


@pytest.mark.slow
def test_under_torchrun_a_kill_for_memory_is_a_backoff_and_the_restart_keeps_the_deadline(
    story, tmp_path, reference, monkeypatch
):
    log, out = tmp_path / "log", tmp_path / "run"
    monkeypatch.setenv("STAND_INS", str(tmp_path))
    (tmp_path / "slow").touch()
    flags = {"steps": 40, "dp": 2, "micro_batch_size": 4, "checkpoint_every": 1, "keep_checkpoints": 0}
    running = agents(story, out, log, 3, stand_ins.__name__, time_limit="1h", **flags)
    wait_for(out / "checkpoint_step_1.pth", running)
    (tmp_path / "oom_kill").touch()
    psutil.Process(running[1].pid).children()[0].kill()
    (tmp_path / "slow").unlink()
    assert codes(running) == [0, 0], log.read_text()
    assert [row["event"] for row in rows(out, "events")].count("backoff") == 1
    assert RunState.read(out).plan.micro_batch_size == 2 and not list(out.glob("logs/*.alive"))
    assert_same_training(out, reference)
    first, *later = map(float, (tmp_path / "deadlines").read_text().split())
    assert later and later == pytest.approx([first] * len(later), abs=1.5)


@pytest.mark.slow
def test_under_srun_no_task_leaves_before_on_exit_has_ended(story, tmp_path):
    began, go = tmp_path / "began", tmp_path / "go"
    hook = f"touch {began}; until [ -e {go} ]; do sleep 0.1; done"
    running = slurm_tasks(story, tmp_path / "run", tmp_path / "log", dp=2, steps=1, on_exit=hook)
    try:
        wait_for(began, running)
        with pytest.raises(subprocess.TimeoutExpired):
            running[1].wait(10)
    finally:
        go.touch()
    assert codes(running) == [0, 0]


@pytest.mark.slow
def test_each_host_has_its_own_compile_cache(story, tmp_path, monkeypatch):
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    monkeypatch.setenv("CXX", "false")  # Inductor makes its folder before it needs a compiler
    run_from_keywords(**TINY | {"data": [story], "out": tmp_path / "run", "cache_dir": tmp_path, "compile": True})
    assert os.listdir(tmp_path / "compiled") == [socket.gethostname()]


def test_rank_0_gives_up_on_the_other_ranks_and_names_them(monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("MASTER_PORT", str(free_port()))
    with pytest.raises(RunFailed, match="2 of 3 ranks did not join within 1s: 1, 2"):
        control.init_cluster(0, 3, seconds=1)


def test_another_rank_gives_up_on_rank_0(monkeypatch):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
        monkeypatch.setenv("MASTER_PORT", str(silent.getsockname()[1]))
        with pytest.raises(RunFailed, match="rank 1 got no answer from rank 0"):
            control.init_cluster(1, 3, seconds=1)


def test_gloo_gets_the_interface_that_reaches_the_other_nodes(monkeypatch):
    assert control._interface([control._own_address("127.0.1.1")] * 2, 0) == "lo"
    here = {"lo": "127.0.0.1", "docker0": "172.17.0.1", "ib0": "10.1.0.5"}
    interfaces = {name: [SimpleNamespace(address=address)] for name, address in here.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: interfaces)
    monkeypatch.setattr(control, "_own_address", {"10.1.0.6": "10.1.0.5"}.get)
    assert control._interface(["127.0.0.1", "127.0.0.1", "10.1.0.6"], 1) == "ib0"  # on a master named 127.0.1.1
    assert control._interface(["127.0.0.1", "10.1.0.5"], 1) == "ib0"


@pytest.mark.parametrize(
    ("last_error", "is_oom"),
    [
        ("Failed to CUDA calloc 10485760 bytes", True),
        ("Failed to CUDA calloc async 608 bytes", True),
        ("Failed to CUDA malloc 2097152 bytes", True),
        ("Failed to CUDA host alloc 2147483648 bytes", True),
        ("Cuda failure 'invalid device ordinal'", False),
    ],
)
def test_nccl_s_words_for_an_oom(last_error, is_oom):
    error = RuntimeError("a stage failed")
    error.__cause__ = RuntimeError(f"NCCL error in: NCCLUtils.cpp:94, unhandled cuda error\nLast error:\n{last_error}")
    assert oom_message(error) == (last_error if is_oom else None)
