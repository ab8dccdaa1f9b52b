"""Runs side by side: each one's latest results, their ranking, and the settings in which they differ."""

import json
import math
from collections.abc import Callable, Sequence
from statistics import median
from typing import Any

from argonne.console import format_bytes, format_count, format_duration
from argonne.reporting.charts import format_number
from argonne.reporting.runs import Run

NOT_SET = "–"

_SUMMARY: dict[str, tuple[str, Callable[[float], str]]] = {
    "Tokens": ("tokens", format_count),
    "Loss": ("loss", format_number),
    "Val. loss": ("val_loss", format_number),
    "Bits/byte": ("val_bpb", format_number),
    "Tokens/s": ("tokens_per_s", format_count),
    "Peak memory": ("peak_memory", format_bytes),
    "Time": ("elapsed_s", format_duration),
}
_PRINTED = ("Tokens", "Val. loss", "Bits/byte")
_HOLD_OUT_SETTINGS = ("val_data", "data", "mix", "text_column", "dedup", "skip_documents", "max_documents")


def summarize(runs: Sequence[Run]) -> dict[str, list[str]]:
    """The summary table's columns by heading, with a cell for each run. A task's cell holds acc / acc_norm."""
    columns = {
        heading: [_cell(_result(run, key), bool(run.curves[key].points), show) for run in runs]
        for heading, (key, show) in _SUMMARY.items()
    }
    for name in task_names(runs):
        columns[f"{name} acc / norm"] = [
            " / ".join(_cell(run.tasks[name][key].last, True, "{:.3f}".format) for key in ("acc", "acc_norm"))
            if name in run.tasks
            else NOT_SET
            for run in runs
        ]
    if not all(run.causal for run in runs):
        columns["Causal"] = ["yes" if run.causal else "not causal" for run in runs]
    return columns


def task_names(runs: Sequence[Run]) -> list[str]:
    return list(dict.fromkeys(name for run in runs for name in run.tasks))


def compare_settings(runs: Sequence[Run]) -> tuple[dict[str, list[str]], dict[str, str]]:
    """The settings that differ, with a value for each run, and the shared ones. Runs without settings are ignored."""
    differing, shared = {}, {}
    for key in dict.fromkeys(key for run in runs for key in run.settings):
        values = {_setting(run.settings.get(key)) for run in runs if run.settings}
        if len(values) == 1:
            shared[key] = values.pop()
        elif key != "out":  # shown already, as the run's name
            differing[key] = [_setting(run.settings.get(key)) for run in runs]
    return differing, shared


def ranked(runs: Sequence[Run]) -> list[tuple[int | None, Run]]:
    """Best first, by the latest validation. Equal runs share a rank.

    One with no finite result has none, and nor has one whose model reads later tokens.
    """
    validated = [run for run in runs if run.curves["val_loss"].last is not None]
    key = "val_bpb" if all(run.curves["val_bpb"].last is not None for run in validated) else "val_loss"
    values = [run.curves[key].last if run.causal else None for run in runs]
    known = sorted(value for value in values if value is not None)
    ranks = [None if value is None else known.index(value) + 1 for value in values]
    return sorted(zip(ranks, runs, strict=True), key=lambda pair: pair[0] or math.inf)


def validation_differences(runs: Sequence[Run]) -> list[str]:
    """The settings by which the runs' validation text differs. Their losses then can't be compared."""
    differing, shared = compare_settings(runs)
    names = ("val_data",) if shared.get("val_data", NOT_SET) != NOT_SET else _HOLD_OUT_SETTINGS
    return [name for name in (*names, "eval_tokens") if name in differing]


def ranking_table(runs: Sequence[Run]) -> str:
    """The ranking as plain text, with a row for each run and a column for each setting that differs."""
    ranks, runs = zip(*ranked(runs), strict=True)
    columns = [
        ["Rank", *(str(rank or NOT_SET) for rank in ranks)],
        ["Run", *(run.name for run in runs)],
        ["Status", *(run.status for run in runs)],
        ["Step", *(f"{run.step:,}" for run in runs)],
        *([head, *cells] for head, cells in summarize(runs).items() if head in _PRINTED or head not in _SUMMARY),
        *([key, *values] for key, values in compare_settings(runs)[0].items()),
    ]
    columns = [[_on_one_line(cell) for cell in column] for column in columns]
    padded = ([cell.ljust(max(map(len, column))) for cell in column] for column in columns)
    return "\n".join("  ".join(row).rstrip() for row in zip(*padded, strict=True))


def ranking_json(runs: Sequence[Run]) -> str:
    differing, _ = compare_settings(runs)
    entries = [
        {"rank": rank, "name": run.name, "folder": str(run.folder), "status": run.status, "step": run.step}
        | {key: _whole(_result(run, key)) for key, _ in _SUMMARY.values()}
        | {"tasks": {name: {key: _whole(it.last) for key, it in task.items()} for name, task in run.tasks.items()}}
        | ({} if run.causal else {"causal": False})
        | {"differences": {key: run.settings.get(key) for key in differing}, "settings": run.settings}
        for rank, run in ranked(runs)
    ]
    return json.dumps(entries, default=str)  # YAML has dates


def _result(run: Run, key: str) -> float | None:
    """The median speed, the highest memory, and the latest of the rest."""
    curve = run.curves[key]
    if key in ("tokens_per_s", "peak_memory") and (values := curve.values()):
        return median(values) if key == "tokens_per_s" else max(values)
    return curve.last


def _cell(value: float | None, logged: bool, show: Callable[[float], str]) -> str:
    return show(value) if value is not None else "not finite" if logged else NOT_SET


def _whole(value: float | None) -> float | None:
    """Curves hold floats, but a count should read as one."""
    return int(value) if value is not None and value.is_integer() else value


def _setting(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(str, value)) or NOT_SET
    return NOT_SET if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _on_one_line(text: str) -> str:
    """Escape line ends, control characters and lone surrogates, which would break the table or the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
