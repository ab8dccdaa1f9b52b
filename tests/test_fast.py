"""`--arch fast`, and the presets' normed embedding: the model, its exports, and runs from end to end."""

import copy
import json
import shutil

import pytest
import torch
import transformers

import argonne
from argonne import ArgonneConfig, ArgonneModel, export
from argonne.checkpoint.load import open_model, read_checkpoint
from argonne.errors import UserError
from argonne.files import read_json
from argonne.inference.local import local_forward
from argonne.interop.hf_export import write_folder
from argonne.launch.run import run_from_keywords
from argonne.model.config import Yarn
from argonne.model.gpt import KVCache
from tests.interop.models import IDS, assert_logits, assert_same_weights, edit_json, logits_of, random_model
from tests.model.models import random_ids, tiny_gpt
from tests.runs import assert_same_training, column, train
from tests.test_finetune import SHORT, tune

pytestmark = pytest.mark.usefixtures("private_modules")
slow = pytest.mark.slow
FAST = {"arch": "fast", "n_layer": 4, "zero_init": False, "document_masks": True, "checkpoint_every": 5}
FORMS = {
    "plain": {},
    "windows and yarn": {"n_layer": 3, "window": 5, "full_attention_every": 2, "rope_scaling": Yarn(3.0, 16)},
    "tied, with no QK-norm": {"tie_embeddings": True, "qk_norm": False},
    "experts": {"n_experts": 4, "experts_per_token": 2},
}


def in_transformers(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, trust_remote_code=True, output_loading_info=True
    )
    assert not any(report.values())
    return model


@torch.no_grad()
def test_the_cache_gives_the_full_pass_s_logits():
    model, ids = tiny_gpt("fast", embedding_norm=True).eval(), random_ids(2, 16)
    forward, cache, logits = local_forward(model), KVCache(16), []
    for piece in ids.split([3, 1, 4] + [1] * 8, dim=1):
        logits.append(forward(piece, None, cache))
        cache.length += piece.shape[1]
    assert_logits(torch.stack(logits, dim=1), model(ids)[0][:, [2, 3, *range(7, 16)]])


@torch.no_grad()
def test_a_packed_document_has_the_logits_that_it_has_alone():
    model, ids, lengths = tiny_gpt("fast", embedding_norm=True).eval(), random_ids(1, 16), [7, 1, 8]
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    alone = torch.cat([model(document)[0] for document in ids.split(lengths, dim=1)], dim=1)
    assert_logits(model(ids, None, positions)[0], alone)


@pytest.mark.parametrize("form", FORMS)
def test_transformers_gives_our_logits_and_we_load_the_folder_without_running_its_code(form, tmp_path):
    model = random_model("qwen3", arch="fast", **FORMS[form])
    write_folder(model, tmp_path)
    theirs = in_transformers(tmp_path)
    assert_logits(theirs(IDS).logits, logits_of(model))
    with pytest.raises(ValueError, match="no hidden states"):
        theirs(IDS, output_hidden_states=True)

    for path in tmp_path.glob("*.py"):
        path.write_text("raise SystemExit('it was run')")
    again = open_model(tmp_path)
    assert again.config == model.config
    assert_same_weights(again, model)


def test_transformers_generates_as_we_do_from_left_padded_prompts(tmp_path):
    write_folder(random_model("qwen3", arch="fast", **FORMS["windows and yarn"]), tmp_path)
    ours, theirs = ArgonneModel.from_pretrained(tmp_path), in_transformers(tmp_path)
    mask = torch.tensor([[1] * 9, [0] * 5 + [1] * 4])
    prompts = [IDS[0, :9].tolist(), IDS[1, 5:9].tolist()]
    expected = [ours.generate(torch.tensor([prompt]), 12, temperature=0)[0, -12:].tolist() for prompt in prompts]
    assert torch.tensor(list(ours.stream(prompts, 12, temperature=0))).T.tolist() == expected
    options = {"attention_mask": mask, "max_new_tokens": 12, "do_sample": False, "pad_token_id": 0}
    assert theirs.generate(IDS[:, :9], **options)[:, 9:].tolist() == expected
    beams = (theirs.generate(IDS[:, :9], num_beams=3, use_cache=cached, **options) for cached in (True, False))
    assert torch.equal(*beams)


@torch.no_grad()
def test_transformers_cache_may_be_copied_or_cut_back(tmp_path):
    model = random_model("qwen3", arch="fast")
    write_folder(model, tmp_path)
    theirs, expected = in_transformers(tmp_path), logits_of(model)
    cache = transformers.DynamicCache()
    theirs(IDS[:, :5], cache=cache)
    assert_logits(theirs(IDS[:, 5:7], cache=copy.deepcopy(cache)).logits, expected[:, 5:7])
    assert_logits(theirs(IDS[:, 5:8], cache=cache).logits, expected[:, 5:8])
    cache.crop(-2)
    assert_logits(theirs(IDS[:, 6:], cache=cache).logits, expected[:, 6:])
    with pytest.raises(ValueError, match="padding only before and after"):
        theirs(IDS[:1, :3], torch.tensor([[1, 0, 1]]))


