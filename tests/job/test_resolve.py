import json
import os
import shutil
import subprocess
import sys

import pytest
import yaml

from argonne import train as train_command
from argonne.checkpoint.load import read_checkpoint
from argonne.errors import UserError
from argonne.job.time_limit import deadline, parse_duration
from tests.runs import TINY, as_arguments, column, command, rows, train, warnings_in


def dry_run(capsys, *arguments):
    assert train_command.main(["--dry-run", *map(str, arguments)]) == 0
    return capsys.readouterr().out


def test_flags_override_the_config_which_overrides_the_preset(capsys, tmp_path):
    (tmp_path / "run.yaml").write_text("preset: 10m\nn-layer: 3\nbatch_size: 4\nlr: 1e-4\ntokens: 1M\n")
    text = dry_run(capsys, "--config", tmp_path / "run.yaml", "--n-layer", 2, "--steps", 9000, "--hardware", "H100")
    assert "2 layers, 6 heads, width 384" in text
    assert "9,000 steps of 4 sequences" in text and "at lr 0.0001" in text


def test_a_dry_run_plans_for_absent_hardware_without_torch_or_a_folder(tmp_path):
    arguments = ["--dry-run", "--preset", "1b", "--n-layer", "4", "--hardware", "64xA100-40GB", "--pp", "4"]
    code = f"import sys; from argonne.train import main; main({arguments}); assert 'torch' not in sys.modules"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert all(words in result.stdout for words in ("4 stages", "16 ", "embedding", "head", "BB", "idle"))
    assert not os.listdir(tmp_path)


@pytest.mark.slow
def test_a_dry_run_as_json(capsys):
    plan = json.loads(dry_run(capsys, "--preset", "1b", "--hardware", "8xH100", "--json"))
    assert plan["pp"] * plan["dp"] == 8 and max(plan["peak_memory"]) < 80e9 and plan["steps"] == 19074


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"data": "nothing/*.arrow"}, "nothing"),
        ({"n_embd": 30}, "does not divide n_embd 30"),
        ({"pp": 8}, "more than the model has parts"),
        ({"block_size": 100_000}, "too little text"),
        ({"n_layers": 2}, "Did you mean 'n_layer'"),
        ({"batch_size": 0}, "--batch-size is 0"),
        ({"batch_tokens": 64}, "both set the batch"),
        ({"batch_tokens": 8, "batch_size": None}, "one sequence has 16"),
        ({"embedding_lr": 0}, "--embedding-lr is 0"),
        ({"lr": float("nan")}, "--lr is nan"),
        ({"steps": "many"}, "whole number"),
        ({"time_limit": "soon"}, "3h50m"),
        ({"device": "tpu"}, "must be auto"),
        ({"hardware": "H100"}, "--dry-run"),
        ({"init_from": __file__}, "test_resolve.py"),
        ({"push_checkpoints": "steps"}, "--push-to-hub"),
        ({"config": "absent.yaml"}, "can't be read"),
    ],
)
def test_bad_input_is_refused_and_leaves_nothing(story, tmp_path, flags, words):
    with pytest.raises(UserError, match=words):
        train(**{"data": story, "out": tmp_path / "run"} | flags)
    assert not (tmp_path / "run").exists()


def test_a_mistake_exits_2_without_a_traceback(story, tmp_path):
    (tmp_path / "run.yaml").write_text("warmup_step: 3\n")
    result = command("train", "--data", story, "--config", "run.yaml", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr == "error: run.yaml: unknown setting 'warmup_step'. Did you mean 'warmup_steps'?\n"


def test_checkpoints_that_will_not_fit_stop_the_run_first(story, tmp_path):
    steps = shutil.disk_usage(tmp_path).free // 1000
    with pytest.raises(UserError, match="--keep-checkpoints"):
        train(story, tmp_path / "run", steps=steps, checkpoint_every=1, keep_checkpoints=0, compile=False)


@pytest.mark.slow
def test_a_run_s_config_repeats_it_and_its_folder_is_whole(story, tmp_path):
    first = train(story, tmp_path / "first", dropout=0.1, sample_every=0).out
    result = command("train", "--config", first / "config.yaml", "--out", tmp_path / "again")
    assert result.returncode == 0, result.stderr
    assert not warnings_in(result.stderr) and "\r" not in result.stderr
    assert column(tmp_path / "again", "loss") == column(first, "loss")
    assert yaml.safe_load((first / "config.yaml").read_text())["n_embd"] == 32
    training, evaluation = rows(first)[-2:]
    assert {"step", "loss", "lr", "grad_norm", "tokens", "tokens_per_s", "tflops", "elapsed_s"} <= set(training)
    assert set(evaluation) == {"step", "val_loss", "val_ppl", "val_bpb", "val_bytes", "val_text", "elapsed_s"}
    assert training["tokens"] == 10 * 7 * 16 and training["peak_memory"] > 10**8
    assert f"{evaluation['val_loss']:.3f}"[:-1] in (first / "final" / "README.md").read_text()

    sampled = train(story, tmp_path / "sampled", dropout=0.1, sample_every=1).out
    assert len(rows(sampled, "samples")) == 10
    assert column(sampled, "loss") == column(first, "loss")  # dropout is on again, with the same random numbers


@pytest.mark.parametrize(
    ("environment", "events"),
    [
        ({"CXX": "no-such-compiler"}, []),
        pytest.param({"CXX": "false"}, ["eager"], marks=pytest.mark.slow),
        pytest.param({"TORCHDYNAMO_DISABLE": "1"}, ["eager"], marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_run_that_cannot_compile_goes_on_and_never_says_that_it_compiled(story, tmp_path, environment, events):
    out, environment = tmp_path / "run", os.environ | environment | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    result = command("train", "--data", story, "--out", out, "--compile", *as_arguments(TINY), env=environment)
    assert result.returncode == 0 and "goes on without compiling" in result.stderr, result.stderr
    assert len(column(out, "loss")) == 10 and [row["event"] for row in rows(out, "events")] == events
    header = read_checkpoint(out / "checkpoint_step_10.pth").header
    stored = [yaml.safe_load((out / "config.yaml").read_text()), json.loads((out / "run.json").read_text())["plan"]]
    assert [settings["compile"] for settings in (*stored, header.settings, header.state["plan"])] == [False] * 4


def test_a_dry_run_without_a_compiler_does_not_plan_to_compile(capsys, monkeypatch):
    arguments = "--preset", "toy", "--device", "cpu", "--compile"
    assert "compiled" in dry_run(capsys, *arguments)
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "compiled" not in dry_run(capsys, *arguments)


def test_lengths_of_time(monkeypatch):
    assert [parse_duration(text) for text in ("3h50m", "90", "1.5h", "3:50:00", "1-00:00:05")] == [
        *(13800, 90, 5400, 13800, 86405)
    ]
    monkeypatch.setenv("SLURM_JOB_END_TIME", "5000")
    assert (deadline(None, 100), deadline("1m", 100)) == (5000, 160)
