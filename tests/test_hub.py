"""The real huggingface_hub client, against a small Hub on loopback."""

import socket

import pytest
import torch
from huggingface_hub import constants
from transformers import AutoModelForCausalLM

import argonne.hf  # noqa: F401
from argonne.data.tokenizer.files import load_tokenizer
from argonne.errors import ArgonneError, UserError
from argonne.hub import fetch_folder
from argonne.interop import hf_export
from argonne.interop.hf_import import import_model
from argonne.interop.hf_weights import to_hf_weights
from tests.interop.download_server import REPO, Hub, point_at, publish, serve, sha1
from tests.interop.models import (
    ORIGINAL,
    assert_logits,
    assert_same_weights,
    original_expected,
    random_model,
    write_original_folder,
)


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with serve(monkeypatch, tmp_path / "cache") as server:
        yield server


@pytest.fixture(params=["refusing", "silent", "offline mode"])
def cut_the_network(request, monkeypatch):
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))

        def cut():
            point_at(monkeypatch, port.getsockname()[1])
            if request.param == "silent":
                port.listen()
                monkeypatch.setattr("argonne.hub.PATIENCE_S", 0.2)
            monkeypatch.setattr(constants, "HF_HUB_OFFLINE", request.param == "offline mode")

        yield cut


def downloaded(hub):
    return {path.rpartition("/")[2] for path in hub.asked if "/resolve/" in path}


def test_a_local_folder_wins_over_a_hub_id(hub, tmp_path):
    (tmp_path / REPO).mkdir(parents=True)
    assert fetch_folder(REPO, ["*"]).absolute() == tmp_path / REPO
    assert hub.asked == []


@pytest.mark.parametrize(
    ("typo", "hint"),
    [
        ("pretraind", "Did you mean pretrained?"),
        ("pretrained/finl", "Did you mean pretrained/final?"),
        ("runs/checkpoint_step_3.pth", "no file or folder"),
        ("./runs/final", "no file or folder"),
        ("runs/a/final", "no file or folder"),
        ("runs/final/", "no file or folder"),
        ("runs/a--b", "no file or folder"),
        ("~no-such-user/final", "no file or folder"),
        ("bert-base-uncased", "owner/name"),
        ("", "no file or folder"),
        pytest.param("a" * 5000, "no file or folder", id="too long"),
    ],
)
def test_a_mistyped_path_never_reaches_the_hub(typo, hint, hub, tmp_path):
    (tmp_path / "pretrained" / "final").mkdir(parents=True)
    for open_it in (import_model, load_tokenizer):
        with pytest.raises(UserError) as error:
            open_it(typo)
        assert hint in str(error.value)
    assert hub.asked == []


def test_a_revision_picks_the_hub_over_a_local_folder_of_the_owners_name(tmp_path):
    (tmp_path / "ada").mkdir()
    with pytest.raises(UserError, match=f"{REPO}@main"):
        fetch_folder(REPO, ["*.json"])
    assert (fetch_folder(f"{REPO}@main", ["*.json"]) / "a.json").read_text() == "new"


def test_only_what_matches_is_downloaded_with_one_line_said(hub, capfd):
    assert (fetch_folder(REPO, ["*.json"]) / "a.json").read_text() == "new"
    assert downloaded(hub) == {"a.json"}
    assert capfd.readouterr() == ("", f"Downloading {REPO} from the Hugging Face Hub\n")


def test_revisions():
    assert (fetch_folder(f"{REPO}@v1", ["*.json"]) / "a.json").read_text() == "old"
    assert (fetch_folder(REPO, ["*.json"], sha1(b"v1")) / "a.json").read_text() == "old"
    with pytest.raises(UserError, match="Give one"):
        fetch_folder(f"{REPO}@v1", ["*.json"], "main")


@pytest.mark.parametrize(("name", "said"), [("ada/other", "Check the spelling"), (f"{REPO}@v2", "revision")])
def test_what_the_hub_doesnt_have(name, said):
    with pytest.raises(UserError, match=said):
        fetch_folder(name, ["*"])


@pytest.mark.parametrize(("error", "said"), [((403, "GatedRepo"), "Accept its terms"), ((400, ""), "again")])
def test_a_download_that_the_hub_refuses(error, said, monkeypatch):
    monkeypatch.setattr(Hub, "download_error", error)
    with pytest.raises(ArgonneError, match=said):
        fetch_folder(REPO, ["*"])


def test_a_miss_without_a_network_says_what_to_do(cut_the_network):
    cut_the_network()
    with pytest.raises(UserError, match=r"can't be reached.*--dry-run"):
        fetch_folder(REPO, ["*"])


def test_a_model_that_was_opened_once_opens_without_a_network(hub, cut_the_network, tmp_path, monkeypatch):
    model = random_model(tokenizer=load_tokenizer(ORIGINAL / "bpe_tokenizer"))
    monkeypatch.setattr(hf_export, "SHARD_BYTES", 60_000)
    hf_export.write_folder(model, tmp_path / "model")
    publish(hub, tmp_path / "model")
    hub.branches["main"] |= {"pytorch_model.bin": b"the same again", "modeling.py": b"code"}
    import_model(REPO)
    assert not downloaded(hub) & {"pytorch_model.bin", "modeling.py"}
    cut_the_network()
    assert_same_weights(import_model(REPO), model)
    assert load_tokenizer(REPO) == model.tokenizer


def test_a_cached_tokenizer_is_not_taken_for_a_cached_model(hub, cut_the_network, tmp_path):
    hf_export.write_folder(random_model(tokenizer=load_tokenizer(ORIGINAL / "bpe_tokenizer")), tmp_path / "model")
    publish(hub, tmp_path / "model")
    load_tokenizer(REPO)
    assert "model.safetensors" not in downloaded(hub)
    cut_the_network()
    with pytest.raises(UserError, match="can't be reached"):
        import_model(REPO)


def test_a_model_that_we_cant_run_is_refused_before_its_weights_are_downloaded(hub):
    hub.branches["main"] = {"config.json": b'{"model_type": "mamba"}', "model.safetensors": b"large"}
    with pytest.raises(UserError, match="mamba"):
        import_model(REPO)
    assert downloaded(hub) == {"config.json"}


def test_a_repo_that_has_only_a_pickle(hub, tmp_path):
    hf_export.write_folder(model := random_model(), tmp_path / "model")
    (tmp_path / "model" / "model.safetensors").unlink()
    torch.save(dict(to_hf_weights(model.config, model.weights)), tmp_path / "model" / "pytorch_model.bin")
    publish(hub, tmp_path / "model")
    assert_same_weights(import_model(REPO), model)


def test_the_auto_classes_load_an_original_model_by_its_id(hub, tmp_path):
    publish(hub, write_original_folder(tmp_path / "model"))
    expected = original_expected()
    model = AutoModelForCausalLM.from_pretrained(REPO, cache_dir=tmp_path / "elsewhere")
    assert_logits(model(expected["input_ids"]).logits, expected["logits"])
    assert list((tmp_path / "elsewhere").rglob("model.safetensors"))
