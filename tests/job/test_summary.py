import json
import re

import pytest
import yaml

from argonne import train
from argonne.errors import UserError
from argonne.planner import hardware
from tests import runs


def planned(capsys, arguments):
    assert train.main(["--dry-run", "--json", "--compile", *arguments.split()]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        ("--preset 1b --hardware H100 --micro-batch-size 64", r"--micro-batch-size \d+"),
        ("--preset 3b --batch-size 8 --hardware 2xA40 --pp 1 --dp 2 --no-fsdp --micro-batch-size 1", "--fsdp"),
        ("--preset 7b --batch-size 8 --hardware 4xH100 --pp 1 --dp 1", r"--pp \d --dp \d"),
    ],
)
def test_a_plan_that_cannot_fit_is_refused_with_flags_that_make_it_fit(capsys, arguments, remedy):
    arguments += " --no-activation-checkpointing"
    with pytest.raises(UserError, match=f"does not fit in memory(.|\n)*Run it with {remedy}$") as refusal:
        planned(capsys, arguments)
    flags = str(refusal.value).rpartition("Run it with ")[2]
    for name in re.findall(r"--(?:no-)?([\w-]+)", flags):
        arguments = re.sub(rf"--(no-)?{name}( \d+)?", "", arguments)
    plan = planned(capsys, f"{arguments} {flags}")
    assert max(plan["peak_memory"]) <= 0.92 * (48e9 if "A40" in arguments else 80e9)


def test_a_model_too_large_for_its_gpus_is_told_how_many_it_needs(capsys):
    with pytest.raises(UserError, match=r"needs 1\d\d GB and has 80 GB(.|\n)*on 2 of these GPUs"):
        planned(capsys, "--preset 7b --batch-size 8 --hardware H100")
    assert max(planned(capsys, "--preset 7b --batch-size 8 --hardware 2xH100")["peak_memory"]) <= 0.92 * 80e9


@pytest.mark.slow
@pytest.mark.parametrize(("arguments", "memory"), [("8xH100", 80e9), ("64xA100-40GB --fsdp --pp 1", 40e9)])
def test_7b_is_planned_with_8_percent_free(capsys, arguments, memory):
    assert max(planned(capsys, f"--preset 7b --hardware {arguments}")["peak_memory"]) <= 0.92 * memory


def test_a_cpu_refuses_to_train_what_it_will_only_warn_of_planning(story, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(hardware, "host_memory", lambda: 10**8)
    with pytest.raises(UserError, match="No plan fits on a CPU"):
        runs.train(story, tmp_path / "run")
    assert runs.train(story, tmp_path / "run", dry_run=True).status == "planned"
    assert "may not fit" in capsys.readouterr().err


def test_a_dry_run_gives_mfu_gpu_hours_and_other_layouts(capsys):
    arguments = "--preset 125m --hardware 2xH100 --steps 1000"
    plan = planned(capsys, arguments)
    multiplied = plan["parameters"] - 32768 * 768  # the embedding is only looked up
    flops = 128 * 2048 * (6 * multiplied + 6 * 14 * 768 * 2048)  # a step's matmuls and causal attention
    for layout in (plan, *plan["other_layouts"]):
        assert layout["mfu"] == pytest.approx(flops / layout["step_seconds"] / (2 * 989e12), rel=1e-3)
        assert layout["gpu_hours"] == pytest.approx(2 * 1000 * layout["step_seconds"] / 3600)
    assert len({(p["pp"], p["fsdp"], p["schedule"]) for p in (plan, *plan["other_layouts"])}) == 4
    train.main(["--dry-run", "--compile", "--time-limit", str(400 * plan["step_seconds"]), *arguments.split()])
    text, logged = capsys.readouterr()
    assert "so about 3 jobs" in logged
    assert f"{plan['mfu']:.0%} MFU" in text and f"{plan['gpu_hours']:.3g} GPU-hours" in text
    assert text.partition("other layouts that fit:")[2].count("micro-batch ") == 3


@pytest.mark.parametrize(
    ("value", "flags", "threads"), [("1", "", 1), ("3,2", "", 3), ("", "", 8), ("1", "--threads 2", 2)]
)
def test_omp_num_threads_is_honoured(capsys, monkeypatch, value, flags, threads):
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    assert planned(capsys, f"--preset toy --hardware T4 {flags}")["threads"] == threads


def test_the_cluster_s_flags_reach_the_plan(capsys):
    arguments = "--preset 1b --hardware 16xH100 --pp 1 --dp 16 --fsdp-group 4 --micro-batch-size 2"
    train.main(["--dry-run", *arguments.split(), "--network", "25", "--gpus-per-node", "4"])
    text = capsys.readouterr().out
    assert "4 to a node, 25 Gbit/s of network for each" in text
    assert "1 stage x 16 FSDP replicas, sharded in groups of 4" in text
    usual = planned(capsys, arguments)
    assert usual["fsdp"] and usual["fsdp_group"] == 4 and usual["traffic"][0]["all_reduce"] == usual["parameters"]
    assert planned(capsys, f"{arguments} --network 10")["step_seconds"] > 1.1 * usual["step_seconds"]


def test_a_group_that_is_too_small_is_told_a_size_that_fits(capsys):
    arguments = "--preset 7b --hardware 8xA100-40GB --pp 1 --dp 8 --tp 1 --cp 1 --batch-size 8"
    with pytest.raises(UserError, match=r"Run it with --fsdp-group 8$"):
        planned(capsys, f"{arguments} --fsdp-group 2")


def test_a_v_s_first_worker_has_the_embedding_and_the_head(capsys):
    arguments = "--dry-run --preset 125m --hardware 2xH100 --pp 2 --pp-schedule zero-bubble-v"
    train.main(arguments.split())
    text = capsys.readouterr().out
    assert re.search(r"0 .* embedding, .* \+ .*head\n", text) and "Weight gradients" in text


@pytest.mark.slow
def test_the_group_is_stored_with_the_run(story, tmp_path):
    runs.train(story, tmp_path, fsdp_group=2, steps=1)
    settings = yaml.safe_load((tmp_path / "config.yaml").read_text())
    assert (settings["dp"], settings["fsdp"], settings["fsdp_group"]) == (2, True, 2)
