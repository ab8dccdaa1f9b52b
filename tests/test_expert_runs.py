"""A mixture of experts, through the commands."""

import pytest
import torch

import argonne
from argonne import finetune
from argonne.errors import UserError
from argonne.job.run import from_scratch
from argonne.launch.run import launch
from argonne.planner.hardware import parse_hardware
from argonne.planner.workload import Workload
from tests.interop.tiny_bases import IDS, load_stock, load_with_peft, save_base
from tests.runs import assert_same_training, column, train
from tests.test_pairwise import TUNING

RUN = {"n_experts": 4, "mlp_width": 16, "steps": 4}


def planned(**flags):
    return from_scratch({"dry_run": True, **flags}, parse_hardware("H100")).config


@pytest.fixture(scope="module")
def alone(story, tmp_path_factory):
    return train(story, tmp_path_factory.mktemp("alone"), **RUN).out


@pytest.mark.parametrize(("name", "size"), [("moe-1b", 1e9), ("moe-7b", 7e9)])
def test_a_preset_is_as_large_as_its_name_with_a_sixth_active(name, size):
    config = planned(preset=name)
    assert config.parameter_count == pytest.approx(size, rel=0.15)
    assert 1 - config.idle_parameters / (config.parameter_count - config.lookup_parameters) == pytest.approx(
        1 / 6, rel=0.1
    )


def test_flops_are_those_of_a_dense_model_as_wide_as_the_active_experts():
    sparse, dense = planned(preset="moe-1b"), planned(preset="moe-1b", n_experts=0, mlp_width=8 * 512)
    routers = 6 * sparse.n_layer * sparse.n_embd * 64
    assert Workload(sparse, 2048, 1).flops_per_token == Workload(dense, 2048, 1).flops_per_token + routers


def test_a_model_that_could_not_be_exported_is_refused_at_the_start():
    with pytest.raises(UserError, match="Turn qk_norm on"):
        planned(preset="toy", n_experts=4, qk_norm=False)


def test_what_torch_lacks_in_fp32_is_turned_off_with_the_reason(tmp_path, capsys):
    flags = {"preset": "toy", "n_experts": 4, "hardware": "H100", "precision": "fp32", "dry_run": True}
    launch(flags | {"compile": True, "cuda_graphs": True, "out": str(tmp_path)}, finetune=False)
    out, err = capsys.readouterr()
    assert "compiles the experts' grouped_mm only in bf16" in err and "CUDA graphs are off: the experts'" in err
    assert "no CUDA graphs, fp32\n" in out


def test_a_run_logs_each_layer_s_load_and_exports(alone):
    loads = column(alone, "expert_load")
    assert list(loads) == [1, 2, 3, 4] and all(len(step) == 3 for step in loads.values())
    assert all(1 < load <= 4 / 2 for step in loads.values() for load in step)
    assert column(alone, "balance")[1] == pytest.approx(3 * 0.01, rel=0.05)
    with torch.no_grad():
        ours, theirs = argonne.load(alone)[0](IDS)[0], load_stock(alone / "final")(IDS).logits
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        {"pp": 2, "pp_schedule": "zero-bubble", "activation_checkpointing": True},
        {"dp": 2, "fsdp": True, "micro_batch_size": 2},
        {"ep": 2},
        {"tp": 2, "ep": 2},
    ],
    ids=str,
)
def test_no_layout_changes_the_losses_or_the_load(alone, story, tmp_path, layout):
    out = train(story, tmp_path, **RUN, **layout).out
    assert_same_training(out, alone)
    assert column(out, "expert_load") == column(alone, "expert_load")
    assert column(out, "balance") == pytest.approx(column(alone, "balance"), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", [{"precision": "bf16", "compile": True}, {"precision": "fp8"}, {"precision": "fp16"}], ids=str
)
def test_lower_precisions_train_about_as_fp32_does(alone, story, tmp_path, flags):
    out = train(story, tmp_path, **RUN, **flags).out
    assert column(out, "loss") == pytest.approx(column(alone, "loss"), abs=0.05)
    assert column(out, "expert_load")[1] == pytest.approx(column(alone, "expert_load")[1], abs=0.1)


@pytest.mark.slow
def test_peft_loads_an_adapter_and_gives_the_merged_model_s_logits(tmp_path):
    base = save_base(tmp_path / "base", "qwen3_moe")
    out = launch(TUNING | {"model": str(base), "steps": 3, "lora_rank": 2, "out": str(tmp_path / "run")}, True).out
    with torch.no_grad():
        adapted, merged = load_with_peft(base, out / "adapter")(IDS).logits, load_stock(out / "final")(IDS).logits
        assert (merged - load_stock(base)(IDS).logits).abs().max() > 0.01
    torch.testing.assert_close(adapted, merged, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--quantize nf4", "can't quantize stacked experts"),
        ("--lora-targets up_proj", "Choose from: q_proj k_proj v_proj o_proj"),
        ("--lora-rank 2 --unfreeze layers.0.mlp.experts", "can't hold experts"),
    ],
)
def test_tuning_that_cannot_reach_experts_is_refused(tmp_path, flags, words):
    base, out = (str(path) for path in (save_base(tmp_path / "base", "qwen3_moe"), tmp_path / "run"))
    with pytest.raises(UserError, match=words):
        finetune.main(["--model", base, "--data", *TUNING["data"], "--out", out, *flags.split()])
