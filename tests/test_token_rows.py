"""A labelled token that pretraining never saw is still learned when the head is frozen. PEFT is the reference."""

import json
import warnings
from dataclasses import replace
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from argonne.checkpoint.load import open_model, read_checkpoint
from argonne.errors import UserError
from argonne.interop.hf_import import import_model
from argonne.interop.peft import open_adapter, write_adapter
from argonne.interop.saved_model import merge
from argonne.kernels.cross_entropy import head_loss
from argonne.model.token_rows import untrained_tokens
from argonne.settings.finetune import TuningOptions, resolve_tuning
from tests.data.chat.styles import CHATML, write_rows
from tests.interop.test_peft import edit_settings, save_with_peft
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
)
from tests.test_finetune import CHAT, CLOSE, QUIET, SHORT, assert_same_run, column, stopped_half_way, tune

slow = pytest.mark.slow
END = VOCAB - 1
PAIRS = [{"question": f"{n}?", "answer": "ok"} for n in range(40)]
CHOSEN = (int(IDS[0, 3]), int(IDS[1, 7]))


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    """Models whose end token has the same row as the twenty tokens before it."""

    @cache
    def base(family, tied):
        folder = save_base(tmp_path_factory.mktemp("base"), family, tied)
        weights = load_file(folder / "model.safetensors")
        for matrix in (weight for weight in weights.values() if len(weight) == VOCAB):
            matrix[END - 20 :] = matrix[END].clone()
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
        return folder

    return base


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_row_is_untrained_if_it_is_near_another_or_the_mean_or_zero(dtype):
    head = 1 + torch.randn(1500, 96, generator=torch.Generator().manual_seed(0))
    head[3], head[600], head[1100] = head[1400] + 0.02 * head[4], head.mean(0), 1e-9
    head[7] = head[8] + 0.3 * head[9]  # similar, as two spellings of a word are
    assert untrained_tokens(head.to(dtype), range(1400)) == (3, 600, 1100)


@pytest.mark.parametrize(
    ("family", "tied", "unfreeze"),
    [("llama", True, None), ("llama", False, None), ("llama", False, ("embed_tokens",)), ("gpt2", True, None)],
)
def test_the_logits_and_gradients_are_those_of_peft(bases, tmp_path, family, tied, unfreeze):
    base = import_model(bases(family, tied))
    tuning = resolve_tuning(TuningOptions(lora_rank=2, unfreeze=unfreeze), base.config, grown=False)
    model = gpt_of(base, tuning := replace(tuning, token_ids=CHOSEN))
    assert_close(model(IDS)[0], logits_of(base), **CLOSE)
    shake(model.parameters())
    write_adapter(tmp_path, trained := trained_in(model), base.config, tuning, None, str(bases(family, tied)))
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # PEFT only warns of keys that it misses
        theirs = load_with_peft(bases(family, tied), tmp_path, is_trainable=True)
    expected, opened = theirs(IDS, labels=IDS), open_adapter(tmp_path, import_model)
    for logits in (model(IDS)[0], logits_of(opened), logits_of(merge(base, trained, tuning, None))):
        assert_close(logits, expected.logits, **CLOSE)
    assert opened.config == base.config

    expected.loss.backward()
    head_loss(model.head, model.hidden_states(IDS[:, :-1])[0], IDS[:, 1:], 1 / IDS[:, 1:].numel()).backward()
    gradients = [rows.grad for name, rows in trained_in(theirs).items() if "trainable_tokens" in name]
    assert len(gradients) == (1 if tied or unfreeze else 2)
    assert_close([trained[name].grad for name in tuning.row_parameters(base.config).values()], gradients)


@pytest.mark.parametrize(
    ("tied", "options"),
    [
        (True, {"trainable_token_indices": [*CHOSEN]}),
        (False, {"trainable_token_indices": [*CHOSEN]}),
        (True, {"trainable_token_indices": {"embed_tokens": [*CHOSEN], "lm_head": [5]}}),
        (True, {"trainable_token_indices": {"lm_head": [5]}}),
        (True, {"trainable_token_indices": [VOCAB, CHOSEN[0]], "vocab": VOCAB + 1}),
    ],
)
def test_rows_that_peft_trained(bases, tmp_path, tied, options):
    theirs = save_with_peft(bases("llama", tied), tmp_path, **options)
    assert_close(logits_of(open_adapter(tmp_path, import_model)), theirs(IDS).logits, **CLOSE)
    edit_settings(tmp_path, trainable_token_indices=[1, 2, 3])
    with pytest.raises(UserError, match="trainable_token_indices doesn't match"):
        open_adapter(tmp_path, import_model)


