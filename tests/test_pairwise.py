"""A seeded pairwise design: every two features meet in some run that trains as one process does, or are refused.

Features of the data and of the starting model come in chosen rows, which also change their layout half-way.
"""

import json
import random
import shutil
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest

from argonne.checkpoint.format import list_checkpoints
from argonne.errors import UserError
from argonne.launch.run import launch
from tests.interop.tiny_bases import byte_tokenizer, save_base
from tests.runs import TINY, assert_same_training, column, rows, train, write_text

pytestmark = pytest.mark.slow

CHAT = Path(__file__).parents[1] / "examples" / "data" / "chat.jsonl"
SHORT = {"steps": 6, "checkpoint_every": 3, "eval_every": 3, "sample_every": 3}
TUNING = {name: TINY[name] for name in ("device", "threads", "precision", "lr", "log_every", "max_restarts")}
TUNING |= {"batch_size": 3, "data": (str(CHAT),)}

LAYOUTS = {
    "stages": {"pp": 2, "pp_schedule": "zero-bubble"},
    "replicas": {"dp": 2, "fsdp": False},
    "fsdp": {"dp": 2, "fsdp": True},
    "v": {"pp": 2, "pp_schedule": "zero-bubble-v"},
    "hsdp": {"dp": 4, "fsdp_group": 2},
    "tp": {"tp": 2},
    "cp": {"cp": 2},
    "ep": {"ep": 2},
}
SWITCHES = {
    "log-layers": {"log_layers": True},
    "skip-steps": {"skip_steps": ("4-4",)},
    "keep-every": {"keep_every": 2},
}
FACTORS = [  # each is its choices
    tuple(LAYOUTS),
    ("fp32", "bf16", "fp8"),
    ("no plugin", "edit_model", "make_optimizer"),
    ("no experts", "experts", "gemma3"),
    ("no lora", "lora", "lora on text"),
    ("no streaming", "streaming", "token files"),
    *((f"no {name}", name) for name in ("tasks", "branch", "resume", "val-data", *SWITCHES)),
]
REFUSED = {
    ("tp", "edit_model"): "Drop --tp and --cp",
    ("cp", "edit_model"): "Drop --tp and --cp",
    ("tp", "make_optimizer"): "Drop --tp and --ep",
    ("ep", "make_optimizer"): "Drop --tp and --ep",
    ("ep", "no experts"): "this one has none",
    ("ep", "gemma3"): "this one has none",
    ("fp8", "lora"): "frozen here",
    ("fp8", "lora on text"): "frozen here",
    ("edit_model", "lora"): "can't be used with adapters",
    ("edit_model", "lora on text"): "can't be used with adapters",
    ("lora", "token files"): "holds token ids",
    ("lora", "streaming"): "can't be streamed",
}
PLUGINS = {
    "edit_model": """
import torch

def edit_model(model):
    for block in model.blocks:
        block.attention.output = torch.nn.Sequential(torch.nn.Tanh(), block.attention.output)
""",
    "make_optimizer": """
import torch

def make_optimizer(named_parameters, lr):
    return torch.optim.SGD(named_parameters, lr=10 * lr, momentum=0.9)
""",
}

STAGES, REPLICAS = {"pp": 2, "pp_schedule": "1f1b"}, {"dp": 2, "fsdp": False}
SHARDED, ZERO_BUBBLE = {"dp": 2, "fsdp": True, "shard_above": 0}, {"pp": 2, "pp_schedule": "zero-bubble"}
INTERLEAVED = {"pp": 2, "pp_schedule": "interleaved"}

