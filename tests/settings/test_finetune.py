import subprocess
import sys

import pytest

from argonne.errors import UserError
from argonne.model.config import ArgonneConfig
from argonne.model.tuning import Lora, Tuning
from argonne.settings.finetune import TuningOptions, resolve_tuning
from argonne.settings.flags import with_config

LLAMA = ArgonneConfig(64, 8, 12, 2, 8, arch="modern")
TIED = ArgonneConfig(64, 8, 12, 2, 8, arch="modern", tie_embeddings=True)
GPT2 = ArgonneConfig(64, 8, 2, 2, 8)
QKV = ("attention.query", "attention.key", "attention.value")


def resolve(config=LLAMA, grown=False, **options):
    return resolve_tuning(TuningOptions(**with_config(TuningOptions, options)), config, grown)


def test_defaults():
    every = tuple(LLAMA.linear_shapes())
    assert resolve() == resolve(grown=True) == resolve(lora_rank=0, lora_alpha=4) == Tuning()
    assert resolve(lora_rank=4) == Tuning(Lora(4, 8, 0, every), None, ())
    assert resolve(quantize="nf4") == Tuning(Lora(16, 32, 0, every), "nf4", ())
    assert resolve(lora_dropout=0.1).lora == Lora(16, 32, 0.1, every)
    assert resolve(quantize="int8", unfreeze=("lm_head",)) == Tuning(None, "int8", ("head.output.weight",))


def test_new_tokens_train_under_every_method():
    assert resolve(lora_rank=2, grown=True).unfrozen == ("embedding.tokens.weight", "head.output.weight")
    assert resolve(TIED, unfreeze=("model.norm",), grown=True).unfrozen == (
        "embedding.tokens.weight",
        "head.norm.weight",
    )


@pytest.mark.parametrize(
    ("config", "given", "targets"),
    [
        (LLAMA, ("v_proj", "q_proj", "q_proj"), ("attention.query", "attention.value")),
        (LLAMA, ("self_attn.o_proj,gate_proj",), ("attention.output", "mlp.gate")),
        (GPT2, ("c_attn",), QKV),
        (GPT2, ("c_proj",), ("attention.output", "mlp.down")),
        (GPT2, ("mlp.c_proj", "k_proj"), ("attention.key", "mlp.down")),
        (GPT2, ("all-linear",), tuple(GPT2.linear_shapes())),
    ],
)
def test_targets(config, given, targets):
    assert resolve(config, lora_targets=given).lora.targets == targets


@pytest.mark.parametrize(
    ("config", "pattern", "names"),
    [
        (LLAMA, "layers.1.mlp.up_proj", ["blocks.1.mlp.up.weight"]),
        (LLAMA, "layers.1[01].*.v_proj", ["blocks.10.attention.value.weight", "blocks.11.attention.value.weight"]),
        (LLAMA, r"layers\.(2|3)\.input", ["blocks.2.attention.norm.weight", "blocks.3.attention.norm.weight"]),
        (LLAMA, ".*embed.*", ["embedding.tokens.weight"]),
        (TIED, "lm_head", ["embedding.tokens.weight"]),
        (GPT2, "h.1.attn.c_attn.bias", [f"blocks.1.{layer}.bias" for layer in QKV]),
        *(
            (LLAMA, pattern, [name for name in LLAMA.parameter_shapes() if name.startswith("blocks.1.")])
            for pattern in ("layers.1", "model.layers.1.", "model.layers.1.*", "*.1.*")
        ),
    ],
)
def test_patterns(config, pattern, names):
    assert list(resolve(config, unfreeze=(pattern,)).unfrozen) == names


SPECTRUM = """unfrozen_parameters:
- ^lm_head.weight$
- ^model.embed_tokens.weight$
# mlp.down_proj layers
- model.layers.1.mlp.down_proj
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_spectrum_file(tmp_path, encoding):
    (tmp_path / "s.yaml").write_bytes(SPECTRUM.replace("\n", "\r\n").encode(encoding))
    unfrozen = resolve(TIED, unfreeze=(str(tmp_path / "s.yaml"), "model.norm")).unfrozen
    assert unfrozen == ("embedding.tokens.weight", "blocks.1.mlp.down.weight", "head.norm.weight")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (SPECTRUM + "- model.layers.12.mlp\n", r"s.yaml: 'model.layers.12.mlp' matches no parameter"),
        (SPECTRUM + "- (\n", "not a regular expression"),
        (SPECTRUM + "-\n", "holds None"),
        (SPECTRUM + "- [\n", "not valid YAML"),
        ("unfrozen_parameters:\n", "needs `unfrozen_parameters:`"),
        ("- lm_head\n", "needs `unfrozen_parameters:`"),
    ],
)
def test_bad_spectrum_files(tmp_path, content, message):
    (tmp_path / "s.yaml").write_text(content)
    with pytest.raises(UserError, match=message):
        resolve(unfreeze=(str(tmp_path / "s.yaml"),))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lora_rank": -1}, "--lora-rank is -1"),
        ({"lora_alpha": 0.0}, "--lora-alpha is 0"),
        ({"lora_alpha": float("nan")}, "--lora-alpha is nan"),
        ({"lora_dropout": 1.0}, "--lora-dropout is 1"),
        ({"lora_targets": ("q_proj", "lm_head")}, "'lm_head' is not .* q_proj k_proj"),
        ({"lora_targets": ("gate_proj",), "config": GPT2}, "c_attn c_proj c_fc"),
        ({"quantize": "nf4", "lora_rank": 0}, "Add --lora-rank or --unfreeze"),
        ({"unfreeze": ("lm_head", "lm_haed")}, "'lm_haed' matches no parameter. The closest are: lm_head.weight"),
        ({"unfreeze": ("",)}, "matches no parameter"),
        ({"unfreeze": ("missing.yaml",)}, "--unfreeze missing.yaml can't be read"),
        ({"unfreeze": ("layers.3.mlp",), "lora_rank": 2}, "layers.3.mlp.down_proj is both unfrozen and a LoRA target"),
        ({"unfreeze": ("ln_f.bias",), "lora_rank": 2, "config": GPT2}, "leaves out transformer.ln_f.weight"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(UserError, match=message):
        resolve(**options)


def test_torch_is_not_imported():
    code = "import sys, argonne.settings.finetune; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
