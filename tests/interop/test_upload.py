"""The real huggingface_hub client, against a Hub on loopback."""

import os
import threading

import pytest
from huggingface_hub import constants

from argonne.errors import ArgonneError, UserError
from argonne.interop import upload
from argonne.interop.upload import CheckpointUploader, check_access, push_folder
from argonne.ownership import hold, is_held, remove_temporaries
from tests.interop.hub_server import PATIENCE, READ_TOKEN, Repo, serve

MODEL = {"README.md": b"# A model\n", "config.json": b"{}", "tokenizer.json": b"{}", "model.safetensors": b"\0\1" * 999}


@pytest.fixture
def hub(monkeypatch, tmp_path_factory):
    with serve(monkeypatch, tmp_path_factory.mktemp("home")) as server:
        yield server


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def stored(hub, branch="main"):
    return {name: data for name, data in hub.repos["ada/tiny"].branches[branch].items() if name != ".gitattributes"}


def checkpoint(folder, step):
    name = f"checkpoint_step_{step}.pth"
    return write(folder, {name: f"weights at {step}".encode()}) / name


def test_a_new_repository_is_private_unless_told_otherwise(hub):
    check_access("ada/tiny")
    check_access("ada/tiny")
    check_access("ada/open", private=False)
    assert {name: repo.private for name, repo in hub.repos.items()} == {"ada/tiny": True, "ada/open": False}


def test_a_public_repository_gets_nothing_without_the_flag(hub, tmp_path):
    hub.repos["ada/tiny"] = Repo(private=False)
    with pytest.raises(UserError, match=r"is public\. Add --public"):
        check_access("ada/tiny")
    with pytest.raises(ArgonneError, match=r"is public\. Add --public"):
        push_folder(write(tmp_path, MODEL), "ada/tiny", "Step 1")
    assert stored(hub) == {}


def test_a_private_repository_is_never_published(hub, capsys):
    hub.repos["ada/tiny"] = Repo(private=True)
    check_access("ada/tiny", private=False)
    assert hub.repos["ada/tiny"].private
    assert "exists and is private" in capsys.readouterr().err


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize(
    ("token", "cause"), [("", "none was found"), ("hf_wrong", "does not accept"), (READ_TOKEN, "may not write")]
)
def test_a_token_that_cannot_write_is_refused(hub, monkeypatch, token, cause, exists):
    if exists:  # the client then takes a refusal to create it for success
        hub.repos["ada/tiny"] = Repo(private=True)
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(UserError, match=f"{cause}.*hf auth login") as refusal:
        check_access("ada/tiny")
    assert "hf_" not in str(refusal.value)


def test_another_owner_is_refused(hub):
    with pytest.raises(UserError, match="may not write to grace/tiny"):
        check_access("grace/tiny")


@pytest.mark.parametrize("name", ["", "a/b/c", "my model", "../tiny", "https://hub.invalid/ada/tiny"])
def test_a_bad_name_is_refused(hub, name):
    with pytest.raises(UserError, match="my-name/my-model"):
        check_access(name)


def test_offline_mode_is_named(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="HF_HUB_OFFLINE"):
        check_access("ada/tiny")


def test_a_hub_that_is_down_is_reported(hub):
    hub.refusals["create"] = [503]
    with pytest.raises(UserError, match="can't be reached"):
        check_access("ada/tiny")


def test_a_hub_that_never_answers_is_given_up_on(hub, monkeypatch):
    monkeypatch.setattr(upload, "ANSWER_SECONDS", 0.05)
    hub.refusals["create"] = [503]  # so that the abandoned call ends with its first answer
    arrived, _ = hub.hold("create")
    with pytest.raises(UserError, match=r"no answer in 0\.05 s"):
        check_access("ada/tiny")
    assert arrived.wait(PATIENCE)


@pytest.mark.parametrize("name", ["ada/tiny", "tiny"])
def test_a_model_arrives_whole_in_one_quiet_commit(hub, tmp_path, capfd, name):
    address = push_folder(write(tmp_path, MODEL), name, "Step 20, loss 3.142")
    assert stored(hub) == MODEL
    assert [commit.message for commit in hub.repos["ada/tiny"].commits] == ["Step 20, loss 3.142"]
    assert address.startswith(f"{hub.url}/ada/tiny/commit/")
    assert capfd.readouterr() == ("", "")


def test_other_files_in_the_folder_are_not_published(hub, tmp_path):
    push_folder(write(tmp_path, MODEL | {"notes.txt": b"private", "old/config.json": b"{}"}), "ada/tiny", "Step 1")
    assert stored(hub) == MODEL


def test_a_push_removes_the_last_model_and_nothing_else(hub, tmp_path):
    sharded = {"model-00001-of-00002.safetensors": b"1", "model.safetensors.index.json": b"{}", "LICENSE": b"MIT"}
    hub.repos["ada/tiny"] = Repo(private=True, branches={"main": sharded | {"chat_template.jinja": b"old"}})
    push_folder(write(tmp_path, MODEL), "ada/tiny", "Step 1")
    assert stored(hub) == MODEL | {"LICENSE": b"MIT"}


def test_a_folder_without_weights_is_refused(hub, tmp_path):
    with pytest.raises(UserError, match="no model to push"):
        push_folder(write(tmp_path, {"config.json": b"{}"}), "ada/tiny", "Step 1")
    assert not hub.repos


