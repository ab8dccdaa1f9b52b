import json
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from argonne.data.tokenizer.files import load_tokenizer, save_tokenizer
from argonne.errors import UserError
from argonne.interop.hf_export import write_folder
from argonne.interop.hf_import import import_model
from argonne.interop.hf_weights import LazyTensor, from_hf_weights, open_weights
from argonne.interop.saved_model import LazyWeights
from tests.interop.models import (
    IDS,
    ORIGINAL,
    assert_logits,
    assert_same_weights,
    edit_json,
    gpt_of,
    logits_of,
    random_model,
    random_values,
)

SIZES = {"vocab_size": 300, "num_hidden_layers": 2, "num_attention_heads": 4, "hidden_size": 32, "eos_token_id": 2}
MODERN = {"num_key_value_heads": 2, "intermediate_size": 40, "max_position_embeddings": 64, "rms_norm_eps": 1e-3}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
YARN = {"rope_type": "yarn", "rope_theta": 137.0, "factor": 4.0, "original_max_position_embeddings": 16}
EXPERTS = {"num_experts": 11, "num_experts_per_tok": 3, "moe_intermediate_size": 24}
THEIRS = {
    "gpt2": {"n_positions": 48, "bos_token_id": 2},
    "gpt2-exact": {"activation_function": "gelu", "n_inner": 32, "layer_norm_epsilon": 1e-3, "bos_token_id": 2},
    "llama": MODERN | {"rope_parameters": {"rope_type": "default", "rope_theta": 137.0}},
    "llama-3": MODERN | {"head_dim": 12, "rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}},
    "qwen2": MODERN,
    "qwen2-yarn": MODERN | {"head_dim": 16, "rope_parameters": YARN},
    "llama-yarn": MODERN | {"rope_parameters": YARN | {"attention_factor": 0.9, "beta_fast": 2, "truncate": False}},
    "qwen3": MODERN | {"head_dim": 16},
    "qwen3_moe": MODERN | EXPERTS | {"head_dim": 16, "norm_topk_prob": True},
    "qwen3_moe-unnormalised": MODERN | EXPERTS,
}


def their_model(variant, tied=False):
    config = transformers.AutoConfig.for_model(variant.partition("-")[0], **SIZES, **THEIRS[variant])
    config.tie_word_embeddings = tied
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(1)
    for name, parameter in model.named_parameters():
        parameter.copy_(random_values(name, parameter.shape, generator))
    return model


def edit_weights(folder, drop=(), **changes):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()} | changes
    save_file({name: tensor for name, tensor in tensors.items() if name not in drop}, folder / "model.safetensors")


@pytest.fixture
def folder(tmp_path):
    write_folder(random_model(), tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture
def sharded(tmp_path):
    their_model("llama").save_pretrained(tmp_path / "model", max_shard_size="30KB")
    return tmp_path / "model"


@pytest.mark.parametrize("shard_size", ["1GB", "30KB"])
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("variant", THEIRS)
def test_we_give_transformers_logits(variant, tied, shard_size, tmp_path):
    theirs = their_model(variant, tied)
    theirs.save_pretrained(tmp_path, max_shard_size=shard_size)
    assert (tmp_path / "model.safetensors").exists() == (shard_size == "1GB")
    model = import_model(tmp_path)
    assert {name: tuple(tensor.shape) for name, tensor in model.weights.items()} == model.config.parameter_shapes()
    assert_logits(logits_of(model), theirs(IDS).logits)


def test_experts_in_the_stacks_that_transformers_5_holds_them_in(tmp_path):
    theirs = their_model("qwen3_moe")
    theirs.save_pretrained(tmp_path, save_original_format=False)
    assert b"experts.gate_up_proj" in (tmp_path / "model.safetensors").read_bytes()
    assert_logits(logits_of(import_model(tmp_path)), theirs(IDS).logits)


def test_the_layout_of_transformers_4(tmp_path):
    """Rotary settings under their older names, a pickle, a tied head saved twice, and rotary tables."""
    theirs = their_model("llama-3", tied=True)
    theirs.config.save_pretrained(tmp_path)
    older = {"rope_theta": 500.0, "rope_scaling": {"rope_type": "llama3", **LLAMA3}, "torch_dtype": "float32"}
    edit_json(tmp_path / "config.json", drop=["rope_parameters"], **older)
    tables = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(6)}
    torch.save(theirs.state_dict() | tables, tmp_path / "pytorch_model.bin")
    assert_logits(logits_of(import_model(tmp_path)), theirs(IDS).logits)


