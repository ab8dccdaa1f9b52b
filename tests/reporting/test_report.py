"""`argonne report`, from a run's files to the page."""

import json
import os
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from argonne.errors import UserError
from argonne.report import main
from argonne.reporting.page import render_page
from argonne.reporting.runs import Run, read_runs
from argonne.reporting.sweep import Sweep

FIXTURE = Path(__file__).parents[1] / "fixtures" / "reported_run"
MARKUP = "</title></svg></pre><img src=x>\"'{{7*7}}&lt;"


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.texts, self.rows = set(), set(), [], []
        self.cell = False
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)
        if tag == "tr":
            self.rows.append([])
        if tag in ("td", "th"):
            self.rows[-1].append("")
            self.cell = True

    def handle_endtag(self, tag):
        self.cell &= tag not in ("td", "th")

    def handle_data(self, text):
        self.texts.append(text.strip())
        if self.cell:
            self.rows[-1][-1] += text


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(FIXTURE, tmp_path / "tiny")


def report(*folders):
    assert main([*map(str, folders)]) == 0
    return Page(Path("report.html").read_text(encoding="utf-8"))


def append(path, *rows):
    with path.open("a", encoding="utf-8") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def test_the_page_shows_the_whole_run(folder, capsys):
    page = report(folder)
    assert ["tiny", "unfinished", "30", "3K", "3.5", "3.75", "2.5", "400", "3 GB", "17s"] in page.rows
    assert {"Loss", "Validation", "Learning rate", "Gradient norm", "Speed", "Memory", "web"} <= set(page.texts)
    assert {"50% idle", "25% idle", "stage 1, weight gradients: 250 ms", "a.txt, b.txt"} <= set(page.texts)
    assert "tiny, step 20: 4\ntiny (validation), step 20: 4.25" in page.texts
    assert ["tiny", "10", "stop", "time limit"] in page.rows
    assert any("tiny, step 10: stop. time limit" in text for text in page.texts)
    assert page.rows[-2:] == [["30", "The café\nis open"], ["20", "The the the"]]
    assert capsys.readouterr() == ("report.html\n", "")


def test_the_command_needs_no_torch_and_the_page_no_network(folder):
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "argonne.report", folder], capture_output=True)
    assert done.returncode == 0
    assert not re.search(rb"\| +(torch|matplotlib|numpy)\n", done.stderr)
    assert not re.search(r"https?:|url\(|@import|src=|href=|<script", Path("report.html").read_text(encoding="utf-8"))


def test_status(folder):
    (folder / "run.json").write_text('{"finished_step": 30}')
    assert Run(folder, "").status == "finished"
    append(folder / "metrics.jsonl", {"step": 40, "loss": 3.0})
    assert Run(folder, "").status == "unfinished"
    append(folder / "events.jsonl", {"step": 40, "event": "stop"})
    assert Run(folder, "").status == "stopped"


def test_runs_side_by_side_show_their_differences_under_distinct_names(folder, tmp_path):
    other = shutil.copytree(folder, tmp_path / "again" / "tiny")
    (other / "config.yaml").write_text("data: [a.txt, b.txt]\nlr: 0.003\nsteps: 30\ncompile: false\nout: there")
    rows = report(folder, other, "tiny/").rows
    start = rows.index(["Setting", f"{tmp_path.name}/tiny", "again/tiny"])
    assert rows[start + 1 : start + 4] == [["lr", "0.001", "0.003"], ["pp", "2", "–"], ["compile", "–", "false"]]
    assert rows[start + 4][0] == "Run"


@pytest.fixture
def sweep(folder):
    """Runs in the order that they are named. The best has the worst loss per token, as a larger vocabulary gives."""
    piqa = {"tasks": {"piqa": {"acc": 0.625, "acc_norm": 0.5, "examples": 8}}}
    ends = {"blown": (0.1, None, None, {}), "fair": (0.001, 3.0, 2.0, {}), "best": (0.01, 4.0, 1.5, piqa)}
    for name, (lr, loss, bpb, tasks) in ends.items():
        shutil.copytree(folder, name)
        Path(name, "config.yaml").write_text(f"steps: 40\nlr: {lr}\nout: {name}")
        append(Path(name, "metrics.jsonl"), {"step": 40, "val_loss": loss, "val_bpb": bpb} | tasks)
    return list(ends)


