import math
from dataclasses import replace

import pytest
import torch
import yaml

from argonne.interop.families import hf_family
from argonne.job.auto import auto_preset
from argonne.job.migrations import as_begun
from argonne.job.resolve import Command, resolve
from argonne.job.run import Run, from_scratch
from argonne.model.config import ArgonneConfig
from argonne.planner.hardware import Hardware, parse_hardware
from argonne.settings.flags import group, layered, only, with_config
from argonne.settings.options import TrainOptions
from argonne.settings.presets import LADDER
from tests.model.models import materialized
from tests.test_released_runs import RELEASED

CPU = Hardware("cpu", "CPU", (16 * 10**9,), 2, False)


def planned(preset, **flags):
    return from_scratch({"preset": preset, "dry_run": True, **flags}, CPU)


def tokens_a_step(recipe):
    return recipe.batch_size * recipe.block_size


def auto(tokens, hardware, vocab_size=32768, **flags):
    flags = layered(auto_preset(flags, tokens, vocab_size, hardware), flags)
    config = ArgonneConfig(**only(ArgonneConfig, flags), vocab_size=vocab_size)
    return config, Run(flags, config).recipe


@pytest.mark.parametrize("name", LADDER[1:])
def test_a_preset_is_as_large_as_its_name_and_exports(name):
    config = planned(name).config
    assert config.parameter_count - config.lookup_parameters == pytest.approx(
        int(name[:-1]) * {"m": 1e6, "b": 1e9}[name[-1]], rel=0.25
    )
    assert hf_family(config).model_type == "qwen3"
    assert config.head_dim == (64 if name in ("10m", "40m") else 128)


def test_argonne_1_is_the_original_s_run():
    run = planned("argonne-1")
    assert run.config.parameter_count == 275_827_680
    assert (run.recipe.lr, run.recipe.batch_size, run.flags["epochs"]) == (3e-5, 128, 5)


