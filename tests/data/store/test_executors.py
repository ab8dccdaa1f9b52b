"""Jobs as real processes, and on a Ray of this machine. The same check on SLURM is in tests/slurm."""

import os
import subprocess
import sys
import tempfile
import time

import psutil
import pytest

from argonne.data.store.executors import Executor
from argonne.errors import UserError
from tests.data.samples import ids_of, own_tokenizer, prepare, some_documents, stored_ids, write_jsonl
from tests.data.store import jobs

pytestmark = pytest.mark.usefixtures("cache")

START_RAY = """
import sys, ray
options = {"num_cpus": 3, "object_store_memory": 80_000_000, "_memory": 10**10, "_temp_dir": sys.argv[1]}
context = ray.init("local", include_dashboard=False, _node_ip_address="127.0.0.1", **options)
print(context.address_info["gcs_address"], flush=True)
sys.stdin.read()
"""


@pytest.mark.slow
def test_one_local_job_and_three_give_the_same_batches(tmp_path):
    jobs.check_executor(tmp_path, dict(os.environ))


@pytest.fixture
def ray_environment():
    """A Ray that stays on loopback. Without a cluster's config at home, it would ask which cloud it is in."""
    pytest.importorskip("ray")
    with tempfile.TemporaryDirectory(dir="/tmp") as home:  # short, for its sockets
        with open(f"{home}/ray_bootstrap_config.yaml", "w") as config:
            config.write("{}")
        private = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        environment = os.environ | private | {"HOME": home, "TMPDIR": home, "PYTHONPATH": str(jobs.ROOT)}
        words = [sys.executable, "-c", START_RAY, home]
        with subprocess.Popen(words, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as head:
            address = head.stdout.readline().strip()
            assert address.startswith("127.0.0.1:")
            yield environment | {"RAY_ADDRESS": address}


@pytest.mark.slow
def test_one_job_and_three_on_ray_give_the_same_batches(tmp_path, ray_environment):
    jobs.check_executor(tmp_path, ray_environment, "--executor", "ray", "--executor-args", "mem-per-cpu-gb=0.5")


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["job", "command"])
def test_after_a_kill_no_job_is_left_and_finished_shards_are_kept(tmp_path, victim):
    texts = jobs.write_inputs(tmp_path)
    more = some_documents(2000, 7)
    for index in range(10, 22):
        texts += [str(index), *more]
        write_jsonl(tmp_path / f"texts/5-{index}.jsonl", [str(index), *more])
    environment = os.environ | {"PYTHONPATH": str(jobs.ROOT)}

    def finished():
        paths = (tmp_path / "s/stores").glob(f"{'?' * 24}/tokens.bin")
        return {path: path.stat().st_mtime_ns for path in paths}

    with subprocess.Popen(jobs.command("s", "--jobs", 2), cwd=tmp_path, env=environment, stderr=-1, text=True) as first:
        while len(finished()) < 2:
            assert first.poll() is None
            time.sleep(0.01)
        children = psutil.Process(first.pid).children()
        workers = [child for child in children if "--multiprocessing-fork" in child.cmdline()]
        (workers[0] if victim == "job" else first).kill()
        said = first.stderr.read()  # which ends once no process holds it
    assert victim == "command" or "jobs did not finish" in said
    before = finished()
    assert len(before) < 12
    assert jobs.run(tmp_path, environment, "s").returncode == 0
    assert before.items() < finished().items()
    assert stored_ids(prepare(tmp_path / "s")[0]) == ids_of(texts, own_tokenizer())


@pytest.mark.slow
def test_settings_that_an_executor_cannot_take_are_refused(monkeypatch):
    pytest.importorskip("ray")
    monkeypatch.setenv("PATH", "")
    for executor, words, message in [
        ("slurm", (), "needs sbatch"),
        ("slurm", ("cpu",), "takes KEY=VALUE"),
        ("slurm", ("time=1\nid",), "takes KEY=VALUE"),
        ("ray", ("partition=cpu",), "Ray takes a number for cpus-per-task"),
        ("ray", ("time=1:00",), "Ray takes a number"),
    ]:
        with pytest.raises(UserError, match=message):
            Executor(3, executor, words).check()


def test_a_cluster_without_the_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "datatrove", None)
    with pytest.raises(UserError, match=r"pip install 'argonne\[cluster\]'"):
        Executor(3, "slurm").check()
