"""`finetune` from end to end, with real workers. transformers and PEFT judge what it writes."""

import json
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from argonne import ArgonneModel, finetune, train
from argonne.checkpoint.load import open_model, read_checkpoint
from argonne.errors import UserError
from tests.interop.tiny_bases import IDS, VOCAB, load_stock, load_with_peft, logits_of, save_base

pytest.importorskip("peft")

slow = pytest.mark.slow
EXAMPLES = Path(__file__).parents[1] / "examples"
CHAT = EXAMPLES / "data" / "chat.jsonl"
QUIET = "--device cpu --threads 1 --precision fp32 --no-compile --log-every 1 --sample-every 0"
SHORT = f"{QUIET} --steps 6 --batch-size 4 --micro-batch-size 1 --lr 0.01 --eval-every 3 --checkpoint-every 3"
CLOSE = {"atol": 1e-4, "rtol": 0}

METHODS = {
    "full": "",
    "lora": "--lora-rank 4",
    "tokens": "--lora-rank 4 --add-tokens capital What",
    "nf4": "--lora-rank 4 --quantize nf4",
    "int8": "--lora-rank 4 --quantize int8",
    "top": "--unfreeze layers.1.mlp model.norm",  # which leaves the first of two stages nothing to train
    "bottom": "--unfreeze layers.0.self_attn",  # and this, the second
}


def tune(model, out, flags, data=CHAT):
    if "--quantize" in flags:
        pytest.importorskip("bitsandbytes")
    assert finetune.main(["--model", str(model), "--data", str(data), "--out", str(out), *flags.split()]) == 0
    return out


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    made = cache(lambda *form: save_base(tmp_path_factory.mktemp("base"), *form))
    return lambda family="llama", tied=True, rows=VOCAB: made(family, tied, rows)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """One process's run of a method, made once."""
    return cache(lambda base, method: tune(base, tmp_path_factory.mktemp("run"), f"{SHORT} {METHODS[method]}"))


def column(out, name):
    rows = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    return [row[name] for row in rows if name in row]


def final_weights(out):
    return load_file(out / "final" / "model.safetensors")


def assert_same_run(out, reference, atol=2e-4):
    for name in ("loss", "grad_norm", "val_loss"):
        assert column(out, name) == pytest.approx(column(reference, name), rel=atol)
    assert_close(final_weights(out), final_weights(reference), atol=10 * atol, rtol=0)


@pytest.mark.parametrize(
    ("method", "form"),
    [
        ("tokens", ("llama", True)),
        ("nf4", ("llama", True)),
        pytest.param("lora", ("llama", True), marks=slow),
        pytest.param("int8", ("llama", True), marks=slow),
        pytest.param("tokens", ("llama", False), marks=slow),
        pytest.param("tokens", ("qwen3", True, VOCAB + 7), marks=slow),
        pytest.param("tokens", ("gpt2", True), marks=slow),
        pytest.param("nf4", ("gpt2", False), marks=slow),
        *(pytest.param("lora", (family, False), marks=slow) for family in ("mistral", "olmo2")),
        *(pytest.param("nf4", (family, True), marks=slow) for family in ("smollm3", "olmo3")),
        pytest.param("tokens", ("gemma3_text", True), marks=slow),
    ],
)
def test_peft_on_the_adapter_gives_the_logits_of_final(bases, runs, method, form):
    """Also after quantized training: both apply the adapter to the base's own, unrounded weights."""
    out = runs(bases(*form), method)
    final = load_stock(out / "final")
    ids = torch.cat([IDS, torch.full((2, 1), final.config.vocab_size - 1)], dim=1)
    expected = final(ids).logits
    assert_close(load_with_peft(bases(*form), out / "adapter", final.config.vocab_size)(ids).logits, expected, **CLOSE)
    for source in (out, out / "adapter", out / "checkpoint_step_6.pth"):
        assert_close(logits_of(open_model(source), ids), expected, **CLOSE)
    assert (expected[:, :-1, :VOCAB] - load_stock(bases(*form))(IDS).logits[..., :VOCAB]).abs().max() > 0.1