def test_yarn_as_qwen_s_users_add_it(tmp_path):
    """Under the older names, and with max_position_embeddings left at the original context."""
    their_model("qwen2").save_pretrained(tmp_path)
    scaling = {"type": "yarn", "factor": 3.0, "original_max_position_embeddings": 16, "attention_factor": None}
    edit_json(tmp_path / "config.json", drop=["rope_parameters"], rope_scaling=scaling, max_position_embeddings=16)
    model = import_model(tmp_path)
    assert model.config.block_size == 48
    assert_logits(logits_of(model), transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(IDS).logits)


def test_the_layout_of_openais_gpt2(tmp_path):
    """No prefix, causal masks among the weights, the pickle format from before zip files, and few config fields."""
    theirs = their_model("gpt2", tied=True)
    sizes = {"vocab_size": 300, "n_positions": 48, "n_ctx": 48, "n_embd": 32, "n_layer": 2, "n_head": 4}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2", **sizes}))
    state = theirs.transformer.state_dict() | {"h.0.attn.bias": torch.ones(1, 1, 48, 48)}
    torch.save(state, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    assert_logits(logits_of(import_model(tmp_path)), theirs(IDS).logits)


def test_a_model_that_was_saved_compiled(folder):
    tensors = load_file(folder / "model.safetensors")
    edit_weights(folder, drop=tensors, **{f"_orig_mod.{name}": tensor.clone() for name, tensor in tensors.items()})
    assert_same_weights(import_model(folder), random_model())


def test_only_the_tensor_that_is_asked_for_is_read(folder):
    read = []
    stored = {
        name: LazyTensor(
            tensor.shape, tensor.dtype, lambda name=name, tensor=tensor: read.append(name) or tensor.read()
        )
        for name, tensor in open_weights(folder).items()
    }
    weights = from_hf_weights(random_model().config, stored, folder)
    assert isinstance(weights, LazyWeights)
    assert read == []
    assert weights["blocks.1.mlp.up.weight"].shape == (40, 32)
    assert read == ["model.layers.1.mlp.up_proj.weight"]


@pytest.mark.parametrize(
    ("variant", "field", "value"),
    [
        ("llama", "model_type", "gemma2"),
        ("llama", "model_type", ["llama"]),
        ("llama", "hidden_act", "gelu"),
        ("llama", "attention_bias", True),
        ("llama", "mlp_bias", True),
        ("qwen3_moe", "mlp_only_layers", [0]),
        ("qwen3_moe", "decoder_sparse_step", 2),
        ("llama", "partial_rotary_factor", 0.5),
        ("llama", "rope_interleaved", True),
        ("llama", "sliding_window", 16),
        ("llama", "rope_scaling", {"type": "dynamic", "factor": 2.0}),
        ("llama", "rope_scaling", {"rope_type": "llama3", "factor": 2.0}),
        ("llama", "rope_scaling", "yarn"),
        ("llama", "rope_parameters", {"rope_type": "default", "partial_rotary_factor": 0.5}),
        ("llama", "quantization_config", {"quant_method": "gptq"}),
        ("llama", "auto_map", {"AutoModelForCausalLM": "modeling.Custom"}),
        ("llama", "logit_softcap", 30.0),
        ("llama", "vocab_size", "many"),
        ("llama", "rms_norm_eps", float("nan")),
        ("qwen3", "layer_types", ["full_attention", "sliding_attention"]),
        ("qwen3", "rope_parameters", {"rope_type": "yarn"}),
        ("qwen3", "rope_parameters", YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}),
        ("qwen3", "rope_parameters", YARN | {"factor": "four"}),
        ("gpt2", "activation_function", "relu"),
        ("gpt2", "scale_attn_weights", False),
        ("gpt2", "scale_attn_by_inverse_layer_idx", True),
        ("gpt2", "add_cross_attention", True),
    ],
)
def test_a_field_that_we_dont_implement_is_named(variant, field, value, tmp_path_factory):
    write_folder(random_model(variant), folder := tmp_path_factory.mktemp("model"))
    edit_json(folder / "config.json", **{field: value})
    with pytest.raises(UserError, match=field):
        import_model(folder)


SLIDING = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1, "layer_types": None}


@pytest.mark.parametrize(
    ("variant", "fields"),
    [
        ("qwen2", {"use_sliding_window": True}),
        ("qwen2", SLIDING | {"max_window_layers": 2}),
        ("qwen3", SLIDING | {"layer_types": ["full_attention"] * 2}),
        ("qwen3", SLIDING | {"sliding_window": 48}),
        ("qwen3", SLIDING | {"sliding_window": None}),
        ("qwen2", {"attention_bias": True, "hidden_act": "swish", "bad_words_ids": [[7]]}),
        ("gpt2", {"activation_function": "gelu_python"}),
        ("gpt2", {"attn_pdrop": 0.3}),
        ("llama", {"attention_dropout": 0.1}),
    ],
)
def test_a_field_that_leaves_the_logits_as_they_are_is_accepted(variant, fields, tmp_path, capsys):
    write_folder(random_model(variant), tmp_path)
    edit_json(tmp_path / "config.json", **fields)
    model = import_model(tmp_path)
    assert not capsys.readouterr().err
    assert_logits(logits_of(model), transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(IDS).logits)


