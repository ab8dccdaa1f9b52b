"""Mistral, SmolLM3, OLMo 2 and 3, and Gemma 3, against transformers."""

import copy
import json
import warnings

import pytest
import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from safetensors.torch import save_file

from argonne import ArgonneModel
from argonne.batch import Batch
from argonne.data.tokenizer.files import save_tokenizer
from argonne.errors import UserError
from argonne.inference.graphed import can_capture
from argonne.inference.local import local_forward
from argonne.interop.hf_config import from_hf_config
from argonne.interop.hf_export import write_folder
from argonne.interop.hf_import import import_model
from argonne.interop.peft import open_adapter
from argonne.interop.saved_model import fingerprint
from argonne.model.gpt import KVCache
from tests.interop.models import FAMILIES, IDS, assert_logits, logits_of, random_model, random_values
from tests.interop.test_peft import save_with_peft, tune
from tests.interop.tiny_bases import VOCAB, byte_tokenizer, load_with_peft, with_tokens
from tests.model.test_said_once import engine_of

SIZES = {"vocab_size": 300, "num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 2}
SIZES |= {"hidden_size": 32, "intermediate_size": 40, "max_position_embeddings": 64, "rms_norm_eps": 1e-3}
SIZES |= {"pad_token_id": None, "bos_token_id": 1, "eos_token_id": 2}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "attention_factor": 1.3}
LINEAR = {"rope_type": "linear", "factor": 8.0}
GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 7, "sliding_window": 5, "sliding_window_pattern": 3}
GEMMA |= {"rope_theta": 137.0, "rope_local_base_freq": 11.0, "rope_scaling": LINEAR}
KINDS = ["sliding_attention", "full_attention"]
# As transformers 4 wrote them, which is how they are published.
THEIRS = {
    "mistral": {"sliding_window": 5, "head_dim": 12},
    "mistral-whole": {"sliding_window": None},
    "smollm3": {},
    "smollm3-interval": {"no_rope_layer_interval": 3},
    "smollm3-listed": {"no_rope_layers": [0, 1, 1, 0, 1], "rope_theta": 137.0, "rope_scaling": YARN},
    "olmo2": {"rope_theta": 137.0},
    "olmo3": {"sliding_window": 5, "rope_scaling": YARN},
    "olmo3-wide": {"sliding_window": 64, "rope_scaling": YARN, "rope_theta": 137.0},
    "gemma3_text": GEMMA,
    "gemma3_text-defaults": {},
    "gemma3_text-whole": GEMMA | {"layer_types": ["full_attention"] * 4},
}