def test_new_tokens_are_trained_and_saved(bases, runs):
    from transformers import AutoTokenizer

    out = runs(bases(), "tokens")
    for folder in ("adapter", "final"):
        tokenizer = AutoTokenizer.from_pretrained(out / folder)
        assert tokenizer.encode("capital") == [VOCAB] and tokenizer.chat_template
    rows = final_weights(out)["model.embed_tokens.weight"]
    assert len(rows) == VOCAB + 2
    assert (rows[VOCAB] - rows[VOCAB + 1]).abs().max() > 0.01  # they began within 0.005 of each other


@pytest.mark.parametrize("method", ["nf4", *(pytest.param(name, marks=slow) for name in METHODS if name != "nf4")])
def test_learning_goes_on_after_an_evaluation(bases, runs, method):
    out = runs(bases(), method)
    middle, end = column(out, "val_loss")[-2:]
    assert end < middle < column(out, "loss")[0] + 0.2
    before, after = (read_checkpoint(out / f"checkpoint_step_{step}.pth").weights for step in (3, 6))
    assert all(not torch.equal(before[name], after[name]) for name in after)
    assert min(column(out, "grad_norm")) > 0.01


def test_a_lora_checkpoint_holds_only_what_was_trained(bases, runs):
    checkpoint = read_checkpoint(runs(bases(), "nf4") / "checkpoint_step_6.pth")
    assert len(checkpoint.weights) == 2 * 7 * 2 and all(".adapter." in name for name in checkpoint.weights)
    assert checkpoint.header.origin.source == str(bases())


@slow
def test_frozen_weights_come_out_as_they_went_in(bases, runs):
    base, out = load_file(bases() / "model.safetensors"), runs(bases(), "top")
    changed = {name for name, weight in final_weights(out).items() if not torch.equal(weight, base[name])}
    assert changed == {"model.norm.weight", *(f"model.layers.1.mlp.{x}_proj.weight" for x in ("gate", "up", "down"))}
    assert not (out / "adapter").exists()


LAYOUTS = [(method, f"--pp 2 --pp-schedule {schedule}") for method in METHODS for schedule in ("1f1b", "zero-bubble")]
LAYOUTS += [("tokens", "--dp 2"), ("nf4", "--dp 2"), ("tokens", "--dp 2 --fsdp"), ("top", "--dp 2 --fsdp")]
LAYOUTS += [("nf4", "--activation-checkpointing"), ("nf4", "--compile"), ("lora", "--compile")]
COVERING = [("tokens", "--pp 2 --pp-schedule zero-bubble")]


@pytest.mark.parametrize(
    ("method", "layout"), [case if case in COVERING else pytest.param(*case, marks=slow) for case in LAYOUTS]
)
def test_the_layout_does_not_show(bases, runs, tmp_path, method, layout):
    out = tune(bases(), tmp_path, f"{SHORT} {METHODS[method]} {layout}")
    assert_same_run(out, runs(bases(), method))
    assert json.loads((out / "run.json").read_text())["plan"]["compile"] == (layout == "--compile")


@slow
@pytest.mark.parametrize("method", ["tokens", "nf4", "int8"])
def test_bf16_stays_near_fp32(bases, runs, tmp_path, method):
    out = tune(bases(), tmp_path, f"{SHORT} {METHODS[method]} --precision bf16")
    assert column(out, "loss") == pytest.approx(column(runs(bases(), method), "loss"), rel=0.01)


def stopped_half_way(out, copy):
    """The folder as a crash after step 3 leaves it."""
    shutil.copytree(out, copy, ignore=shutil.ignore_patterns("final", "adapter", "checkpoint_step_6.pth"))
    return copy