@pytest.mark.parametrize(
    ("flags", "trained"),
    [("--unfreeze model.norm", 32 + 2 * 32), ("--unfreeze lm_head", VOCAB * 32), ("", None)],
)
def test_rows_train_only_under_a_frozen_head_and_it_is_said(bases, tmp_path, capsys, flags, trained):
    tune(bases("llama", False), tmp_path / "run", f"--dry-run {flags}", write_rows(tmp_path / "a.jsonl", PAIRS))
    printed = "".join(capsys.readouterr())
    assert ("never learned: '<|end_of_text|>'\n" in printed) == ("norm" in flags)
    assert (f"trainable: {trained:,} " if trained else "(100.00%)") in printed


@pytest.mark.parametrize(
    ("tied", "method"),
    [
        (True, "--lora-rank 4"),
        pytest.param(False, "--lora-rank 4 --quantize nf4", marks=slow),
        pytest.param(False, "--unfreeze layers.1", marks=slow),
    ],
)
def test_the_model_learns_to_stop(bases, tmp_path, tied, method):
    """With its row frozen, the end token could never be likelier than 1 in 21."""
    data = write_rows(tmp_path / "a.jsonl", PAIRS)
    flags = f"{QUIET} {method} --steps 30 --block-size 48 --batch-size 2 --lr 0.03"
    base, out = bases("llama", tied), tune(bases("llama", tied), tmp_path / "run", flags, data)
    model = open_model(out)
    ids = torch.tensor([[*model.tokenizer.encode("User:\n7?"), END, *model.tokenizer.encode("Assistant:\nok")]])
    expected = load_stock(out / "final")(ids).logits
    assert expected[0, -1].softmax(0)[END] > 0.5
    assert_close(logits_of(model, ids), expected, **CLOSE)
    if "lora" in method:
        assert_close(load_with_peft(base, out / "adapter")(ids).logits, expected, **CLOSE)
    assert torch.equal(*(one.weights["embedding.tokens.weight"][:END] for one in (model, import_model(base))))


@pytest.fixture(scope="module")
def whole(bases, tmp_path_factory):
    return tune(bases("llama", True), tmp_path_factory.mktemp("run"), f"{SHORT} --lora-rank 4")


@slow
@pytest.mark.parametrize("layout", ["--pp 2 --pp-schedule zero-bubble", "--pp 2 --dp 2", "--dp 2 --fsdp"])
def test_the_layout_does_not_show(bases, whole, tmp_path, layout):
    assert_same_run(tune(bases("llama", True), tmp_path, f"{SHORT} --lora-rank 4 {layout}"), whole)


@slow
def test_a_resume_and_bf16(bases, whole, tmp_path):
    assert read_checkpoint(whole / "checkpoint_step_3.pth").header.tuning.token_ids[-1] == END
    base, flags = bases("llama", True), f"{SHORT} --lora-rank 4"
    assert_same_run(tune(base, stopped_half_way(whole, tmp_path / "run"), flags), whole, atol=1e-9)
    rounded = tune(base, tmp_path / "bf16", f"{flags} --precision bf16")
    assert column(rounded, "loss") == pytest.approx(column(whole, "loss"), rel=0.01)


@slow
def test_a_real_base_model_ends_its_chatml_answers_after_60_steps(tmp_path):
    from transformers import AutoTokenizer

    (template := tmp_path / "chatml.jinja").write_text(CHATML[CHATML.index("{% for") :])
    flags = "--device cpu --threads 1 --no-compile --sample-every 0 --steps 60 --block-size 64 --batch-size 1"
    base = "HuggingFaceTB/SmolLM2-135M"
    out = tune(base, tmp_path / "run", f"{flags} --lora-rank 8 --chat-template {template}", CHAT)
    tokenizer, final = AutoTokenizer.from_pretrained(out / "final"), load_stock(out / "final")
    end = tokenizer.convert_tokens_to_ids("<|im_end|>")
    settings = json.loads((out / "adapter" / "adapter_config.json").read_text())
    assert settings["trainable_token_indices"] == {"embed_tokens": [end]}
    for question in ("What is the capital of Italy?", "How many legs does a dog have?", "Who wrote Hamlet?"):
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
        )
        ids = final.generate(**prompt, max_new_tokens=40, do_sample=False)
        assert ids[0, -1] == end, tokenizer.decode(ids[0])
    from peft import PeftModel

    theirs = PeftModel.from_pretrained(load_stock(base).float(), out / "adapter")
    assert_close(theirs(ids).logits, final(ids).logits, atol=2e-3, rtol=0)
