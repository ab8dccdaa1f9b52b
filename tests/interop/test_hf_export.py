import dataclasses
import json
import os
import re
import subprocess
import sys
import weakref

import pytest
import torch
import transformers
import yaml
from safetensors.torch import save_file

from argonne import ArgonneModel
from argonne.data.tokenizer.files import load_tokenizer
from argonne.errors import ArgonneError, UserError
from argonne.inference.local import local_forward
from argonne.interop import hf_export
from argonne.interop.families import hf_name
from argonne.interop.hf_export import write_folder
from argonne.interop.hf_import import import_model
from argonne.interop.model_card import CardFacts
from argonne.interop.saved_model import LazyWeights, SavedModel
from argonne.model.gpt import KVCache
from tests.interop.models import (
    FIXTURES,
    IDS,
    ORIGINAL,
    VARIANTS,
    assert_logits,
    assert_same_weights,
    logits_of,
    random_model,
)

TEXT = "It's 12345 o'clock ,\r\n\tcafe\u0301 雪🙂  the the"


@pytest.fixture
def tokenizer():
    return load_tokenizer(ORIGINAL / "bpe_tokenizer")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("variant", VARIANTS)
def test_transformers_gives_our_logits_and_the_model_comes_back(variant, tied, sharded, tmp_path, monkeypatch):
    if sharded:
        monkeypatch.setattr(hf_export, "SHARD_BYTES", 30_000)
    model = random_model(variant, tie_embeddings=tied)
    write_folder(model, tmp_path)
    assert (tmp_path / "model.safetensors.index.json").exists() == sharded

    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert theirs.config.model_type == variant.partition("-")[0]
    assert_logits(theirs(IDS).logits, logits_of(model))
    for name in model.weights:
        assert theirs.get_submodule(hf_name(model.config, name.rpartition(".")[0]).partition(".*")[0]) is not None

    again = import_model(tmp_path)
    assert (again.config, again.tokenizer) == (model.config, None)
    assert_same_weights(again, model)


def test_rotary_settings_are_written_for_transformers_4_and_5(tmp_path):
    write_folder(random_model("llama-3"), tmp_path)
    values = json.loads((tmp_path / "config.json").read_text())
    assert values["rope_theta"] == 500.0
    assert values["rope_parameters"] == values["rope_scaling"] | {"rope_theta": 500.0}


def test_the_model_survives_a_save_by_transformers(tmp_path):
    model = random_model("llama-3", zero_init=True, dropout=0.2)
    write_folder(model, tmp_path / "ours")
    transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ours").save_pretrained(tmp_path / "theirs")
    assert import_model(tmp_path / "theirs").config == model.config


@pytest.mark.parametrize(
    ("changes", "cause"), [({"qk_norm": True, "qkv_bias": True}, "qkv_bias"), ({"n_embd": 30, "head_dim": 8}, "divide")]
)
def test_a_shape_without_an_equivalent_is_refused(changes, cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        write_folder(random_model(**changes), tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"blocks.1.mlp.scale": torch.ones(32)}, "not part of this architecture: blocks.1.mlp.scale."),
        ({"temperature": torch.ones(())}, "not part of this architecture: temperature."),
        ({"head.output.weight": torch.ones(304, 32)}, "not part of this architecture: head.output.weight."),
        ({"head.norm.weight": None}, "missing: head.norm.weight."),
        ({"blocks.0.mlp.up.weight": torch.ones(48, 32)}, "blocks.0.mlp.up.weight [48, 32], not [40, 32]."),
        ({"blocks.0.mlp.up.weight": torch.ones(40, 32, dtype=torch.int8)}, "quantized: blocks.0.mlp.up.weight"),
    ],
)
def test_a_weight_that_does_not_fit_the_format_is_named_before_anything_is_written(changes, message, tmp_path):
    model = random_model(tie_embeddings=True)
    weights = {name: tensor for name, tensor in (model.weights | changes).items() if tensor is not None}
    with pytest.raises(UserError, match=f"LlamaForCausalLM.*{re.escape(message)}"):
        write_folder(dataclasses.replace(model, weights=weights), tmp_path / "new" / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("variant", ["gpt2", "llama"])
def test_a_whole_state_dict_is_exported_even_if_it_lists_a_tied_head(variant, tmp_path):
    config = random_model(variant, tie_embeddings=True).config
    state = ArgonneModel(config).state_dict()
    state["head.output.weight"] = state["embedding.tokens.weight"]
    write_folder(SavedModel(config, state, None), tmp_path)
    del state["head.output.weight"]
    assert_same_weights(import_model(tmp_path), SavedModel(config, state, None))


@pytest.mark.parametrize("variant", ["gpt2", "llama", "qwen3"])
@pytest.mark.parametrize("begin_id", [None, 0])
def test_auto_tokenizer_gives_our_ids(variant, begin_id, tokenizer, tmp_path):
    template = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
    tokenizer = dataclasses.replace(tokenizer, begin_id=begin_id, stop_ids=(4,), chat_template=template)
    write_folder(random_model(variant, tokenizer), tmp_path)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert dict(theirs(TEXT)).keys() == {"input_ids", "attention_mask"}
    assert theirs(TEXT).input_ids == tokenizer.encode_prompt(TEXT)
    quoted = "a <|end_of_text|> b"
    assert theirs(quoted, split_special_tokens=True).input_ids == tokenizer.encode_prompt(quoted)
    assert theirs.decode(tokenizer.encode(TEXT)) == TEXT
    assert (len(theirs), theirs.bos_token_id, theirs.eos_token_id, theirs.pad_token_id) == (300, 0, 2, 1)
    assert theirs.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False) == "a<|end_of_text|>"
    assert transformers.GenerationConfig.from_pretrained(tmp_path).eos_token_id == [2, 4]