@pytest.mark.parametrize("method", ["tokens", pytest.param("nf4", marks=slow), pytest.param("top", marks=slow)])
def test_a_resumed_run_ends_the_same_even_if_its_base_has_moved(bases, runs, tmp_path, method):
    whole, moved = runs(bases(), method), shutil.copytree(bases(), tmp_path / "moved")
    out = tune(moved, stopped_half_way(whole, tmp_path / "run"), f"{SHORT} {METHODS[method]}")
    assert "resume" in (out / "events.jsonl").read_text()
    assert_same_run(out, whole, atol=1e-9)


@slow
def test_adapter_dropout_repeats_on_resume(bases, tmp_path):
    flags = f"{SHORT} --lora-rank 4 --lora-dropout 0.2"
    whole = tune(bases(), tmp_path / "whole", flags)
    assert_same_run(tune(bases(), stopped_half_way(whole, tmp_path / "run"), flags), whole, atol=1e-9)


def test_another_base_or_method_is_refused(bases, runs, tmp_path):
    out = stopped_half_way(runs(bases(), "tokens"), tmp_path / "run")
    with pytest.raises(UserError, match="another starting model"):
        tune(save_base(tmp_path / "other", tied=True, seed=1), out, f"{SHORT} {METHODS['tokens']}")
    with pytest.raises(UserError, match="another fine-tuning method"):
        tune(bases(), out, f"{SHORT} --lora-rank 8")


@slow
def test_a_base_that_changed_in_place_is_refused(tmp_path):
    base, flags = save_base(tmp_path / "base"), f"{SHORT} --lora-rank 2"
    out = tune(base, tmp_path / "whole", flags)
    save_base(base, seed=1)
    with pytest.raises(UserError, match="no longer the model"):
        tune(base, stopped_half_way(out, tmp_path / "run"), flags)
    with pytest.raises(UserError, match="no longer the model"):
        open_model(out)
    with pytest.raises(UserError, match="has changed since"):
        open_model(out / "adapter")
    assert open_model(out / "final").config.vocab_size == VOCAB


@slow
def test_an_adapter_can_be_fine_tuned_further(bases, runs, tmp_path):
    first = runs(bases(), "tokens")
    second = tune(first / "adapter", tmp_path, f"{SHORT} --lora-rank 2")
    assert column(second, "loss")[0] < column(first, "loss")[0] - 0.1
    assert_close(logits_of(open_model(second / "adapter")), load_stock(second / "final")(IDS).logits, **CLOSE)


def test_a_dry_run_says_the_trainable_share(bases, tmp_path, capsys):
    tune(bases(), tmp_path, "--dry-run --lora-rank 2 --lora-targets q_proj v_proj")
    assert f"trainable: {2 * 2 * (32 + 32 + 32 + 16)} parameters (1.89%)" in capsys.readouterr().out


@slow
def test_a_pattern_that_matches_nothing_ends_the_command(bases, tmp_path):
    flags = ["--model", bases(), "--data", CHAT, "--out", tmp_path, "--unfreeze", "layers.7"]
    done = subprocess.run([sys.executable, "-m", "argonne.finetune", *flags], capture_output=True, text=True)
    assert done.returncode == 2 and "'layers.7' matches no parameter" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """The recipes name their files from the checkout's root."""
    (tmp_path / "examples").symlink_to(EXAMPLES)
    monkeypatch.chdir(tmp_path)


@slow
@pytest.mark.parametrize("recipe", ["qlora", "spectrum", "tool-use"])
def test_recipe(checkout, tmp_path, recipe):
    base = save_base(tmp_path / "base", tied=True, layers=30 if recipe == "spectrum" else 2)
    flags = f"--config examples/{recipe}.yaml --model {base} {QUIET} --steps 4 --lr 0.01 --eval-every 2"
    assert finetune.main(flags.split()) == 0
    losses = column(Path(recipe), "val_loss")
    assert losses[-1] < losses[0]
    assert Path(recipe, "adapter").exists() == (recipe != "spectrum")
    assert open_model(Path(recipe, "final")).config.vocab_size == VOCAB + 2 * (recipe == "tool-use")


