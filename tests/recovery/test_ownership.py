"""Argonne overwrites or deletes only what it wrote, and never what another stored thing still needs."""

import errno
import itertools
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import yaml

from argonne import cli, export, report, train
from argonne.checkpoint.format import list_checkpoints
from argonne.checkpoint.load import open_model, read_checkpoint
from argonne.checkpoint.logs import read_log
from argonne.errors import RunFailed, UserError
from argonne.interop.saved_model import fold_embedding_norm
from argonne.launch.monitor import Monitor
from argonne.launch.run import run_from_keywords
from argonne.reporting.runs import read_runs
from argonne.training.run_dir import locked
from tests.recovery.commands import BRIEF, SHAPE, interrupted, pretrain, snapshot, tune

pytestmark = pytest.mark.usefixtures("here")
CHECKPOINT_2 = "checkpoint_step_2.pth"
FIXTURES = Path(__file__).parents[1] / "fixtures"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)
    return files


def contents(files):
    return {name: Path(name).read_text() for name in files}


def resumes(out):
    return [event["step"] for event in read_log(Path(out), "events") if event["event"] == "resume"]


def settings(path):
    return yaml.safe_load(Path(path).read_text())


def exported_weights(source):
    return dict(fold_embedding_norm(open_model(source)).weights)


def assert_same_model(source, expected):
    torch.testing.assert_close(exported_weights(source), expected, atol=1e-6, rtol=0)


def test_a_config_kept_in_its_run_s_folder_is_untouched_and_the_same_command_resumes():
    mine = write({"exp/config.yaml": "# mine\n" + yaml.safe_dump(BRIEF | SHAPE | {"data": "text.txt", "out": "exp"})})
    run_from_keywords(config="exp/config.yaml")
    interrupted("exp")
    assert run_from_keywords(config="exp/config.yaml").out == Path("exp")
    assert (contents(mine), resumes("exp")) == (mine, [2])
    assert read_runs([Path("exp")])[0].settings == settings("exp/config.resolved.yaml") != settings("exp/config.yaml")


@pytest.mark.slow
def test_the_run_s_own_config_follows_it_until_the_user_edits_it():
    pretrain()
    pretrain(steps=5)
    assert settings("run/config.yaml")["steps"] == 5
    mine = write({"run/config.yaml": Path("run/config.yaml").read_text() + "# try a lower lr next\n"})
    pretrain(steps=6)
    assert (contents(mine), settings("run/config.resolved.yaml")["steps"]) == (mine, 6)


@pytest.mark.slow
def test_the_config_of_a_released_run_is_known_for_ours():
    shutil.copytree(FIXTURES / "released-0.1.0/muon/run", "run")
    run_from_keywords(out="run", data=FIXTURES / "released-0.1.0/rows.jsonl", device="cpu", workers=1, log_every=3)
    assert settings("run/config.yaml")["log_every"] == 3 and not Path("run/config.resolved.yaml").exists()


@pytest.mark.parametrize(
    "names",
    [
        [".notes.tmp", "metrics.jsonl", "run.json"],
        *([name] for name in ("events.jsonl", "samples.jsonl", "timeline.json", "adapter/a.json", "final/a.json")),
    ],
    ids=str,
)
def test_another_program_s_files_in_out_are_refused_by_name(names):
    write({f"run/{name}": '{"step": 1, "loss": 2.0}\n' for name in names})
    before = snapshot(Path("run"))
    with pytest.raises(UserError, match=f"run holds {', '.join(Path(name).parts[0] for name in names)}, which"):
        pretrain()
    assert snapshot(Path("run")) == before


def test_a_checkpoint_copied_among_another_program_s_files_does_not_make_them_ours():
    write({"run/metrics.jsonl": '{"step": 1, "loss": 2.0}\n'})
    shutil.copy(FIXTURES / "run-v1/run/checkpoint_step_2.pth", "run")
    with pytest.raises(UserError, match=r"run holds metrics\.jsonl, which"):
        pretrain()


@pytest.mark.slow
def test_what_the_user_puts_in_a_run_s_folder_stays_and_our_leftovers_go():
    pretrain()
    tune()
    mine = [".notes.tmp", ".draft.12.tmp", ".uploading-plans.txt", "checkpoint_step_1.pth", "adapter/README.md"]
    mine = write({f"tuned/{name}": "mine" for name in mine})
    ours = write({"tuned/.checkpoint_step_3.pth.77.tmp": "", "tuned/.uploading-checkpoint_step_2.pth": ""})
    shutil.rmtree("tuned/final")
    tune(keep_checkpoints=1)
    assert contents(mine) == mine and not any(map(os.path.exists, ours))


