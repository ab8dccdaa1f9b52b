import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from argonne.api import fit, load
from argonne.errors import UserError
from argonne.export import main
from argonne.interop.average import average
from argonne.interop.hf_export import write_folder
from argonne.interop.model_card import CardFacts, model_card
from argonne.interop.saved_model import LazyWeights
from tests.inference.models import tiny_model
from tests.interop.hub_server import serve
from tests.interop.models import random_model
from tests.model.models import assert_close


@pytest.fixture
def source(tmp_path):
    tiny_model().save_pretrained(tmp_path / "source")
    return str(tmp_path / "source")


@pytest.fixture
def hub(monkeypatch, tmp_path_factory):
    with serve(monkeypatch, tmp_path_factory.mktemp("home")) as server:
        yield server


@pytest.mark.parametrize("name", ["elsewhere", "source"])
def test_a_model_is_written_in_the_chosen_dtype_even_over_itself(capsys, source, tmp_path, name):
    out = tmp_path / name
    assert main([source, "--out", str(out), "--dtype", "bf16"]) == 0
    assert capsys.readouterr().out == f"{out}\n"
    assert {tensor.dtype for tensor in load_file(out / "model.safetensors").values()} == {torch.bfloat16}
    assert_close(load(out, dtype="bf16")[0].state_dict(), tiny_model().bfloat16().state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(("flags", "private"), [([], True), (["--public"], False)])
def test_a_push_needs_no_folder_and_is_private_unless_told_otherwise(hub, source, tmp_path, flags, private):
    assert main([source, "--push-to-hub", "ada/tiny", *flags]) == 0
    repo = hub.repos["ada/tiny"]
    assert repo.private == private
    assert repo.branches["main"]["model.safetensors"] == (tmp_path / "source/model.safetensors").read_bytes()


@pytest.mark.slow
def test_a_runs_loss_is_in_the_commit_message(hub, tmp_path):
    (tmp_path / "text.txt").write_text("".join(f"Line {number} of the text.\n" for number in range(600)))
    shape = {"n_layer": 1, "n_head": 2, "n_embd": 16, "block_size": 16, "vocab_size": 270}
    metrics = fit(
        **shape, data=tmp_path / "text.txt", out=tmp_path / "run", steps=2, batch_size=2, device="cpu"
    ).metrics
    main([str(tmp_path / "run"), "--push-to-hub", "ada/tiny"])
    commit = hub.repos["ada/tiny"].commits[-1]
    assert f"step 2, loss {metrics[-2]['loss']:.4f}" in commit.message
    assert json.loads(commit.files["config.json"])["vocab_size"] == 270


def test_a_refused_repository_is_found_before_anything_is_written(hub, source, tmp_path):
    with pytest.raises(UserError, match="someone-else"):
        main([source, "--out", str(tmp_path / "out"), "--push-to-hub", "someone-else/tiny"])
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("flags", "message"), [([], "--out PATH"), (["--out", "x", "--public"], "Add --push-to-hub")])
def test_bad_input_is_named(source, flags, message):
    with pytest.raises(UserError, match=message):
        main([source, *flags])


def test_the_generated_card_is_published_and_no_file_of_the_user_s(hub, tmp_path):
    write_folder(random_model(), tmp_path / "source")
    (tmp_path / "out").mkdir()
    for name in ("README.md", "tokenizer_config.json"):
        (tmp_path / "out" / name).write_text("my private notes")
    main([str(tmp_path / "source"), "--out", str(tmp_path / "out"), "--push-to-hub", "ada/tiny", "--public"])
    files = hub.repos["ada/tiny"].branches["main"]
    assert set(files) == {".gitattributes", "README.md", "config.json", "model.safetensors"}
    assert files["README.md"] == (tmp_path / "source/README.md").read_bytes()
    assert (tmp_path / "out/README.md").read_text() == "my private notes"


def test_the_card_has_a_file_s_name_alone_and_as_text():
    settings = {"unfreeze": ["/home/me/spectrum.yaml", "lm_head"], "data": ["/home/me/a\u202etxt.exe"]}
    card = model_card(random_model().config, "float32", False, CardFacts(settings, {}), {})
    assert "| unfreeze | spectrum.yaml, lm_head |" in card and "| data | a&#92;u202etxt.exe |" in card


def relatives(folder, count, **changes):
    """Exports of one model, each with a little noise of its own."""
    base = random_model(**changes)
    names = [str(folder / f"relative-{index}") for index in range(count)]
    for index, name in enumerate(names):
        noise = random_model(seed=index + 1, **changes).weights
        weights = {key: weight + 0.3 * noise[key] for key, weight in base.weights.items()}
        write_folder(replace(base, weights=weights), name)
    return names


def test_several_models_are_averaged(tmp_path):
    names = relatives(tmp_path, 3)
    main([*names, "--out", str(tmp_path / "mean")])
    parts = [load_file(f"{name}/model.safetensors") for name in names]
    expected = {key: torch.stack([part[key] for part in parts]).mean(dim=0) for key in parts[0]}
    assert_close(load_file(tmp_path / "mean/model.safetensors"), expected, atol=1e-6, rtol=0)
    assert "| Average of | relative-0, relative-1, relative-2 |" in (tmp_path / "mean/README.md").read_text()
    with pytest.raises(UserError, match="one of the models to average"):
        main([*names, "--out", names[1]])


def test_a_mean_reads_one_tensor_at_a_time_and_adds_in_fp32():
    read = []

    def model_of(value):
        def tensor(name):
            read.append(name)
            return torch.tensor(value, dtype=torch.bfloat16 if name == "weight" else torch.int64)

        return replace(random_model(), weights=LazyWeights.of(tensor, ["weight", "count"]))

    mean = average([model_of(value) for value in (256, 1, 1, 1, 1)])  # in bf16, 256 + 1 is 256
    assert not read
    assert mean.weights["weight"] == 52 and set(read) == {"weight"}
    assert mean.weights["count"] == 1


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"seed": 9}, "trained apart"),
        ({"rope_theta": 5.0}, r"differ in rope_theta \(137.0 and 5.0\)"),
        ({"n_layer": 3}, "differ in n_layer"),
        ({"tokenizer": tiny_model().tokenizer, "vocab_size": 304}, "differ in the tokenizer"),
    ],
    ids=["seed", "positions", "shape", "tokenizer"],
)
def test_models_that_do_not_belong_together_are_not_averaged(tmp_path, changes, cause):
    write_folder(random_model(**changes), tmp_path / "other")
    with pytest.raises(UserError, match=f"relative-1 and .*other can't be averaged.*{cause}"):
        main([*relatives(tmp_path, 2), str(tmp_path / "other"), "--out", str(tmp_path / "mean")])
    assert not (tmp_path / "mean").exists()
