"""The remedies for a plugin."""

from functools import partial
from pathlib import Path
from unittest import mock

import pytest

import argonne
from argonne.launch.supervisor import run_workers
from tests.recovery.remedies.cases import (
    CASE,
    OTHER_OUT,
    OTHERS,
    case,
    environment,
    finetune,
    follow,
    generate,
    plan,
    resume,
    resume_tuned,
    train,
    write,
)

pytestmark = pytest.mark.slow
EDIT = "import torch\ndef edit_model(model):\n    "
PRELU = EDIT + "model.blocks[0].mlp = torch.nn.Sequential(model.blocks[0].mlp, torch.nn.PReLU())\n"
ON_STEP = "def on_step(trainer, metrics):\n    metrics['{}'] = 1.0\n"
OUTSIDE_BLOCKS = """
def make_optimizer(named_parameters, lr):
    return torch.optim.SGD([p for name, p in named_parameters if not name.startswith("blocks")], lr=lr)
"""
P, FIRST = {"plugin": "p.py"}, "model.blocks[0]"
FLIPPED = "model.head.register_forward_hook(lambda head, inputs, y: y.flip(1))"
SCALED = """
import torch
class Scaled(torch.nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.scale = torch.nn.Parameter(scale)
    def forward(self, x):
        return x * self.scale
"""
LOSSY = """
import argonne, torch
class Lossy(torch.nn.Module):
    def forward(self, x):
        {}argonne.add_loss(x, x.square().mean(-1), "size")
        return x
"""


def editing(line, before=""):
    return write("p.py", f"{before}{EDIT}{line}\n")


def after_the_mlp(module):
    return f"{FIRST}.mlp = torch.nn.Sequential({FIRST}.mlp, {module})"


def real_workers():
    OTHERS.enter_context(mock.patch("argonne.launch.supervisor.run_workers", run_workers))
    environment(PYTHONPATH=str(Path(argonne.__file__).parents[1]))()


def patch_the_model():
    OTHERS.enter_context(mock.patch("argonne.model.gpt.GPT.forward", lambda *arguments: None))


