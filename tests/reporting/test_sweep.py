"""`argonne report` over many runs: seeds, costs, the grid's edge, and which runs may be compared."""

import json
from pathlib import Path

import pytest
import torch

from argonne.report import main
from argonne.reporting.plots import Plots, final_losses
from argonne.reporting.runs import Curve, read_runs
from argonne.reporting.sweep import Sweep
from tests.reporting.sweeps import write_grid, write_run
from tests.runs import train

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def reported(capsys, *folders):
    assert main([*map(str, folders), "--json"]) == 0
    return {run["name"]: run for run in json.loads(capsys.readouterr().out)}


def sweep_of(*folders):
    return Sweep(read_runs(list(map(Path, folders))))


def edges_of(*folders):
    return sweep_of(*folders).groups[0].edges


def test_seeds_are_ranked_by_their_mean_and_not_by_the_luckiest(capsys):
    folders = write_grid({0.01: 3.0, 0.02: 3.3})
    lucky = [write_run(f"wild{seed}", loss, lr=0.04, seed=seed, pp=seed + 1) for seed, loss in enumerate((2.0, 6.0))]
    runs = reported(capsys, *folders, *lucky)
    assert (runs["wild0"]["rank"], runs["wild0"]["group"]["rank"]) == (1, 3)
    best = runs["lr0.01-s2"]["group"]
    assert (best["rank"], best["runs"]) == (1, folders[:3])
    assert best["val_loss"] == pytest.approx({"mean": 3.0, "std": 0.1})
    main(folders)
    assert (
        "Rank  Seeds  Val. loss        Bits/byte        lr\n1     3      3.0000 ± 0.1000  1.5000 ± 0.0500  0.01\n"
        in capsys.readouterr().out
    )


def test_a_mean_leaves_out_a_seed_that_is_behind_but_not_one_that_diverged():
    done = write_run("done", 3.0, seed=0)
    assert sweep_of(done, write_run("behind", 3.0, steps=20, seed=1)).groups[0].scores("val_loss") == [3.0]
    assert sweep_of(done, write_run("blown", None, steps=20, seed=2)).groups[0].rank is None
    assert not sweep_of(done, write_run("again", 3.0, seed=0)).has_seeds


@pytest.mark.parametrize(
    ("losses", "edges"),
    [
        ({1: 3.0, 2: 3.1, 10: 3.2}, {"lr": "lowest"}),
        ({1: 3.2, 2: 3.1, 10: 3.0}, {"lr": "highest"}),
        ({1: 3.1, 2: 3.0, 10: 3.2}, {}),
        ({1: 3.1, 2: 3.0, 10: None}, {}),
        ({0: 3.0, 2: 3.1}, {}),
        ({"a": 3.0, "b": 3.1}, {}),
    ],
)
def test_the_best_value_is_said_to_be_at_the_edge_only_if_it_is(capsys, losses, edges):
    folders = [write_run(f"run-{lr}", loss, lr=lr) for lr, loss in losses.items()]
    assert edges_of(*folders) == edges
    main(folders)
    for text in (capsys.readouterr().out, Path("report.html").read_text(encoding="utf-8")):
        assert ("edge" in text) == bool(edges)


def test_a_run_with_no_validation_closes_the_grid_only_if_it_diverged():
    folders = [write_run("low", 3.1, lr=1), write_run("best", 3.0, lr=2), write_run("new", 3.0, steps=0, lr=4)]
    assert edges_of(*folders) == {"lr": "highest"}
    Path("new/events.jsonl").write_text('{"step": 3, "event": "rollback"}\n')
    assert edges_of(*folders) == {}


