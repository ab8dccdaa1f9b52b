"""`export --plugin`: an edited model with its code, which transformers runs and Argonne doesn't."""

import ast
import json
import math
import os
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from argonne import ArgonneModel, export
from argonne.checkpoint.format import Header
from argonne.errors import UserError
from argonne.model.build import build_model, saved_tensors
from argonne.model.noise import fixed_logits
from argonne.model.tuning import Tuning
from argonne.plugin import Plugin
from tests.inference.models import tiny_model
from tests.interop.hub_server import serve
from tests.interop.models import FAMILIES, FIXTURES, IDS, assert_logits, random_model, random_values
from tests.runs import column, train
from tests.test_fast import in_transformers
from tests.test_readme import code_blocks

pytestmark = pytest.mark.usefixtures("private_modules")
EXAMPLES = Path(__file__).parents[1] / "examples"
PLUGIN = """
import os, my_layers.table as table
from torch import nn

import argonne
from argonne import fit
from my_layers import Mixer


class Head(nn.Module):
    def __init__(self, stock, teacher):
        super().__init__()
        self.stock = stock
        self.probe = argonne.training_only(nn.Linear(32, 1))
        self.teacher = argonne.training_only(argonne.load(teacher)[0].requires_grad_(False))

    def forward(self, x):
        return self.stock(argonne.add_loss(x, self.probe(x)[..., 0].square(), "probe"))


def edit_model(model, teacher, reach=1, scales=(1.0,)):
    model.embedding = Mixer(model.embedding, reach)
    model.blocks[1].attention = table.WithTable(model.blocks[1].attention, model.config, scales)
    model.head = Head(model.head, teacher)


def on_step(trainer, metrics, key=""):
    from argonne.console import log


if __name__ == "__main__":
    fit(data="text", plugin=__file__)
"""
MIXER = """
import torch
import torch.nn.functional as F


class Mixer(torch.nn.Module):
    "Wraps the tied embedding, and mixes positions with no cache."

    def __init__(self, stock, reach):
        super().__init__()
        self.stock, self.reach = stock, reach
        self.register_buffer("drawn", torch.rand(32), persistent=False)
        self.register_buffer("count", torch.tensor(2**20 + 1))

    def forward(self, ids, inputs):
        x = self.stock(ids, inputs)
        earlier = F.pad(x, (0, 0, self.reach, 0))[:, : x.shape[1]] * (inputs.positions >= self.reach)[..., None]
        return x + earlier * self.drawn * (self.count % 2)
"""
TABLE = """
from torch import nn

from argonne.model.gpt import RMSNorm


class WithTable(nn.Module):
    def __init__(self, stock, config, scales):
        super().__init__()
        self.stock, self.scale = stock, sum(scales)
        self.table = nn.Embedding(config.vocab_size, 32)
        self.first = RMSNorm(32)
        self.again = self.first

    def forward(self, x, inputs):
        return self.stock(x, inputs) + self.scale * self.again(self.table(inputs.ids)) + inputs.embeddings
"""
WITHOUT_ARGONNE = """
import sys, torch
sys.modules["argonne"] = sys.modules["my_layers"] = None
import transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], trust_remote_code=True)
ids = torch.load("ids.pt")
torch.save([model(ids).logits, model.generate(ids[:1, :9], max_new_tokens=3, do_sample=False)], "theirs.pt")
"""


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in [name for name in sys.modules if name.startswith("my_layers")]:
        del sys.modules[name]


def checkpoint_of(plugin, *args, variant="qwen3", **design):
    """Write model.pth, with random weights for the plugin's model. Returns that model."""
    config = random_model(variant, **design).config
    loaded = replace(Plugin.from_file(plugin), args=args)
    model = build_model(config, Tuning(), 7, loaded.functions.edit_model)
    generator = torch.Generator().manual_seed(0)
    weights = {
        name: random_values(name, tensor.shape, generator) if tensor.is_floating_point() else tensor
        for name, tensor in saved_tensors(model).items()
    }
    record = replace(loaded.record(), logits=fixed_logits(model))
    header = Header(1, config, tiny_model().tokenizer, Tuning(), None, {"seed": 7}, {}, {}, record)
    torch.save({"weights": weights, "optimizer": {}, "format_version": 3, **asdict(header)}, "model.pth")
    return ArgonneModel.from_pretrained("model.pth", plugin=plugin)