def test_several_runs_are_ranked_with_the_settings_that_differ(sweep, capsys):
    page = report(*sweep)
    assert capsys.readouterr().out.splitlines() == [
        "Rank  Run    Status      Step  Tokens  Val. loss   Bits/byte   piqa acc / norm  lr",
        "1     best   unfinished  40    3K      4           1.5         0.625 / 0.500    0.01",
        "2     fair   unfinished  40    3K      3           2           –                0.001",
        "–     blown  unfinished  40    3K      not finite  not finite  –                0.1",
        "",
        "With 3 runs not finished, the ranking goes by the latest validation.",
        "",
        "report.html",
    ]
    assert [row[-1] for row in page.rows[4:8]] == ["piqa acc / norm", "0.625 / 0.500", "–", "–"]
    assert {"piqa", "acc_norm", "best, step 40: 0.625", "best, step 40: 0.5"} <= set(page.texts)


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        ("data: [a]", "data: [a, b]\nmix: [1, 3]", False),
        ("data: [a]\nval_data: [v]", "data: [a]", False),
        ("data: [a]", "data: [a]\nstreaming: true", False),
        ("val_data: [v]\neval_tokens: 9\nvocab_size: 300", "val_data: [v]\neval_tokens: 9\nvocab_size: 400", False),
        ("data: [a]\nval_data: [v]", "data: [b]\nval_data: [v]", True),
        ("data: [a]\nlr: 1", "data: [a]\nlr: 2", True),
    ],
)
def test_released_runs_are_ranked_only_if_their_settings_give_one_text(sweep, capsys, first, second, same):
    for name, settings in (("fair", first), ("best", second)):
        Path(name, "config.yaml").write_text(settings)
    report("fair", "best", "--json")
    printed, said = capsys.readouterr()
    assert [run["rank"] for run in json.loads(printed)] == ([1, 2] if same else [None, None])
    assert ("different text (fair; best)" in said) != same


def test_json_has_an_entry_for_each_run(sweep, capsys):
    report(*sweep, shutil.copytree("fair", "tied"), "--json")
    best, *others = json.loads(capsys.readouterr().out)
    assert [(run["name"], run["rank"]) for run in others] == [("fair", 2), ("tied", 2), ("blown", None)]
    assert (best["rank"], best["step"], best["val_bpb"], best["tokens_per_s"]) == (1, 40, 1.5, 400)
    assert best["tasks"] == {"piqa": {"acc": 0.625, "acc_norm": 0.5, "examples": 8}}
    assert (best["differences"], best["settings"]["steps"]) == ({"lr": 0.01}, 40)


def test_a_setting_cannot_break_the_table_or_control_the_terminal(sweep, capsys):
    Path("fair/config.yaml").write_text(json.dumps({"steps": 40, "lr": "a\nb\x1b[2J\ud800"}))
    report(*sweep)
    assert capsys.readouterr().out.splitlines()[2].endswith(r"a\nb\x1b[2J\ud800")


@pytest.mark.parametrize("name", ["metrics.jsonl", "events.jsonl", "samples.jsonl"])
def test_a_live_run_cut_at_any_byte_is_read_without_complaint(folder, name):
    whole = (folder / name).read_bytes()
    for end in range(len(whole) - 60, len(whole)):
        (folder / name).write_bytes(whole[:end])
        run = Run(folder, "tiny")
        assert not run.problems
        assert list(run.curves["loss"].items()) == [(10, 6.0), (20, 4.0), (30, 3.5)]


@pytest.mark.parametrize("kept", ["metrics.jsonl", "events.jsonl", "samples.jsonl", "config.yaml"])
@pytest.mark.parametrize("empty", [False, True])
def test_one_file_is_enough(folder, kept, empty, capsys):
    for path in folder.iterdir():
        if path.name != kept:
            path.unlink()
        elif empty:
            path.write_text("")
    assert ("No step has been logged yet." in report(folder).texts) == (empty or kept != "metrics.jsonl")
    assert not capsys.readouterr().err


def test_files_saved_on_windows_give_the_same_page(folder):
    before = report(folder).rows
    for path in folder.iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert report(folder).rows == before
    assert not Run(folder, "").problems


@pytest.mark.parametrize(
    ("name", "text", "problem"),
    [
        (
            "metrics.jsonl",
            '{"step": 1, "lo\n{"step": 2, "loss": 1}\n',
            "left out 1 line with no JSON",
        ),
        ("events.jsonl", '\n[1]\n{"event": "stop"}\n', "2 lines with no JSON object and step, from line 2 on"),
        ("config.yaml", "lr: [", "damaged"),
        ("config.yaml", "lr: !!python/name:os.getcwd", "damaged"),
        ("timeline.json", '{"format": 1, "step": 3, "work', "damaged"),
        ("timeline.json", '{"format": 1, "step": 3, "workers": [[{"kind": "forward"}]]}', "damaged"),
        ("timeline.json", (FIXTURE / "timeline.json").read_text().replace('"weights"', json.dumps(MARKUP)), "damaged"),
        ("run.json", "[]", "damaged"),
        ("timeline.json", '{"format": 2}', "format 2 needs a newer Argonne"),
    ],
)
def test_what_is_left_out_is_said_twice(folder, capsys, name, text, problem):
    (folder / name).write_text(text)
    assert any(line.startswith(name) and problem in line for line in report(folder).texts)
    assert problem in capsys.readouterr().err


