"""Whole runs, whose scores must not be of text that they or their ancestors learned."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest

from argonne import finetune
from argonne.checkpoint.load import newest_checkpoint
from argonne.data.chat.conversations import prepare_conversations
from argonne.data.chat.options import ChatOptions
from argonne.data.options import DataOptions
from argonne.errors import UserError
from argonne.job.data import data_of_model
from argonne.job.origin import find_origin
from argonne.launch.run import run_from_keywords
from argonne.reporting.runs import read_runs
from tests.data.chat.styles import base_tokenizer, write_rows
from tests.data.samples import held_out, write_jsonl
from tests.interop.tiny_bases import save_base
from tests.job.test_branch import begin
from tests.runs import TINY, column, rows, train
from tests.test_finetune import QUIET, tune
from tests.test_released_runs import RELEASED, SECOND

QUICK = {"n_layer": 1, "sample_every": 0, "eval_every": 0}


def noise(count, seed):
    """Documents that can be learned only by heart."""
    rng = random.Random(seed)
    return ["".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=24)) for _ in range(count)]


def write_quiz(path, texts):
    examples = ({"query": text, "choices": ["yes", "no"], "gold": 0} for text in texts)
    path.write_text("".join(json.dumps(example) + "\n" for example in examples))
    return str(path)


def training_text(job):
    ids = [ids for source in job.data.sources for ids in source.train_ids(job.tokenizer)]
    return job.tokenizer.decode(np.concatenate(ids))


def last(out, key):
    return list(column(out, key).values())[-1]


@pytest.mark.slow
def test_no_branch_of_a_run_that_learned_its_data_by_heart_validates_on_it(tmp_path):
    data = write_jsonl(tmp_path / "data" / "b.jsonl", noise(60, 0)).parent
    shape = QUICK | {"n_embd": 64, "batch_size": 16, "steps": 250, "log_every": 250}
    parent = train(data, tmp_path / "parent", **shape).out
    honest = last(parent, "val_loss")
    assert honest > 4 * last(parent, "loss")

    def val_loss(name, **flags):
        out = run_from_keywords(branch_from=parent, out=tmp_path / name, steps=251, lr=1e-9, threads=1, **flags).out
        return last(out, "val_loss")

    subset = write_jsonl(tmp_path / "best.jsonl", noise(30, 0)[::-1])
    assert val_loss("streamed", streaming=True) == pytest.approx(honest, rel=1e-4)
    losses = [
        val_loss("new", data=[write_jsonl(tmp_path / "new.jsonl", noise(20, 1)), data]),
        val_loss("mixed", data=[data, subset], mix=[1, 3]),
    ]
    write_jsonl(data / "a.jsonl", noise(7, 2))
    losses.append(val_loss("one more file"))
    weights = run_from_keywords(
        init_from=parent / "final", data=[data], out=tmp_path / "weights", steps=1, lr=1e-9, device="cpu", threads=1
    )
    assert [*losses, last(weights.out, "val_loss")] == pytest.approx(4 * [honest], rel=0.15)


@pytest.mark.slow
def test_a_task_s_examples_are_left_out_and_the_overlap_that_remains_is_beside_its_score(tmp_path, capfd):
    questions = noise(20, 1)
    quiz = write_quiz(tmp_path / "quiz.jsonl", questions)
    quoting = [f"{text} yes, they said" for text in questions[:5]]
    data = write_jsonl(tmp_path / "a.jsonl", [*noise(40, 0), *(f"{text} yes" for text in questions), *quoting])
    (val := tmp_path / "v.jsonl").write_text(json.dumps(dict.fromkeys(["text", "query"], "a validation text")))
    shape = QUICK | {"steps": 1, "block_size": 32, "val_data": val}
    out = train(data, tmp_path / "run", eval_tasks=[quiz], **shape).out
    said = capfd.readouterr().err
    assert "left out: 20 documents" in said and "20 examples, 25.0% of which overlap the training text" in said
    assert last(out, "tasks")["quiz"]["overlap"] == 0.25
    assert read_runs([out])[0].curves["tasks/quiz/overlap"] == {1: 0.25}
    text = training_text(begin(out, steps=2))
    assert [text.count(question) for question in questions] == 5 * [1] + 15 * [0]

    # A branch gets a new run's checks.
    copies = write_jsonl(tmp_path / "copies.jsonl", [f"{text} yes" for text in questions])
    with pytest.raises(UserError, match=r"all of .*copies\.jsonl is text that is scored"):
        begin(tmp_path / "copied", branch_from=out, data=[data, copies], mix=[1, 1], steps=2)
    capfd.readouterr()
    job = begin(tmp_path / "branch", branch_from=out, data=[quiz], text_column=["query"], epochs=457)
    said = capfd.readouterr().err
    assert job.data.task_overlap == {"quiz": 1.0} and "quiz: 20 of 20 examples overlap" in said and "457 times" in said


@pytest.mark.slow
def test_a_run_saves_and_stops_when_5_kb_are_put_before_its_streamed_file(tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", noise(40, 0))
    longer = write_jsonl(tmp_path / "b.jsonl", noise(135, 1) + noise(40, 0))
    (plugin := tmp_path / "edit.py").write_text(
        "import os\n\ndef on_step(trainer, metrics):\n"
        f"    if os.path.exists({str(longer)!r}):\n        os.replace({str(longer)!r}, {str(data)!r})\n"
    )
    flags = QUICK | {"streaming": True, "plugin": plugin, "steps": 100}
    with pytest.raises(UserError, match=r"a\.jsonl has changed while it was being streamed. Put it back"):
        train(data, tmp_path / "run", **flags)
    saved = newest_checkpoint(tmp_path / "run").header.state["progress"]["step"]
    assert 0 < saved == max(row["step"] for row in rows(tmp_path / "run")) < 100
    assert not column(tmp_path / "run", "val_loss")
    write_jsonl(data, noise(40, 0))
    assert train(data, tmp_path / "run", **flags).step == 100


@pytest.mark.parametrize(
    ("release", "name"),
    [
        (RELEASED, "muon"),
        pytest.param(RELEASED, "streaming", marks=pytest.mark.slow),
        pytest.param(SECOND, "mix", marks=pytest.mark.slow),
        pytest.param(SECOND, "stream", marks=pytest.mark.slow),
    ],
)
def test_a_released_run_s_branch_validates_on_the_same_text_and_trains_on_no_copy(tmp_path, monkeypatch, release, name):
    monkeypatch.chdir(shutil.copytree(release, tmp_path / "home"))
    same = begin(tmp_path / "same", branch_from=f"{name}/run")
    texts = [json.loads(line)["text"] for line in (release / "rows.jsonl").read_text().splitlines()]
    write_jsonl(tmp_path / "new" / "train.jsonl", texts[::-1])
    write_jsonl(tmp_path / "new" / "test.jsonl", noise(1, 0))
    other = begin(tmp_path / "other", branch_from=f"{name}/run", data=[tmp_path / "new"], streaming=False)
    scored = held_out(same.data, same.tokenizer)
    assert scored and held_out(other.data, other.tokenizer) == scored
    end = same.tokenizer.decode([same.tokenizer.end_id])
    trained = set(training_text(other).split(end)) - {""}
    held = set(same.tokenizer.decode(scored).split(end)) & set(texts)
    assert held and held.isdisjoint(trained) and trained <= set(texts)
    assert len(set(texts) - held - trained) <= 2  # those that were scored in part
    assert begin(tmp_path / "other").data == other.data


@pytest.mark.slow
def test_a_fine_tune_s_branch_and_a_fine_tune_of_its_model_inherit_its_threshold(tmp_path):
    def threshold(out):
        return newest_checkpoint(out).header.state["data"]["sources"][0]["holdout"]["threshold"]

    flags = f"{QUIET} --batch-size 2 --steps"
    base = save_base(tmp_path / "base", "llama", True)
    pairs = [{"question": text[:4], "answer": text[4:8]} for text in noise(100, 0)]
    copy = write_rows(tmp_path / "copy.jsonl", pairs[::-1])
    parent = tune(base, tmp_path / "parent", f"{flags} 1 --eval-tokens 1", write_rows(tmp_path / "a.jsonl", pairs))
    wider = "2 --eval-tokens 100000"
    branch = tmp_path / "branch"
    assert finetune.main(f"--branch-from {parent} --data {copy} --out {branch} {flags} {wider}".split()) == 0
    child = tune(parent / "final", tmp_path / "child", f"{flags} {wider}", copy)
    stranger = tune(base, tmp_path / "stranger", f"{flags} {wider}", copy)
    assert threshold(branch) == threshold(child) == threshold(parent) < threshold(stranger)


@pytest.mark.slow
def test_the_threshold_reaches_a_run_through_a_link_a_renamed_final_and_a_fine_tune(tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", noise(200, 0))
    first = train(data, tmp_path / "first", eval_tokens=20, **QUICK | {"steps": 1, "block_size": 32}).out
    chats = write_rows(tmp_path / "chat.jsonl", [{"question": "a", "answer": text[:2]} for text in noise(30, 1)])
    tuned = tune(first / "final", tmp_path / "tuned", f"{QUIET} --batch-size 2 --steps 1", chats)
    (tmp_path / "latest").symlink_to(first / "final")
    shutil.copytree(first / "final", tmp_path / "export")

    def threshold(model):
        return begin(tmp_path / f"from-{model.name}", init_from=model, data=[data], steps=1).data.holdout.threshold

    inherited = [threshold(tmp_path / "latest"), threshold(tuned)]
    own = begin(first, steps=2).data.holdout.threshold  # which renames final/
    assert [*inherited, threshold(first / "final.of-1-steps")] == 3 * [own]
    assert threshold(tmp_path / "export") > own


@pytest.mark.slow
def test_a_branch_s_curves_and_overlap_are_right_when_its_sources_have_changed(tmp_path):
    a, b, c, a_val, b_val = (str(write_jsonl(tmp_path / f"{seed}.jsonl", noise(20, seed))) for seed in range(5))
    shape = QUICK | {"steps": 1, "mix": [1, 1], "val_data": [a_val, b_val]}
    first = run_from_keywords(**TINY | shape, data=[a, b], out=tmp_path / "first").out

    def curves(name, **flags):
        job = begin(tmp_path / name, steps=2, **flags)
        return list(dict(job.data.validation(job.tokenizer, 8, 64)))

    assert curves("same", branch_from=first) == [a, b]
    assert curves("swapped", branch_from=first, data=[b, a], mix=[1, 1]) == curves("swapped") == [a_val, b_val]
    assert curves("swapped again", branch_from=tmp_path / "swapped") == [a_val, b_val]
    assert curves("both", branch_from=first, data=[b, a], mix=[1, 1], val_data=[b_val, a_val]) == [b, a]

    begin(tmp_path / "child", branch_from=first, data=[c], steps=2)
    assert begin(tmp_path / "grandchild", branch_from=tmp_path / "child", val_data=[a], steps=2).data.val_overlap == 1


def test_a_fine_tune_is_told_of_val_data_that_an_ancestor_learned(tmp_path, capfd):
    def prepared(name, texts, parent=None, **flags):
        path = write_rows(tmp_path / name, [{"question": "Why?", "answer": text} for text in texts])
        options = DataOptions(data=(str(path),), **flags)
        return prepare_conversations(options, ChatOptions(), base_tokenizer(), 128, parent=parent)[0]

    first = prepared("a.jsonl", noise(20, 0))
    second = prepared("b.jsonl", noise(20, 1), first)
    capfd.readouterr()
    third = prepared("c.jsonl", noise(20, 2), second, val_data=(str(tmp_path / "a.jsonl"),))
    assert third.val_sources[0].validation.examples == 20 > first.sources[0].training.examples
    assert f"an ancestor of this run trained on {first.sources[0].training.examples} of" in capfd.readouterr().err


def test_a_fine_tune_of_a_released_fine_tune_s_model_holds_out_nothing_that_it_learned(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "home"))
    header = newest_checkpoint(Path("lora/run")).header
    origin, model = find_origin({"model": "lora/run", "out": "child"})
    parent = data_of_model(origin, {}, model.tokenizer, finetune=True)
    options = DataOptions(data=("chat.jsonl",))
    child, _ = prepare_conversations(options, ChatOptions(), model.tokenizer, parent.block_size, parent=parent)
    assert child.sources[0].validation.examples <= parent.sources[0].validation.examples
    assert child.released_hash and child.ancestors == parent.sources
    assert header.state["data"]["sample_prompt"] not in repr(origin)
