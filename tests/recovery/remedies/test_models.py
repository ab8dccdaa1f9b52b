"""The remedies for opening, exporting, scoring and reporting on a model."""

import json
import os
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import argonne
from tests.recovery.commands import pretrain
from tests.recovery.remedies.cases import (
    ADAPTER,
    CASE,
    CONFIG,
    FINAL,
    LINES,
    LLAMA_3,
    ORIGINAL,
    OTHER_BASE,
    OTHER_OUT,
    OTHERS,
    WEIGHTS,
    case,
    cut,
    edit,
    evaluate,
    export,
    follow,
    full_disk,
    generate,
    keep,
    move,
    report,
    rows,
    take_the_base_away,
    train,
    write,
)

pytestmark = pytest.mark.slow
TASK = {"query": "a", "choices": ["b", "c"], "gold": 0}
PIQA = {"goal": "a", "sol1": "b", "sol2": "c", "label": 0}
GGUF, TUNED = FINAL | {"out": "m.gguf"}, {"model": "tuned/adapter"}
FOLDER, SHARD, PICKLE = {"out": "exported"}, "run/final/model-1.safetensors", "run/final/pytorch_model.bin"
ADAPTER_WEIGHTS, ITS_TOKENIZER = "tuned/adapter/adapter_model.safetensors", "run/final/tokenizer.json"
INDEX = f"{WEIGHTS}.index.json"
NO_TOKENIZER = [keep(ITS_TOKENIZER), partial(os.remove, ITS_TOKENIZER)]
YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 16, "beta_fast": 2.0, "rope_theta": 1e4}


def changed_weights(change):
    return lambda: save_file(change(load_file(keep(WEIGHTS)())), WEIGHTS, {"format": "pt"})


def huge_norm(weights):
    return weights | {"model.norm.weight": weights["model.norm.weight"] + 1e6}


def shard():
    index = {"weight_map": dict.fromkeys(load_file(WEIGHTS), Path(SHARD).name)}
    write(INDEX, json.dumps(index))()
    os.rename(WEIGHTS, SHARD)


def without(key):
    def act():
        values = json.loads(Path(CONFIG).read_text())
        del values[key]
        Path(CONFIG).write_text(json.dumps(values))

    return act


def merge_with_peft():
    base = AutoModelForCausalLM.from_pretrained("run/final")
    PeftModel.from_pretrained(base, "tuned/adapter").merge_and_unload().save_pretrained("merged")


def save(**fields):
    """Write a model whose shape no flag gives, in `new`."""
    shape = {"arch": "modern", "vocab_size": 300, "block_size": 32, "n_layer": 1, "n_head": 2, "n_embd": 16}
    argonne.ArgonneModel(argonne.ArgonneConfig(**shape | fields), argonne.load("run")[1]).save_pretrained("new")


def load(weights_alone=False, idx=None):
    model = argonne.ArgonneModel.from_pretrained("run/final") if weights_alone else argonne.load("run/final")[0]
    assert model.generate(torch.tensor([[1]]) if idx is None else idx, max_new_tokens=1).shape == (1, 2)