@pytest.mark.parametrize("route", ["preupload", "blob", "commit"])
def test_a_failed_push_says_why_and_can_be_repeated(hub, tmp_path, route):
    hub.refusals[route] = [400]
    with pytest.raises(ArgonneError, match="the push to ada/tiny failed: Storage quota exceeded"):
        push_folder(write(tmp_path, MODEL), "ada/tiny", "Step 1")
    assert stored(hub) == {}
    push_folder(tmp_path, "ada/tiny", "Step 1")
    assert stored(hub) == MODEL


def test_the_branch_holds_the_newest_checkpoint_file_or_folder(hub, tmp_path):
    shards = {"checkpoint_step_20/manifest.json": b"{}", "checkpoint_step_20/rank_0.safetensors": b"\7" * 99}
    uploader = CheckpointUploader("ada/tiny", "runs/first", private=True)
    for path in (checkpoint(tmp_path, 10), write(tmp_path, shards) / "checkpoint_step_20", checkpoint(tmp_path, 30)):
        uploader.submit(path, path.stem)
        uploader.close()
    first, second, third = ({**commit.files} for commit in hub.repos["ada/tiny"].commits)
    assert first == {".gitattributes": b"", "checkpoint_step_10.pth": b"weights at 10"}
    assert second == {".gitattributes": b"", **shards}
    assert third == {".gitattributes": b"", "checkpoint_step_30.pth": b"weights at 30"}
    assert stored(hub, "main") == {}


def test_a_slow_hub_neither_blocks_nor_builds_a_backlog_and_holds_only_what_it_still_needs(hub, tmp_path, capsys):
    arrived, go = hub.hold("branch")
    uploader = CheckpointUploader("ada/tiny", "checkpoints", private=True)
    paths = [checkpoint(tmp_path, step) for step in (10, 20, 30)]
    for path in paths:
        hold(path)
        uploader.submit(path, path.stem)
        assert arrived.wait(PATIENCE)
    remove_temporaries(tmp_path)  # as the supervisor does whenever its workers end
    assert list(map(is_held, paths)) == [True, False, True]
    go.set()
    uploader.close()
    assert [commit.message for commit in hub.repos["ada/tiny"].commits] == ["checkpoint_step_10", "checkpoint_step_30"]
    assert "checkpoint_step_30.pth goes in place of checkpoint_step_20.pth" in capsys.readouterr().err
    assert not any(map(is_held, paths))


def test_a_checkpoint_from_a_spike_takes_no_healthy_one_s_place_in_the_queue_or_on_the_hub(hub, tmp_path):
    arrived, go = hub.hold("branch")
    uploader = CheckpointUploader("ada/tiny", "saves")
    for step, healthy in {10: True, 20: True, 30: False, 40: False}.items():
        uploader.submit(checkpoint(tmp_path, step), "A checkpoint", healthy)
        assert arrived.wait(PATIENCE)
    go.set()
    uploader.close()
    assert sorted(stored(hub, "saves").values()) == sorted(hub.blobs.values()) == [b"weights at 20", b"weights at 40"]
    uploader.submit(checkpoint(tmp_path, 50), "A checkpoint")
    uploader.close()
    assert list(hub.blobs.values()) == [b"weights at 50"]


def test_only_this_run_s_checkpoints_that_nothing_refers_to_are_deleted(hub, tmp_path, capsys):
    def push(folder, step):
        uploader = CheckpointUploader("ada/tiny", "runs/a")  # a new one each time, as in a chain of jobs
        uploader.submit(checkpoint(tmp_path / folder, step), "A checkpoint")
        uploader.close()
        return sorted(int(blob.split()[-1]) for blob in hub.blobs.values())

    assert (push("another run", 5), push("run", 10), push("run", 20)) == ([5], [5, 10], [5, 20])
    branches = hub.repos["ada/tiny"].branches
    branches["v1"] = dict(branches["runs/a"])
    assert push("run", 30) == [5, 20, 30]
    hub.refusals["delete_blobs"] = [403]
    assert push("run", 40) == [5, 20, 30, 40]
    assert "earlier checkpoints still take up storage" in capsys.readouterr().err
    assert push("run", 50) == [5, 20, 50]


def test_a_failed_checkpoint_is_a_warning_and_the_next_goes_up(hub, tmp_path, capsys):
    hub.refusals["commit"] = [500]
    uploader = CheckpointUploader("ada/tiny", "checkpoints", private=True)
    for path in (tmp_path / "gone.pth", checkpoint(tmp_path, 10), checkpoint(tmp_path, 20)):
        uploader.submit(path, path.stem)
        uploader.close()
    said = capsys.readouterr().err
    assert "warning: gone.pth is saved, but was not pushed" in said
    assert "warning: checkpoint_step_10.pth is saved, but was not pushed to ada/tiny: Storage quota exceeded" in said
    assert stored(hub, "checkpoints") == {"checkpoint_step_20.pth": b"weights at 20"}
    assert sorted(os.listdir(tmp_path)) == ["checkpoint_step_10.pth", "checkpoint_step_20.pth", "pushed.json"]


def test_closing_can_give_up_on_a_stalled_upload(hub, tmp_path, capsys):
    arrived, go = hub.hold("commit")
    uploader = CheckpointUploader("ada/tiny", "checkpoints", private=True)
    uploader.submit(checkpoint(tmp_path, 10), "Step 10")
    assert arrived.wait(PATIENCE)
    uploader.submit(checkpoint(tmp_path, 20), "Step 20")
    uploader.close(timeout=0)
    assert "did not finish in time" in capsys.readouterr().err
    assert all(thread.daemon for thread in threading.enumerate() if thread.name == "hub-upload")
    go.set()
    uploader.close()
    assert [commit.message for commit in hub.repos["ada/tiny"].commits] == ["Step 10"]
