import json
import shutil
from itertools import islice

import numpy as np
import pytest
import torch
import transformers

from argonne import finetune, load
from argonne.batch import IGNORE
from argonne.checkpoint.load import newest_checkpoint
from argonne.errors import UserError
from argonne.job.resolve import Command, resolve
from argonne.launch.run import run_from_keywords
from argonne.model.config import Yarn
from argonne.planner.hardware import detect
from argonne.reporting.runs import read_runs
from argonne.settings.flags import from_mapping, group
from argonne.settings.options import TrainOptions
from tests.interop.tiny_bases import save_base
from tests.runs import TINY, column, rows, train, write_text
from tests.test_finetune import SHORT, tune
from tests.test_released_runs import RELEASED

PARENT = {"lr_schedule": "wsd", "dropout": 0.1, "checkpoint_every": 5, "micro_batch_size": 2, "sample_every": 0}


@pytest.fixture(scope="module")
def parent(story, tmp_path_factory):
    return train(story, tmp_path_factory.mktemp("runs") / "parent", **PARENT).out


@pytest.fixture(scope="module")
def fifth(parent):
    return parent / "checkpoint_step_5.pth"


@pytest.fixture(scope="module")
def better(tmp_path_factory):
    return write_text(tmp_path_factory.mktemp("better") / "better.txt", 300, seed=1)


def begin(out, **flags):
    """The job of a `train` command, which is all of it but the workers."""
    out.mkdir(exist_ok=True)
    options = group(TrainOptions, from_mapping(TrainOptions, flags | {"out": out}))
    return resolve(Command(options, 0), detect("cpu"))


def next_batches(out, count):
    """The sequences that the run in `out` trains on next, and how much of each source it has then read."""
    job, progress = begin(out), newest_checkpoint(out).header.state["progress"]
    loader = job.data.batches(job.tokenizer, job.recipe.block_size, job.recipe.batch_size, 0, progress["cursor"])
    batches, cursors = zip(*islice(loader, count), strict=True)
    return np.concatenate([batch.targets for batch in batches]), list(job.data.consumed(cursors[-1]).values())


def assert_same_end(branch, parent, after):
    for key in ("loss", "lr", "grad_norm", "tokens"):
        assert column(branch, key) == {step: value for step, value in column(parent, key).items() if step > after}
    ours, theirs = newest_checkpoint(branch), newest_checkpoint(parent)
    torch.testing.assert_close(dict(ours.weights), dict(theirs.weights), atol=0, rtol=0)
    torch.testing.assert_close(dict(ours.optimizer), dict(theirs.optimizer), atol=0, rtol=0)
    assert ours.header.state["run_id"] != theirs.header.state["run_id"]


def test_an_unchanged_branch_is_its_parent_bit_for_bit_and_is_drawn_from_it(parent, fifth, tmp_path):
    branch = run_from_keywords(branch_from=fifth, out=tmp_path).out
    assert_same_end(branch, parent, after=5)
    assert [(row["step"], row["event"]) for row in rows(branch, "events")] == [(5, "branch")]
    (alone,), (beside, whole) = read_runs([branch]), read_runs([branch, parent])
    assert alone.curves["loss"] == whole.curves["loss"]
    assert list(beside.curves["loss"].items()) == list(whole.curves["loss"].items())[4:]


@pytest.mark.parametrize("length", [{"steps": 30}, {"tokens": 3000}, {"epochs": 1.5}], ids=str)
def test_the_same_command_resumes_a_branch_whose_parent_is_gone(parent, story, better, tmp_path, length):
    copy = shutil.copytree(parent, tmp_path / "parent")
    flags = {"branch_from": copy, "data": [story, better], "mix": [1, 3], "batch_tokens": 128, "block_size": 32}
    first = begin(tmp_path / "branch", **flags, **length)
    shutil.rmtree(copy)
    again = begin(tmp_path / "branch", **flags, **length)
    assert (again.recipe, again.config, again.data, again.plan) == (first.recipe, first.config, first.data, first.plan)
    left = {"steps": 20 * 128, "tokens": 3000 - 1120, "epochs": 1.5 * first.data.train_tokens - 1120}
    assert (first.recipe.steps - 10) * 128 == pytest.approx(left[next(iter(length))], abs=200)
    with pytest.raises(UserError, match="holds a run with --branch-from"):
        begin(tmp_path / "branch", branch_from=parent)


