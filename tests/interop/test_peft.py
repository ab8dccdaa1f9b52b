import json
import shutil
import warnings
from functools import cache
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from argonne.errors import UserError
from argonne.interop.hf_import import import_model
from argonne.interop.peft import is_adapter, open_adapter, write_adapter
from argonne.interop.saved_model import fingerprint, grow_vocabulary, merge
from argonne.settings.finetune import TuningOptions, resolve_tuning
from tests.interop.tiny_bases import (
    IDS,
    VOCAB,
    gpt_of,
    load_stock,
    load_with_peft,
    logits_of,
    save_base,
    shake,
    trained_in,
    with_tokens,
)

peft = pytest.importorskip("peft")

FIXTURE = Path(__file__).parents[1] / "fixtures" / "adapter-v1"
CLOSE = {"atol": 1e-4, "rtol": 0}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    return cache(lambda *args: save_base(tmp_path_factory.mktemp("base"), *args))


def tune(base, folder, tokens=(), **options):
    """An adapter as training might leave it, written to `folder`. Returns the GPT and the merged model."""
    original = import_model(base)
    model = grow_vocabulary(original, with_tokens(original.tokenizer, *tokens), seed=0)
    tuning = resolve_tuning(TuningOptions(lora_rank=3, lora_alpha=5, **options), model.config, grown=bool(tokens))
    gpt = gpt_of(model, tuning)
    shake(gpt.parameters())
    trained = trained_in(gpt)
    write_adapter(
        folder, trained, model.config, tuning, model.tokenizer, str(base), fingerprint(original), original.multimodal
    )
    return gpt, merge(model, trained, tuning, model.tokenizer)


def edit_settings(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("family", "tied", "rows", "options"),
    [
        ("llama", False, VOCAB, {}),
        ("llama", True, VOCAB, {"lora_targets": ("q_proj", "v_proj")}),
        ("qwen2", True, VOCAB, {}),
        ("qwen3", False, VOCAB, {"unfreeze": ("*norm*",)}),
        ("llama", False, VOCAB, {"tokens": ("<a>", "<b>")}),
        ("llama", True, VOCAB, {"tokens": ("<a>", "<b>")}),
        ("llama", True, VOCAB + 7, {"tokens": ("<a>", "<b>")}),
        ("llama", False, VOCAB, {"unfreeze": ("lm_head", "layers.1.mlp"), "lora_targets": ("o_proj",)}),
        ("mistral", False, VOCAB, {}),
        ("smollm3", True, VOCAB, {}),
        ("olmo2", False, VOCAB, {"unfreeze": ("*norm*",)}),
        ("olmo3", False, VOCAB, {}),
        ("gemma3_text", True, VOCAB, {"unfreeze": ("*norm*",)}),
        ("gemma3_text", True, VOCAB, {"tokens": ("<a>",)}),
        ("gpt2", True, VOCAB, {}),
        ("gpt2", True, VOCAB, {"lora_targets": ("q_proj", "v_proj"), "tokens": ("<a>",)}),
        ("gpt2", False, VOCAB, {"lora_targets": ("k_proj", "mlp.c_proj"), "tokens": ("<a>",)}),
        ("gpt2", False, VOCAB, {"lora_targets": ("c_fc",), "unfreeze": ("h.0.attn", "wpe", "ln_f")}),
    ],
)
def test_peft_and_we_read_our_adapter_as_the_model_that_was_trained(bases, tmp_path, family, tied, rows, options):
    base = bases(family, tied, rows)
    gpt, merged = tune(base, tmp_path / "adapter", **options)
    ids = torch.cat([IDS, torch.full((2, 1), merged.tokenizer.vocab_size - 1)], dim=1)
    expected = gpt(ids)[0].detach()
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # PEFT only warns of keys that it misses
        theirs = load_with_peft(base, tmp_path / "adapter", merged.config.vocab_size)
    opened = open_adapter(tmp_path / "adapter", import_model)

    assert is_adapter(tmp_path / "adapter") and not is_adapter(base)
    assert_close(theirs(ids).logits, expected, **CLOSE)
    assert_close(logits_of(merged, ids), expected, **CLOSE)
    assert_close(logits_of(opened, ids), expected, **CLOSE)
    assert opened.config == merged.config
    assert opened.tokenizer.vocab_size == merged.tokenizer.vocab_size