# fmt: off
PLUGINS = [
    *case(train, {"plugin": "p.py"}, "Did you mean edit_model", write("p.py", PRELU),
          given=write("p.py", PRELU.replace("edit_model", "edit_modle"))),
    *case(resume, {"plugin": "p.py"}, "was trained without", {"plugin": None}, OTHER_OUT | {"init_from": "run"},
          given=write("p.py", PRELU)),
    *case(resume, {"out": "new"}, "Give that with --plugin", {"plugin": "p.py"},
          given=[write("p.py", PRELU), partial(train, plugin="p.py")]),
    *case(resume, {"out": "new", "plugin": "p.py"}, "Give the plugin as it was", write("p.py", PRELU), OTHER_OUT,
          given=[write("p.py", PRELU), partial(train, plugin="p.py"), write("p.py", PRELU.replace("U()", "U(32)"))]),
    *case(generate, {"model": "new"}, "Give that plugin", {"plugin": "p.py"},
          given=[write("p.py", PRELU), partial(train, plugin="p.py")]),
    *case(finetune, {"plugin": "p.py"}, "Train all the weights", {"lora_rank": None}, given=write("p.py", PRELU)),
    *case(train, {"plugin": "p.py", "push_to_hub": "ada/tiny", "dry_run": True}, "Drop --push-to-hub, and push later",
          {"push_to_hub": None}, {"push_checkpoints": "saves"}, given=write("p.py", PRELU)),
    *case(resume_tuned, {"out": "new", "lora_rank": None, "plugin": "p.py"}, "another --out and --model",
          OTHER_OUT | {"model": "new"}, given=[partial(finetune, lora_rank=None), write("p.py", PRELU)]),
    *case(train, {"plugin": "p.py"}, "Give yours another name", write("p.py", ON_STEP.format("mine")),
          given=write("p.py", ON_STEP.format("mfu"))),
    *case(train, P | {"optimizer": None}, "clear requires_grad in edit_model",
          write("p.py", EDIT + "model.blocks.requires_grad_(False)\n" + OUTSIDE_BLOCKS),
          given=write("p.py", "import torch\n" + OUTSIDE_BLOCKS)),
    *case(train, {"plugin": "p.py"}, "Use --n-layer", {"plugin": None, "n_layer": 2},
          given=write("p.py", EDIT + "del model.blocks[0]\n")),
    *case(train, P | {"tie_embeddings": True}, "Add --no-tie-embeddings", {"tie_embeddings": False},
          given=editing("model.head.output = torch.nn.Linear(16, model.config.vocab_size)")),
    *case(train, P, "set model.causal = False", editing(f"model.causal = False; {FLIPPED}"), given=editing(FLIPPED)),
    *case(train, {"plugin_args": ["a=1"]}, "Add --plugin FILE", P,
          given=write("p.py", PRELU.replace("(model)", "(model, a=0)", 1))),
    *case(train, P, "put a new nn.Parameter in its place",
          editing("model.head.norm.weight = torch.nn.Parameter(torch.full([16], 0.5))"),
          given=editing("torch.nn.init.constant_(model.head.norm.weight, 0.5)")),
    *case(train, P, "must change the one that it is given", write("p.py", PRELU),
          given=editing("return torch.nn.Sequential(model)")),
    *case(train, P, "Edit its blocks or its head", editing(f"{FIRST}.register_forward_hook(lambda *_: None)"),
          given=editing("model.register_forward_hook(lambda *_: None)")),
    *case(train, P, "Make it from its shape",
          editing(after_the_mlp("Scaled(torch.ones(model.head.norm.weight.shape))"), SCALED),
          given=editing(after_the_mlp("Scaled(torch.ones_like(model.head.norm.weight))"), SCALED)),
    *case(train, P, "Give each its own", editing(f"{FIRST}.mlp.a, model.head.a = torch.nn.PReLU(), torch.nn.PReLU()"),
          given=editing(f"{FIRST}.mlp.a = model.head.a = torch.nn.PReLU()")),
    *case(train, P, "Move it into the embedding", write("p.py", PRELU), given=editing("model.a = torch.nn.PReLU()")),
    *case(train, P, "Go on with what add_loss returns", editing(after_the_mlp("Lossy()"), LOSSY.format("x = ")),
          given=editing(after_the_mlp("Lossy()"), LOSSY.format(""))),
    *case(train, P | {"on_step": lambda trainer, metrics: None}, "two plugins", {"plugin": None}, {"on_step": None},
          given=write("p.py", PRELU)),
    *case(train, {}, "Undo that", [OTHERS.close, write("p.py", PRELU), P], given=patch_the_model),
    *case(plan, P | {"tp": 2}, "Drop --tp and --cp, and use --pp or --fsdp", {"tp": None, "pp": 2},
          {"tp": None, "fsdp": True}, given=write("p.py", PRELU)),
    *case(plan, P | {"tp": 2, "optimizer": None}, "Drop --tp and --ep, and use --pp or --fsdp", {"tp": None, "pp": 2},
          {"tp": None, "fsdp": True},
          given=write("p.py", "import torch\n" + OUTSIDE_BLOCKS.replace('not name.startswith("blocks")', "name"))),
    *case(plan, P | {"fsdp": True}, "unless you give it the shape [1]", {"fsdp": None, "pp": 2},
          editing(after_the_mlp("Scaled(torch.ones(1))"), SCALED),
          given=editing(after_the_mlp("Scaled(torch.ones(()))"), SCALED)),
    *case(train, P | {"pp": 3}, "can't share it. Lower --pp", {"pp": 2},
          given=[real_workers, editing(f"{FIRST}.register_forward_hook(lambda *_: None)")]),
]
# fmt: on


@pytest.mark.parametrize(CASE, PLUGINS)
def test_a_remedy_works(work, run, flags, given, said, remedy):
    follow(run, flags, given, said, remedy)
