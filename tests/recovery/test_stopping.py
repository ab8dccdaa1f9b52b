import signal
import subprocess
import sys
import time
from functools import partial

import pytest

from argonne.checkpoint.logs import read_log
from argonne.errors import UserError
from tests.recovery.commands import copy_of, saved_steps, train
from tools.bench.ours import as_flags

HOOK = 'echo "$ARGONNE_STATUS $ARGONNE_EXIT_CODE $ARGONNE_STEP $ARGONNE_ERROR" > "$ARGONNE_OUT/../hook.txt"'
ENDLESS = {"steps": 1_000_000, "checkpoint_every": 0, "eval_every": 0, "sample_every": 0}


def hook_saw(run):
    return (run.home / "hook.txt").read_text().strip()


def assert_stopped_cleanly(run):
    assert run.wait() == 75, run.output
    assert saved_steps(run)[-1] == run.step == run.events("stop")[-1]["step"]
    assert not run.survivors()
    assert not run.temporaries()


@pytest.mark.parametrize(
    ("number", "pp"),
    [
        (signal.SIGINT, 1),
        pytest.param(signal.SIGTERM, 2, marks=pytest.mark.slow),
        pytest.param(signal.SIGUSR1, 1, marks=pytest.mark.slow),
    ],
)
def test_a_signal_saves_without_an_evaluation_and_holds_the_lock_until_then(new_run, number, pp):
    run = new_run(pp=pp, on_exit=HOOK, **ENDLESS).start()
    assert run.wait_for_step(3)
    with pytest.raises(UserError, match="another run is using"):
        train(run, on_exit=None)
    run.process.send_signal(number)
    assert_stopped_cleanly(run)
    assert all("val_loss" not in row for row in read_log(run.out, "metrics"))
    assert "same command" in run.output
    assert hook_saw(run) == f"stopped 75 {run.step}"


@pytest.mark.parametrize("prefix", [[], pytest.param(["nohup"], marks=pytest.mark.slow)])
def test_a_hang_up_that_takes_the_output_s_reader_with_it_saves_unless_under_nohup(new_run, prefix):
    run = new_run(**ENDLESS)
    words = [*prefix, sys.executable, "-m", "argonne.train", *as_flags(run.options)]
    heeding = partial(signal.signal, signal.SIGHUP, signal.SIG_DFL)  # the tests themselves may be under nohup
    run.process = subprocess.Popen(words, cwd=run.home, stderr=subprocess.PIPE, text=True, preexec_fn=heeding)
    assert any(line.startswith("step 1/") for line in run.process.stderr)
    run.process.stderr.close()
    run.process.send_signal(signal.SIGHUP)
    if prefix:
        assert run.wait_for_step(run.step + 200)
        run.process.terminate()
    assert_stopped_cleanly(run)


def test_repeated_sigterms_never_abort_a_save_and_the_run_ends_as_if_whole(new_run, undisturbed):
    run = new_run(checkpoint_every=2).start()

    def to_all(workers):  # as a queue does
        for _ in range(5):
            for process in (run.process, *workers):
                process.terminate()
            time.sleep(0.02)

    assert run.during_a_save(to_all)
    assert_stopped_cleanly(run)
    assert train(run).status == "finished"
    assert run.differences(undisturbed) == []
    elapsed = [row["elapsed_s"] for row in read_log(run.out, "metrics")]
    assert elapsed == sorted(elapsed)


@pytest.mark.slow
def test_sigterms_that_never_let_up_still_end_in_75(new_run):
    run = new_run(**ENDLESS).start()
    assert run.wait_for_step(3)
    run.wait_until(run.process.terminate, pause=0.002)
    assert_stopped_cleanly(run)


def test_a_second_ctrl_c_waits_for_nothing(new_run):
    run = new_run(on_exit=HOOK, **ENDLESS | {"checkpoint_every": 2}).start()

    def twice(_):  # the worker is held still, so no save can end
        for _ in range(2):
            run.process.send_signal(signal.SIGINT)
            time.sleep(0.5)
        assert run.wait() == 130

    assert run.during_a_save(twice)
    assert "Traceback" not in run.output
    assert not run.survivors()
    assert not run.temporaries()
    assert hook_saw(run) == "interrupted 130"


@pytest.mark.slow
def test_a_signal_while_the_workers_start_is_a_stop(new_run, undisturbed):
    run = new_run().start()
    assert run.wait_until(run.workers)
    run.process.terminate()
    assert run.wait() == 75
    assert train(run).status == "finished"
    assert run.differences(undisturbed) == []


@pytest.mark.parametrize("started", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_no_worker_outlives_a_killed_parent(new_run, started):
    run = new_run(pp=2, **ENDLESS).start()
    assert run.wait_for_step(2) if started else run.wait_until(run.workers)
    assert len(run.survivors(0)) == 3
    run.process.kill()
    assert run.wait() == -signal.SIGKILL
    assert not run.survivors(30)


def test_a_time_limit_stops_the_run_by_itself(new_run):
    run = new_run(**ENDLESS)
    assert train(run, time_limit="4s").status == "stopped"
    assert [event["detail"] for event in run.events("stop")] == ["the time limit is near"]
    assert saved_steps(run) == ([run.step] if run.step else [])


@pytest.mark.slow
def test_the_limit_is_slurms_end_time_and_counts_this_command_alone(new_run):
    run = new_run(**ENDLESS)
    steps = []
    for _ in range(2):
        end = int(time.time()) + 25
        assert_stopped_cleanly(run.start(env={"SLURM_JOB_END_TIME": str(end)}))
        assert (run.out / f"checkpoint_step_{run.step}.pth").stat().st_mtime < end
        steps.append(run.step)
    assert 0 < steps[0] < steps[1]


def test_the_exit_hook_hears_of_a_finish_and_of_a_failure(new_run, undisturbed, capsys):
    run = copy_of(undisturbed, new_run(on_exit=HOOK))
    train(run)
    assert hook_saw(run) == "finished 0 40"
    with pytest.raises(UserError):
        train(run, tokenizer=run.home / "$(touch ran)")
    assert hook_saw(run).startswith("failed 2")
    assert "$(touch ran)" in hook_saw(run)
    assert train(run, on_exit="exit 3").status == "finished"
    assert "--on-exit command failed with code 3" in capsys.readouterr().err