@slow
def test_recipe_pretrain_then_chat(checkout):
    from transformers import AutoTokenizer

    Path("text.txt").write_text("".join(f"The capital of land {n} is town {n * 7 % 90}.\n\n" for n in range(900)))
    tiny = f"--n-layer 2 --n-head 2 --n-embd 32 --block-size 128 --vocab-size 300 --batch-size 4 --steps 4 {QUIET}"
    assert train.main(f"--config examples/pretrain-then-chat-1.yaml --data text.txt {tiny}".split()) == 0
    assert finetune.main(f"--config examples/pretrain-then-chat-2.yaml {QUIET} --sample-every 9".split()) == 0
    losses = column(Path("chat"), "loss")
    assert sum(losses[-3:]) < sum(losses[:3])
    assert Path("chat/samples.jsonl").read_text()
    turn = [{"role": "user", "content": "Hello!"}]
    assert "Hello!" in AutoTokenizer.from_pretrained("chat/final").apply_chat_template(turn, tokenize=False)


@slow
@pytest.mark.parametrize("quantize", ["", "--quantize nf4", "--quantize int8"])
def test_a_real_model_learns(tmp_path, quantize):
    flags = f"{QUIET} --lora-rank 8 --block-size 96 --batch-size 1 --steps 4 --lr 5e-4 --eval-every 2 {quantize}"
    out = tune("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path, f"{flags} --eval-tokens 100")
    middle, end = column(out, "val_loss")[-2:]
    assert end < middle < 4


@slow
@pytest.mark.parametrize("yarn", [True, False])
def test_a_longer_context_is_claimed_only_where_it_was_learned_and_the_adapter_has_it_too(bases, tmp_path, yarn):
    context = open_model(bases()).config.block_size
    chat = {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]}
    (data := tmp_path / "short.jsonl").write_text("\n".join(json.dumps(chat).replace("Hi", f"{n}") for n in range(9)))
    out = tune(bases(), tmp_path / "run", f"{SHORT} --lora-rank 4 --block-size {8 * context} {'--yarn' * yarn}", data)
    final, adapter = (ArgonneModel.from_pretrained(out / name) for name in ("final", "adapter"))
    assert final.config.block_size == adapter.config.block_size == context * (8 if yarn else 1)
    assert_close(adapter(IDS)[0], final(IDS)[0], **CLOSE)


@slow
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_train_gives_a_starting_model_adapters_on_plain_text(quantize, bases, story, tmp_path):
    """From YAML, and resumed on two stages with neither the file nor the flags."""
    if quantize:
        pytest.importorskip("bitsandbytes")
    base = bases("gemma3_text")
    (tmp_path / "lora.yaml").write_text(json.dumps({"init-from": str(base), "lora-rank": 4, "quantize": quantize}))
    shared = f"--data {story} {SHORT} --block-size 16 --eval-tokens 300"
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    assert train.main(f"{shared} --config {tmp_path / 'lora.yaml'} --out {whole}".split()) == 0
    assert all(".adapter." in name for name in read_checkpoint(whole / "checkpoint_step_6.pth").weights)
    merged = load_stock(whole / "final")(IDS).logits
    assert_close(load_with_peft(base, whole / "adapter")(IDS).logits, merged, **CLOSE)
    assert not torch.allclose(load_stock(base)(IDS).logits, merged, atol=0.01)

    shutil.copytree(whole, resumed, ignore=shutil.ignore_patterns("final", "adapter", "*step_6*"))
    with pytest.raises(UserError, match="another fine-tuning method"):
        train.main(f"{shared} --out {resumed} --lora-rank 8".split())
    assert train.main(f"{shared} --out {resumed} --pp 2".split()) == 0
    assert_same_run(resumed, whole)


def test_adapters_need_a_starting_model(story, tmp_path):
    with pytest.raises(UserError, match=r"--lora-rank freezes.*--init-from"):
        train.main(f"--data {story} --out {tmp_path} --lora-rank 4".split())