def test_a_qwen2_export_says_when_auto_tokenizer_would_split_differently(tokenizer, tmp_path, capsys):
    write_folder(random_model("qwen2", tokenizer), tmp_path / "ours")
    assert "PreTrainedTokenizerFast" in capsys.readouterr().err
    assert transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path / "ours").encode(TEXT) == tokenizer.encode(
        TEXT
    )

    transformers.AutoTokenizer.from_pretrained(tmp_path / "ours").save_pretrained(tmp_path / "qwen")
    qwens = load_tokenizer(tmp_path / "qwen")
    write_folder(random_model("qwen2", qwens), tmp_path / "again")
    assert "warning" not in capsys.readouterr().err
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "again").encode(TEXT) == qwens.encode(TEXT)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_chosen_dtype_is_stored_declared_and_kept(dtype, tmp_path):
    model = random_model()
    write_folder(model, tmp_path / "cast", dtype=dtype)
    write_folder(import_model(tmp_path / "cast"), tmp_path / "kept")
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "kept").dtype == dtype
    cast = {name: tensor.to(dtype) for name, tensor in model.weights.items()}
    assert_same_weights(import_model(tmp_path / "kept"), dataclasses.replace(model, weights=cast))


def test_a_value_that_overflows_fp16_is_refused(tmp_path):
    model = random_model()
    model.weights["head.norm.weight"][0] = 1e5
    with pytest.raises(UserError, match=r"model\.norm\.weight.*bf16"):
        write_folder(model, tmp_path, dtype=torch.float16)


def test_a_written_shard_is_freed(tmp_path, monkeypatch):
    written = []

    def save_and_watch(shard, path, metadata):
        assert all(tensor() is None for tensor in written)
        written.extend(weakref.ref(tensor) for tensor in shard.values())
        save_file(shard, path, metadata)

    monkeypatch.setattr(hf_export, "SHARD_BYTES", 30_000)
    monkeypatch.setattr(hf_export, "save_file", save_and_watch)
    write_folder(model := random_model(), tmp_path)
    assert len(written) == len(model.weights)


def test_exporting_again_replaces_the_model_and_nothing_else(tokenizer, tmp_path, monkeypatch, capsys):
    mine = {"notes.txt": b"mine", "README.md": b"# My project", "model-lora.safetensors": b"mine too"}
    for name, content in mine.items():
        (tmp_path / name).write_bytes(content)
    with monkeypatch.context() as patch:
        patch.setattr(hf_export, "SHARD_BYTES", 30_000)
        write_folder(random_model("gpt2", dataclasses.replace(tokenizer, chat_template="old")), tmp_path)
    write_folder(model := random_model("qwen3", tokenizer), tmp_path)

    ours = {"config.json", "generation_config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"}
    assert {name: content for name, content in contents(tmp_path).items() if name not in ours} == mine
    assert "README.md" in capsys.readouterr().err
    assert import_model(tmp_path).tokenizer == tokenizer
    assert_same_weights(import_model(tmp_path), model)


def test_a_folder_can_be_exported_onto_itself(tmp_path):
    write_folder(model := random_model(), tmp_path)
    opened = import_model(tmp_path)
    write_folder(opened, tmp_path, dtype=torch.bfloat16)
    assert_same_weights(opened, model)
    assert "bfloat16" in (tmp_path / "README.md").read_text()


def test_a_failed_export_leaves_the_folder_as_it_was(tmp_path):
    def fail():
        raise OSError(28, "No space left on device")

    write_folder(model := random_model(), tmp_path)
    before = contents(tmp_path)
    readers = {name: tensor.neg for name, tensor in model.weights.items()} | {"head.output.weight": fail}
    with pytest.raises(ArgonneError, match="No space left"):
        write_folder(dataclasses.replace(model, weights=LazyWeights(readers)), tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("name", "out"), [("config.json", "."), ("adapter_config.json", "."), ("a", "a"), ("a", "a/b")]
)
def test_a_destination_that_holds_something_else_is_refused(name, out, tmp_path):
    (tmp_path / name).write_text('{"mine": 1}')
    with pytest.raises(UserError, match="folder"):
        write_folder(random_model(), tmp_path / out)
    assert contents(tmp_path) == {name: b'{"mine": 1}'}


