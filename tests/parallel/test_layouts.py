"""Every layout against one process, over real processes."""

import json
import shutil
from dataclasses import replace
from functools import cache
from itertools import product

import pytest
import torch

from argonne import load
from argonne.checkpoint.load import read_checkpoint
from argonne.planner.hardware import detect
from tests.runs import assert_same_training, checked_run, column, command, rows, train

MODELS = {
    "classic": {"arch": "classic", "tie_embeddings": False, "optimizer": "adamw"},
    "classic-tied": {"arch": "classic", "tie_embeddings": True, "optimizer": "muon"},
    "modern": {"n_kv_head": 2, "tie_embeddings": False, "optimizer": "adamw", "zero_init": False},
    "modern-tied": {"tie_embeddings": True, "optimizer": "muon", "zero_init": False, "document_masks": True},
}
SCHEDULES = ("gpipe", "1f1b", "interleaved", "zero-bubble", "zero-bubble-v")


def layout(pp=1, dp=1, schedule="1f1b", **others):
    return {"pp": pp, "dp": dp, "pp_schedule": schedule, "fsdp": False} | others


COVERING = [
    ("classic", layout(micro_batch_size=2, activation_checkpointing=True)),
    ("modern-tied", layout(pp=2, schedule="zero-bubble", compile=True, micro_batch_size=2)),
]
TABLE = [
    ("classic", layout(pp=3, micro_batch_size=7)),  # fewer micro-batches than stages
    ("classic", layout(pp=2, schedule="gpipe", micro_batch_size=3)),
    ("modern-tied", layout(dp=3, fsdp=True, micro_batch_size=2)),
    ("modern-tied", layout(pp=2, schedule="zero-bubble", micro_batch_size=1)),
    *((model, layout(pp=pp, micro_batch_size=pp)) for model in MODELS for pp in (2, 3)),
    *(
        (model, layout(pp, dp, schedule, fsdp=fsdp, micro_batch_size=size, activation_checkpointing=size == 2))
        for (model, size), (pp, dp), schedule, fsdp in product(
            [("modern", 1), ("classic-tied", 2)], [(1, 2), (1, 4), (2, 1), (4, 1), (2, 2)], SCHEDULES, [False, True]
        )
        if (pp > 1 or schedule == "1f1b") and (dp > 1 or not fsdp)
    ),
    ("classic-tied", layout(pp=3, schedule="interleaved", micro_batch_size=1)),
    ("modern-tied", layout(pp=2, compile=True, micro_batch_size=2)),
    ("classic", layout(pp=2, dp=2, schedule="zero-bubble", compile=True, activation_checkpointing=True)),
    ("classic", layout(compile=True, activation_checkpointing=True)),
    ("modern", layout(pp=2, dp=2, schedule="interleaved", fsdp=True, compile=True)),
    ("modern-tied", layout(pp=2, dp=2, streaming=True)),
    ("modern-tied", layout(dp=4, fsdp=True, fsdp_group=2, micro_batch_size=1)),
    ("modern-tied", layout(pp=2, dp=4, schedule="zero-bubble-v", fsdp=True, fsdp_group=2, micro_batch_size=1)),
]


def case(model, flags, *marks):
    name = "-".join([model, *(f"{key}={value}" for key, value in flags.items() if value)])
    return pytest.param(model, flags, id=name, marks=marks)


@pytest.fixture(scope="module")
def alone(story, tmp_path_factory):
    @cache
    def run(model, **flags):
        out = tmp_path_factory.mktemp(model)
        return train(story, out, n_layer=4, checkpoint_every=5, **MODELS[model] | flags).out

    return run


@pytest.mark.parametrize(
    ("model", "flags"), [case(*row) for row in COVERING] + [case(*row, pytest.mark.slow) for row in TABLE]
)
def test_a_layout_trains_as_one_process_does(story, tmp_path, alone, model, flags):
    train(story, tmp_path, n_layer=4, **MODELS[model], **flags)
    reference = alone(model, **{"streaming": True} if "streaming" in flags else {})
    assert_same_training(tmp_path, reference)
    assert [row["text"] for row in rows(tmp_path, "samples")] == [row["text"] for row in rows(reference, "samples")]
    assert rows(tmp_path, "events") == []


@pytest.fixture(scope="module")
def two_by_two(story, tmp_path_factory):
    out, flags = tmp_path_factory.mktemp("two_by_two"), layout(2, 2, "interleaved", fsdp=True, micro_batch_size=1)
    return train(story, out, n_layer=4, checkpoint_every=5, shard_above=0, **MODELS["modern-tied"], **flags).out


def test_shards_of_two_stages_by_two_replicas_hold_one_process_s_model(two_by_two, alone):
    assert_same_training(two_by_two, alone("modern-tied"))
    shards = two_by_two / "checkpoint_step_10"
    assert len(list(shards.glob("weights-*.safetensors"))) == 4
    expected = read_checkpoint(alone("modern-tied") / "checkpoint_step_10.pth").weights
    for source in (shards, two_by_two / "final"):
        weights = dict(load(source)[0].named_parameters())
        torch.testing.assert_close(weights, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "flags", [layout(), *(pytest.param(flags, marks=pytest.mark.slow) for flags in (layout(pp=4), layout(dp=4)))]
)
def test_a_run_saved_on_two_by_two_goes_on_under_another_layout(story, tmp_path, two_by_two, alone, flags):
    shutil.copytree(two_by_two / "checkpoint_step_5", tmp_path / "checkpoint_step_5")
    train(story, tmp_path, n_layer=4, **MODELS["modern-tied"], **flags)
    assert min(row["step"] for row in rows(tmp_path) if "loss" in row) == 6
    assert_same_training(tmp_path, alone("modern-tied"), after=5)