CHOSEN = {  # the features, the layout that starts, and the one that goes on
    "streaming with replicas": ({"streaming": True}, REPLICAS, REPLICAS),
    "a streamed mix with masks": ({"streaming": True, "mix": (3, 1), "document_masks": True}, ZERO_BUBBLE, SHARDED),
    "a mix under wsd": ({"mix": (1, 2), "lr_schedule": "wsd", "decay_share": 0.5}, SHARDED, STAGES),
    "a tied start from a model": ({"init_from": ("llama", True), "optimizer": "muon"}, SHARDED, INTERLEAVED),
    "GPT-2 on a stream": ({"init_from": ("gpt2", False), "streaming": True}, STAGES | {"shard_above": 0}, REPLICAS),
    "QLoRA with stages": ({"model": ("llama", True), "quantize": "nf4"}, INTERLEAVED, ZERO_BUBBLE),
    "LoRA with Muon": ({"model": ("qwen3", False), "lora_rank": 3, "optimizer": "muon"}, SHARDED, ZERO_BUBBLE),
    "LoRA on GPT-2": ({"model": ("gpt2", True), "lora_rank": 2}, STAGES | SHARDED, {"activation_checkpointing": True}),
    "new tokens in a mix": ({"model": ("llama", True), "add_tokens": ("What",), "mix": (1, 1)}, SHARDED, STAGES),
    "tp, then cp": ({"optimizer": "muon", "document_masks": True}, {"tp": 2, "shard_above": 0}, {"cp": 2} | STAGES),
    "ep, then tp": ({"arch": "modern", "n_experts": 4, "optimizer": "muon"}, {"ep": 2} | STAGES, {"tp": 2} | SHARDED),
    "LoRA under tp": ({"model": ("qwen3", True), "lora_rank": 2}, {"tp": 2}, REPLICAS),
    "chosen layers in int8": (
        {"model": ("llama", False), "unfreeze": ("layers.1.self_attn.q_proj",), "quantize": "int8"},
        ZERO_BUBBLE | {"activation_checkpointing": True},
        REPLICAS,
    ),
}


def design():
    """Greedily, the random row that covers the most pairs which no row has yet."""
    rng = random.Random(0)
    drawn = dict.fromkeys(tuple(map(rng.choice, FACTORS)) for _ in range(2000))
    pairs_in = {row: set(combinations(row, 2)) for row in drawn if REFUSED.keys().isdisjoint(combinations(row, 2))}
    missing = {(a, b) for one, other in combinations(FACTORS, 2) for a in one for b in other} - REFUSED.keys()
    while missing:
        row = max(pairs_in, key=lambda row: len(pairs_in[row] & missing))
        assert pairs_in[row] & missing, missing
        missing -= pairs_in[row]
        yield row


def val_data(folder, chats):
    """Two items, for two curves."""
    if not chats:
        return tuple(str(write_text(folder / f"val-{seed}.txt", sentences=8, seed=seed)) for seed in (1, 2))
    paths = [folder / "val-1.jsonl", folder / "val-2.jsonl"]
    for path, line in zip(paths, CHAT.read_text().splitlines(), strict=False):
        path.write_text(line)
    return tuple(map(str, paths))


@pytest.fixture
def trainer(story, tmp_path):
    def prepare(row):
        family = "qwen3_moe" if "experts" in row else "gemma3_text" if "gemma3" in row else "qwen3"
        base = str(save_base(tmp_path / "base", family))
        text = {"data": (str(story),), "block_size": 32, "eval_tokens": 300}
        if "lora" in row:
            flags = TUNING | SHORT | {"model": base, "lora_rank": 2, "block_size": 128}
        elif "lora on text" in row:
            flags = TUNING | SHORT | text | {"init_from": base, "lora_rank": 2}
        elif "gemma3" in row:
            flags = TUNING | SHORT | text | {"init_from": base}
        else:
            flags = TINY | SHORT | text | {"arch": "modern", "n_layer": 2}
            flags |= {"n_experts": 4} if "experts" in row else {}
            flags |= {"tokenizer": base, "vocab_size": None} if "token files" in row else {}
        if "token files" in row:
            np.save(tmp_path / "ids.npy", np.array(byte_tokenizer().encode(story.read_text()), dtype=np.uint16))
            flags["data"] = (str(tmp_path / "ids.npy"),)
        if "val-data" in row:
            flags["val_data"] = val_data(tmp_path, chats="lora" in row)
        for name in SWITCHES.keys() & set(row):
            flags |= SWITCHES[name]
        flags |= {"precision": next((name for name in ("bf16", "fp8") if name in row), "fp32"), "lr": 0.003}
        flags |= {"streaming": True} if "streaming" in row else {}
        for name in PLUGINS.keys() & set(row):
            (tmp_path / "plugin.py").write_text(PLUGINS[name])
            flags["plugin"] = str(tmp_path / "plugin.py")
        if "tasks" in row:
            example = {"query": "a heron", "choices": ["mends the nets", "nets the"], "gold": 0}
            (tmp_path / "quiz.jsonl").write_text(json.dumps(example))
            flags["eval_tasks"] = (str(tmp_path / "quiz.jsonl"),)
        return lambda name, **more: launch(flags | more | {"out": str(tmp_path / name)}, "lora" in row).out

    return prepare


