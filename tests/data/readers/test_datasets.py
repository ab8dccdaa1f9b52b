import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from argonne import hub
from argonne.errors import UserError
from tests.data.readers.dataset_server import serving
from tests.data.samples import (
    held_out,
    ids_of,
    own_tokenizer,
    prepare,
    read_documents,
    some_documents,
    stored_ids,
    take,
    targets_of,
)

CARD = """---
configs:
- config_name: en
  default: true
  data_files:
  - {split: train, path: en/train-*}
  - {split: validation, path: en/validation-*}
- config_name: fr
  data_files:
  - {split: train, path: fr/train-*}
---
"""
SCRIPT = """
import datasets
from argonne import hub
from tests.data.samples import *

datasets.config.USE_PARQUET_EXPORT = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
hub.PATIENCE_S = {patience}
try:
    corpus, tokenizer = prepare({item!r}, using=own_tokenizer(), streaming={streaming})
except hub.UserError as error:
    print(error)
else:
    epoch = [batch for batch, _ in take(corpus, tokenizer, corpus.sequences_per_epoch(8))]
    print(sorted(targets_of(epoch) + held_out(corpus, tokenizer)))
"""
SHARDS = {"en/train-0": 1, "en/train-1": 2, "en/validation-0": 3, "fr/train-0": 4}


@pytest.fixture
def datasets(tmp_path, monkeypatch, cache):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    return datasets


@pytest.fixture
def repo(tmp_path, datasets):
    for name, seed in SHARDS.items():
        (path := tmp_path / f"repo/{name}.parquet").parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table({"text": some_documents(8, seed)}), path)
    (tmp_path / "repo/README.md").write_text(CARD)
    return tmp_path / "repo"


def test_a_saved_dataset_gives_its_rows_and_nothing_else(tmp_path, datasets):
    rows = datasets.Dataset.from_dict({"text": ["a", "b", "c"]})
    rows.save_to_disk(tmp_path / "one", num_shards=2)
    assert read_documents(tmp_path / "one/*") == ["a", "b", "c"]
    datasets.load_from_disk(tmp_path / "one").map(lambda row: {"text": "cached"})
    datasets.DatasetDict(test=rows.select([0]), train=rows).save_to_disk(tmp_path / "splits")
    assert read_documents(tmp_path / "one") == read_documents(tmp_path / "splits") == ["a", "b", "c"]
    next(tmp_path.glob("one/data-00001*")).unlink()
    with pytest.raises(UserError, match="missing from its dataset"):
        read_documents(tmp_path / "one")


@pytest.mark.parametrize(
    ("choice", "seeds"), [("", [1, 2]), (":split=validation", [3]), (":config=fr:split=train", [4])]
)
def test_a_config_and_a_split_are_stored_or_streamed(repo, choice, seeds, capfd):
    tokenizer = own_tokenizer()
    ids = ids_of([text for seed in seeds for text in some_documents(8, seed)], tokenizer)
    assert stored_ids(prepare(f"hf://{repo}{choice}", using=tokenizer)[0]) == ids
    stream, _ = prepare(f"hf://{repo}{choice}", using=tokenizer, streaming=True)
    epoch = take(stream, tokenizer, stream.sequences_per_epoch(8))
    assert sorted(targets_of([batch for batch, _ in epoch]) + held_out(stream, tokenizer)) == sorted(ids)
    assert all(line.startswith("tokeniz") for line in capfd.readouterr().err.splitlines())


@pytest.mark.parametrize("streaming", [False, True])
def test_a_wrong_choice_is_answered_with_the_right_ones(repo, streaming):
    for choice, message in {
        ":split=test": "train, validation",
        ":config=de": "'en', 'fr'",
        ":splt=a": "Write hf://",
    }.items():
        with pytest.raises(UserError, match=message):
            prepare(f"hf://{repo}{choice}", streaming=streaming)