def write_plugin(folder):
    """A plugin that uses much of what docs/extending.md offers, and its model."""
    (folder / "my_layers").mkdir()
    files = {"my_layers/__init__.py": "from .mixer import Mixer", "my_layers/mixer.py": MIXER}
    for name, text in (files | {"my_layers/table.py": TABLE, "plugin.py": PLUGIN}).items():
        (folder / name).write_text(text)
    tiny_model().save_pretrained(folder / "teacher")
    args = f"teacher={folder / 'teacher'}", "reach=2", "scales=(0.1, 0.2)", "key=SECRET"
    return checkpoint_of("plugin.py", *args, tie_embeddings=True)


def exported(plugin="plugin.py", *flags):
    export.main(["model.pth", "--plugin", str(plugin), "--out", "shared", *flags])
    return Path("shared")


@torch.no_grad()
def assert_same_in_transformers(ours, theirs):
    assert_logits(theirs(IDS).logits, ours(IDS)[0])
    prompts = [IDS[0, :9].tolist(), IDS[1, 5:9].tolist()]
    expected = [ours.generate(torch.tensor([prompt]), 6, temperature=0)[0, -6:].tolist() for prompt in prompts]
    mask = torch.tensor([[1] * 9, [0] * 5 + [1] * 4])
    unused = list(range(ours.tokenizer.vocab_size, ours.config.vocab_size))
    options = {"max_new_tokens": 6, "do_sample": False, "eos_token_id": None, "suppress_tokens": unused}
    assert theirs.generate(IDS[:, :9], attention_mask=mask, **options)[:, 9:].tolist() == expected


@pytest.mark.slow
def test_transformers_gives_an_edited_model_s_logits_and_generates_as_we_do(tmp_path):
    ours = write_plugin(tmp_path)
    folder = exported()
    assert_same_in_transformers(ours, in_transformers(folder))
    assert not [name for name in load_file(folder / "model.safetensors") if "probe" in name or "teacher" in name]
    everything = b"".join(path.read_bytes() for path in folder.iterdir())
    assert b"SECRET" not in everything and bytes(tmp_path) not in everything
    assert "trust_remote_code=True" in (folder / "README.md").read_text()

    trees = [ast.parse(path.read_text()) for path in folder.glob("*.py")]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    imported = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    imported |= {node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level}
    assert {name.split(".")[0] for name in imported} - sys.stdlib_module_names == {"numpy", "torch", "transformers"}

    for path in folder.glob("*.py"):
        path.write_text("raise SystemExit('it was run')")
    with pytest.raises(UserError, match="Give that plugin with --plugin"):
        ArgonneModel.from_pretrained(folder)
    assert_logits(ArgonneModel.from_pretrained(folder, plugin="plugin.py")(IDS)[0], ours(IDS)[0])


@pytest.mark.slow
def test_it_loads_on_a_machine_without_argonne_even_after_transformers_has_saved_it_again(tmp_path):
    ours = write_plugin(tmp_path)
    in_transformers(exported()).save_pretrained("again")
    Path("away").mkdir()
    torch.save(IDS, "away/ids.pt")
    environment = os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules"), "HF_HUB_OFFLINE": "1"}
    subprocess.run([sys.executable, "-c", WITHOUT_ARGONNE, tmp_path / "again"], cwd="away", env=environment, check=True)
    logits, generated = torch.load("away/theirs.pt")
    assert_logits(logits, ours(IDS)[0])
    assert torch.equal(generated[0, 9:], ours(generated)[0][0, 8:-1].argmax(dim=-1))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["plugin.py", "plugins/soft_cap.py", "the docs' attention"])
@pytest.mark.parametrize("design", [{}, {"arch": "fast", "n_experts": 2, "embedding_norm": True}], ids=["", "fast"])
def test_each_example_is_shared_in_fp32_and_in_bf16(name, design):
    plugin = EXAMPLES / name
    if not plugin.exists():
        plugin = Path("gated.py")
        plugin.write_text(code_blocks("docs/extending.md", "python")[0])
    ours = checkpoint_of(plugin, **design)
    assert_same_in_transformers(ours, in_transformers(exported(plugin)))
    theirs = in_transformers(exported(plugin, "--dtype", "bf16"))
    assert theirs.dtype == torch.bfloat16
    assert torch.cosine_similarity(theirs(IDS).logits.float(), ours(IDS)[0], dim=-1).mean() > 0.99


@pytest.mark.slow
@pytest.mark.parametrize("variant", [*FAMILIES, "gpt2", "llama-3", "qwen2", "qwen3-yarn", "qwen3_moe-window"])
def test_an_edit_of_any_family_is_shared_and_loads_back(variant):
    Path("plugin.py").write_text(SCALED.format("", ""))
    ours = checkpoint_of("plugin.py", variant=variant)
    folder = exported()
    assert_same_in_transformers(ours, in_transformers(folder))
    again = ArgonneModel.from_pretrained(folder, plugin="plugin.py")
    assert again.config == ours.config
    assert_logits(again(IDS)[0], ours(IDS)[0])