# fmt: off
MODELS = [
    *case(export, {"out": None}, "say where the model should go", {"out": "exported"}),
    *case(export, {"out": "text.txt"}, "Give a folder", OTHER_OUT),
    *case(export, {"out": "tuned/adapter"}, "belongs to a run", OTHER_OUT),
    *case(export, {}, "holds a PEFT adapter", OTHER_OUT, given=write("exported/adapter_config.json", "{}")),
    *case(export, {}, "that is not a model's", OTHER_OUT, given=write("exported/config.json", "{}")),
    *case(export, {"out": "m", "dtype": "q8_0"}, "Add --format gguf", {"format": "gguf"}),
    *case(export, {"out": "run", "format": "gguf"}, "Give a name such as run/model.gguf", {"out": "run/model.gguf"}),
    *case(export, {"out": "m.gguf"}, "not a GGUF file that", {"out": "n.gguf"}, given=write("m.gguf", "mine")),
    *case(export, {"revision": "v2"}, "Drop the revision", {"revision": None}),
    *case(export, FINAL | {"n_head": 4}, "Drop --n-head", {"n_head": None}),
    *case(export, {"model": WEIGHTS}, "Give its folder", FINAL),
    *case(export, {"model": ORIGINAL}, "Give it with --n-head", {"n_head": 4}),
    *case(export, FINAL, "copy or download it again", move("whole", WEIGHTS), given=cut(WEIGHTS)),
    *case(export, FINAL, "Correct it, or copy it again", move("whole", CONFIG), given=cut(CONFIG)),
    *case(export, {"model": "untied/final"}, '"tie_word_embeddings": false',
          edit("untied/final/config.json", tie_word_embeddings=False),
          given=[partial(pretrain, out="untied", tie_embeddings=False),
                 edit("untied/final/config.json", tie_word_embeddings=True)]),
    *case(export, {"model": "tuned/adapter"}, "correct base_model_name_or_path",
          edit(ADAPTER, base_model_name_or_path="elsewhere"), given=take_the_base_away),
    *case(export, {"model": "tuned/adapter"}, "Name the original in",
          edit(ADAPTER, base_model_name_or_path="elsewhere"),
          {"model": "tuned/final"}, given=[take_the_base_away, OTHER_BASE]),
    *case(export, {"model": "tuned/adapter"}, "Set base_model_name_or_path",
          edit(ADAPTER, base_model_name_or_path="run"),
          given=edit(ADAPTER, base_model_name_or_path=None)),
    *case(generate, {"system": "b"}, "Add --chat", {"chat": True, "model": "long"},
          given=partial(pretrain, out="long", block_size=64)),
    *case(evaluate, {"model": "gpt", "block_size": 64}, "context holds 32. Lower it", {"block_size": 32},
          given=partial(pretrain, out="gpt", arch="classic")),
    *case(evaluate, {"data": None, "eval_tokens": None}, "nothing to score", {"data": "text.txt"}, {"tasks": "t.jsonl"},
          given=rows("t.jsonl", [TASK])),
    *case(evaluate, {"tasks": "t.jsonl"}, "Repair the row", rows("t.jsonl", [TASK]),
          given=rows("t.jsonl", [TASK], tail="{\n")),
    *case(report, {"out": "r.txt"}, "such as report.html", {"out": "report.html"}),
    *case(report, {"out": "r.html"}, "not a report that", {"out": "s.html"}, given=write("r.html", "mine")),
    *case(export, {"model": "rnu"}, "Did you mean run", {"model": "run"}),
    *case(export, {"model": "run/finl"}, "Did you mean run/final", FINAL),
    *case(export, {"model": "run/checkpoint_step_2.pth", "revision": "v2"}, "Drop the revision", {"revision": None}),
    *case(export, {"model": ORIGINAL, "n_head": 5}, "Give the one it was trained with", {"n_head": 4}),
    *case(export, {}, "Free some space, or use another disk", OTHERS.close, OTHER_OUT, given=full_disk("exported")),
    *case(export, FINAL | {"dtype": "fp16"}, "Export in bf16 or fp32", {"dtype": "bf16"}, {"dtype": "fp32"},
          given=changed_weights(huge_norm)),
    *case(generate, FINAL | {"precision": "fp16"}, "Try bf16 or fp32", {"precision": "bf16"}, {"precision": "fp32"},
          given=changed_weights(huge_norm)),
    *case(generate, {"stop": ""}, "For a line break in bash", {"stop": "\n"}),
    *case(generate, {"prompt": "caf\udce9"}, "Convert it", {"prompt": "café"}),
    *case(generate, {"model": "long", "chat": True, "prompt": LINES[0] * 2}, "Shorten it", {"prompt": "a"},
          given=partial(pretrain, out="long", block_size=64)),
    *case(load, {}, "or load the weights alone", move("whole", ITS_TOKENIZER), {"weights_alone": True},
          given=NO_TOKENIZER),
    *case(load, {"idx": [1]}, "such as torch.tensor(", {"idx": torch.tensor([[1]])}),
    *case(load, {"idx": torch.tensor([[999]])}, "Use the model's own tokenizer", {"idx": torch.tensor([[299]])}),
    *case(export, {"out": "tuned/base-" + "0" * 16}, "the fine-tune beside it needs", OTHER_OUT),
    *case(save, {"qk_norm": True, "qkv_bias": True}, "Turn one of them off", {"qk_norm": False}, {"qkv_bias": False}),
    *case(save, {"n_head": 3, "head_dim": 8}, "Change one of them, or turn qk_norm on", {"n_head": 4}, {"n_embd": 18},
          {"qk_norm": True}),
    *case(report, {"run": "run/final"}, "Did you mean run?", {"run": "run"}),
    *case(report, {"run": "elsewhere"}, "Give the folder that was train's --out", {"run": "run"}),
    *case(report, {"out": "text.txt/r.html"}, "Choose another place with --out", {"out": "r.html"}),
]
DAMAGED = [
    *case(export, FINAL, "which is missing. Copy or download", move("whole", SHARD),
          given=[shard, move(SHARD, "whole")]),
    *case(export, FINAL, "in more than one shard", [move("whole", WEIGHTS), partial(os.remove, INDEX)],
          given=[keep(WEIGHTS), shard, partial(shutil.copy, SHARD, "run/final/b.safetensors"),
                 edit(INDEX, weight_map={"a": Path(SHARD).name, "b": "b.safetensors"})]),
    *case(export, FINAL, "it needs model.safetensors", move("whole", WEIGHTS), given=move(WEIGHTS, "whole")),
    *case(export, FINAL, "Give a whole, unquantized language model", move("whole", WEIGHTS),
          given=changed_weights(lambda weights: dict(list(weights.items())[:3]))),
    *case(export, FINAL, "or cut short. Copy it again", move("whole", PICKLE),
          given=[lambda: torch.save(load_file(WEIGHTS), PICKLE), partial(os.remove, WEIGHTS), cut(PICKLE)]),
    *case(export, {"model": "other.pth"}, "For a Hugging Face model, give its folder", FINAL,
          given=lambda: torch.save(load_file(WEIGHTS), "other.pth")),
    *case(export, FINAL, "Put the tokenizer that it was trained with", move("whole", ITS_TOKENIZER),
          given=[keep(ITS_TOKENIZER), partial(pretrain, out="big", vocab_size=320),
                 move("big/final/tokenizer.json", ITS_TOKENIZER)]),
    *case(export, FINAL, "Correct it, or remove the entry", edit(CONFIG, argonne={"format": 1}), without("argonne"),
          given=edit(CONFIG, argonne={"format": "one"})),
    *case(export, FINAL, "remove it from config.json", without("logit_scale"), given=edit(CONFIG, logit_scale=2.0)),
    *case(export, TUNED, "Copy the whole adapter", move("whole", ADAPTER_WEIGHTS),
          given=move(ADAPTER_WEIGHTS, "whole")),
    *case(export, TUNED, "Save the adapter again", move("whole", ADAPTER_WEIGHTS),
          given=[keep(ADAPTER_WEIGHTS), partial(save_file, {}, ADAPTER_WEIGHTS)]),
    *case(export, TUNED, "names its own folder as its base", edit(ADAPTER, base_model_name_or_path="run"),
          given=edit(ADAPTER, base_model_name_or_path="tuned/adapter")),
    *case(export, TUNED, "with PEFT's merge_and_unload()", [merge_with_peft, {"model": "merged"}],
          given=edit(ADAPTER, init_lora_weights="olora")),
]
GGUFS = [
    *case(export, {"model": "m.gguf"}, "Give the model that it was made from", FINAL, given=partial(export, **GGUF)),
    *case(export, GGUF, "Put its tokenizer.json beside it", move("whole", ITS_TOKENIZER), given=NO_TOKENIZER),
    *case(export, GGUF, "Free some space, or use another disk", OTHERS.close, given=full_disk(".")),
    *case(export, GGUF, "can't reproduce this model's tokenizer", FOLDER,
          given=edit(ITS_TOKENIZER, normalizer={"type": "Lowercase"})),
    *case(export, GGUF, "lacks Llama 3's rotary scaling", FOLDER, given=edit(CONFIG, **LLAMA_3)),
    *case(export, GGUF, "but llama.cpp would use", FOLDER, given=edit(CONFIG, rope_parameters=YARN, rope_scaling=YARN)),
    *case(export, GGUF | {"model": "new"}, "Qwen2 needs", FOLDER,
          given=partial(save, qkv_bias=True, head_dim=4)),
    *case(export, GGUF | {"model": "new"}, "norm_topk_prob off", FOLDER,
          given=partial(train, n_experts=4, experts_per_token=1)),
]
TASKS = [
    *case(evaluate, {"tasks": "text.txt"}, "Use JSON Lines", {"tasks": "t.jsonl"}, given=rows("t.jsonl", [TASK])),
    *case(evaluate, {"tasks": "t.jsonl"}, "as in piqa=valid.jsonl", {"tasks": "piqa=t.jsonl"},
          given=rows("t.jsonl", [PIQA])),
    *case(evaluate, {"tasks": "t"}, "the file of the split to score", {"tasks": "t/test.jsonl"},
          given=rows("t/test.jsonl", [TASK])),
    *case(evaluate, {"tasks": ["t.jsonl", "u/t.jsonl"]}, "Leave one out, or give it another name", {"tasks": "t.jsonl"},
          {"tasks": ["t.jsonl", "u=u/t.jsonl"]}, given=[rows("t.jsonl", [TASK]), rows("u/t.jsonl", [TASK])]),
]
# fmt: on


@pytest.mark.parametrize(CASE, MODELS + DAMAGED + GGUFS + TASKS)
def test_a_remedy_works(work, run, flags, given, said, remedy):
    follow(run, flags, given, said, remedy)