@pytest.mark.parametrize("out", ["pretrained", slow(".")])
def test_a_run_on_the_working_folder_resumes_beside_all_that_we_write_there(out):
    flags = {"data": ".", "out": out, "cache_dir": "cache", "sample_every": 2, "dedup": True}
    pretrain(**flags)
    export.main([out, "--out", "exported"])
    report.main([out])
    interrupted(out)
    assert pretrain(**flags).status == "finished" and resumes(out) == [2]


def extend():
    pretrain(steps=12, keep_checkpoints=1)


def move_together():
    os.mkdir("moved")
    for name in ("run", "tuned"):
        os.rename(name, f"moved/{name}")
    os.chdir("moved")
    shutil.copy("../text.txt", ".")


@pytest.mark.parametrize(
    ("model", "harm", "released"),  # a released fine-tune has no copy of its base
    [
        ("run", extend, False),
        *(slow("run", extend, True), slow("run/final", extend, False), slow("run/final", extend, True)),
        *(slow("run", move_together, False), slow("run", move_together, True)),
    ],
)
def test_a_fine_tune_outlives_what_happens_to_its_base_s_run(model, harm, released):
    pretrain(tie_embeddings=released)  # and its base has no normed embedding, so an export has the same fingerprint
    tune(model=model)
    expected = exported_weights("tuned/final")
    for path in Path("tuned").glob("base-*") if released else ():
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    harm()
    for source in ("tuned", "tuned/adapter"):
        assert_same_model(source, expected)
    interrupted("tuned")
    tune(model=model)
    assert_same_model("tuned/final", expected)


@pytest.mark.slow
@pytest.mark.parametrize("links", [True, False], ids=["linked", "copied"])
def test_a_chain_of_fine_tunes_outlives_an_export_over_its_first_base_and_the_loss_of_its_second(links, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    if not links:
        monkeypatch.setattr(os, "link", refuse)
    pretrain()
    export.main(["run", "--out", "exported"])
    tune(model="exported")
    tune(model="tuned", out="second")
    (kept,) = Path("tuned").glob("base-*")
    assert (kept / "model.safetensors").samefile("exported/model.safetensors") == links
    with pytest.raises(UserError, match="the fine-tune beside it needs"):
        export.main(["run", "--out", str(kept)])
    pretrain(out="other", seed=1)
    export.main(["other", "--out", "exported"])
    assert_same_model("tuned/adapter", exported_weights("tuned/final"))
    shutil.rmtree("tuned")
    assert_same_model("second", exported_weights("second/final"))


@pytest.mark.slow
def test_an_export_sets_another_program_s_model_aside_where_its_fine_tune_finds_it(capsys):
    pretrain()
    config = Path(shutil.copytree("run/final", "theirs"), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"transformers_version": "5.0.0"}))
    weights = Path("theirs/model.safetensors").read_bytes()
    tune(model="theirs")
    assert not list(Path("tuned").glob("base-*"))
    for _ in range(2):  # the second replaces our own
        export.main(["tuned/final", "--out", "theirs"])
    assert capsys.readouterr().err.count("They are now in") == 1
    assert Path("theirs/replaced/model.safetensors").read_bytes() == weights
    assert_same_model("tuned", exported_weights("tuned/final"))


@pytest.mark.slow
def test_a_gguf_export_replaces_only_one_of_ours():
    gguf = pytest.importorskip("gguf")
    writer = gguf.GGUFWriter("theirs.gguf", "llama")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    theirs, model = Path("theirs.gguf").read_bytes(), str(FIXTURES / "run-v1/run")
    with pytest.raises(UserError, match="not a GGUF file that Argonne wrote"):
        export.main([model, "--out", "theirs.gguf"])
    assert Path("theirs.gguf").read_bytes() == theirs
    assert [export.main([model, "--out", "ours.gguf"]) for _ in range(2)] == [0, 0]


def test_a_report_replaces_only_a_report():
    mine = write({"index.html": "<title>My page</title>"})
    with pytest.raises(UserError, match="not a report that Argonne wrote"):
        report.main([str(FIXTURES / "run-v1/run"), "--out", "index.html"])
    assert contents(mine) == mine
    assert [report.main([str(FIXTURES / "run-v1/run")]) for _ in range(2)] == [0, 0]