@pytest.mark.parametrize("window", [47, "wide"])
def test_a_sliding_window_that_a_layer_uses_is_refused(window, tmp_path):
    write_folder(random_model("qwen2"), tmp_path)
    edit_json(tmp_path / "config.json", **SLIDING | {"sliding_window": window})
    with pytest.raises(UserError, match="use_sliding_window"):
        import_model(tmp_path)


def test_a_newer_format_is_refused(folder):
    edit_json(folder / "config.json", argonne={"format": 2, "novelty": 1})
    with pytest.raises(UserError, match="newer Argonne"):
        import_model(folder)


@pytest.mark.parametrize(
    ("edit", "said"),
    [
        ({"drop": ["lm_head.weight"]}, "missing: lm_head.weight"),
        ({"score.weight": torch.ones(2, 32)}, "not part of this architecture: score.weight"),
        ({"model.norm.weight": torch.ones(31)}, "model.norm.weight [31], not [32]"),
        ({"model.norm.weight": torch.ones(32, dtype=torch.int8)}, "quantized: model.norm.weight"),
    ],
)
def test_every_weight_is_accounted_for(edit, said, folder):
    edit_weights(folder, **edit)
    with pytest.raises(UserError, match=re.escape(said)):
        import_model(folder)


def test_a_tied_head_that_differs_is_not_dropped(folder):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    with pytest.raises(UserError, match="tie_word_embeddings"):
        import_model(folder)


def test_a_tied_matrix_may_be_stored_under_the_heads_name(folder):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    edit_weights(folder, drop=["model.embed_tokens.weight"])
    head = random_model().weights["head.output.weight"]
    assert torch.equal(import_model(folder).weights["embedding.tokens.weight"], head)


@pytest.mark.parametrize("absolute", [False, True])
def test_a_shard_cannot_lie_outside_the_folder(absolute, sharded):
    index = sharded / "model.safetensors.index.json"
    shard = next(sharded.glob("model-*"))
    moved = shard.rename(sharded.parent / shard.name)
    index.write_text(index.read_text().replace(shard.name, str(moved) if absolute else f"../{shard.name}"))
    with pytest.raises(UserError, match="same folder"):
        import_model(sharded)


def test_a_missing_shard_is_named(sharded):
    (shard := next(sharded.glob("model-*"))).unlink()
    with pytest.raises(UserError, match=shard.name):
        import_model(sharded)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
@pytest.mark.parametrize("kept", [0, 0.5, None])
def test_a_damaged_or_missing_file_is_named(name, kept, folder):
    content = (folder / name).read_bytes()
    (folder / name).unlink()
    if kept is not None:
        (folder / name).write_bytes(content[: int(len(content) * kept)])
    with pytest.raises(UserError, match=name):
        import_model(folder)


def test_requests_that_contradict_the_folder(folder):
    with pytest.raises(UserError, match="Give its folder"):
        import_model(folder / "model.safetensors")
    with pytest.raises(UserError, match="has 4 heads, not 2"):
        import_model(folder, n_head=2)
    with pytest.raises(UserError, match="no revision"):
        import_model(folder, revision="v1")


def test_a_tokenizer_that_outgrows_the_model_is_refused(tmp_path):
    write_folder(random_model(vocab_size=299), tmp_path)
    save_tokenizer(load_tokenizer(ORIGINAL / "bpe_tokenizer"), tmp_path)
    with pytest.raises(UserError, match="300 tokens"):
        import_model(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "end_id"), [("openai-community/gpt2", 50256), ("HuggingFaceTB/SmolLM2-135M-Instruct", 2)]
)
def test_a_published_model_gives_transformers_greedy_tokens(name, end_id, tmp_path):
    model = import_model(name)
    assert (model.tokenizer.begin_id, model.tokenizer.end_id) == (None, end_id)
    ids = prompt = torch.tensor([model.tokenizer.encode_prompt("The capital of France is")])
    gpt = gpt_of(model)
    for _ in range(12):
        ids = torch.cat([ids, gpt(ids)[0][:, -1:].argmax(-1)], dim=1)

    write_folder(model, tmp_path)
    for source in (name, tmp_path):
        theirs = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        assert theirs.generate(prompt, max_new_tokens=12, do_sample=False, eos_token_id=None).tolist() == ids.tolist()
        assert (
            transformers.AutoTokenizer.from_pretrained(source).encode("The capital of France is") == prompt[0].tolist()
        )
    assert import_model(tmp_path).tokenizer == model.tokenizer