@pytest.mark.parametrize(("change", "cause"), [({"format": 2}, "newer Argonne"), ({"config": {"n_layer": 1}}, "match")])
def test_a_folder_that_we_would_misread_is_refused(tmp_path, change, cause):
    write_folder(random_model("qwen3", arch="fast"), tmp_path)
    edit_json(tmp_path / "config.json", argonne=read_json(tmp_path / "config.json")["argonne"] | change)
    with pytest.raises(UserError, match=cause):
        ArgonneModel.from_pretrained(tmp_path)


def test_gguf_is_refused_by_name(tmp_path):
    write_folder(random_model("qwen3", arch="fast"), tmp_path / "fast")
    with pytest.raises(UserError, match="--arch fast"):
        export.main([str(tmp_path / "fast"), "--out", str(tmp_path / "fast.gguf")])


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("variant", ["gpt2", "qwen3"])
def test_the_embedding_s_norm_is_folded_into_a_stock_model(variant, tied, tmp_path):
    model = random_model(variant, embedding_norm=True, tie_embeddings=tied)
    write_folder(model, tmp_path)
    assert_logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(IDS).logits, logits_of(model))


@pytest.mark.parametrize("n_layer", [1, 2, 5, 14, 36])
def test_the_last_layer_has_a_table_and_no_model_more_than_three(n_layer):
    layers = ArgonneConfig(n_layer=n_layer, arch="fast").table_layers
    assert n_layer - 1 in layers and len(layers) <= 3


def plan(capsys, **flags):
    run_from_keywords(dry_run=True, hardware="8xH100", **flags)
    return capsys.readouterr().out


@pytest.mark.parametrize("preset", ["125m", "moe-1b", "argonne-1"])
def test_any_preset_takes_it(capsys, preset):
    assert json.loads(plan(capsys, preset=preset, arch="fast", json=True, pp=1))["parameters"] > 0


def test_a_dry_run_says_what_it_would_save_and_give_up(capsys):
    assert "--arch fast" not in plan(capsys, preset="10m", arch="fast", pp=1)
    (line,) = [line for line in plan(capsys, preset="10m", pp=1).splitlines() if "--arch fast" in line]
    assert "4.72M more parameters" in line and "GGUF" in line


@pytest.fixture(scope="module")
def alone(story, tmp_path_factory):
    return train(story, tmp_path_factory.mktemp("fast") / "alone", **FAST).out


def test_a_run_trains_its_tables_by_adamw_and_its_final_folder_has_its_logits(alone):
    assert (
        "blocks.3.attention.value_table.weight/exp_avg_sq"
        in read_checkpoint(alone / "checkpoint_step_10.pth").optimizer
    )
    model, _ = argonne.load(alone)
    assert model.config.qk_norm and model.config.embedding_norm
    assert_logits(in_transformers(alone / "final")(IDS[:, :16]).logits, model(IDS[:, :16])[0])


@slow
@pytest.mark.parametrize("layout", [{"pp": 3}, {"pp": 2, "dp": 2, "pp_schedule": "zero-bubble"}], ids=str)
def test_a_layout_equals_one_process_and_one_process_resumes_it(story, alone, tmp_path, layout):
    assert_same_training(train(story, tmp_path / "run", **FAST, **layout).out, alone)
    (tmp_path / "on").mkdir()
    shutil.copy(tmp_path / "run" / "checkpoint_step_5.pth", tmp_path / "on")
    assert_same_training(train(story, tmp_path / "on", **FAST).out, alone, after=5)


@slow
def test_a_branch_s_lr_governs_the_tables_too(alone, tmp_path):
    out = run_from_keywords(branch_from=alone, steps=12, lr=1e-9, out=tmp_path).out
    assert column(out, "val_loss")[12] == pytest.approx(column(alone, "val_loss")[10], abs=1e-5)


@slow
def test_lora_with_new_tokens_gives_one_model_in_final_in_the_adapter_and_in_peft(alone, tmp_path):
    from peft import PeftModel

    flags = f"{SHORT} --lora-rank 4 --add-tokens capital --block-size 256"
    out = tune(alone, tmp_path / "tokens", flags)
    ids = torch.cat([IDS[:, :15], torch.full((2, 1), 300)], dim=1)
    expected = argonne.load(out)[0](ids)[0]
    for name in ("final", "adapter"):
        assert_logits(argonne.load(out / name)[0](ids)[0], expected)
    assert_logits(in_transformers(out / "final")(ids).logits, expected)

    out = tune(alone, tmp_path / "plain", f"{SHORT} --lora-rank 4 --block-size 256")
    adapted = PeftModel.from_pretrained(in_transformers(alone / "final"), out / "adapter")
    assert_logits(adapted(IDS[:, :16]).logits, argonne.load(out)[0](IDS[:, :16])[0])

    out = tune(
        alone, tmp_path / "whole", f"{SHORT} --lora-rank 4 --lora-targets q_proj --unfreeze lm_head --block-size 256"
    )
    adapted = PeftModel.from_pretrained(in_transformers(alone / "final"), out / "adapter")
    assert_logits(adapted(IDS[:, :16]).logits, argonne.load(out)[0](IDS[:, :16])[0])