def save_random(folder, values):
    """Their model for this config.json, which is then left as it was given."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(values))
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    generator = torch.Generator().manual_seed(1)
    for name, parameter in model.eval().requires_grad_(False).named_parameters():
        parameter.copy_(random_values(name, parameter.shape, generator))
    model.save_pretrained(folder)
    saved = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(values))
    return model, saved


def values_of(variant):
    return {"model_type": variant.partition("-")[0]} | SIZES | THEIRS[variant]


@pytest.mark.parametrize("variant", THEIRS)
def test_the_logits_are_transformers_in_and_out_and_with_the_cache(variant, tmp_path):
    theirs, resaved = save_random(tmp_path / "in", values_of(variant))
    expected = theirs(IDS).logits
    model = ArgonneModel.from_pretrained(tmp_path / "in").requires_grad_(False)
    assert_logits(model(IDS)[0], expected)
    assert vars(from_hf_config(resaved, "transformers 5")) == vars(model.config)
    assert can_capture(model)

    forward, cache = local_forward(model), KVCache(16)
    for piece in IDS[:1, :14].split([3, 1, 1, 1, 6, 1, 1], dim=1):
        logits = forward(piece, None, cache)
        cache.length += piece.shape[1]
        assert_logits(logits, expected[:1, cache.length - 1])

    model.save_pretrained(tmp_path / "out")
    again, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert type(again) is type(theirs) and not any(report.values())
    assert_logits(again(IDS).logits, expected)
    assert fingerprint(import_model(tmp_path / "out")) == fingerprint(import_model(tmp_path / "in"))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_training_step_has_transformers_loss_and_gradient(family, tmp_path):
    theirs, _ = save_random(tmp_path, values_of(family))
    loss = theirs.requires_grad_()(IDS, labels=IDS).loss
    loss.backward()
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in theirs.parameters()])
    engine = engine_of(ArgonneModel.from_pretrained(tmp_path))
    batch = Batch(IDS[:, :-1].numpy(), IDS[:, 1:].numpy(), None)
    assert engine.forward_backward(batch) == pytest.approx([loss.item(), norm.item()], rel=1e-5)


@pytest.mark.parametrize(
    ("variant", "field", "value"),
    [
        ("mistral", "layer_types", ["sliding_attention", "full_attention"] * 2),
        ("smollm3", "layer_types", ["full_attention"] * 3 + ["sliding_attention"]),
        ("smollm3", "no_rope_layers", [1, 0]),
        ("smollm3", "no_rope_layer_interval", 0),
        ("smollm3", "mlp_bias", True),
        ("olmo2", "attention_bias", True),
        ("olmo2", "sliding_window", 5),
        ("olmo2", "rope_local_base_freq", 11.0),
        ("olmo3", "layer_types", ["full_attention"] + ["sliding_attention"] * 3),
        ("olmo3", "rope_parameters", {"full_attention": YARN, "sliding_attention": YARN}),
        ("olmo3", "rope_parameters", {"rope_type": "default", "rope_theta": 50.0}),
        ("olmo3", "rope_parameters", {"full_attention": "yarn"}),
        ("gemma3_text", "rope_parameters", LINEAR | {"rope_theta": 1e6}),
        ("gemma3_text", "tie_word_embeddings", None),
        ("gemma3_text", "final_logit_softcapping", 30.0),
        ("gemma3_text", "attn_logit_softcapping", 50.0),
        ("gemma3_text", "use_bidirectional_attention", True),
        ("gemma3_text", "hidden_activation", "silu"),
        ("gemma3_text", "query_pre_attn_scalar", 0),
        ("gemma3_text", "sliding_window_pattern", "LLG"),
        ("gemma3_text", "rope_scaling", LINEAR | {"factor": 0}),
    ],
)
def test_a_field_that_we_dont_implement_is_named(variant, field, value):
    with pytest.raises(UserError, match=field.replace("rope_scaling", "factor")):
        from_hf_config(values_of(variant) | {field: value}, "config.json")


OTHER_VALUES = [
    *({"rope_parameters": {kind: {"rope_type": "default", "rope_theta": 50.0}}} for kind in KINDS),
    {"rope_parameters": {"full_attention": YARN | {"rope_theta": 50.0}}, "rope_scaling": None},
    {"rope_parameters": YARN | {"rope_theta": 50.0}},
    {"rope_scaling": {"rope_type": "yarn", "factor": 2.0}},
    {"rope_theta": 33},
    {"head_dim": 12},
    {"num_key_value_heads": None},
    *({"layer_types": kinds} for kinds in (KINDS * 2, KINDS[:1] * 4, KINDS[1:] * 4)),
    *({name: 2} for name in ("sliding_window", "sliding_window_pattern", "_sliding_window_pattern")),
    {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 2},
    {"tie_word_embeddings": False},
]


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_each_field_is_honoured_or_named_also_when_it_is_left_out(family, tmp_path):
    """We try what transformers writes for its defaults, less one field, and then other values than the defaults."""
    sizes = SIZES | {"head_dim": 8} if family == "gemma3_text" else SIZES
    _, written = save_random(tmp_path, {"model_type": family} | sizes)
    kept = {"model_type", "pad_token_id", "head_dim", *list(SIZES)[:6]}
    cases = [({key: written[key] for key in written.keys() - {name}}, ()) for name in sorted(written.keys() - kept)]
    cases += [(values_of(family) | changes, changes) for changes in OTHER_VALUES]
    compared = 0
    for values, changes in cases:
        try:
            from_hf_config(values, "config.json")
        except UserError as error:
            assert any(name in str(error) for name in changes), error
            continue
        try:
            theirs, _ = save_random(tmp_path, values)
        except (KeyError, StrictDataclassError):  # transformers is the stricter
            continue
        assert_logits(logits_of(import_model(tmp_path), IDS), theirs(IDS).logits)
        compared += 1
    assert compared > 15


@pytest.mark.parametrize(
    ("variant", "changes"),
    [("smollm3", {"rope_layers": (1,) * 5}), ("gemma3_text", {"query_scalar": 8}), ("olmo3", {"window_rope_theta": 9})],
)
def test_a_base_with_other_settings_has_another_fingerprint(variant, changes):
    assert fingerprint(random_model(variant)) != fingerprint(random_model(variant, **changes))


def shape(vocab, layers, heads, width, mlp_width, context, **others):
    names = "vocab_size", "num_hidden_layers", "num_attention_heads", "hidden_size", "intermediate_size"
    sizes = dict(zip(names, (vocab, layers, heads, width, mlp_width), strict=True))
    return sizes | {"max_position_embeddings": context, "attention_dropout": 0.0, "torch_dtype": "bfloat16"} | others


OLMO = {"attention_bias": False, "hidden_act": "silu", "pad_token_id": 100277, "rope_theta": 500000}
VISION = {"model_type": "siglip_vision_model", "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4, "vision_use_head": False}
OUTER = {"model_type": "gemma3", "boi_token_index": 255999, "eoi_token_index": 256000, "image_token_index": 262144}
OUTER |= {"eos_token_id": [1, 106], "mm_tokens_per_image": 4, "vision_config": VISION}
PUBLISHED = {  # the fields of the real files, and the parameters of their text models
    "Mistral-Nemo": (
        shape(131072, 40, 32, 5120, 14336, 128000, num_key_value_heads=8, head_dim=128, sliding_window=None)
        | {"model_type": "mistral"},
        12_247_782_400,
    ),
    "SmolLM3-3B": (
        shape(128256, 36, 16, 2048, 11008, 65536, model_type="smollm3", num_key_value_heads=4, pretraining_tp=2)
        | {"layer_types": ["full_attention"] * 36, "no_rope_layers": [1, 1, 1, 0] * 9, "no_rope_layer_interval": 4}
        | {"max_window_layers": 28, "sliding_window": None, "use_sliding_window": False, "rope_scaling": None},
        3_075_098_624,
    ),
    "OLMo-2-7B": (shape(100352, 32, 32, 4096, 11008, 4096, model_type="olmo2", **OLMO), 7_298_617_344),
    "Olmo-3-7B": (
        shape(100278, 32, 32, 4096, 11008, 65536, model_type="olmo3", sliding_window=4096, **OLMO)
        | {"layer_types": (["sliding_attention"] * 3 + ["full_attention"]) * 8}
        | {"rope_scaling": YARN | {"original_max_position_embeddings": 8192, "beta_fast": 32, "beta_slow": 1}},
        7_298_011_136,
    ),
    "gemma-3-270m": (
        shape(262144, 18, 4, 640, 2048, 32768, model_type="gemma3_text", num_key_value_heads=1, sliding_window=512)
        | {"_sliding_window_pattern": 6, "use_bidirectional_attention": False, "attn_logit_softcapping": None}
        | {"hidden_activation": "gelu_pytorch_tanh", "cache_implementation": "hybrid", "rope_local_base_freq": 10000},
        268_098_176,
    ),
    "gemma-3-4b": (  # it leaves out whatever is the default
        OUTER
        | {
            "text_config": {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
            | {"model_type": "gemma3_text", "rope_scaling": LINEAR, "sliding_window": 1024}
        },
        3_880_263_168,
    ),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_is_read_whole(name, capsys):
    values, parameters = PUBLISHED[name]
    config = from_hf_config(values, name)
    assert (config.parameter_count, capsys.readouterr().err) == (parameters, "")
    theirs = transformers.AutoConfig.for_model(**copy.deepcopy(values)).get_text_config()
    kinds = getattr(theirs, "layer_types", ["full_attention"] * config.n_layer)
    windows = [theirs.sliding_window if kind == "sliding_attention" else None for kind in kinds]
    assert list(map(config.window_of, range(config.n_layer))) == windows
    assert (config.block_size, config.norm_eps) == (theirs.max_position_embeddings, theirs.rms_norm_eps)


@pytest.fixture(scope="module")
def multimodal(tmp_path_factory):
    folder = tmp_path_factory.mktemp("multimodal")
    text = values_of("gemma3_text") | {"vocab_size": VOCAB, "num_hidden_layers": 3}
    theirs, _ = save_random(folder, OUTER | {"text_config": text})
    save_tokenizer(byte_tokenizer(), folder)
    return folder, theirs


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_the_text_model_comes_out_of_a_multimodal_checkpoint(prefix, multimodal, tmp_path):
    folder, theirs = multimodal
    (tmp_path / "config.json").write_text((folder / "config.json").read_text())
    state = {name.replace("model.language_model.", prefix): t.clone() for name, t in theirs.state_dict().items()}
    save_file(state, tmp_path / "model.safetensors")
    assert_logits(logits_of(import_model(tmp_path), IDS % 250), theirs(IDS % 250).logits)


@pytest.mark.parametrize("options", [{}, {"unfreeze": ("*norm*",), "tokens": ("<a>",)}])
def test_peft_reads_our_adapter_of_a_multimodal_base(options, multimodal, tmp_path):
    folder, _ = multimodal
    gpt, merged = tune(folder, tmp_path / "adapter", **options)
    expected = gpt(IDS % 250)[0].detach()
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # PEFT only warns of keys that it misses
        theirs = load_with_peft(folder, tmp_path / "adapter", merged.config.vocab_size)
    assert_logits(theirs(IDS % 250).logits, expected)
    assert_logits(logits_of(open_adapter(tmp_path / "adapter", import_model), IDS % 250), expected)


def test_we_read_peft_s_adapter_of_a_multimodal_base(multimodal, tmp_path):
    alphas = {"language_model.layers.1.mlp.up_proj": 1}
    theirs = save_with_peft(multimodal[0], tmp_path, target_modules="all-linear", alpha_pattern=alphas)
    assert_logits(logits_of(open_adapter(tmp_path, import_model), IDS % 250), theirs(IDS % 250).logits)


def test_gemma_s_image_token_needs_no_row(tmp_path):
    write_folder(random_model("gemma3_text", vocab_size=VOCAB), tmp_path)
    save_tokenizer(with_tokens(byte_tokenizer(), "<image_soft_token>"), tmp_path)
    assert import_model(tmp_path).tokenizer.fingerprint == byte_tokenizer().fingerprint