def test_a_new_mix_applies_at_once_and_each_source_goes_on_from_its_place(parent, fifth, story, better, tmp_path):
    same = begin(tmp_path / "same", branch_from=fifth)
    moved = shutil.copy(story, tmp_path / "moved.txt")
    mixed = begin(tmp_path / "mixed", branch_from=fifth, data=[better, moved], mix=[3, 1], batch_size=4)
    assert mixed.data.sources[1].held == same.data.sources[0].held > 0
    targets, (new, old) = next_batches(tmp_path / "mixed", 2)
    assert (new.tokens, old.tokens) == (6 * 16, (5 * 7 + 2) * 16)
    due, _ = next_batches(tmp_path / "same", 1)
    assert [row.tolist() in targets.tolist() for row in due[:3]] == [True, True, False]


def test_a_released_run_s_streams_go_on_under_other_weights(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "home"))
    before = newest_checkpoint(RELEASED / "streaming" / "run", resuming=False).header.state["progress"]["cursor"]
    begin(tmp_path / "out", branch_from="streaming/run", data=["text.txt", "rows.jsonl"], mix=[5, 1])
    after = newest_checkpoint(tmp_path / "out").header.state["progress"]["cursor"]
    assert after["sources"] == [before["sources"][2], before["sources"][0]]
    targets, consumed = next_batches(tmp_path / "out", 1)
    read = sum(source.tokens for source in consumed) - sum(place["tokens"] for place in after["sources"])
    assert read == np.count_nonzero(targets != IGNORE)


@pytest.mark.slow
def test_a_branch_from_another_folder_gets_its_parent_s_files_or_an_error(tmp_path, monkeypatch):
    for seed, name in enumerate(["p1/data", "p1/held", "p2/data", "p2/held"]):
        (tmp_path / name).mkdir(parents=True)
        write_text(tmp_path / name / "a.txt", 300, seed=seed)
    monkeypatch.chdir(tmp_path / "p1")
    base = train("data", tmp_path / "p1/base", val_data="held", **PARENT).out
    branch = {"branch_from": base, "steps": 20}
    own = begin(tmp_path / "same", **branch).data
    assert begin(tmp_path / "streamed", streaming=True, **branch).data.streaming

    added = write_text(tmp_path / "p1/data/b.txt", 300, seed=9)
    assert begin(tmp_path / "grown", **branch).data.train_tokens > 1.5 * own.train_tokens
    added.unlink()

    monkeypatch.chdir(tmp_path / "p2")
    for flags, flag in [
        ({}, "--data data"),
        ({"streaming": True}, "--data data"),
        ({"data": "data"}, "--val-data held"),
    ]:
        with pytest.raises(UserError, match=f"with {flag}, which in .*p2 gives other text"):
            begin(tmp_path / "refused", **branch, **flags)
    assert not list((tmp_path / "refused").iterdir())
    assert begin(tmp_path / "asked", data="data", val_data="held", **branch).data.fingerprint != own.fingerprint
    monkeypatch.chdir(tmp_path)
    assert begin(tmp_path / "stored", **branch).data.fingerprint == own.fingerprint


def test_a_cool_down_starts_at_the_branch(parent, better, tmp_path):
    recipe = begin(tmp_path, branch_from=parent / "checkpoint_step_8.pth", data=[better], steps=9).recipe
    assert (recipe.lr_at(8), recipe.lr_at(9)) == (0.01, 0.005)


def test_a_branch_is_warned_of_text_that_it_would_learn_by_heart_and_a_resume_is_not(fifth, better, tmp_path, capsys):
    for warned in (True, False):
        begin(tmp_path, branch_from=fifth, data=[better], epochs=50, checkpoint_every=0)
        assert ("better.txt 50 times" in capsys.readouterr().err) == warned


def test_a_longer_context_keeps_the_tokens_a_step_and_gets_yarn(fifth, tmp_path):
    job = begin(tmp_path / "a", branch_from=fifth, block_size=112)
    assert (job.recipe.batch_size, job.config.block_size, job.config.rope_scaling) == (1, 112, Yarn(7.0, 16))
    assert job.plan.precision == "fp32"
    assert next_batches(tmp_path / "a", 1)[1][0].tokens == 6 * 112
    assert begin(tmp_path / "b", branch_from=tmp_path / "a", block_size=128).config.rope_scaling == Yarn(8.0, 16)
    for name, flags in {"c": {"yarn": False}, "d": {"rope_theta": 1e5}}.items():
        assert begin(tmp_path / name, branch_from=fifth, block_size=32, **flags).config.rope_scaling is None


