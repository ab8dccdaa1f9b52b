"""examples/slurm.sh and the wrong ways to launch, on a real SLURM. Most of the time here is spent asleep."""

import os
import pty
import shlex
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from argonne.checkpoint.format import list_checkpoints
from argonne.training.run_dir import RunState
from tests.data.store import jobs
from tests.interop import hub_server
from tests.launch import stand_ins
from tests.runs import as_arguments
from tests.slurm.private_cluster import PATIENCE, missing_programs, private_cluster, wait_until
from tests.test_readme import assert_three_groups_of_two_seeds, sweep_script
from tools.driver import TINY, Run

pytestmark = pytest.mark.slurm

ROOT = Path(__file__).parents[2]
SCRIPT = ROOT / "examples" / "slurm.sh"
# Two jobs of two minutes can't finish it with slow steps.
RECIPE = TINY | {"steps": 100, "pp": 2, "checkpoint_every": 5, "eval_every": 50, "sample_every": 50}


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    if missing := missing_programs():
        pytest.skip(f"SLURM is not installed: there is no {', '.join(missing)}")
    with private_cluster(tmp_path_factory.mktemp("slurm")) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def undisturbed(slurm, story, tmp_path_factory):
    """The same layout under the command's own supervisor, with no SLURM."""
    run = Run(tmp_path_factory.mktemp("undisturbed"), RECIPE | {"data": story}).start()
    assert run.process.wait(PATIENCE) == 0, run.output
    return run


class SlurmRun(Run):
    """Its `python` is `train` with the stand-ins."""

    def __init__(self, slurm, home, options):
        super().__init__(home, options)
        self.slurm, python = slurm, home / "bin" / "python"
        python.parent.mkdir()
        python.write_text(f'#!/bin/sh\nshift 2\nexec {shlex.quote(sys.executable)} -m {stand_ins.__name__} "$@"\n')
        python.chmod(0o755)
        path = os.pathsep.join([str(python.parent), slurm.environment["PATH"]])
        self.variables = {"PATH": path, "PYTHONPATH": str(ROOT), "STAND_INS": str(home)}
        (home / "output.txt").touch()

    def command(self, **changes):
        return shlex.join(["python", "-m", "argonne.train", *as_arguments(self.options | changes)])

    def sbatch(self, *words):
        options = "--parsable", "--output=output.txt", "--open-mode=append"
        self.number = self.slurm("sbatch", *options, *words, cwd=self.home, **self.variables)

    def submit(self, script=SCRIPT, minutes=30, **changes):
        resources = "--ntasks-per-node=1", "--gpus-per-node=1", f"--time={minutes}"
        self.sbatch(*resources, script, *as_arguments(self.options | changes))

    def until(self, happened):
        wait_until(lambda: happened() or self.has_ended())
        assert happened(), self.output

    def has_ended(self):
        return not self.slurm("squeue", "--noheader")

    def exit_code(self):
        wait_until(self.has_ended, lambda: self.output)
        return int(self.slurm.job(self.number)["ExitCode"].partition(":")[0])

    @property
    def saved_step(self):
        return max(list_checkpoints(self.out), default=0)

    def kill_task(self, rank):
        (task,) = (p for p in self.survivors(0) if stand_ins.__name__ in p.cmdline() and _rank(p) == rank)
        task.kill()


def _rank(process: psutil.Process):
    return int(process.environ()["SLURM_PROCID"])


@pytest.fixture
def run(slurm, story, tmp_path):
    run = SlurmRun(slurm, tmp_path, RECIPE | {"data": story})
    yield run
    slurm.cancel_all()
    run.end()


def test_one_run_crosses_two_time_limits_on_two_nodes(run, undisturbed):
    """At the first, --on-exit outlasts the job."""
    (run.home / "slow").touch()
    run.submit(minutes=2, on_exit="[ -e hooked ] || { touch hooked; sleep 600; }")
    run.until(lambda: len({event["step"] for event in run.events("stop")} - {0}) == 2)
    (run.home / "slow").unlink()
    assert run.exit_code() == 0, run.output
    job = run.slurm.job(run.number)
    assert job["NodeList"] == "n[1-2]" and int(job["Restarts"]) >= 2
    assert {event["detail"] for event in run.events("stop")} == {"the time limit is near"}
    assert "DUE TO TIME LIMIT" in run.output
    assert run.differences(undisturbed) == []


def test_a_killed_task_a_requeue_and_scancel_lose_no_saved_step(run, undisturbed):
    def scancel_and_submit_again():
        run.slurm("scancel", run.number)
        run.exit_code()
        assert run.slurm.job(run.number)["JobState"] == "CANCELLED"
        run.submit()

    (run.home / "slow").touch()
    run.submit()
    faults = [lambda: run.kill_task(1), lambda: run.slurm("scontrol", "requeue", run.number), scancel_and_submit_again]
    resumed = 0
    for count, fault in enumerate(faults, 1):
        run.until(lambda: run.saved_step > resumed)  # noqa: B023
        saved = run.saved_step
        fault()
        run.until(lambda: len(run.events("resume")) == count)  # noqa: B023
        resumed = run.events("resume")[-1]["step"]
        assert resumed >= saved
    (run.home / "slow").unlink()
    assert run.exit_code() == 0, run.output
    assert not run.events("backoff")
    assert run.differences(undisturbed) == []


