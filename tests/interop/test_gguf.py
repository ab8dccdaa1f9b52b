"""GGUF files, as gguf's reader and transformers see them. test_llama_cpp.py runs them."""

import json
import sys
import weakref
from dataclasses import replace

import pytest
import tokenizers
import torch
import transformers

from argonne.errors import UserError
from argonne.export import main
from argonne.interop.hf_export import write_folder
from argonne.interop.saved_model import LazyWeights
from argonne.model.config import RopeScaling, Yarn
from tests.interop.hub_server import serve
from tests.interop.models import IDS, assert_logits, logits_of, random_model
from tests.interop.tiny_bases import byte_tokenizer, with_tokens
from tests.interop.tokenizer_kinds import KINDS, edited, llama2

gguf = pytest.importorskip("gguf")

from argonne.interop.gguf_export import write_gguf  # noqa: E402

TOKENIZER = byte_tokenizer()


def metadata(path):
    return {name: field.contents() for name, field in gguf.GGUFReader(path).fields.items()}


def written(folder, tokenizer, variant="llama", **changes):
    write_gguf(
        random_model(variant, tokenizer, vocab_size=max(304, tokenizer.vocab_size), **changes), folder / "m.gguf"
    )
    return metadata(folder / "m.gguf")


@pytest.fixture
def source(tmp_path):
    write_folder(random_model(tokenizer=TOKENIZER), tmp_path / "source")
    return str(tmp_path / "source")


@pytest.mark.parametrize(
    ("variant", "changes"),
    [
        ("gpt2", {"gelu": "tanh"}),
        ("gpt2", {"gelu": "tanh", "tie_embeddings": True}),
        ("llama", {"head_dim": 12}),
        ("qwen2", {"head_dim": 8}),
        ("qwen3", {"tie_embeddings": True}),
        ("qwen3_moe", {}),
    ],
)
def test_transformers_reads_our_logits_from_the_file(variant, changes, tmp_path):
    model = random_model(variant, TOKENIZER, **changes)
    write_gguf(model, tmp_path / "m.gguf")
    unread = {"moe_intermediate_size": model.config.mlp_width} if model.config.n_experts else {}
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file="m.gguf", **unread)
    assert_logits(theirs(IDS).logits, logits_of(model))


@pytest.mark.parametrize(
    ("dtype", "kind", "error"),
    [("fp32", "F32", 0), ("bf16", "BF16", 2**-8), ("fp16", "F16", 2**-11), ("q8_0", "Q8_0", 2**-7)],
)
def test_each_dtype_holds_the_weights_to_its_precision(dtype, kind, error, tmp_path, capsys):
    model = random_model("gpt2", TOKENIZER, mlp_width=40)
    write_gguf(model, tmp_path / "m.gguf", dtype)
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(tmp_path / "m.gguf").tensors}
    for theirs, ours, expected in [
        ("blk.1.ffn_up.weight", "blocks.1.mlp.up.weight", kind),
        ("output.weight", "head.output.weight", kind),
        ("blk.0.ffn_down.weight", "blocks.0.mlp.down.weight", "F16" if dtype == "q8_0" else kind),  # 40 wide
        ("blk.0.ffn_down.bias", "blocks.0.mlp.down.bias", "F32"),
        ("position_embd.weight", "embedding.positions.weight", "F32"),
    ]:
        tensor, weight = tensors[theirs], model.weights[ours]
        assert tensor.tensor_type.name == expected
        values = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        torch.testing.assert_close(values, weight, rtol=0, atol=error * float(weight.abs().max()))
    said = capsys.readouterr().err
    assert "tanh approximation" in said
    assert ("2 matrices are written in fp16" in said) == (dtype == "q8_0")


