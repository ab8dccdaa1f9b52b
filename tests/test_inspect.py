"""`inspect`, against the losses that a run logged, and against files that their letters tell apart."""

import json
import random
import shutil
import string
from collections import Counter
from pathlib import Path

import pytest
import torch

from argonne import inspect
from argonne.checkpoint.format import list_checkpoints
from argonne.data.loader import Permutation
from argonne.errors import UserError
from argonne.reporting.page import render_page
from argonne.reporting.runs import read_runs
from argonne.reporting.sweep import Sweep
from tests.recovery.commands import STEADY, pretrain, tune
from tests.recovery.conftest import here, text  # noqa: F401
from tests.runs import column, rows, write_text
from tests.test_released_runs import RELEASED, SECOND

pytestmark = pytest.mark.usefixtures("here")

STILL = STEADY | {"lr": 1e-12, "eval_every": 0, "vocab_size": 261}  # a loss tells which batch it was; a token is a byte
PLANTED = STILL | {"data": "data", "val_data": "text.txt", "lr": 0.01, "steps": 60, "log_every": 10}
PLANTED |= {"checkpoint_every": 20}
END = "<|end_of_text|>"
LETTERS = {"a": "abcdefgh", "b": "ijklmnop", "c": "qrstuvwx"}


@pytest.fixture
def inspected(capsys):
    def run(folder, step, *flags):
        capsys.readouterr()
        assert inspect.main([str(folder), "--step", str(step), "--json", *flags]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def write_letters(chat=False):
    """Three files, each in letters of its own, and each with a row that repeats."""
    rng = random.Random(0)
    Path("data").mkdir()
    for name, letters in LETTERS.items():
        words = ["".join(rng.choices(letters, k=rng.randint(6, 12))) for _ in range(9)]
        records = [{"prompt": "?", "completion": word} if chat else {"text": word} for word in words[:1] + words]
        Path(f"data/{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


def assert_files_are_the_letters(found):
    """Each token counts for the file of its letter, and an end token for that of the letter before it."""
    counts = Counter()
    for sequence in found["sequences"]:
        answers = "".join(part.partition("⟧")[0] for part in sequence["text"].split("⟦")[1:]) or sequence["text"]
        letters = answers.replace(END, "")
        own = {name: sum(map(letters.count, alphabet)) for name, alphabet in LETTERS.items()}
        named = {Path(file).stem for file in sequence["files"]}
        assert named >= {name for name in own if own[name]}
        assert answers.startswith(END) or all(own[name] for name in named)
        counts.update(own)
        counts["ends"] += answers.count(END)
    tokens = {Path(file["file"]).stem: file["tokens"] for file in found["files"]}
    assert sum(tokens.values()) == found["tokens"] == counts.total()
    assert all(0 <= tokens.get(name, 0) - counts[name] <= counts["ends"] for name in LETTERS)


@pytest.mark.parametrize(
    "flags",
    [
        {},
        *(
            pytest.param(flags, marks=pytest.mark.slow)
            for flags in (
                {"streaming": True},
                {"dedup": True, "document_masks": True},
                {"data": ["data/a.jsonl", "data/[bc].jsonl"], "mix": [1, 2]},
                {"data": ["data/a.jsonl", "data/[bc].jsonl"], "mix": [1, 2], "streaming": True},
            )
        ),
    ],
    ids=str,
)
def test_each_step_has_its_logged_loss_and_its_files_without_its_checkpoint(inspected, flags, monkeypatch):
    monkeypatch.setattr("argonne.data.stream.WINDOW_CHARS", 400)
    write_letters()
    out = pretrain(**STILL | {"data": "data", "steps": 10, "checkpoint_every": 4, "keep_checkpoints": 1} | flags).out
    losses = column(out, "loss")
    for step in (1, 4, 5, 10):  # the last is in the second epoch
        found = inspected(out, step)
        assert found["loss"] == pytest.approx(losses[step], abs=1e-5)
        assert_files_are_the_letters(found)
        for items in (found["files"], found["sequences"]):
            assert items == sorted(items, key=lambda item: -item["loss"])
            assert sum(item["loss"] * item["tokens"] for item in items) == pytest.approx(losses[step] * found["tokens"])


@pytest.mark.slow
@pytest.mark.parametrize("dedup", [None, True])
def test_a_fine_tune_shows_its_answers_and_their_files(inspected, dedup):
    pretrain(**STILL, block_size=64)
    write_letters(chat=True)
    out = tune(data="data", dedup=dedup, checkpoint_every=1, keep_checkpoints=0, steps=9).out
    for step in range(2, 10):
        found = inspected(out, step)
        assert found["checkpoint"] == f"tuned/checkpoint_step_{step - 1}.pth"
        assert found["loss"] == pytest.approx(column(out, "loss")[step], abs=1e-5)
        assert_files_are_the_letters(found)


def plant(steps):
    """Write a file for each sequence, of garbage if the shuffle gives it to one of these steps. Returns those files."""
    order = Permutation(120, 0, 0)
    rng = random.Random(0)
    indices = [order[2 * step - row] for step in steps for row in (1, 2)]
    garbage = {f"data/{index:03}.txt": "".join(rng.choices(string.ascii_uppercase, k=31)) for index in indices}
    prose = write_text(Path("prose.txt")).read_text()
    Path("data").mkdir()
    for index in range(120):
        name = f"data/{index:03}.txt"
        Path(name).write_text(garbage.get(name, prose[31 * index :][:31]))  # the end token makes 32
    return garbage


@pytest.mark.slow
def test_a_planted_batch_is_logged_named_and_passed_over(inspected, capsys):
    step = 45
    garbage = plant([step])
    flags = PLANTED | {"log_layers": True}
    out = pretrain(**flags).out

    (spike,) = rows(out, "events")
    assert (spike["event"], spike["step"]) == ("spike", step)
    assert "`argonne inspect run --step 45`" in spike["detail"]
    calm = column(out, "loss")[40] + 0.5
    assert column(out, "loss")[50] < calm < column(out, "loss_max")[50] - 2

    found = inspected(out, step)
    assert found["checkpoint"] == "run/checkpoint_step_40.pth" and found["loss"] > calm + 2
    assert {file["file"]: file["tokens"] for file in found["files"]} == dict.fromkeys(garbage, 32)
    assert {sequence["files"][0]: sequence["text"].removesuffix(END) for sequence in found["sequences"]} == garbage
    inspect.main(["run", "--step", str(step)])
    shown = capsys.readouterr().out
    assert all(f"from {name}\n  | {garbage[name]}" in shown for name in garbage)

    branch = pretrain(**flags, branch_from="run", skip_steps=step, out="passed").out
    assert [row["event"] for row in rows(branch, "events")] == ["branch", "skip"]
    assert column(branch, "loss_max")[50] < calm
    assert inspected(branch, step)["skipped"] and not found["skipped"]
    with pytest.raises(UserError, match=r"no record of step 1\. It is a branch of run/checkpoint_step_"):
        inspected(branch, 1)

    runs = read_runs([out])
    layers = column(out, "layers")
    for name in ("weight_norm", "grad_norm", "update_norm", "output_rms"):
        assert len(runs[0].curves[f"layers/{name}/0"]) == len(layers)
    page = render_page(Sweep(runs))
    assert '<section id="layers">' in page and "Highest loss" in page


@pytest.mark.slow
def test_a_spike_between_two_entries_has_its_steps_and_its_height():
    plant(range(44, 48))
    highest = max(list(column(pretrain(**PLANTED | {"log_every": 1}, out="each").out, "loss").values())[40:])
    out = pretrain(**PLANTED).out
    (spike,) = rows(out, "events")
    assert column(out, "loss_max")[50] == highest > column(out, "loss")[50] + 2
    assert f"to {highest:.3f} in steps 44-47." in spike["detail"]


@pytest.mark.slow
def test_an_edited_model_in_a_folder_of_shards_takes_its_plugin(inspected):
    Path("edit.py").write_text("import torch\ndef edit_model(model):\n    model.blocks[0].mlp = torch.nn.Tanh()\n")
    out = pretrain(**STEADY, plugin="edit.py", shard_above=0).out
    assert inspected(out, 3, "--plugin", "edit.py")["loss"] == pytest.approx(column(out, "loss")[3], abs=1e-5)
    with pytest.raises(UserError, match="Give that plugin with --plugin"):
        inspected(out, 3)


@pytest.mark.slow
def test_a_step_that_a_rollback_undid_shows_both_its_batches(inspected):
    clean = column(pretrain(**STILL, steps=14, out="clean").out, "loss")
    poisoned = []

    def poison_once(trainer, metrics):
        if trainer.step == 5 and not poisoned:
            poisoned.append(True)
            dict(trainer.named_parameters())["embedding.tokens.weight"].data.fill_(torch.nan)

    out = pretrain(**STILL, steps=10, checkpoint_every=4, keep_checkpoints=1, on_step=poison_once).out
    assert rows(out, "events")[-1]["detail"] == "back to step 4, skipping 4 batches"
    assert list(list_checkpoints(out)) == [10]
    for step, batches in {4: [4], 5: [5, 9], 8: [8, 12], 9: [13]}.items():
        found = inspected(out, step)
        losses = [batch["loss"] for batch in (*found["rolled_back"], found)]
        assert losses == pytest.approx([clean[batch] for batch in batches], abs=1e-5)
    (out / "cursors.jsonl").unlink()
    with pytest.raises(UserError, match="has no record of step 5's"):
        inspected(out, 5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "fixture", [RELEASED / "muon", RELEASED / "streaming", SECOND / "mix", SECOND / "stream"], ids=lambda it: it.name
)
def test_a_release_s_run_that_has_moved_gives_the_release_s_next_loss(inspected, fixture):
    shutil.copytree(fixture.parent, ".", dirs_exist_ok=True)
    expected = json.loads((fixture / "expected.json").read_text())
    step = expected["stopped_at"] + 1
    found = inspected(f"{fixture.name}/run", step)
    assert found["loss"] == pytest.approx(expected["loss"][str(step)], abs=1e-5)
    assert all(Path(file["file"]).exists() for file in found["files"])


@pytest.mark.slow
@pytest.mark.parametrize("streaming", [None, True])
def test_a_lost_cache_is_rebuilt_and_changed_files_are_refused(inspected, streaming):
    out = pretrain(**STILL, streaming=streaming, cache_dir="cache").out
    found = inspected(out, 3)
    shutil.rmtree("cache")
    Path("text.txt").touch()
    assert inspected(out, 3) == found
    shutil.rmtree("cache")
    Path("text.txt").write_text(Path("text.txt").read_text()[::-1])
    with pytest.raises(UserError, match="no longer as that run left it"):
        inspected(out, 3)


def test_text_stays_text_and_a_bad_step_or_folder_is_refused(capsys):
    name = "\x1b[2J\nStep 7.txt"
    Path("data").mkdir()
    Path("data", name).write_text("\x1b]0;x\x07\r\u202e{0}\nStep 9: " * 40)
    pretrain(**STILL, data="data", val_data="text.txt", steps=1, block_size=64)
    capsys.readouterr()
    inspect.main(["run", "--step", "1", "--worst", "1"])
    lines = capsys.readouterr().out.split("\n")
    assert all(map(str.isprintable, lines))
    assert [line[:6] for line in lines if line.startswith("Step")] == ["Step 1"]
    assert lines[4].endswith(r"\x1b[2J\nStep 7.txt") and r"  | Step 9: \x1b]0;x\x07\x0d\u202e{0}" in lines

    for step in ("0", "2"):
        with pytest.raises(UserError, match=f"--step is {step}, but run has steps 1 to 1"):
            inspect.main(["run", "--step", step])
    with pytest.raises(UserError, match="data holds no checkpoint"):
        inspect.main(["data", "--step", "1"])
