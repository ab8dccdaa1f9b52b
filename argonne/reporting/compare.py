"""A sweep as tables, for the page and the terminal, and as JSON."""

import json
from collections.abc import Iterable, Sequence
from functools import partial
from statistics import median

from argonne.checkpoint.logs import as_json
from argonne.console import format_bytes, format_count, format_duration
from argonne.reporting.axes import Show, format_logged, format_number
from argonne.reporting.runs import NOT_SET, Run, names_under
from argonne.reporting.sweep import Group, Sweep

Table = dict[str, list[str]]  # the columns, by heading

_SUMMARY: dict[str, tuple[str, Show]] = {
    "tokens": ("Tokens", format_count),
    "loss": ("Loss", format_number),
    "val_loss": ("Val. loss", format_number),
    "val_bpb": ("Bits/byte", format_number),
    "parameters": ("Parameters", format_count),
    "non_embedding_parameters": ("Non-embedding", format_count),
    "flops": ("FLOPs", partial(format_number, digits=3)),
    "gpu_hours": ("GPU-hours", partial(format_number, digits=3)),
    "tokens_per_s": ("Tokens/s", format_count),
    "peak_memory": ("Peak memory", format_bytes),
    "elapsed_s": ("Time", format_duration),
}
_ONLY_ON_THE_PAGE = ("loss", "tokens_per_s", "peak_memory", "elapsed_s")
_SCORES = ("val_loss", "val_bpb")


def summarize(runs: Sequence[Run], left_out: Iterable[str] = ()) -> Table:
    """A row for each run. A column that would be empty is left out."""
    columns = {
        "Run": [run.name for run in runs],
        "Status": [run.status for run in runs],
        "Step": [f"{run.step:,}" for run in runs],
    }
    for key, (heading, show) in _SUMMARY.items():
        if key not in left_out:
            columns[heading] = [_cell(run, [key], show) for run in runs]
    for name in names_under("tasks", runs):
        accuracies = [f"tasks/{name}/acc", f"tasks/{name}/acc_norm"]
        columns[f"{name} acc / norm"] = [_cell(run, accuracies, "{:.3f}".format) for run in runs]
        columns[f"{name} overlap"] = [_cell(run, [f"tasks/{name}/overlap"], "{:.1%}".format) for run in runs]
    if not all(run.causal for run in runs):
        columns["Causal"] = ["yes" if run.causal else "not causal" for run in runs]
    return {heading: cells for heading, cells in columns.items() if set(cells) != {NOT_SET}}


def group_table(sweep: Sweep) -> Table:
    """A row for each group of seeds, with the mean and the standard deviation of its scores."""
    groups = sweep.groups
    columns = {"Rank": [str(group.rank or NOT_SET) for group in groups]}
    if len(sweep.texts) > 1:
        columns["Val. text"] = [group.text[:8] for group in groups]
    if sweep.has_seeds:
        columns["Seeds"] = list(map(_seeds, groups))
    for key in _SCORES:
        columns[_SUMMARY[key][0]] = [_spread(group, key) for group in groups]
    return columns | {name: [group.setting(name) for group in groups] for name in sweep.varied}


def ranking_text(sweep: Sweep) -> str:
    """The runs with the settings that differ, then the groups of seeds, and what follows from them."""
    runs = sweep.runs
    columns = {"Rank": [str(rank or NOT_SET) for rank in sweep.ranks.values()]} | summarize(runs, _ONLY_ON_THE_PAGE)
    if len(sweep.texts) > 1:
        columns["Val. text"] = [run.text[:8] if run.curves["val_loss"] else NOT_SET for run in runs]
    paragraphs = [_aligned(columns | {name: [run.setting(name) for run in runs] for name in sweep.differing})]
    if sweep.has_seeds:
        paragraphs.append(_aligned(group_table(sweep)))
    return "\n\n".join([*paragraphs, *map(_on_one_line, sweep.findings())])


def ranking_json(sweep: Sweep) -> str:
    groups = {run: group for group in sweep.groups for run in group.runs}
    entries = []
    for run, rank in sweep.ranks.items():
        group = groups[run]
        tasks = {
            name: {key: _result(run, f"tasks/{name}/{key}") for key in ("acc", "acc_norm", "examples")}
            for name in names_under("tasks", [run])
        }
        entry = {
            "rank": rank,
            "name": run.name,
            "folder": run.folder,
            "status": run.status,
            "step": run.step,
            **{key: _result(run, key) for key in _SUMMARY},
            "val_text": run.text if run.curves["val_loss"] else None,
            "tasks": tasks,
            "group": {
                "rank": group.rank,
                "runs": [other.name for other in group.runs],
                **{key: {"mean": group.mean(key), "std": group.std(key)} for key in _SCORES},
                "edges": group.edges,
            },
            "differences": {name: run.settings.get(name) for name in sweep.differing},
            "settings": run.settings,
        }
        if not run.causal:
            entry["causal"] = False
        entries.append(entry)
    return json.dumps(as_json(entries))


def _result(run: Run, key: str) -> float:
    """The median speed, the highest memory, and the latest of the rest."""
    values = run.curves[key].finite().values()
    if values and key == "tokens_per_s":
        return median(values)
    if values and key == "peak_memory":
        return max(values)
    return run.curves[key].last


def _cell(run: Run, keys: list[str], show: Show) -> str:
    return " / ".join(format_logged(_result(run, key), show) for key in keys if run.curves[key]) or NOT_SET


def _seeds(group: Group) -> str:
    """How many of the group's runs its mean is over."""
    counted = len(group.scores("val_loss"))
    return str(counted) if counted == len(group.runs) else f"{counted} of {len(group.runs)}"


def _spread(group: Group, key: str) -> str:
    if not group.scores(key):
        return NOT_SET
    mean = format_logged(group.mean(key), "{:.4f}".format)
    std = group.std(key)
    return mean if std is None else f"{mean} ± {std:.4f}"


def _aligned(columns: Table) -> str:
    padded = []
    for heading, cells in columns.items():
        texts = [_on_one_line(text) for text in (heading, *cells)]
        width = max(map(len, texts))
        padded.append([text.ljust(width) for text in texts])
    return "\n".join("  ".join(row).rstrip() for row in zip(*padded, strict=True))


def _on_one_line(text: str) -> str:
    """Escape line ends, control characters and lone surrogates, which would break the table or the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