@pytest.mark.slow
@torch.no_grad()
def test_an_edited_model_that_a_release_trained_is_shared():
    plugin = FIXTURES / "released-0.2.0/plugin.py"
    run = FIXTURES / "released-0.2.0/plugin/run"
    export.main([str(run), "--plugin", str(plugin), "--out", "shared"])
    expected, _ = ArgonneModel.from_pretrained(run, plugin=plugin)(IDS[:, :16])
    assert_logits(in_transformers("shared")(IDS[:, :16]).logits, expected)


@pytest.mark.slow
def test_buffers_keep_their_dtype_and_a_push_replaces_the_last_export_s_code(tmp_path, monkeypatch):
    write_plugin(tmp_path)
    with serve(monkeypatch, tmp_path) as hub:
        folder = exported("plugin.py", "--dtype", "bf16", "--push-to-hub", "ada/tiny")
        assert load_file(folder / "model.safetensors")["model.embedding.count"] == 2**20 + 1
        assert set(hub.repos["ada/tiny"].branches["main"]) == {".gitattributes", *os.listdir(folder)}
        export.main(["teacher", "--out", "shared", "--push-to-hub", "ada/tiny"])
        assert not [name for name in (*hub.repos["ada/tiny"].branches["main"], *os.listdir(folder)) if ".py" in name]


SCALED = """
import torch, argonne
{}

class Scaled(torch.nn.Module):
    def __init__(self, stock):
        super().__init__()
        self.stock = stock
        self.gain = torch.nn.PReLU()
        {}

    def forward(self, x):
        return self.gain(self.stock(x))

def edit_model(model):
    model.blocks[0].mlp = Scaled(model.blocks[0].mlp)
"""


@pytest.mark.parametrize(
    ("at_top", "in_layer", "cause"),
    [
        ("", "argonne.training_only(self.gain)", "such as a training_only module"),
        ("", "open('numbers.txt').close()", r"No such file.*numbers\.txt"),
        ("from argonne.console import log", "", r"an export has no argonne\.console"),
        ("import argonne.model.gpt", "", r"`import argonne\.model\.gpt as NAME`"),
    ],
    ids=["training_only", "file", "private", "dotted"],
)
def test_what_would_not_work_elsewhere_is_refused_by_name(at_top, in_layer, cause):
    Path("numbers.txt").touch()
    Path("plugin.py").write_text(SCALED.format(at_top, in_layer))
    checkpoint_of("plugin.py")
    with pytest.raises(UserError, match=cause):
        exported()
    assert not Path("shared").exists()


@pytest.mark.slow
def test_a_trained_model_is_scored_by_the_harness_and_trained_on_from_its_export(story, tmp_path):
    plugin = EXAMPLES / "plugin.py"
    train(story, "run", plugin=plugin, block_size=32)
    export.main(["run", "--plugin", str(plugin), "--out", "shared"])
    text = "the miller mends a lantern."
    Path("held_out.jsonl").write_text(json.dumps({"text": text}))
    Path("tasks").mkdir()
    Path("tasks/held_out.yaml").write_text(code_blocks("docs/using-a-model.md", "yaml")[0])
    words = "--model hf --model_args pretrained=shared,trust_remote_code=True --device cpu --include_path tasks"
    offline = {"HF_HOME": str(tmp_path / "hf"), "HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
    command = [sys.executable, "-m", "lm_eval", *words.split(), "--tasks", "held_out", "--output_path", "scores"]
    subprocess.run(command, env=os.environ | offline, check=True)
    (results,) = Path("scores").rglob("results*.json")
    bits = json.loads(results.read_text())["results"]["held_out"]["bits_per_byte,none"] * len(text)

    ours = ArgonneModel.from_pretrained("run", plugin=plugin)
    ids = torch.tensor([[ours.tokenizer.end_id, *ours.tokenizer.encode(text)]])
    _, loss = ours(ids[:, :-1], ids[:, 1:])
    assert bits == pytest.approx(loss.item() * (ids.shape[1] - 1) / math.log(2), rel=1e-4)

    with pytest.raises(UserError, match="Give that plugin"):
        train(story, "stock", init_from="shared", block_size=32)
    train(story, "further", init_from="shared", plugin=plugin, block_size=32, steps=1, lr=1e-9)
    assert column(Path("further"), "val_loss")[1] == pytest.approx(column(Path("run"), "val_loss")[10], abs=1e-4)