def test_a_grid_has_a_chart_for_each_swept_setting_and_none_for_what_follows_from_them():
    losses = {(64, 0.1): 3.5, (64, 0.2): 3.4, (64, 0.4): 3.3, (128, 0.1): 3.1, (128, 0.2): 3.0, (128, 0.4): 3.2}
    folders = [
        write_run(f"{width}-{decay}", loss, n_head=width // 32, n_embd=width, lr=1 / width, weight_decay=decay)
        for (width, decay), loss in losses.items()
    ]
    assert [finding.partition(", at the grid's edge")[0] for finding in sweep_of(*folders).findings()] == [
        "The best --n-embd is 128",
        "The best --weight-decay with n_embd 64 is 0.4",
    ]
    by_width, by_decay = final_losses(sweep_of(*folders))
    assert (by_width.frame.labels, by_decay.frame.labels) == (["64", "128"], ["0.1", "0.2", "0.4"])
    drawn = {line.series.label: line.series.curve for line in by_decay.lines}
    assert drawn == {"n_embd 128": {0: 1.55, 1: 1.5, 2: 1.6}, "n_embd 64": {0: 1.75, 1: 1.7, 2: 1.65}}


def test_a_plugin_s_argument_is_swept_as_a_number_beside_the_stock_model(capsys):
    folders = [write_run("stock", 3.4, plugin=None, plugin_args=[])]
    for cap, loss in {"5": 3.3, "30": 3.2, "1e2": 3.0}.items():
        folders.append(write_run(cap, loss, plugin="idea.py", plugin_args=["kind=tanh", f"cap={cap}"]))
    sweep = sweep_of(*folders)
    assert reported(capsys, *folders)["30"]["settings"]["plugin_args.cap"] == 30
    assert next(sweep.findings()).startswith("The best --plugin-args cap is 100.0, at the grid's edge")
    (chart,) = final_losses(sweep)
    assert chart.frame.labels == ["–", "5", "30", "100.0"]
    assert chart.lines[0].series.curve == {0: 1.7, 1: 1.65, 2: 1.6, 3: 1.5}


@pytest.mark.slow
def test_runs_from_before_and_after_an_edit_to_their_plugin_are_not_seeds_of_one_experiment(story):
    for seed, momentum in enumerate([0.9, 0.9, 0.5]):
        Path("idea.py").write_text(
            "import torch\n\ndef make_optimizer(named_parameters, lr):\n"
            f"    return torch.optim.SGD(named_parameters, lr, {momentum})\n"
        )
        train(story, f"run{seed}", plugin="idea.py", seed=seed, steps=1)
    groups = sweep_of("run0", "run1", "run2").groups
    assert sorted(sorted(run.name for run in group.runs) for group in groups) == [["run0", "run1"], ["run2"]]


def test_runs_are_ranked_only_within_one_hash_of_their_text(capsys):
    losses = {"a": (3.0, "one"), "b": (4.0, "one"), "c": (2.0, "two"), "d": (1.0, "two"), "leaky": (0.5, "three")}
    runs = reported(capsys, *(write_run(name, *result, val_data=["v.txt"]) for name, result in losses.items()))
    assert {name: run["rank"] for name, run in runs.items()} == {"a": 1, "b": 2, "d": 1, "c": 2, "leaky": None}
    assert "different text (a, b; d, c; leaky)" in Path("report.html").read_text(encoding="utf-8")


def test_one_hash_is_enough_whatever_the_settings(capsys):
    runs = reported(capsys, write_run("a", 3.0, data=["a"]), write_run("b", 2.0, data=["b"], streaming=True))
    assert [run["rank"] for run in runs.values()] == [1, 2]


def test_costs_follow_a_branch_to_a_longer_context_and_more_gpus(capsys):
    write_run("parent", 3.0, steps=20, more={"gpus": 2})
    write_run("branch", 3.0, more={"gpus": 8, "tflops": 6e-6})
    own = Path("branch/metrics.jsonl")
    own.write_text("".join(own.read_text().splitlines(keepends=True)[4:]))
    Path("branch/parent.jsonl").write_bytes(Path("parent/metrics.jsonl").read_bytes())
    branch = reported(capsys, "branch")["branch"]
    assert branch["flops"] == pytest.approx(2000 * 6000 + 2000 * 12000)
    assert branch["gpu_hours"] == pytest.approx((2 * 180 + 8 * 180) / 3600)
    assert (branch["parameters"], branch["non_embedding_parameters"]) == (1000, 600)


def test_a_released_run_s_gpus_are_its_plan_s(capsys):
    plan = {"device": "cuda", "pp": 2, "dp": 4, "tp": 2, "ep": 2}
    Path(write_run("old", 3.0), "run.json").write_text(json.dumps({"plan": plan}))
    assert reported(capsys, "old")["old"]["gpu_hours"] == pytest.approx(16 * 360 / 3600)


@pytest.mark.parametrize("name", ["0.1.0/adamw-dropout", "0.1.0/muon", "0.2.0/experts", "0.2.0/plugin"])
def test_a_released_run_s_parameters_are_its_checkpoint_s(capsys, name):
    folder = FIXTURES / f"released-{name}" / "run"
    stored = torch.load(next(folder.glob("*.pth")), weights_only=True)
    sizes = {key: weight.numel() for key, weight in stored["weights"].items()}
    tables = sum(size for key, size in sizes.items() if key.startswith(("embedding.", "head.output")))
    run = reported(capsys, folder)["run"]
    assert (run["parameters"], run["non_embedding_parameters"]) == (sum(sizes.values()), sum(sizes.values()) - tables)
    assert run["gpu_hours"] is None


def test_a_released_run_s_flops_are_six_for_each_weight_and_token_with_attention(capsys):
    run = reported(capsys, FIXTURES / "released-0.2.0" / "mix" / "run")["run"]
    matrices = 2 * (4 * 16 * 16 + 3 * 16 * 32) + 300 * 16
    assert run["flops"] == pytest.approx(1152 * (6 * matrices + 2 * 12 * 16 * 32 / 2))


def test_a_validation_between_two_entries_is_placed_between_their_totals():
    assert Curve({0: 5.0, 15: 4.0, 20: 3.0, 25: 2.0}).against(Curve({10: 100, 20: 300})) == {0: 5.0, 200: 4.0, 300: 3.0}


def test_the_loss_is_plotted_against_tokens_flops_and_time_and_each_layer_is_drawn():
    layers = {"layers": {"weight_norm": [1.0, 2.0, None], "output_rms": [4.0, 5.0, 6.0]}, "loss_max": 13.0}
    (run,) = read_runs([Path(write_run("run", 3.0, more=layers))])
    plots = Plots([run], {run: "red"})
    ends = {name: max(charts[0].lines[0].series.curve.items()) for name, charts in plots.losses().items()}
    assert ends == {"steps": (40, 3), "tokens": (4000, 3), "FLOPs": (pytest.approx(24e6), 3), "time": (6, 3)}
    weights, outputs = plots.layers(run)
    assert [line.series.curve[40] for line in outputs.lines] == [4.0, 5.0, 6.0]
    assert "block 2: not finite at step 10" in [mark.title for mark in weights.not_finite]
    assert {chart.title: chart.lines[0].series.curve.last for chart in plots.others()}["Highest loss"] == 13.0