def test_the_weights_keep_their_dtype_and_are_held_one_at_a_time(tmp_path):
    model, alive, most = random_model(tokenizer=TOKENIZER), weakref.WeakValueDictionary(), []

    def read(name):
        alive[len(most)] = tensor = model.weights[name].bfloat16()
        most.append(len(alive))
        return tensor

    write_gguf(
        replace(model, weights=LazyWeights({n: lambda n=n: read(n) for n in model.weights})), tmp_path / "m.gguf"
    )
    assert max(most) <= 2
    assert metadata(tmp_path / "m.gguf")["general.file_type"] == gguf.LlamaFileType.MOSTLY_BF16


@pytest.mark.parametrize("kind", KINDS)
def test_the_pre_tokenizer_is_named(kind, tmp_path, capsys):
    make, name = KINDS[kind]
    values = written(tmp_path, tokenizer := make(tmp_path))
    assert values.get("tokenizer.ggml.pre") == name
    assert values["tokenizer.ggml.model"] == ("gpt2" if name else "llama")
    assert values["tokenizer.ggml.add_bos_token"] == (tokenizer.begin_id is not None)
    assert ("other ids" in capsys.readouterr().err) == (kind in ("qwen", "sentencepiece", "tekken"))


def test_the_file_has_every_stop_token_the_template_and_the_sampling_defaults(tmp_path, capsys):
    tokenizer = replace(
        with_tokens(TOKENIZER, "<think>", *"①②③④⑤⑥"),
        stop_ids=tuple(range(258, 264)),
        chat_template="{{ messages }}",
        generation_config=json.dumps({"temperature": 0.5, "top_k": 20}),
    )
    values = written(tmp_path, tokenizer)
    assert [values[f"tokenizer.ggml.{role}_token_id"] for role in ("eos", "eot", "eom")] == [256, 258, 259]
    assert values["tokenizer.ggml.eos_token_ids"] == [256, *range(258, 264)]
    assert "Give it these too: '⑥'" in capsys.readouterr().err
    types = [gguf.TokenType(values["tokenizer.ggml.token_type"][id_]).name for id_ in (255, 256, 257, 258, 303)]
    assert types == ["NORMAL", "CONTROL", "USER_DEFINED", "CONTROL", "UNUSED"]
    assert values["tokenizer.chat_template"] == "{{ messages }}"
    assert (values["general.sampling.temp"], values["general.sampling.top_k"]) == (0.5, 20)


def test_mistral_s_file_has_no_more_context_than_its_window(tmp_path):
    assert written(tmp_path, TOKENIZER, "mistral")["llama.context_length"] == 5