@pytest.mark.parametrize("shard_above", [10**9, 0])
@pytest.mark.slow
def test_a_run_saved_on_four_replicas_goes_on_on_three(story, tmp_path, alone, shard_above):
    flags = {"n_layer": 4, "checkpoint_every": 5, "shard_above": shard_above} | MODELS["modern-tied"]
    four = train(story, tmp_path / "four", **flags, **layout(dp=4)).out
    assert_same_training(four, alone("modern-tied"))
    shutil.copytree(four, tmp_path / "three", ignore=shutil.ignore_patterns("final", "checkpoint_step_10*"))
    train(story, tmp_path / "three", **flags, **layout(dp=3))
    assert rows(tmp_path / "three", "events")[0]["step"] == 5
    assert_same_training(tmp_path / "three", alone("modern-tied"))


@pytest.mark.slow
def test_a_pth_from_two_stages_generates_away_from_its_folder(story, tmp_path):
    train(story, tmp_path / "run", pp=2, pp_schedule="1f1b", steps=100, eval_every=0, sample_every=0)
    moved = (tmp_path / "run" / "checkpoint_step_100.pth").rename(tmp_path / "alone.pth")
    shutil.rmtree(tmp_path / "run")
    result = command("generate", moved, "--prompt", "a heron mends seven", "--temperature", 0, "--max-new-tokens", 8)
    assert result.stdout.startswith("a heron mends seven stones"), result


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "fsdp"), list(product(["bf16", "fp16"], [False, True])))
def test_half_precision_follows_fp32_under_a_layout(story, tmp_path, alone, precision, fsdp):
    train(story, tmp_path, n_layer=4, precision=precision, **MODELS["modern-tied"], **layout(2, 2, fsdp=fsdp))
    assert_same_training(tmp_path, alone("modern-tied"), tolerance=0.05)


@pytest.mark.slow
def test_profiling_and_deterministic_kernels_change_no_result(story, tmp_path, alone):
    flags = layout(pp=2, micro_batch_size=4, profile=True, deterministic=True)
    train(story, tmp_path, n_layer=4, **MODELS["modern-tied"], **flags)
    assert_same_training(tmp_path, alone("modern-tied"))
    for rank in range(2):
        events = json.loads((tmp_path / "profile" / f"step4-rank{rank}.json").read_text())["traceEvents"]
        assert sum(event.get("name") == f"backward of stage {rank}" for event in events) == 3 * 2


@pytest.mark.slow
def test_100_steps_of_toy_in_fp8_end_within_1_percent_of_fp32_s_loss(story, tmp_path):
    flags = {"data": [story], "preset": "toy", "steps": 100, "batch_size": 2, "device": "cpu", "sample_every": 0}
    fp32, fp8 = (checked_run(**flags, precision=name, out=tmp_path / name).out for name in ("fp32", "fp8"))
    assert column(fp8, "val_loss")[100] == pytest.approx(column(fp32, "val_loss")[100], rel=0.01)
    assert column(fp8, "val_loss")[100] < column(fp8, "loss")[10] / 2


@pytest.fixture
def four_gpus(monkeypatch):
    """Where there are fewer, the workers share them."""
    gpus = detect("cuda")
    four = replace(gpus, memory=(min(gpus.memory) // 4,) * 4)
    monkeypatch.setattr("argonne.launch.run.detect", lambda device: four if device == "cuda" else detect(device))


@pytest.mark.gpu
@pytest.mark.parametrize("flags", [layout(), layout(pp=2, dp=2, compile=True)], ids=str)
def test_a_deterministic_run_on_gpus_repeats_and_resumes_bit_for_bit(story, tmp_path, four_gpus, flags):
    flags = flags | {"device": "cuda", "precision": "bf16", "deterministic": True, "dropout": 0.1, "steps": 30}
    flags |= {"n_embd": 256, "block_size": 256, "batch_size": 8, "checkpoint_every": 15}
    first, second = (train(story, tmp_path / name, **flags).out for name in ("first", "second"))
    shutil.copytree(first, tmp_path / "resumed", ignore=shutil.ignore_patterns("final", "checkpoint_step_30*"))
    resumed = train(story, tmp_path / "resumed", **flags).out
    expected, *others = (read_checkpoint(out / "checkpoint_step_30.pth").weights for out in (first, second, resumed))
    torch.testing.assert_close(others, [expected] * 2, atol=0, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "flags",
    [
        layout(micro_batch_size=2),
        layout(precision="bf16", compile=True),
        layout(precision="fp16"),
        layout(cuda_graphs=False),
        *(layout(pp=2, schedule=schedule, micro_batch_size=1) for schedule in SCHEDULES),
        layout(dp=2),
        layout(dp=2, fsdp=True, precision="bf16"),
        layout(dp=4, fsdp=True, fsdp_group=2),
        layout(pp=2, dp=2, fsdp=True),
        layout(pp=2, dp=2, schedule="zero-bubble", micro_batch_size=1, precision="bf16", compile=True),
        layout(tp=2),
        layout(cp=2),
    ],
    ids=str,
)
def test_a_layout_on_gpus_trains_as_one_cpu_process_does(story, tmp_path, alone, four_gpus, flags):
    wide = {"n_embd": 64}  # FlexAttention needs heads of at least 16
    train(story, tmp_path, n_layer=4, device="cuda", **MODELS["modern-tied"], **flags, **wide)
    assert_same_training(tmp_path, alone("modern-tied", **wide), tolerance=0.05 if "precision" in flags else 1e-3)
    assert rows(tmp_path, "events") == []  # nothing fell back