@pytest.mark.slow
def test_extending_a_wsd_run_keeps_its_adapter_and_the_start_of_its_decay():
    pretrain()
    flags = {"lr_schedule": "wsd", "decay_share": 0.5, "keep_checkpoints": 1, "warmup_steps": 0, "lr": 1e-3}
    tune(**flags)
    adapter, start = (Path("tuned", name).read_bytes() for name in ("adapter/adapter_model.safetensors", CHECKPOINT_2))
    for steps in (10, 16):
        tune(**flags, steps=steps)
    assert Path("tuned/adapter.of-4-steps/adapter_model.safetensors").read_bytes() == adapter
    assert Path("tuned", CHECKPOINT_2).read_bytes() == start
    assert {2, 5, 8, 16} <= set(list_checkpoints(Path("tuned"))) and resumes("tuned") == [2, 5]
    assert_same_model("tuned/adapter.of-4-steps", exported_weights("tuned/final.of-4-steps"))


@pytest.mark.slow
def test_an_extension_that_is_refused_renames_nothing(monkeypatch):
    pretrain(lr_schedule="wsd", decay_share=0.5)
    before = snapshot(Path("run"))
    monkeypatch.setattr("argonne.files.free_space", lambda path: 0)
    with pytest.raises(UserError, match="the checkpoints will take"):
        pretrain(steps=10)
    assert snapshot(Path("run")) == before


@pytest.mark.slow
def test_mistyped_flags_on_a_resume_leave_the_stored_settings_true(capsys):
    Path("val.txt").write_text(Path("text.txt").read_text()[::-1])
    pretrain(val_data="val.txt")
    before = settings("run/config.yaml")
    interrupted("run")
    pretrain(data="txet.txt", val_data=["val.txt", "vla.txt"], preset="auto", revision="v2")
    assert "no file matches txet.txt, so the run keeps its --data text.txt" in capsys.readouterr().err
    assert settings("run/config.yaml") == read_checkpoint(Path("run/checkpoint_step_4.pth")).header.settings == before
    pretrain(data=shutil.move("text.txt", "moved.txt"), steps=5)
    assert settings("run/config.yaml")["data"] == ["moved.txt"]


def said_by(capsys, main):
    capsys.readouterr()
    with pytest.raises(SystemExit) as ended:
        cli.run(main)
    return ended.value.code, capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "line"),
    [
        ({"n_head": 0, "n_embd": None}, "--n-head is 0, but must be above 0."),
        ({"sample_prompt": "caf\udce9"}, r"--sample-prompt is 'caf\udce9', but must be valid UTF-8."),
        ({"out": "caf\udce9"}, r"--out is 'caf\udce9', but must be valid UTF-8."),
        ({"vocab_size": 2 * 10**9}, "--vocab-size is 2,000,000,000, but must be at most 1,000,000."),
        ({"batch_size": 10**8}, "--batch-size is 100,000,000, but must be at most 1,000,000."),
        ({"block_size": 10**9}, "--block-size is 1,000,000,000, but must be at most 10,000,000."),
    ],
    ids=["heads", "prompt", "out", "vocabulary", "batch", "context"],
)
def test_a_bad_value_is_one_line(capsys, flags, line):
    assert said_by(capsys, lambda: pretrain(**flags)) == (2, f"error: {line}\n")


@pytest.mark.parametrize("flags", [{"batch_tokens": 10**8}, {"batch_size": 10**6, "block_size": 2048}], ids=str)
def test_an_absurd_step_is_refused_by_its_limit(flags):
    with pytest.raises(UserError, match="at most 1,000,000,000, in at most 1,000,000 sequences"):
        pretrain(**{"batch_size": None} | flags)


@pytest.mark.parametrize("words", [["m", "--dtype", "\x1b[2J\u202e"], ["m", "--x\x1b[2J\u202e"]], ids=["value", "flag"])
def test_a_refused_argument_stays_text(capsys, words):
    code, said = said_by(capsys, lambda: export.main(words))
    assert code == 2 and r"\x1b[2J\u202e" in said and "\x1b" not in said and "\u202e" not in said
    assert cli.parse(export.Options, [words[-1].lstrip("-x")], "export").model == "\x1b[2J\u202e"


@pytest.mark.parametrize("words", [["--preset", "\x1b[2J\u202e"], ["--config", "run.yaml"]], ids=["flag", "file"])
def test_a_refused_preset_stays_text(capsys, words):
    Path("run.yaml").write_text(r'preset: "\e[2J\u202e"')
    code, said = said_by(capsys, lambda: train.main(["--data", "text.txt", *words]))
    assert code == 2 and r"\x1b[2J\u202e" in said and "\x1b" not in said and "\u202e" not in said


