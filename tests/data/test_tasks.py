import gzip
import json
import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from argonne.data.readers.tasks import Example, load_tasks
from argonne.errors import UserError
from tests.data.readers.dataset_server import serving
from tests.data.task_rows import task_rows, write_rows

OWN = {"query": "Ice is", "choices": ["hot", "cold"], "gold": 1}
PIQA = {"goal": "Open it", "sol1": "pull", "sol2": "sing", "label": 0}
ARC = {"question": "Why?", "choices": {"text": ["So", "No"], "label": ["1", "2"]}, "answerKey": "2"}
WINOGRANDE = {"sentence": "Al met Bo, so _ waved. ", "option1": "Al", "option2": "Bo", "answer": "2"}
HELLASWAG = {
    "activity_label": "Tea",
    "ctx_a": "[header] Brew [title] Boil water",
    "ctx_b": "then Bo",
    "endings": [" pours [step] it", "[substeps] naps"],
    "label": "1",
}


def example(folder, name, row):
    return load_tasks([f"{name}={write_rows(folder / 'rows.jsonl', [row])}"])[0].examples[0]


@pytest.mark.parametrize(
    ("name", "row", "context", "continuations", "gold"),
    [
        ("hellaswag", HELLASWAG, "Tea: Brew. Boil water Then bo", [" pours it", "  naps"], 1),
        ("arc_easy", ARC, "Question: Why?\nAnswer:", [" So", " No"], 1),
        ("piqa", PIQA, "Question: Open it\nAnswer:", [" pull", " sing"], 0),
        ("boolq", {"passage": "P.", "question": "is it", "label": True}, "P.\nQuestion: is it?\nAnswer:", None, 1),
        ("lambada", {"text": "She said\nhello  Bo"}, "She said\nhello ", [" Bo"], 0),
        ("mine", OWN, "Ice is", [" hot", " cold"], 1),
        ("mine", OWN | {"gold": "cold"}, "Ice is", [" hot", " cold"], 1),
        ("mine", OWN | {"query": "Ice?\nAnswer: "}, "Ice?\nAnswer:", [" hot", " cold"], 1),
        ("mine", OWN | {"choices": [" hot", " cold"], "gold": " cold"}, "Ice is", [" hot", " cold"], 1),
        ("mine", OWN | {"query": "Ice?\n"}, "Ice?", ["\nhot", "\ncold"], 1),
        ("mine", {" Query": "1+1=", "CHOICES": [1, 2], "gold": 1.0}, "1+1=", [" 1", " 2"], 1),
    ],
)
def test_a_row_becomes_its_prompt(tmp_path, name, row, context, continuations, gold):
    choices = tuple((context, continuation) for continuation in continuations or [" no", " yes"])
    assert example(tmp_path, name, row) == Example(choices, gold)


def test_winogrande_s_options_are_in_the_context(tmp_path):
    found = example(tmp_path, "winogrande", WINOGRANDE)
    assert found == Example((("Al met Bo, so Al", " waved."), ("Al met Bo, so Bo", " waved.")), 1)
    assert found.text == "Al met Bo, so Bo waved."


@pytest.mark.parametrize(("name", "rows"), task_rows().items(), ids=task_rows())
def test_csv_and_parquet_give_the_task_that_json_lines_does(tmp_path, name, rows):
    pd.DataFrame(rows).to_csv(tmp_path / "rows.csv")
    pd.DataFrame(rows).to_parquet(tmp_path / "rows.parquet")
    expected = load_tasks([f"{name}={write_rows(tmp_path / 'rows.jsonl', rows)}"])
    assert load_tasks([f"{name}={tmp_path}/rows.csv"]) == load_tasks([f"{name}={tmp_path}/rows.parquet"]) == expected