@pytest.mark.parametrize(
    ("family", "tied", "tokens"),
    [("llama", False, ("<a>",)), ("llama", True, ("<a>",)), ("qwen2", True, ()), ("gpt2", True, ())],
)
def test_loss_and_gradients_match_transformers_with_peft(bases, tmp_path, family, tied, tokens):
    base = bases(family, tied, VOCAB)
    gpt, merged = tune(base, tmp_path / "adapter", tokens)
    theirs = load_with_peft(base, tmp_path / "adapter", merged.config.vocab_size, is_trainable=True)
    labels = IDS.masked_fill(torch.arange(12) < torch.tensor([[3], [10]]), -100)
    their_loss = theirs(IDS, labels=labels).loss
    _, loss = gpt(IDS[:, :-1], labels[:, 1:])
    their_loss.backward()
    loss.backward()
    assert_close(loss, their_loss)

    # The gradients go through the writer too, to get PEFT's names and GPT-2's joined form.
    tuning = resolve_tuning(TuningOptions(lora_rank=3), merged.config, grown=bool(tokens))
    gradients = {name: parameter.grad for name, parameter in trained_in(gpt).items()}
    write_adapter(tmp_path / "gradients", gradients, merged.config, tuning, None, str(base))
    ours = load_file(tmp_path / "gradients" / "adapter_model.safetensors")
    assert len(trained_in(theirs)) == len(ours) - (tied and bool(tokens))
    for name, parameter in trained_in(theirs).items():
        expected = parameter.grad
        if "c_attn.lora_B" in name:  # PEFT would also train the zeros beside the diagonal
            expected = expected * torch.block_diag(*[torch.ones(32, 3)] * 3)
        assert expected.abs().max() > 1e-4
        assert_close(ours[name.replace(".modules_to_save", "").replace(".default", "")], expected, atol=1e-6, rtol=1e-4)


def save_with_peft(base, folder, vocab=None, safe_serialization=True, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = peft.get_peft_model(load_stock(base, vocab), peft.LoraConfig(task_type="CAUSAL_LM", r=4, **options))
        shake(model.parameters())
        model.save_pretrained(folder, safe_serialization=safe_serialization)
    return model.eval()


@pytest.mark.parametrize(
    ("family", "tied", "options"),
    [
        ("llama", False, {"target_modules": "all-linear", "use_rslora": True}),
        ("llama", True, {"safe_serialization": False, "layers_to_transform": [1]}),
        ("llama", True, {"rank_pattern": {"layers.0.self_attn.q_proj": 2}, "alpha_pattern": {r"1\..*v_proj": 30}}),
        ("llama", True, {"modules_to_save": ["lm_head", "norm"]}),
        ("llama", True, {"modules_to_save": ["embed_tokens"]}),
        ("llama", True, {"modules_to_save": ["embed_tokens", "lm_head"], "vocab": VOCAB + 3}),
        ("llama", True, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama", True, {"vocab": VOCAB + 3}),
        ("llama", False, {"target_modules": ["embed_tokens", "lm_head", "up_proj"]}),
        ("llama", True, {"target_modules": ["embed_tokens", "lm_head"]}),
        ("llama", True, {"target_modules": ["lm_head"]}),
        ("qwen2", False, {"bias": "all"}),
        ("llama", True, {"init_lora_weights": "nora"}),
        ("llama", True, {"init_lora_weights": "mica"}),
        ("llama", True, {"use_dora": True, "target_modules": ["embed_tokens", "lm_head", "up_proj"]}),
        ("gpt2", True, {"use_dora": True, "init_lora_weights": "Gaussian"}),
        ("gpt2", True, {"modules_to_save": ["wte"], "ensure_weight_tying": True}),
        ("gpt2", True, {"modules_to_save": ["lm_head"], "ensure_weight_tying": True}),
        ("gpt2", True, {}),
        ("gpt2", True, {"target_modules": "all-linear", "bias": "all"}),
    ],
)
def test_adapters_that_peft_wrote(bases, tmp_path, family, tied, options):
    theirs = save_with_peft(bases(family, tied, VOCAB), tmp_path, **options)
    opened = open_adapter(tmp_path, import_model)
    assert_close(logits_of(opened), theirs(IDS).logits, **CLOSE)
    assert opened.tokenizer.vocab_size == VOCAB


@pytest.fixture
def adapter(bases, tmp_path):
    tune(bases("llama", False, VOCAB), tmp_path / "adapter", ("<a>",))
    return tmp_path / "adapter"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3", "feedforward_modules": ["down_proj"]}, "peft_type to 'IA3'"),
        ({"task_type": "SEQ_CLS"}, "task_type"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights to 'pissa'"),
        ({"lora_bias": True}, "lora_bias"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"option_from_the_future": 3}, "option_from_the_future"),
        ({"r": 4}, "has rank 3, but adapter_config.json says 4"),
        ({"lora_alpha": "big"}, "lora_alpha is 'big'"),
        ({"lora_alpha": None}, "lora_alpha is None"),
        ({"lora_alpha": float("nan")}, "alpha nan"),
        ({"base_model_name_or_path": "a\0b"}, "can't be opened"),
        ({"alpha_pattern": {"(": 1}}, "not a regular expression"),
        ({"modules_to_save": ["norm"]}, "modules_to_save lists norm"),
        ({"base_model_name_or_path": None}, "which model it adapts"),
        ({"base_model_name_or_path": "/no/such/base"}, "If the base has moved"),
    ],
)
def test_settings_that_we_cannot_honour_are_named(adapter, changes, message):
    edit_settings(adapter, **changes)
    with pytest.raises(UserError, match=message):
        open_adapter(adapter, import_model)


Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"base_model.model.model.layers.2.mlp.up_proj.lora_A.weight": torch.ones(3, 32)}, "layers.2.* no layer"),
        ({f"{Q}.lora_B.weight": None}, "q_proj needs an A and a B"),
        ({f"{Q}.lora_A.weight": torch.ones(3, 64)}, r"q_proj.weight would have shape \[32, 64\]"),
        ({"base_model.model.lm_head.weight": torch.ones(VOCAB, 32)}, "lm_head.weight would have shape"),
        (
            {"base_model.model.lm_head.weight": None, "base_model.model.model.embed_tokens.weight": None},
            "258 tokens, but .* rows for 257",
        ),
    ],
)
def test_tensors_that_do_not_fit_are_named(adapter, changes, message):
    tensors = load_file(adapter / "adapter_model.safetensors") | changes
    save_file({key: x.clone() for key, x in tensors.items() if x is not None}, adapter / "adapter_model.safetensors")
    edit_settings(adapter, modules_to_save=None)
    with pytest.raises(UserError, match=message):
        open_adapter(adapter, import_model)


