"""The docs' links, and their commands and examples, run as written on a text so short that `auto` ends in seconds."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pytest
import yaml

from argonne.launch.run import run_from_keywords
from tests.interop.tiny_bases import save_base
from tests.runs import TINY, as_arguments, column, rows, write_text

ROOT = Path(__file__).parents[1]
MANUAL = sorted((ROOT / "docs").glob("*.md"))


def shell(script, folder, **environment):
    path = os.pathsep.join([str(folder / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "CUDA_VISIBLE_DEVICES": ""} | environment
    return subprocess.run(["bash", "-ec", script], cwd=folder, env=environment, capture_output=True, text=True)


def code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.slow
def test_the_readme_s_commands(tmp_path):
    (tmp_path / "data").mkdir()
    table = pa.table({"text": write_text(tmp_path / "story.txt", sentences=40).read_text().splitlines()})
    with pa.ipc.new_stream(tmp_path / "data" / "story.arrow", table.schema) as writer:
        writer.write_table(table)
    for name in ("tools", "examples"):
        (tmp_path / name).symlink_to(ROOT / name)

    install, *blocks = code_blocks("README.md", "bash")
    assert install.startswith("pip install .")  # test_install.py's job
    result = shell("".join(blocks), tmp_path)
    assert result.returncode == 0, result.stderr
    assert "Long long time ago, " in result.stdout and "Warning" not in result.stderr
    for made in ("pretrained/final", "run/final", "report.html", "finetuned/adapter", "my-model/model.safetensors"):
        assert (tmp_path / made).exists()


@pytest.mark.slow
def test_the_tutorial_goes_from_text_to_a_chat(tmp_path):
    (tmp_path / "text").mkdir()
    write_text(tmp_path / "text" / "story.txt", sentences=40)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "tutorial.py").write_text("".join(code_blocks("docs/tutorial.md", "python")))

    result = shell("".join([*code_blocks("docs/tutorial.md", "bash"), "python tutorial.py"]), tmp_path)
    assert result.returncode == 0, result.stderr
    assert "Long long time ago, " in result.stdout and "Warning" not in result.stderr
    (answer,) = code_blocks("docs/tutorial.md", "text")
    assert answer in result.stdout
    for made in ("base/final", "report.html", "my-model/model.safetensors"):
        assert (tmp_path / made).exists()


def sweep_script(folder, story, mark):
    """The docs' sweep that has this mark, with a tiny base.yaml for it."""
    (folder / "base.yaml").write_text(yaml.safe_dump(TINY | {"data": [str(story)], "n_layer": 1, "compile": False}))
    (script,) = (block for block in code_blocks("docs/training.md", "bash") if mark in block)
    return script


def assert_three_groups_of_two_seeds(folder):
    runs = json.loads(shell("argonne report sweep/* --json", folder).stdout)
    assert {run["status"] for run in runs} == {"finished"}
    groups = {run["group"]["rank"]: run["group"]["runs"] for run in runs}
    assert [sorted(groups[rank]) for rank in (1, 2, 3)] == [[f"{lr}e-3-0", f"{lr}e-3-1"] for lr in (8, 4, 2)]
    assert runs[0]["group"]["edges"] == {"lr": "highest"}


@pytest.mark.slow
def test_the_sweep_s_loop(story, tmp_path):
    result = shell(sweep_script(tmp_path, story, "argonne report sweep"), tmp_path, ARGONNE_CACHE=str(tmp_path / "new"))
    assert "The best --lr is 0.008, at the grid's edge" in result.stdout, result.stderr
    assert_three_groups_of_two_seeds(tmp_path)


@pytest.mark.slow
def test_continued_pretraining_has_a_curve_for_the_domain_and_one_for_general_text(tmp_path):
    save_base(tmp_path / "allenai" / "OLMo-2-0425-1B", "olmo2")  # a path that exists is no Hub id
    for seed, name in enumerate(("domain", "general", "domain-val", "general-val")):
        (tmp_path / name).mkdir()
        write_text(tmp_path / name / "story.txt", sentences=100, seed=seed)

    (script,) = (block for block in code_blocks("docs/training.md", "bash") if "--init-from" in block)
    result = shell(script, tmp_path)
    assert result.returncode == 0, result.stderr
    first, *_, last = (row for row in rows(tmp_path / "adapted") if "val_loss" in row)
    assert (first["step"], len(first["sources"])) == (0, 2)
    for name, source in last["sources"].items():
        assert source["val_loss"] < first["sources"][name]["val_loss"]
        assert name in (tmp_path / "report.html").read_text()
    assert (tmp_path / "adapted" / "adapter").exists()


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def broken_links(page):
    for link in re.findall(r"\]\((?!http)(.*?)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / (path or page.name)
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield link


def test_every_link_in_the_docs_leads_somewhere():
    pages = [*MANUAL, ROOT / "README.md", ROOT / "CHANGELOG.md"]
    assert [(page.name, link) for page in pages for link in broken_links(page)] == []


def test_the_link_check_notices_a_missing_page_or_heading(tmp_path):
    (tmp_path / "b.md").write_text("## `fit(x)`, again\n```bash\n# comment\n```\n")
    links = ["#here", "b.md", "b.md#fitx-again", "#gone", "c.md", "b.md#here", "b.md#comment"]
    (tmp_path / "a.md").write_text("# Here\n" + " ".join(f"[text]({link})" for link in links))
    assert list(broken_links(tmp_path / "a.md")) == ["#gone", "c.md", "b.md#here", "b.md#comment"]


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in MANUAL if f"](docs/{page.name})" not in readme] == []


def test_the_example_of_changing_the_model():
    names = {}
    exec(code_blocks("docs/extending.md", "python")[-1], names)
    assert [shape[1] for shape in names["shapes"]] == [8, 9, 1]
    assert all(block.mlp.gain.grad.any() for block in names["model"].blocks)


def test_the_small_corpus_recipe(story, tmp_path):
    run_from_keywords(config=ROOT / "examples" / "small-corpus.yaml", data=[story], out=tmp_path, steps=8, device="cpu")
    first, *_, last = column(tmp_path, "loss").values()
    assert last < first


@pytest.mark.parametrize(("limit", "requeued"), [([], False), (["--time-limit", "1s"], True)])
def test_the_slurm_script_requeues_a_run_that_stopped(story, tmp_path, limit, requeued):
    """SLURM's two programs are stand-ins. test_cluster.py runs the tasks that srun would start."""
    (tmp_path / "bin").mkdir()
    for name, body in (("srun", 'while [[ $1 == --* ]]; do shift; done; exec "$@"'), ("scontrol", 'echo "$@" > asked')):
        (tmp_path / "bin" / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    words = [ROOT / "examples" / "slurm.sh", "--data", story, *as_arguments(TINY), *limit]
    result = shell(" ".join(map(str, words)), tmp_path, SLURM_JOB_ID="12", SLURM_JOB_END_TIME=str(2**32))
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "pretrained" / "final").exists() != requeued
    assert [path.read_text() for path in tmp_path.glob("asked")] == ["requeue 12\n"] * requeued
    assert ("took no step" in result.stderr) == requeued