def test_of_steps_logged_twice_the_later_entries_stand(folder):
    append(folder / "metrics.jsonl", {"step": 40, "loss": None}, {"step": 30, "loss": 3.25})
    append(folder / "samples.jsonl", {"step": 30, "prompt": "The", "text": " end"})
    run = Run(folder, "tiny")
    assert list(run.curves["loss"].items()) == [(10, 6.0), (20, 4.0), (30, 3.25)]
    assert run.samples == {20: {"The": " the the"}, 30: {"The": " end"}}


def test_a_loss_that_is_not_finite_is_said_to_be_so(folder):
    append(folder / "metrics.jsonl", {"step": 40, "loss": None}, {"step": 50, "loss": float("nan")})
    page = report(folder)
    assert {"tiny: not finite at step 40", "tiny: not finite at step 50"} <= set(page.texts)
    assert page.rows[1][2:5] == ["50", "3K", "not finite"]


def test_long_lists_are_cut_and_say_so(folder):
    append(folder / "samples.jsonl", *({"step": step, "prompt": "", "text": "more"} for step in range(31, 1029)))
    append(folder / "events.jsonl", *({"step": step, "event": "skip"} for step in range(31, 1029)))
    page = report(folder)
    assert page.rows[-31] == ["1,028", "more"] and page.rows[-1][0] == "20"
    assert "marked. 31 of 1,000 steps; samples.jsonl has them all" in page.texts
    assert "The latest 200 of 1,000; events.jsonl has them all" in page.texts


def test_text_stays_text_wherever_it_appears(folder, tmp_path):
    plain = report(folder)
    append(folder / "samples.jsonl", {"step": 40, "prompt": MARKUP, "text": MARKUP + "\x1b\ud800"})
    append(folder / "events.jsonl", {"step": 20, "event": MARKUP, "detail": MARKUP})
    append(folder / "metrics.jsonl", {"step": 31, "sources": {MARKUP: {"val_loss": 1.0}}, "tasks": {MARKUP: {}}})
    (folder / "config.yaml").write_text(json.dumps({MARKUP: MARKUP}))
    timeline = (folder / "timeline.json").read_text()
    (folder / "timeline.json").write_text(timeline.replace('"stage": 1', f'"stage": {json.dumps(MARKUP)}'))
    page = report(folder.rename(tmp_path / '<img src="x">'))
    assert (page.tags, page.attributes) == (plain.tags, plain.attributes)
    assert ["40", MARKUP * 2 + "\\x1b\\ud800"] in page.rows
    assert ['<img src="x">', "20", MARKUP, MARKUP] in page.rows


CELLS = st.none() | st.floats() | st.integers() | st.booleans() | st.text(max_size=3) | st.lists(st.none(), max_size=1)
COLUMNS = ["loss", "val_loss", "val_bpb", "lr", "grad_norm", "tokens", "tokens_per_s", "peak_memory", "elapsed_s"]
COLUMNS += ["tflops", "gpus", "loss_max", "layers", "val_text", "val_bytes"]
ROWS = st.fixed_dictionaries(
    {"step": st.integers(0, 9) | CELLS}, optional=dict.fromkeys([*COLUMNS, "sources", "tasks"], CELLS)
)


@given(st.lists(ROWS, max_size=12))
def test_any_metrics_give_a_drawable_page(tmp_path_factory, rows):
    folder = tmp_path_factory.mktemp("run")
    append(folder / "metrics.jsonl", *rows)
    for path in re.findall(r' d="([^"]*)"', render_page(Sweep(read_runs([folder])))):
        assert re.fullmatch(r"[MLHVZmlhv\d .-]*", path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "at least one"),
        (["nowhere"], "nowhere does not exist"),
        (["."], r"not a run's folder.*give \./\*/"),
        (["tiny/metrics.jsonl"], "not a run's folder.*Did you mean tiny"),
        (["tiny", "--out", "tiny"], "an HTML file"),
        (["tiny", "--out", "tiny/metrics.jsonl"], "an HTML file"),
        (["tiny", "--out", "tiny/config.yaml/report.html"], "can't write"),
    ],
)
def test_mistakes_are_explained_and_change_nothing(folder, arguments, message):
    with pytest.raises(UserError, match=message):
        main(arguments)
    assert os.listdir() == ["tiny"]
    assert all(path.read_bytes() == (FIXTURE / path.name).read_bytes() for path in folder.iterdir())
