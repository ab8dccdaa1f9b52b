import os
import re
import shutil
from collections import ChainMap
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from packaging.requirements import Requirement
from safetensors.torch import save_file

from argonne import load
from argonne.checkpoint.format import FORMAT_VERSION, list_checkpoints, prune, shard_suffix
from argonne.checkpoint.load import Damaged, card_facts, newest_checkpoint, open_model, read_checkpoint, verify
from argonne.checkpoint.parts import join_parts, read_share
from argonne.checkpoint.save import AsyncSaver
from argonne.errors import UserError
from argonne.launch.run import run_from_keywords
from argonne.parallel.control import ControlGroup
from tests.runs import column, rows, train

RUN = Path(__file__).parents[1] / "fixtures" / "run-v1"


@pytest.fixture(scope="module")
def stored():
    return read_checkpoint(RUN / "run" / "checkpoint_step_2.pth")


def save(stored, out, step, sharded):
    saver = AsyncSaver(out, ControlGroup(), 0, sharded)
    saver.save(replace(stored.header, step=step), stored.weights, stored.optimizer, lambda path: None)
    saver.wait()
    return list_checkpoints(out)[step]


@pytest.mark.parametrize("sharded", [False, True])
@given(place=st.floats(0, 1, exclude_max=True), bit=st.integers(0, 7), which=st.integers(0, 2))
def test_a_flipped_bit_is_noticed_or_harmless(stored, tmp_path_factory, sharded, place, bit, which):
    path = save(stored, tmp_path_factory.mktemp("flip"), 2, sharded)
    file = sorted(path.iterdir())[which] if sharded else path
    content = bytearray(file.read_bytes())
    content[int(place * len(content))] ^= 1 << bit
    file.write_bytes(content)
    try:
        found = verify(read_checkpoint(path))
    except Damaged:
        return
    assert found.header == stored.header  # the bit was in the zip's padding
    torch.testing.assert_close({**found.weights, **found.optimizer}, stored.weights | stored.optimizer, atol=0, rtol=0)


def test_a_truncated_checkpoint_is_passed_over_and_kept(stored, tmp_path, capsys):
    good, cut = (save(stored, tmp_path, step, sharded=False) for step in (10, 20))
    os.truncate(cut, 5000)
    assert newest_checkpoint(tmp_path).path == good
    assert "checkpoint_step_20.pth is damaged" in capsys.readouterr().err
    assert (tmp_path / "checkpoint_step_20.pth.damaged").stat().st_size == 5000

    os.truncate(good, 5000)
    with pytest.raises(Damaged, match="no intact checkpoint"):
        newest_checkpoint(tmp_path)
    assert good.exists()


def test_generating_does_not_read_the_optimizer_s_state(stored, tmp_path):
    path = save(stored, tmp_path, 2, sharded=False)
    moment = stored.optimizer["embedding.tokens.weight/exp_avg"].numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(moment, bytes(len(moment))))
    assert load(path)[0].config == stored.header.config
    with pytest.raises(Damaged):
        verify(read_checkpoint(path))


def test_a_pickle_that_would_run_code_is_refused(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"format_version": 1, "weights": Trap()}, tmp_path / "trap.pth")
    with pytest.raises(UserError, match="could run code"):
        load(tmp_path / "trap.pth")
    assert not (tmp_path / "ran").exists()


def test_a_newer_format_is_refused(stored, tmp_path):
    torch.save(
        torch.load(stored.path, weights_only=True) | {"format_version": FORMAT_VERSION + 1}, tmp_path / "new.pth"
    )
    with pytest.raises(UserError, match="Upgrade"):
        load(tmp_path / "new.pth")


def test_a_hugging_face_folder_may_have_a_manifest_of_its_own(tmp_path):
    folder = shutil.copytree(RUN.with_name("export"), tmp_path / "model")
    expected = open_model(folder).config
    (folder / "manifest.json").write_text('{"owner": "ada"}')
    assert open_model(folder).config == expected


def test_a_model_card_ignores_another_program_s_metrics_beside_the_checkpoint(stored, tmp_path):
    copied = replace(stored, path=tmp_path / stored.path.name)
    expected = card_facts(copied)
    (tmp_path / "metrics.jsonl").write_text('{"step": 2, "loss": 99}\n')
    assert card_facts(copied) == expected


def test_pruning_keeps_the_newest_and_the_spared(stored, tmp_path):
    for step in (1, 2, 3, 10, 20):
        save(stored, tmp_path, step, sharded=step == 3)
    prune(tmp_path, 2, {2})
    assert sorted(os.listdir(tmp_path)) == [f"checkpoint_step_{step}.pth" for step in (10, 2, 20)]


@pytest.mark.parametrize(
    ("version", "name"),
    [(1, "checkpoint_step_2.pth"), (1, "checkpoint_step_4"), (2, "checkpoint_step_4"), (3, "checkpoint_step_4")],
)
def test_a_run_in_each_format_goes_on_as_it_did(tmp_path, version, name):
    """Each fixture is a six-step run, less its last checkpoint. Step 4 is two workers' shards: of stages, tp or ep."""
    fixture = RUN.with_name(f"run-v{version}")
    out = shutil.copytree(fixture / "run", tmp_path / "run")
    if name.endswith(".pth"):
        shutil.rmtree(out / "checkpoint_step_4")
    alone = {"pp": 1, "tp": 1, "ep": 1}
    run_from_keywords(
        config=out / "config.yaml", out=out, data=[RUN / "text.txt"], cache_dir=tmp_path / "cache", **alone
    )
    assert rows(out, "events")[-1]["detail"] == f"going on from {name}"
    assert column(out, "loss") == pytest.approx(column(fixture / "run", "loss"), abs=1e-4)


def test_init_from_starts_where_the_model_was(tmp_path, stored):
    shape = {name: getattr(stored.header.config, name) for name in ("n_layer", "n_embd", "n_head", "vocab_size")}
    flags = shape | {"init_from": stored.path, "steps": 1, "lr": 1e-9, "block_size": 8, "eval_tokens": 40}
    train(RUN / "text.txt", tmp_path, **flags)
    torch.testing.assert_close(read_checkpoint(tmp_path / "checkpoint_step_1.pth").weights, stored.weights)
    with pytest.raises(UserError, match="--n-layer is 5, but the starting model's is 1"):
        train(RUN / "text.txt", tmp_path / "other", **flags | {"n_layer": 5})


@given(data=st.data(), dim=st.integers(0, 1))
def test_any_share_of_a_tensor_in_uneven_parts_is_that_slice_of_the_whole(tmp_path_factory, data, dim):
    whole, folder = torch.arange(70.0).view(7, 10), tmp_path_factory.mktemp("parts")
    for index, shard in enumerate(whole.chunk(3, dim)):
        for part, piece in enumerate(shard.tensor_split([2, 2, 5])):
            save_file({f"w{shard_suffix(dim, index)}": piece.contiguous()}, folder / f"weights-{part}{index}")
    weights, _ = join_parts(sorted(folder.iterdir()))
    box = tuple(slice(*sorted(data.draw(st.tuples(*[st.integers(0, size)] * 2)))) for size in whole.shape)
    assert torch.equal(read_share(ChainMap({}, weights), "w", lambda tensor: tensor[box]), whole[box])
    assert torch.equal(weights["w"], whole)


def test_no_safetensors_that_holds_the_gil_while_it_saves_can_be_installed():
    (line,) = re.findall(r'"(safetensors.*?)"', (Path(__file__).parents[2] / "pyproject.toml").read_text())
    assert list(Requirement(line).specifier.filter(["0.7.0", "0.8.0"])) == ["0.8.0"]