def test_a_local_dataset_is_read_again_when_edited_or_elsewhere(repo, tmp_path):
    assert read_documents(f"hf://{repo}:config=fr") == some_documents(8, 4)
    other = shutil.copytree(repo, tmp_path / "elsewhere/repo")
    for folder, text in {repo: "edited", other: "other"}.items():
        pq.write_table(pa.table({"text": [text]}), folder / "fr/train-0.parquet")
        assert read_documents(f"hf://{folder}:config=fr") == [text]


@pytest.mark.parametrize("name", ["c++", "Computer Science"])
def test_a_config_may_have_any_name(repo, name):
    (repo / "README.md").write_text(CARD.replace("config_name: fr", f"config_name: {name}"))
    assert read_documents(f"hf://{repo}:config={name}:split=train") == some_documents(8, 4)


@pytest.mark.parametrize(
    ("setting", "name", "content"),
    [
        ("filters: [[text, '==', a]]", "a.parquet", None),
        ("column_names: [text]", "a.csv", "a\n"),
        ("field: things", "a.json", '{"things": [{"text": "a"}]}'),
    ],
)
def test_a_card_s_setting_is_applied_to_a_download_and_refused_for_a_stream(repo, setting, name, content):
    (repo / name).write_text(content) if content else pq.write_table(pa.table({"text": ["a", "b"]}), repo / name)
    (repo / "README.md").write_text(f"---\nconfigs:\n- config_name: default\n  data_files: {name}\n  {setting}\n---\n")
    assert read_documents(f"hf://{repo}") == ["a"]
    with pytest.raises(UserError, match=f"its card sets .*{setting.partition(':')[0]}"):
        prepare(f"hf://{repo}", streaming=True)


def test_a_resume_does_not_ask_for_the_dataset(repo, monkeypatch):
    known, tokenizer = prepare(f"hf://{repo}")
    monkeypatch.delattr(hub, "_open_dataset")
    assert prepare(f"hf://{repo}", using=tokenizer, known=known)[0] == known


@pytest.fixture
def run_against(tmp_path, monkeypatch):
    """In a process of its own, since the client reads its address on import. Nothing else is contacted."""

    def run(endpoint, item, streaming=False, patience=60):
        for name, value in {"HF_ENDPOINT": endpoint, "HF_HOME": tmp_path / "home", "HF_HUB_OFFLINE": 0}.items():
            monkeypatch.setenv(name, str(value))
        command = [sys.executable, "-c", SCRIPT.format(item=item, streaming=streaming, patience=patience)]
        done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True, timeout=120)
        assert all(line.startswith(("fetching", "tokeniz")) for line in done.stderr.splitlines()), done.stderr
        return done.stdout.strip()

    return run


@pytest.mark.slow
def test_a_hub_that_never_answers_is_given_up_on(run_against):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        said = run_against(f"http://127.0.0.1:{silent.getsockname()[1]}", "hf://datasets/owner/name", patience=0.2)
    assert "is not cached, and can't be fetched from the Hub" in said


@pytest.mark.slow
def test_a_dataset_on_a_hub_is_streamed_or_fetched_and_then_found_offline(repo, run_against):
    item, ids = "hf://datasets/owner/name@v1:config=fr", str(sorted(ids_of(some_documents(8, 4), own_tokenizer())))
    with serving(repo) as endpoint:
        assert run_against(endpoint, item, streaming=True) == ids
        assert run_against(endpoint, item) == ids
        assert "has no revision 'v2'" in run_against(endpoint, "hf://datasets/owner/name@v2")
        assert "Check the name" in run_against(endpoint, "hf://datasets/owner/other")
    assert run_against(endpoint, item) == ids
    assert "is not of revision=main" in run_against(endpoint, "hf://datasets/owner/name:config=fr")
    assert "is not of config=default" in run_against(endpoint, "hf://datasets/owner/name@v1")
    assert "Drop --streaming" in run_against(endpoint, item, streaming=True)