def test_a_task_that_is_killed_for_memory_leads_to_a_backoff(run):
    (run.home / "slow").touch()
    run.submit(steps=20)
    run.until(lambda: run.saved_step)
    (run.home / "oom_kill").touch()
    run.kill_task(0)
    (run.home / "slow").unlink()
    assert run.exit_code() == 0, run.output
    assert len(run.events("backoff")) == 1 and RunState.read(run.out).plan.micro_batch_size == 1
    assert len(run.losses) == 20


def test_a_slow_upload_and_a_slow_on_exit_finish(run, monkeypatch):
    """Each takes at least three times as long as srun waits after the first task has left."""
    assert "--wait=120" in SCRIPT.read_text()
    (script := run.home / "slurm.sh").write_text(SCRIPT.read_text().replace("--wait=120", "--wait=5"))
    with hub_server.serve(monkeypatch, run.home / "hf") as hub:
        arrived, go = hub.hold("commit")
        run.submit(script, steps=2, push_to_hub="ada/model", on_exit="sleep 15; echo hook: $ARGONNE_STATUS")
        run.until(arrived.is_set)
        time.sleep(15)
        go.set()
        assert run.exit_code() == 0, run.output
    assert "model.safetensors" in hub.repos["ada/model"].branches["main"]
    first_attempt = run.output.partition("attempt 1 ended")[0]  # a busy machine may need over 5 s just to exit
    assert "Pushed to" in first_attempt and "hook: finished" in first_attempt


@pytest.mark.parametrize(
    ("job", "launcher", "code", "words"),
    [
        ("-N2 --gpus-per-node=2", "", 2, "started without srun"),
        ("-N2 --gpus-per-node=2 --ntasks-per-node=1", "srun", 2, "n1 has 2 GPUs and 1 task, which leaves 1 idle"),
        ("-N1 --gpus-per-node=1 --ntasks=2", "srun", 2, "has 1 GPU and 2 tasks, and not every task has a GPU"),
        ("-N1 --gpus-per-task=1 --ntasks=2", "srun", 0, "sees only its own GPU"),
        ("-N2 --ntasks-per-node=2 --gpus-per-node=2", "srun", 0, "starting 4 workers"),
    ],
    ids=["no srun", "a task a node", "more tasks than GPUs", "a GPU a task", "as the messages say"],
)
def test_each_way_to_launch_gets_its_message(run, job, launcher, code, words):
    if launcher:
        (run.home / "gpus").touch()
    run.sbatch(*job.split(), "--wrap", f"{launcher} {run.command(steps=1)}")
    assert run.exit_code() == code, run.output
    assert words in run.output and "Traceback" not in run.output


def test_a_command_in_a_shell_of_srun_pty_is_told_how_to_use_both_nodes(run):
    command = f"{run.command(steps=1)} >> output.txt 2>&1"
    typed = (
        f'[ "$SLURM_PROCID" = 0 ] || exit 0; {command}; echo "exit $?" >> output.txt; srun --overlap {command}; exit'
    )
    ours, theirs = pty.openpty()
    with os.fdopen(ours), os.fdopen(theirs) as terminal:
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
        environment = run.slurm.environment | run.variables
        words = ["srun", "-N2", "--pty", "bash", "-c", typed]
        code = subprocess.run(words, env=environment, cwd=run.home, timeout=PATIENCE, **streams).returncode
    refusal, _, remedy = run.output.partition("exit 2\n")
    assert "in a shell of srun --pty" in refusal and "--overlap" in refusal
    assert code == 0 and "Finished 1 steps" in remedy, run.output


def test_one_job_and_three_on_slurm_prepare_the_same_batches(slurm, tmp_path):
    flags = "--executor", "slurm", "--executor-args"
    jobs.check_executor(tmp_path, slurm.environment, *flags, "partition=all", "time=7", "cpus_per_task=2")
    assert "TimeLimit=00:07:00" in slurm("scontrol", "show", "job")
    refused = jobs.run(tmp_path, slurm.environment, "other", *flags, "partition=none")
    assert refused.returncode == 2 and "sbatch refused the jobs" in refused.stderr


def test_the_docs_sweep_as_an_array(run, story):
    (run.home / "sweep.sh").write_text(sweep_script(run.home, story, "--array"))
    run.variables["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    run.sbatch("sweep.sh")
    wait_until(run.has_ended, lambda: run.output)
    assert_three_groups_of_two_seeds(run.home)