@pytest.mark.parametrize("name", [*LADDER, "argonne-1", "moe-1b", "moe-7b"])
def test_a_preset_s_first_loss_is_a_uniform_guess_s(name):
    """A small vocabulary is the harder case, and the blocks of a new model add little or nothing to the embedding."""
    config = planned(name, n_layer=1, mlp_width=64, vocab_size=512).config
    config = config if config.classic else replace(config, n_head=1, n_kv_head=1)
    ids = torch.randint(512, (4, 129), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        _, loss = materialized(config)(ids[:, :-1], ids[:, 1:])
    assert loss.item() == pytest.approx(math.log(512), abs=0.5)


def test_toy_keeps_its_tuned_recipe():
    recipe = planned("toy").recipe
    assert (recipe.lr, recipe.batch_size, recipe.warmup_steps, recipe.steps) == (16e-3, 16, 20, 977)
    assert planned("toy", optimizer="adamw").recipe.lr == 8e-3
    assert planned("toy", tie_embeddings=True).recipe.lr == 8e-3


def test_the_recipe_follows_the_width_the_batch_and_the_length():
    usual = planned("125m").recipe
    assert planned("125m", n_embd=1536).recipe.lr == pytest.approx(usual.lr / 2, rel=0.05)
    assert planned("125m", batch_size=usual.batch_size * 2).recipe.lr == pytest.approx(usual.lr * 2**0.5, rel=0.05)
    longer, shorter = (planned("125m", tokens=tokens).recipe for tokens in (25 * 10**9, 10**8))
    assert shorter.batch_size < usual.batch_size < longer.batch_size and shorter.lr > usual.lr > longer.lr
    assert planned("125m", steps=10).recipe.batch_size == usual.batch_size


@pytest.mark.parametrize("name", ["toy", "125m", "argonne-1"])
def test_a_longer_context_keeps_the_tokens_a_step(name):
    usual = planned(name).recipe
    assert tokens_a_step(planned(name, block_size=4 * usual.block_size).recipe) == tokens_a_step(usual)
    assert planned(name, block_size=64).recipe.batch_size == usual.batch_size
    assert planned(name, block_size=4096, batch_size=3).recipe.batch_size == 3
    assert planned(name, block_size=1024, batch_tokens=500_000).recipe.batch_size == 488


@pytest.mark.parametrize(
    ("name", "flags", "heads"),
    [
        ("125m", {"n_kv_head": 4}, (12, 4)),
        ("125m", {"n_kv_head": 2}, (6, 2)),
        ("350m", {"n_kv_head": 16}, (16, 16)),
        ("125m", {"n_embd": 1536}, (12, 12)),
        ("350m", {"n_embd": 2048}, (16, 4)),
        ("1b", {"n_head": 4}, (4, 4)),
    ],
)
def test_heads_fit_what_is_given(name, flags, heads):
    config = planned(name, **flags).config
    assert (config.n_head, config.n_kv_head) == heads


def test_auto_takes_no_table_for_compute():
    for tokens in (10**7, 10**9):
        fast, modern = (auto(tokens, parse_hardware("8xH100"), arch=arch) for arch in ("fast", "modern"))
        assert (fast[0].n_embd, fast[1].steps) == (modern[0].n_embd, pytest.approx(modern[1].steps, rel=0.001))


def test_auto_grows_with_the_text_and_the_hardware():
    node = parse_hardware("8xH100")
    configs = [auto(10**6 * 4**power, node)[0] for power in range(9)]
    sizes = [config.parameter_count - config.lookup_parameters for config in configs]
    assert sizes == sorted(sizes) and any(1.5 * 358e6 > size > 1.2 * 358e6 for size in sizes)  # between two presets
    assert auto(10**11, CPU)[0].parameter_count < auto(10**11, parse_hardware("T4"))[0].parameter_count < sizes[-1]


def test_auto_fills_a_gpu_with_30_mb_of_text():
    config, recipe = auto(8_500_000, parse_hardware("H200"), 4096)
    assert config.parameter_count > 4e6 and tokens_a_step(recipe) >= 32768 and 1000 <= recipe.steps < 5000
    assert tokens_a_step(auto(8_500_000, parse_hardware("8xH200"), 4096)[1]) > tokens_a_step(recipe)


@pytest.mark.parametrize(
    "flags", [{"n_head": 6}, {"n_embd": 200}, {"n_embd": 34}, {"n_kv_head": 4}, {"arch": "classic", "n_head": 3}]
)
def test_auto_makes_a_model_around_what_is_given(flags):
    config, _ = auto(10**6, CPU, 1024, **flags)
    assert {name: getattr(config, name) for name in flags} == flags


def test_a_released_run_with_no_checkpoint_keeps_its_recipe_and_initial_values(story, tmp_path):
    flags = {"data": (str(story),), "preset": "125m", "n_layer": 1, "block_size": 16, "vocab_size": 300, "epochs": 9.0}
    stored = yaml.safe_load((RELEASED / "muon" / "run" / "config.yaml").read_text())
    stored |= flags | {"data": [str(story)], "n_embd": 768, "n_head": 12, "n_kv_head": 12, "lr": 2e-3}
    del stored["epochs"]
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(stored))
    (tmp_path / "run.json").write_bytes((RELEASED / "muon" / "run" / "run.json").read_bytes())

    def facts(job):
        return job.config.n_head, job.config.small_head_init, job.recipe.lr, job.recipe.batch_size

    repeated = as_begun(with_config(TrainOptions, {"config": str(tmp_path / "config.yaml")}), tmp_path / "again")
    assert facts(from_scratch(repeated | {"dry_run": True}, CPU)) == (12, False, 2e-3, 6)
    for more, expected in (({}, (12, False)), ({}, (12, False)), ({"n_layer": 2}, (6, True))):
        job = resolve(Command(group(TrainOptions, flags | more | {"out": tmp_path, "compile": False}), 0), CPU)
        assert facts(job)[:2] == expected and (job.recipe.lr == 2e-3) == (not more)