def test_init_from_says_what_it_leaves_behind(fifth, story, tmp_path, capsys):
    job = begin(tmp_path / "a", init_from=fifth, data=[story], block_size=32)
    assert job.config.rope_scaling is None and job.checkpoint is None
    assert "new optimizer (adamw)" in (said := capsys.readouterr().err) and "--branch-from" in said
    assert (
        begin(tmp_path / "b", init_from=fifth, data=[story], block_size=32, yarn=True).config.rope_scaling.factor == 2
    )


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"steps": 5}, "nothing left to train"),
        ({"n_embd": 64}, "--n-embd 32, not 64, which a branch can't change"),
        ({"optimizer": "adamw"}, "--optimizer muon"),
        ({"seed": 1}, "--seed 0"),
        ({"data": "mistyped.txt"}, "mistyped.txt"),
        ({"yarn": True}, "beyond its context of 16"),
        ({"init_from": RELEASED / "base"}, "no starting model"),
        ({"branch_from": RELEASED / "base"}, "use --init-from"),
        ({"branch_from": RELEASED / "lora" / "run"}, "is from `finetune`"),
        ({"branch_from": "nowhere"}, "does not exist"),
    ],
)
def test_what_a_branch_cannot_do_is_refused_and_leaves_nothing(fifth, tmp_path, flags, words):
    with pytest.raises(UserError, match=words):
        run_from_keywords(**{"branch_from": fifth, "out": tmp_path / "out"} | flags)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_sharded_checkpoint_of_two_stages_branches_by_its_parent_s_command(story, tmp_path):
    flags = PARENT | {"pp": 2, "shard_above": 1, "embedding_lr": 0.03}
    parent = train(story, tmp_path / "parent", **flags).out
    branch = train(story, tmp_path / "branch", branch_from=parent / "checkpoint_step_5", **flags).out
    assert_same_end(branch, parent, after=5)


@pytest.mark.slow
def test_a_stretched_branch_trains_and_gives_transformers_logits(parent, tmp_path):
    run_from_keywords(branch_from=parent, out=tmp_path, block_size=64, steps=14)
    ids = torch.randint(TINY["vocab_size"], (2, 64), generator=torch.Generator().manual_seed(0))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "final")
    assert theirs.config.rope_parameters["rope_type"] == "yarn"
    torch.testing.assert_close(load(tmp_path)[0](ids)[0], theirs(ids).logits, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_a_lora_run_branches(tmp_path):
    parent = tune(save_base(tmp_path / "base", "llama", True), tmp_path / "parent", f"{SHORT} --lora-rank 4")
    assert finetune.main(["--branch-from", str(parent / "checkpoint_step_3.pth"), "--out", str(tmp_path / "out")]) == 0
    assert_same_end(tmp_path / "out", parent, after=3)


@pytest.mark.slow
def test_other_data_keeps_the_parent_s_validation_split_and_gets_its_own_count_of_duplicates(story, better, tmp_path):
    (folder := tmp_path / "corpus").mkdir()
    shutil.copy(story, folder / "train.txt")
    write_text(folder / "validation.txt", 20, seed=2)
    parent = train(folder, tmp_path / "parent", steps=1, sample_every=0).out
    (twice := tmp_path / "twice.jsonl").write_text(2 * (json.dumps({"text": better.read_text()}) + "\n"))
    before = begin(tmp_path / "a", branch_from=parent, steps=2).data
    after = begin(tmp_path / "b", branch_from=parent, data=[twice], steps=2).data
    assert before.val_sources and after.val_sources == before.val_sources
    assert (before.duplicates, after.duplicates) == (0, 1)


@pytest.mark.slow
def test_a_fine_tune_s_branch_outlives_its_parent_and_their_base(parent, tmp_path):
    base = shutil.copytree(parent / "final", tmp_path / "base")
    tuned = tune(base, tmp_path / "tuned", f"{SHORT} --lora-rank 4 --block-size 256 --yarn")
    shutil.rmtree(base)
    assert finetune.main(["--branch-from", str(tuned / "checkpoint_step_3.pth"), "--out", str(tmp_path / "out")]) == 0
    expected = load(tuned)[0].state_dict()
    shutil.rmtree(tuned)
    torch.testing.assert_close(load(newest_checkpoint(tmp_path / "out").path)[0].state_dict(), expected, atol=0, rtol=0)
