import json
import math
from pathlib import Path

import pytest
import torch
import transformers

from argonne.errors import UserError
from argonne.evaluate import main
from tests.data.chat.styles import assistant, user, write_rows
from tests.inference.models import tiny_model
from tests.inference.spelling import byte_tokenizer

TEXT = "雪 falls on the text that quotes <end>, and on 🙂."


@pytest.fixture
def argv(tmp_path):
    tiny_model("classic", dropout=0.5).save_pretrained(tmp_path / "model")
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    return [str(tmp_path / "model"), "--data", str(tmp_path / "text.txt")]


def scored(capsys, argv):
    assert main([*argv, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("block_size", "flags"), [(16, []), (16, ["--batch-size", "1"]), (5, ["--block-size", "5", "--batch-size", "3"])]
)
def test_every_token_is_scored_once_with_the_plain_loss(capsys, argv, block_size, flags):
    model = tiny_model("classic")
    ids = torch.tensor([[0, *model.tokenizer.encode(TEXT), 0]])
    windows = zip(ids[:, :-1].split(block_size, dim=1), ids[:, 1:].split(block_size, dim=1), strict=True)
    total, size = sum(model(x, y)[1].item() * y.numel() for x, y in windows), len(TEXT.encode())
    loss = total / (size + 1)
    expected = {"val_loss": loss, "val_ppl": math.exp(loss), "val_bpb": total / math.log(2) / size}
    assert scored(capsys, argv + flags) == pytest.approx(expected | {"tokens": size + 1, "bytes": size}, rel=1e-4)


def test_a_rotary_model_is_scored_past_its_context_as_transformers_does(capsys, argv):
    model = tiny_model("modern")
    model.save_pretrained(argv[0])
    ids = torch.tensor([[0, *model.tokenizer.encode(TEXT), 0]])
    assert ids.numel() > 2 * model.config.block_size
    expected = transformers.AutoModelForCausalLM.from_pretrained(argv[0])(ids, labels=ids).loss.item()
    assert scored(capsys, [*argv, "--block-size", "64"])["val_loss"] == pytest.approx(expected, abs=1e-4)


def test_a_model_that_knows_nothing_has_its_vocabulary_as_its_perplexity(capsys, argv):
    model = tiny_model("classic")
    torch.nn.init.zeros_(model.head.output.weight)
    model.save_pretrained(argv[0])
    main(argv)
    assert "perplexity     260.00\n" in capsys.readouterr().out


def test_document_masks_score_each_document_alone(capsys, argv, tmp_path):
    def total(*texts, flags=("--document-masks",)):
        (path := tmp_path / "rows.jsonl").write_text("".join(json.dumps({"x": x, "y": "other"}) + "\n" for x in texts))
        result = scored(capsys, [*argv[:2], str(path), "--text-column", "x", *flags])
        return result["val_loss"] * result["tokens"]

    # Both endings open with the same token, so what sets them apart can't depend on the document before.
    after_one, after_two = (total(first, "four") - total(first, "five") for first in ("one", "two"))
    assert after_one == pytest.approx(after_two, abs=1e-3)
    assert total("one", "four", flags=()) != pytest.approx(total("one", "four"), abs=1e-3)


def test_eval_tokens_limits_what_is_scored(capsys, argv):
    assert scored(capsys, [*argv, "--eval-tokens", "20"])["tokens"] == 20


def test_a_diverged_model_still_gives_valid_json(capsys, argv):
    model = tiny_model()
    torch.nn.init.constant_(model.head.norm.weight, math.nan)
    model.save_pretrained(argv[0])
    assert scored(capsys, argv)["val_loss"] is None


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--block-size", "17"], "context holds 16"), (["--batch-size", "0"], "at least 1"), (["none.txt"], "none.txt")],
)
def test_bad_input_is_named(argv, flags, message):
    with pytest.raises(UserError, match=message):
        main(argv + flags)


def test_each_item_is_scored_apart(capsys, argv, tmp_path):
    (other := tmp_path / "other.txt").write_text("Another text, of 27 bytes. ")
    alone = {item: scored(capsys, [*argv[:2], item]) for item in (argv[2], str(other))}
    both = scored(capsys, [*argv, str(other)])
    assert both["sources"] == alone
    assert both["val_loss"] * both["tokens"] == pytest.approx(sum(x["val_loss"] * x["tokens"] for x in alone.values()))
    main([*argv, str(other)])
    assert f"  {other}: loss {alone[str(other)]['val_loss']:.4f}" in capsys.readouterr().out


PAIRS = [("Hi", "Hello"), ("2+2?", "4, of course")]
TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}"


@pytest.mark.parametrize(
    ("row", "flags"),
    [
        (lambda q, a: {"messages": [user(q), assistant(a)], "source": "a note"}, []),
        (lambda q, a: {"question": q, "answer": a}, []),
        (lambda q, a: {"x": q, "y": a, "text": "both"}, ["--prompt-column", "x", "--response-column", "y"]),
    ],
)
def test_conversations_are_scored_on_their_answers_each_by_itself(capsys, argv, tmp_path, row, flags):
    template = TEMPLATE + "{% if add_generation_prompt %}a:{% endif %}"
    model = tiny_model(tokenizer=byte_tokenizer(chat_template=template), block_size=64).eval()
    model.save_pretrained(argv[0])
    total = 0
    for question, answer in PAIRS:
        labels = [*model.tokenizer.encode(answer), 0]
        ids = torch.tensor([[*model.tokenizer.encode(f"u:{question}"), 0, *model.tokenizer.encode("a:"), *labels]])
        logits = model(ids[:, :-1])[0][0, -len(labels) :]
        total += torch.nn.functional.cross_entropy(logits, torch.tensor(labels), reduction="sum").item()
    path = write_rows(tmp_path / "chat.jsonl", [row(*pair) for pair in PAIRS])
    result = scored(capsys, [*argv[:2], str(path), *flags])
    assert (result["tokens"], result["bytes"]) == (19, 17)
    assert result["val_loss"] == pytest.approx(total / 19, abs=1e-4)


def test_rows_with_a_text_column_stay_text(capsys, argv, tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", [{"question": "Hi", "answer": "Hello", "text": "Hi! Hello"}])
    assert scored(capsys, [*argv[:2], str(path)])["bytes"] == 9


def test_a_checkpoint_is_scored_with_its_run_s_document_masks(capsys):
    release = Path(__file__).parent / "fixtures" / "released-0.1.0"
    argv = [str(release / "muon" / "run"), "--data", str(release / "rows.jsonl"), "--eval-tokens", "300"]
    assert scored(capsys, argv) == scored(capsys, [*argv, "--document-masks"])
    assert scored(capsys, argv) != scored(capsys, [*argv, "--no-document-masks"])
