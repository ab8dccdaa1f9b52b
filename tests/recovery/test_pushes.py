"""A run's uploads through outages and slow links, with the real client and a Hub on loopback."""

import json
import os
from pathlib import Path

import pytest

from argonne.checkpoint.format import list_checkpoints
from argonne.checkpoint.load import read_checkpoint
from argonne.checkpoint.logs import read_log
from argonne.errors import RunFailed, UserError
from argonne.interop.upload import CheckpointUploader
from argonne.job.stored import StoredRun
from argonne.training.divergence import SpikeDetector
from tests.interop.hub_server import serve
from tests.launch.tracked import keep_wandb_offline, read_wandb
from tests.recovery.commands import interrupted, pretrain, tune

PUSH = {"push_to_hub": "ada/tiny", "push_checkpoints": "saves"}
ADDS_A_PARAMETER = """
import torch

def edit_model(model):
    model.blocks[0].mlp = torch.nn.Sequential(model.blocks[0].mlp, torch.nn.PReLU())
"""


@pytest.fixture
def hub(here, monkeypatch, tmp_path_factory):
    with serve(monkeypatch, tmp_path_factory.mktemp("home")) as server:
        yield server


def pushed(hub, branch, name):
    return hub.repos["ada/tiny"].branches[branch][name]


@pytest.mark.parametrize("status", [503, pytest.param(429, marks=pytest.mark.slow)])
def test_an_outage_refuses_a_new_run_but_only_warns_one_that_resumes(hub, capsys, status):
    hub.refusals["create"] = [status]
    with pytest.raises(UserError, match=r"can't be reached.*leave out --push-to-hub"):
        pretrain(**PUSH)
    pretrain()
    interrupted("run")
    hub.refusals["create"] = [status]
    assert pretrain(**PUSH).status == "finished"
    assert "warning: the Hub at" in capsys.readouterr().err
    assert pushed(hub, "main", "model.safetensors") == Path("run/final/model.safetensors").read_bytes()


def test_a_finished_run_makes_the_pushes_that_are_missing_and_no_others(hub):
    flags = PUSH | {"checkpoint_every": 0, "on_exit": "echo $ARGONNE_STATUS $ARGONNE_EXIT_CODE >> ends"}
    for _ in range(2):  # as the run ends, and once it has ended
        hub.refusals["commit"] = [403] * 2
        with pytest.raises(RunFailed, match="The model is only on disk"):
            pretrain(**flags)
    assert not hub.repos["ada/tiny"].commits
    for _ in range(2):
        pretrain(**flags)
        assert [commit.branch for commit in hub.repos["ada/tiny"].commits] == ["saves", "main"]
    assert pushed(hub, "main", "model.safetensors") == Path("run/final/model.safetensors").read_bytes()
    assert pushed(hub, "saves", "checkpoint_step_4.pth") == Path("run/checkpoint_step_4.pth").read_bytes()
    assert Path("ends").read_text().splitlines() == ["failed 1", "failed 1", "finished 0", "finished 0"]


def test_pruning_waits_for_an_upload_and_the_hub_keeps_one_checkpoint(hub, monkeypatch, capsys):
    _, go = hub.hold("branch")
    close, on_disk = CheckpointUploader.close, []

    def let_the_hub_answer(self, timeout):
        on_disk.extend(list_checkpoints(Path("run")))
        go.set()
        close(self, timeout)

    monkeypatch.setattr(CheckpointUploader, "close", let_the_hub_answer)
    pretrain(**PUSH, keep_checkpoints=1, checkpoint_every=1, lr_schedule="cosine")
    assert on_disk == [4, 1] and list(list_checkpoints(Path("run"))) == [4]
    first, last, _ = hub.repos["ada/tiny"].commits
    assert "checkpoint_step_1.pth" in first.files and "checkpoint_step_4.pth" in last.files
    files = ("run/checkpoint_step_4.pth", "run/final/model.safetensors")
    assert set(hub.blobs.values()) == {Path(name).read_bytes() for name in files}
    said = capsys.readouterr().err
    assert "warning" not in said and said.index("so the Hub stores up to") < said.index("starting 1 worker")
    assert not [name for name in os.listdir("run") if name.startswith(".uploading")]


@pytest.mark.slow
def test_an_edited_model_pushes_its_checkpoints_alone_and_retries_only_that(hub, capsys):
    Path("plugin.py").write_text(ADDS_A_PARAMETER)
    with pytest.raises(UserError, match="add --push-checkpoints BRANCH"):
        pretrain(plugin="plugin.py", push_to_hub="ada/tiny")
    hub.refusals["commit"] = [403]
    for commits in ([], ["saves"], ["saves"]):
        assert pretrain(plugin="plugin.py", **PUSH, checkpoint_every=0).exit_code == 0
        assert [commit.branch for commit in hub.repos["ada/tiny"].commits] == commits
    assert pushed(hub, "saves", "checkpoint_step_4.pth") == Path("run/checkpoint_step_4.pth").read_bytes()
    said = capsys.readouterr().err
    assert said.count("starting 1 worker") == 1 and said.count("no final/ to push") == 3
    assert pretrain(plugin="plugin.py", steps=5).step == 5 and not list(Path("run").glob("final*"))


@pytest.mark.slow
def test_the_hub_keeps_its_last_good_checkpoint_through_a_spike(hub, monkeypatch):
    monkeypatch.setattr(SpikeDetector, "bad_steps", property(lambda health: health.seen > 2))
    pretrain(**PUSH)
    for name in ("checkpoint_step_2.pth", "checkpoint_step_4.pth"):
        assert pushed(hub, "saves", name) == Path("run", name).read_bytes() in hub.blobs.values()


def uploads_and_settings(hub, out):
    """The bytes of all that leaves the machine, or that a user would pass on with a model."""
    local = [path for path in Path(out).glob("wandb/**/*") if path.is_file()]
    pushes = [data for commit in hub.repos["ada/tiny"].commits for data in commit.files.values()]
    return b"".join([*pushes, *map(Path.read_bytes, local), Path(out, "config.yaml").read_bytes()])


@pytest.mark.slow
def test_no_text_of_a_fine_tune_s_data_or_of_on_exit_is_stored_or_uploaded(hub, monkeypatch, tmp_path_factory):
    keep_wandb_offline(monkeypatch, tmp_path_factory.mktemp("wandb"))
    import wandb

    rows = ({"prompt": f"XQZ{number}", "completion": "no"} for number in range(4))
    Path("private.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    pretrain(block_size=64)
    tune(**PUSH, data="private.jsonl", track="wandb", sample_every=2, on_exit="true XQZ")
    wandb.teardown()
    assert read_log(Path("tuned"), "samples")[0]["prompt"].startswith("XQZ")
    assert read_wandb(Path("tuned"))[0][2]["samples"] and pushed(hub, "saves", "checkpoint_step_4.pth")
    assert b"XQZ" not in uploads_and_settings(hub, "tuned")


def test_a_released_fine_tune_goes_on_without_the_question_that_it_stored():
    run = Path(__file__).parents[1] / "fixtures/released-0.1.0/lora/run"
    checkpoint = read_checkpoint(min(run.glob("checkpoint_step_*")))
    assert checkpoint.header.settings["sample_prompt"] == "Who?"
    stored = StoredRun(checkpoint, finetune=True, branching=False)
    assert "Who?" not in repr([stored.settings, stored.state])