@pytest.mark.parametrize(
    "row", [*design()], ids=lambda row: " ".join(name for name in row if not name.startswith("no "))
)
def test_a_row_trains_as_one_process(row, trainer):
    """A branch and a resume each go on, under the layout, from a checkpoint of one process."""
    train_in, layout = trainer(row), LAYOUTS[row[0]]
    reference = train_in("reference", checkpoint_every=1, keep_checkpoints=0)
    start = {"branch_from": str(list_checkpoints(reference)[2])} if "branch" in row else {}
    if "resume" in row:
        out = train_in("run", checkpoint_every=1, keep_checkpoints=0, **start)
        for path in (out / "final", out / "adapter", *(list_checkpoints(out)[step] for step in (5, 6))):
            shutil.rmtree(path, ignore_errors=True) if path.suffix != ".pth" else path.unlink()
    out = train_in("run", **layout, **start)

    for key in ("loss", "val_loss"):
        expected = {step: value for step, value in column(reference, key).items() if step > 2}
        found = {step: value for step, value in column(out, key).items() if step > 2}
        assert found == pytest.approx(expected, abs=2e-4 if "fp32" in row else 0.03) and 6 in found
    if "tasks" in row:
        assert column(out, "tasks")[6] == column(reference, "tasks")[6]
    if "log-layers" in row:
        for name, expected in column(reference, "layers")[6].items():
            assert column(out, "layers")[6][name] == pytest.approx(expected, rel=2e-3 if "fp32" in row else 0.2), name
    if "keep-every" in row:
        assert 4 in list_checkpoints(out)


@pytest.mark.parametrize("pair", REFUSED, ids=" ".join)
def test_a_pair_is_refused_before_a_worker_starts(pair, trainer, tmp_path):
    row = (*pair, "experts") if pair == ("ep", "make_optimizer") else pair
    with pytest.raises(UserError, match=REFUSED[pair]):
        trainer(row)("run", **LAYOUTS.get(pair[0], {}))
    assert not (tmp_path / "run").exists()


@pytest.fixture
def chosen_trainer(story, tmp_path):
    """Turns a row's features into flags, with their files, and returns what trains them under a layout."""

    def prepare(features):
        finetune, start = "model" in features, features.keys() & {"model", "init_from"}
        flags = (TUNING if start else TINY) | SHORT | features
        flags |= {name: str(save_base(tmp_path / "base", *features[name])) for name in start}
        if not finetune:
            flags |= {"data": (str(story),), "block_size": 16, "eval_tokens": 300}
        if "mix" in features:
            second = CHAT.with_name("tools.jsonl") if finetune else write_text(tmp_path / "second.txt", seed=1)
            flags |= {"data": (*flags["data"], str(second))}
            flags |= {"chat_template": "default", "block_size": 768} if finetune else {}
        return lambda name, layout: launch(flags | layout | {"out": str(tmp_path / name)}, finetune).out

    return prepare


@pytest.mark.parametrize("name", CHOSEN)
def test_features_work_together_and_resume(chosen_trainer, tmp_path, name):
    features, first, second = CHOSEN[name]
    train_in = chosen_trainer(features)
    reference, whole = train_in("alone", {}), train_in("whole", first)
    assert_same_training(whole, reference, tolerance=2e-4)

    later = shutil.ignore_patterns("final", "adapter", list_checkpoints(whole)[6].name)
    shutil.copytree(whole, tmp_path / "resumed", ignore=later)
    resumed = train_in("resumed", second)
    assert [(row["event"], row["step"]) for row in rows(resumed, "events")] == [("resume", 3)]
    assert_same_training(resumed, reference, tolerance=2e-4)


def test_a_checkpoint_of_shards_can_be_fine_tuned(story, tmp_path):
    shards = train(story, tmp_path / "shards", **STAGES, **SHARDED).out
    tuning = TUNING | SHORT | {"lora_rank": 2, "block_size": 256}
    for name, model in {"folder": shards, "final": shards / "final"}.items():
        launch(tuning | {"model": str(model), "out": str(tmp_path / name)}, finetune=True)
    assert column(tmp_path / "folder", "loss") == column(tmp_path / "final", "loss")


@pytest.mark.parametrize(
    ("features", "words"),
    [
        ({"model": ("llama", True), "quantize": "nf4", "dp": 2, "fsdp": True}, "FSDP can't shard quantized"),
        ({"model": ("llama", True), "quantize": "nf4", "lora_rank": 0}, "applies to frozen weights"),
    ],
)
def test_features_that_do_not_go_together_are_refused_before_a_worker_starts(chosen_trainer, tmp_path, features, words):
    with pytest.raises(UserError, match=words):
        chosen_trainer(features)("run", {})
    assert not (tmp_path / "run").exists()