def word_level(_):
    return replace(TOKENIZER, definition=tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a")).to_str())


def lacking_a_merge(folder):
    tokenizer = llama2(folder)
    return edited(tokenizer, {"merges": json.loads(tokenizer.definition)["model"]["merges"][1:]})


BYTE_LEVEL = json.loads(TOKENIZER.definition)["pre_tokenizer"]
PUNCTUATION = {"type": "Sequence", "pretokenizers": [{"type": "Punctuation"}, BYTE_LEVEL]}


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (word_level, "WordLevel"),
        (lambda _: edited(TOKENIZER, normalizer={"type": "Lowercase"}), "Lowercase"),
        (lambda _: edited(TOKENIZER, pre_tokenizer=PUNCTUATION), "Punctuation"),
        (lambda _: edited(TOKENIZER, pre_tokenizer=BYTE_LEVEL | {"add_prefix_space": True}), 'add_prefix_space": true'),
        (lambda _: edited(TOKENIZER, pre_tokenizer=BYTE_LEVEL | {"use_regex": False}), 'use_regex": false'),
        (lambda _: edited(TOKENIZER, pre_tokenizer={"type": "Whitespace"}), "Whitespace"),
        (lambda _: edited(TOKENIZER, {"ignore_merges": True}), "ignore_merges"),
        (lambda _: edited(TOKENIZER, {"end_of_word_suffix": "</w>"}), "end_of_word_suffix"),
        (lambda _: with_tokens(TOKENIZER, tokenizers.AddedToken("<a>", rstrip=True)), "'<a>' sets rstrip"),
        (lambda folder: edited(llama2(folder), {"byte_fallback": False}), "byte_fallback"),
        (lacking_a_merge, "no merge that joins"),
    ],
)
def test_a_tokenizer_that_llama_cpp_cannot_reproduce_is_refused_by_name(make, named, tmp_path):
    with pytest.raises(UserError, match=f"can't reproduce.*{named}"):
        written(tmp_path / "out", make(tmp_path))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("variant", "changes", "named"),
    [
        ("qwen2", {}, "head_dim"),
        ("qwen3", {"rope_scaling": RopeScaling(8.0, 1.0, 4.0, 32)}, "rotary scaling"),
        ("llama", {"rope_scaling": Yarn(4.0, 16, beta_fast=2.0)}, "beta_fast 2.0"),
        ("qwen3", {"rope_scaling": Yarn(4.0, 16, truncate=False)}, "truncate False"),
        ("qwen3_moe-top1", {}, "norm_topk_prob"),
        ("smollm3", {"rope_layers": (1, 0, 1, 0, 1)}, "no_rope_layers"),
        ("olmo3", {"window_rope_theta": 9.0}, "rope_theta"),
        ("olmo3", {"full_attention_every": 0}, "full attention"),
        ("gemma3_text", {"rope_scaling": Yarn(4.0, 16, attention_factor=0.9)}, "attention_factor"),
    ],
)
def test_a_shape_that_llama_cpp_lacks_is_refused(variant, changes, named, tmp_path):
    with pytest.raises(UserError, match=named):
        written(tmp_path, TOKENIZER, variant, **changes)


@pytest.mark.parametrize(
    ("name", "value", "said"),
    [
        ("head.output.weight", torch.full((304, 32), 1e6), "too large for fp16"),
        ("head.gain.weight", torch.ones(1), "head.gain"),
    ],
)
def test_a_failed_export_leaves_the_earlier_file(name, value, said, tmp_path):
    model = random_model(tokenizer=TOKENIZER)
    write_gguf(model, tmp_path / "m.gguf", "fp32")
    earlier = (tmp_path / "m.gguf").read_bytes()
    with pytest.raises(UserError, match=said):
        write_gguf(replace(model, weights=model.weights | {name: value}), tmp_path / "m.gguf", "fp16")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"m.gguf": earlier}


def test_the_command_writes_a_file_and_pushes_it_beside_a_repository_s_model(source, tmp_path, monkeypatch):
    out = tmp_path / "new" / "m.gguf"
    with serve(monkeypatch, tmp_path) as hub:
        main([source, "--push-to-hub", "ada/tiny"])
        main([source, "--push-to-hub", "ada/tiny", "--out", str(out), "--dtype", "q8_0"])
        main([source, "--push-to-hub", "ada/tiny", "--format", "gguf", "--dtype", "q8_0"])
    pushed = hub.repos["ada/tiny"].branches["main"]
    assert pushed["m.gguf"] == pushed["tiny-Q8_0.gguf"] == out.read_bytes()
    assert "model.safetensors" in pushed
    with pytest.raises(UserError, match="only writes"):
        main([str(out), "--out", str(tmp_path / "back")])


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--out out --dtype q8_0", "Add --format gguf"),
        ("--format gguf --out source", "is a folder"),
        ("--format gguf --out source/config.json", "would be lost"),
        ("--out source/config.json/m.gguf", "is a file"),
    ],
)
def test_bad_input_is_named(source, flags, said, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=said):
        main([source, *flags.split()])


def test_a_missing_package_or_tokenizer_is_named(source, tmp_path, monkeypatch):
    with pytest.raises(UserError, match="has none"):
        write_gguf(random_model(), tmp_path / "m.gguf")
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(UserError, match="pip install gguf"):
        main([source, "--out", str(tmp_path / "m.gguf")])