def test_damaged_missing_and_pickled_weights(adapter):
    path = adapter / "adapter_model.safetensors"
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(UserError, match="damaged"):
        open_adapter(adapter, import_model)
    path.unlink()
    with pytest.raises(UserError, match=r"no adapter_model\.safetensors"):
        open_adapter(adapter, import_model)
    torch.save({"weight": Path("an object")}, adapter / "adapter_model.bin")
    with pytest.raises(UserError, match="more than tensors"):
        open_adapter(adapter, import_model)


def test_a_moved_base_serves_and_a_changed_one_does_not(bases, adapter, tmp_path):
    expected = logits_of(open_adapter(adapter, import_model))
    edit_settings(adapter, base_model_name_or_path=str(shutil.copytree(bases("llama", False, VOCAB), tmp_path / "b")))
    assert torch.equal(logits_of(open_adapter(adapter, import_model)), expected)
    save_base(tmp_path / "b", seed=1)
    with pytest.raises(UserError, match="has changed since"):
        open_adapter(adapter, import_model)
    edit_settings(adapter, base_model_name_or_path=str(adapter))
    with pytest.raises(UserError, match="its own folder"):
        open_adapter(adapter, import_model)


def test_a_hub_revision_is_stored_as_peft_stores_it(bases, tmp_path):
    base = import_model(bases("llama", False, VOCAB))
    tuning = resolve_tuning(TuningOptions(lora_rank=2), base.config, grown=False)
    write_adapter(tmp_path / "a", trained_in(gpt_of(base, tuning)), base.config, tuning, None, "owner/name@v2")
    settings = peft.PeftConfig.from_pretrained(tmp_path / "a")
    assert (settings.base_model_name_or_path, settings.revision) == ("owner/name", "v2")
    assert open_adapter(tmp_path / "a", {"owner/name@v2": base}.__getitem__).config == base.config


def test_the_first_format_still_opens(monkeypatch):
    monkeypatch.chdir(FIXTURE)  # it names its base by a relative path
    logits = logits_of(open_adapter("adapter", import_model), torch.tensor([[1, 2, 3]]))
    assert_close(logits[0], torch.tensor(json.loads(Path("logits.json").read_text())), **CLOSE)