def test_a_command_that_is_locked_out_does_not_run_its_exit_hook():
    with locked(Path("run")), pytest.raises(UserError, match="another run is using"):
        pretrain(on_exit="touch ran")
    assert not Path("ran").exists()
    with pytest.raises(UserError, match="no file matches"):
        pretrain(on_exit="touch ran", data="missing.txt")
    assert Path("ran").exists()


def test_the_second_start_with_no_time_for_a_step_fails():
    assert pretrain(time_limit="0.01s").exit_code == 75
    with pytest.raises(UserError, match="second start at step 0 whose time limit was too short"):
        pretrain(time_limit="0.01s")
    assert pretrain(time_limit="1h").exit_code == 0
    assert pretrain(time_limit="0.01s", steps=6).exit_code == 75


@pytest.mark.slow
def test_an_escape_character_in_out_never_reaches_the_terminal(capsys):
    for flags in ({}, {}, {"dry_run": True}, {"steps": 5}):
        pretrain(out="run\x1b[2J", **flags)
    said = "".join(capsys.readouterr())
    assert "\x1b" not in said and r"The model is in run\x1b[2J" in said and r"model is in run\x1b[2J/final. A" in said


@pytest.mark.slow
def test_a_read_only_run_is_one_line_and_its_copy_goes_on(capsys, monkeypatch):
    """Permissions don't stop root, so here and below the refusal is made where the kernel's would be."""
    pretrain()
    interrupted("run")
    monkeypatch.setattr(os, "access", lambda path, mode: not (mode & os.W_OK and Path(path).name == "run"))
    fix = "Make it writable, or copy it and give the copy as --out."
    assert said_by(capsys, pretrain) == (2, f"error: run can't be the run's folder: it is read-only. {fix}\n")
    assert pretrain(out=shutil.copytree("run", "copy")).status == "finished" and resumes("copy") == [2]


@pytest.mark.slow
@pytest.mark.parametrize("allowed", [0, 1], ids=["in the command", "in a worker"])
def test_a_folder_that_turns_read_only_ends_the_run_in_one_line_with_no_restart(capsys, monkeypatch, allowed):
    write_text, calls = Path.write_text, itertools.count()

    def refuse(path, *arguments, **keywords):
        if "run.json" in path.name and next(calls) == allowed:
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        write_text(path, *arguments, **keywords)

    monkeypatch.setattr(Path, "write_text", refuse)
    code, said = said_by(capsys, pretrain)
    assert code == 1 and said.endswith("Check the path and its permissions, then run the same command again.\n")
    assert "Traceback" not in said and "restart" not in said
    assert pretrain().status == "finished"


@pytest.mark.parametrize("reused", [slow(False), True])
def test_a_folder_that_is_renamed_mid_run_ends_it_in_one_line_and_resumes_under_its_new_name(monkeypatch, reused):
    def rename_after_step_3(self, step, **_):
        if step == 3:
            while not list_checkpoints(Path("run")):
                os.sched_yield()
            os.rename("run", "renamed")
            if reused:
                os.mkdir("run")

    with (
        monkeypatch.context() as patch,
        pytest.raises(RunFailed, match=r"^run was moved.*new name as --out"),
    ):
        patch.setattr(Monitor, "_on_step", rename_after_step_3)
        pretrain(log_every=4)
    assert not list_checkpoints(Path("run")) and not read_log(Path("renamed"), "events")
    assert pretrain(out="renamed").status == "finished" and resumes("renamed") == [2]


def test_an_empty_run_folder_on_nfs_is_removed_and_the_real_error_gets_out(monkeypatch):
    """NFS renames a file that is unlinked while open, and removes it when it is closed."""
    real_close = os.close

    def close(descriptor):
        real_close(descriptor)
        os.unlink("run/.nfs0001")

    with monkeypatch.context() as patch, pytest.raises(UserError, match="the real error"), locked(Path("run")):
        patch.setattr(Path, "unlink", lambda path: os.rename(path, "run/.nfs0001"))
        raise UserError("the real error")
    assert os.listdir("run") == [".nfs0001"]  # a server that is slow to remove it
    shutil.rmtree("run")
    with monkeypatch.context() as patch, pytest.raises(UserError, match="the real error"):
        patch.setattr(Path, "unlink", lambda path: os.rename(path, "run/.nfs0001"))
        patch.setattr(os, "close", close)
        with locked(Path("run")):
            raise UserError("the real error")
    assert not Path("run").exists()