def test_the_weights_are_as_readable_as_the_other_files(tmp_path):
    write_folder(random_model(), tmp_path)
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1


def test_the_card_shows_the_run_but_not_the_users_paths_or_markup(tokenizer, tmp_path):
    settings = {"data": ["/home/ada/<img src=x>|[a](b)\n.txt"], "lr": 3e-4, "out": "/home/ada/run", "optimizer": "muon"}
    facts = CardFacts(settings, {"step": 1200, "val_bpb": 2.125, "loss": None}, "/home/ada/base.pth")
    write_folder(random_model(tokenizer=tokenizer), tmp_path, facts=facts)
    card = (tmp_path / "README.md").read_text()
    for row in ("| lr | 0.0003 |", "| optimizer | muon |", "| Steps | 1,200 |", "per byte | 2.125 |", "| base.pth |"):
        assert row in card
    assert "| data | &#60;img src=x&#62;&#124;&#91;a&#93;(b) .txt |" in card
    assert "/home" not in card
    assert "Training loss" not in card
    assert "base_model" not in yaml.safe_load(card.split("---")[1])


def test_the_card_names_a_base_from_the_hub_and_its_example_runs(tokenizer, tmp_path, capsys):
    write_folder(random_model(tokenizer=tokenizer), tmp_path, facts=CardFacts({}, {}, "owner/base@v1"))
    card = (tmp_path / "README.md").read_text()
    assert yaml.safe_load(card.split("---")[1])["base_model"] == "owner/base"
    exec(card.split("```")[1].removeprefix("python").replace('"..."', repr(str(tmp_path))), {})
    assert capsys.readouterr().out.startswith("Once upon a time")


def test_format_1_still_opens():
    model = import_model(FIXTURES / "export")
    assert (model.config.dropout, model.config.zero_init, model.config.rope_theta) == (0.1, True, 137.0)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(FIXTURES / "export")
    assert_logits(logits_of(model, IDS % 16), theirs(IDS % 16).logits)


@pytest.mark.slow
def test_reading_and_writing_need_no_transformers(tmp_path):
    script = f"""
import sys
sys.modules["transformers"] = None
from argonne.interop.hf_export import write_folder
from argonne.interop.hf_import import import_model
write_folder(import_model({str(ORIGINAL)!r}, n_head=2), {str(tmp_path)!r})
print(import_model({str(tmp_path)!r}).tokenizer.vocab_size)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("300\n", "")


@pytest.mark.slow
def test_lm_eval_scores_an_export_as_we_do(tmp_path):
    model = import_model(ORIGINAL, n_head=2)
    write_folder(model, tmp_path / "exported")
    text = "we proceed any further"
    (tmp_path / "held_out.jsonl").write_text(json.dumps({"text": text}) + "\n")
    (tmp_path / "tasks").mkdir()
    manual = (FIXTURES.parents[1] / "docs" / "using-a-model.md").read_text()
    (tmp_path / "tasks" / "held_out.yaml").write_text(manual.split("```yaml")[1].split("```")[0])
    command = next(line for line in manual.splitlines() if line.startswith("lm_eval "))
    offline = os.environ | {"HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "1"}
    arguments = [sys.executable, "-m", *command.split(), "--output_path", "scores"]
    subprocess.run(arguments, cwd=tmp_path, env=offline, check=True)

    (scores,) = (tmp_path / "scores").rglob("results*.json")
    ids = torch.tensor([model.tokenizer.end_id, *model.tokenizer.encode(text)])
    nats = torch.nn.functional.cross_entropy(logits_of(model, ids[None, :-1])[0], ids[1:], reduction="sum")
    theirs = json.loads(scores.read_text())["results"]["held_out"]["bits_per_byte,none"]
    assert theirs == pytest.approx(nats.item() / len(text) / torch.tensor(2.0).log().item(), abs=1e-4)


@pytest.mark.parametrize("every", [0, 2])
def test_a_windowed_model_generates_from_its_cache_as_qwen3_does(every, tmp_path):
    write_folder(random_model("qwen3-window", full_attention_every=every), tmp_path)
    ours, theirs = ArgonneModel.from_pretrained(tmp_path), transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    forward, cache, logits = local_forward(ours), KVCache(48), []
    for piece in IDS.split([3, 1, 1, 1, 1, 9] + [1] * 32, dim=1):
        logits.append(forward(piece, None, cache))
        cache.length += piece.shape[1]
    assert_logits(torch.stack(logits, dim=1), theirs(IDS).logits[:, [2, 3, 4, 5, 6, *range(15, 48)]])