def test_a_file_is_named_by_its_stem(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("Quiz.v2.JSONL.gz").write_bytes(gzip.compress(json.dumps(OWN).encode()))
    items = ["Quiz.v2.JSONL.gz", write_rows(Path("n=1.jsonl"), [OWN]), "other=n=1.jsonl"]
    assert [task.name for task in load_tasks(items)] == ["Quiz.v2", "n=1", "other"]


@pytest.mark.parametrize(
    ("name", "row", "message"),
    [
        ("mine", PIQA, "has no 'query'.*write NAME=FILE"),
        ("piqa", OWN, "has no 'goal'"),
        ("piqa", PIQA | {"label": -1}, "a test split hides its answers"),
        ("piqa", PIQA | {"sol2": None}, "None where text belongs"),
        ("arc_easy", ARC | {"answerKey": "B"}, "labels none of its choices"),
        ("arc_easy", ARC | {"choices": ["So", "No"]}, "two lists"),
        ("winogrande", WINOGRANDE | {"answer": "0"}, "from 1 to 2"),
        ("winogrande", WINOGRANDE | {"sentence": "No blank."}, "has no _"),
        ("lambada", {"text": "word"}, "a last word"),
        ("mine", OWN | {"gold": 2}, "from 0 to 1"),
        ("mine", OWN | {"gold": True}, "from 0 to 1"),
        ("mine", OWN | {"choices": ["1", "2"], "gold": "1"}, "text of one choice and the index of another"),
        ("mine", OWN | {"choices": "['hot' 'cold']"}, "a list of two or more"),
        ("mine", OWN | {"query": "\ud800"}, "not valid Unicode"),
        ("mine", [1], "must be a JSON object.*Repair the row.$"),
    ],
)
def test_a_bad_row_is_named(tmp_path, name, row, message):
    with pytest.raises(UserError, match=f"rows.jsonl, line 1.*{message}"):
        example(tmp_path, name, row)


@pytest.mark.parametrize(
    ("items", "message"),
    [
        (["own.jsonl", "arc-easy"], "Did you mean arc_easy"),
        (["gone.jsonl"], "neither a task nor a file. The tasks are: hellaswag"),
        (["piqa=gone.jsonl"], "no file matches gone.jsonl"),
        (["own.jsonl", "own=empty.jsonl"], "two tasks are named 'own'"),
        (["empty.jsonl"], "has no rows"),
        (["piqa=."], "is a folder"),
    ],
)
def test_a_bad_task_is_named(tmp_path, monkeypatch, items, message):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "own.jsonl", [OWN])
    write_rows(tmp_path / "empty.jsonl", [])
    with pytest.raises(UserError, match=message):
        load_tasks(items)


FROM_THE_HUB = """
import dataclasses, datasets
from argonne.data.readers import tasks

datasets.config.USE_PARQUET_EXPORT = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
for name in ("arc_easy", "arc_challenge"):
    known = tasks._BUILT_IN[name]
    tasks._BUILT_IN[name] = dataclasses.replace(known, dataset=known.dataset.replace("allenai/ai2_arc", "owner/name"))
print(tasks.load_tasks(["arc_easy", "arc_challenge"]))
try:
    tasks.load_tasks(["piqa"])
except tasks.UserError as error:
    print(error)
"""


@pytest.mark.slow
def test_a_task_s_config_and_split_come_from_a_hub_and_then_from_the_cache(tmp_path):
    card, items = "---\nconfigs:\n", []
    for seed, (name, config) in enumerate({"arc_easy": "ARC-Easy", "arc_challenge": "ARC-Challenge"}.items()):
        (folder := tmp_path / "repo" / config).mkdir(parents=True)
        card += f"- config_name: {config}\n  data_files:\n"
        for count, split in enumerate(("train", "validation", "test"), 1):
            pd.DataFrame(task_rows(count, seed)[name]).to_parquet(folder / f"{split}.parquet")
            card += f"  - {{split: {split}, path: {config}/{split}.parquet}}\n"
        items.append(f"{name}={folder}/test.parquet")
    (tmp_path / "repo/README.md").write_text(card + "---\n")

    def load(endpoint):
        hub = {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "0"}
        command = [sys.executable, "-c", FROM_THE_HUB]
        done = subprocess.run(command, env=os.environ | hub, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr
        found, error = done.stdout.splitlines()
        assert found == str(load_tasks(items))
        assert "baber/piqa" in error and error.endswith("piqa=FILE.")

    with serving(tmp_path / "repo") as endpoint:
        load(endpoint)
    load(endpoint)
