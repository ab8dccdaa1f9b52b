"""Runs side by side: each one's latest results, their ranking, and the settings in which they differ."""

import json
import math
from collections.abc import Iterable, Sequence
from statistics import median

from argonne.checkpoint.logs import as_json
from argonne.console import format_bytes, format_count, format_duration
from argonne.reporting.axes import Show, format_logged, format_number
from argonne.reporting.runs import Run, names_under

NOT_SET = "–"

_SUMMARY: dict[str, tuple[str, Show]] = {
    "tokens": ("Tokens", format_count),
    "loss": ("Loss", format_number),
    "val_loss": ("Val. loss", format_number),
    "val_bpb": ("Bits/byte", format_number),
    "tokens_per_s": ("Tokens/s", format_count),
    "peak_memory": ("Peak memory", format_bytes),
    "elapsed_s": ("Time", format_duration),
}
_HOLD_OUT_SETTINGS = ("val_data", "data", "mix", "text_column", "dedup", "skip_documents", "max_documents")


def summarize(runs: Sequence[Run], keys: Iterable[str] = _SUMMARY) -> dict[str, list[str]]:
    """The summary table's columns by heading, with a cell for each run."""
    columns = {
        "Run": [run.name for run in runs],
        "Status": [run.status for run in runs],
        "Step": [f"{run.step:,}" for run in runs],
    }
    for key in keys:
        heading, show = _SUMMARY[key]
        columns[heading] = [_cell(run, [key], show) for run in runs]
    for name in names_under("tasks", runs):
        accuracies = [f"tasks/{name}/acc", f"tasks/{name}/acc_norm"]
        columns[f"{name} acc / norm"] = [_cell(run, accuracies, "{:.3f}".format) for run in runs]
    if not all(run.causal for run in runs):
        columns["Causal"] = ["yes" if run.causal else "not causal" for run in runs]
    return columns


def compare_settings(runs: Sequence[Run]) -> tuple[dict[str, list[str]], dict[str, str]]:
    """The settings that differ, with a value for each run, and the shared ones. Runs without settings are ignored."""
    differing = {}
    shared = {}
    for key in dict.fromkeys(key for run in runs for key in run.settings):
        values = {_setting(run, key) for run in runs if run.settings}
        if len(values) == 1:
            shared[key] = values.pop()
        elif key != "out":  # shown already, as the run's name
            differing[key] = [_setting(run, key) for run in runs]
    return differing, shared


def ranked(runs: Sequence[Run]) -> dict[Run, int | None]:
    """Each run's rank by the latest validation, best first. Equal runs share a rank.

    One with no finite result has none, and nor has one whose model reads later tokens.
    """
    validated = [run for run in runs if math.isfinite(run.curves["val_loss"].last)]
    key = "val_bpb" if all(math.isfinite(run.curves["val_bpb"].last) for run in validated) else "val_loss"
    scores = {run: run.curves[key].last if run.causal else math.inf for run in runs}
    known = sorted(filter(math.isfinite, scores.values()))
    best_first = sorted(runs, key=scores.__getitem__)
    return {run: known.index(scores[run]) + 1 if scores[run] in known else None for run in best_first}


def validation_differences(runs: Sequence[Run]) -> list[str]:
    """The settings by which the runs' validation text differs. Their losses then can't be compared."""
    differing, shared = compare_settings(runs)
    names = ("val_data",) if shared.get("val_data", NOT_SET) != NOT_SET else _HOLD_OUT_SETTINGS
    return [name for name in (*names, "eval_tokens") if name in differing]


def ranking_table(runs: Sequence[Run]) -> str:
    """The ranking as plain text, with a row for each run and a column for each setting that differs."""
    ranks = ranked(runs)
    differing, _ = compare_settings(list(ranks))
    columns = {"Rank": [str(rank or NOT_SET) for rank in ranks.values()]}
    columns |= summarize(list(ranks), ["tokens", "val_loss", "val_bpb"]) | differing
    padded = []
    for heading, cells in columns.items():
        texts = [_on_one_line(text) for text in (heading, *cells)]
        width = max(map(len, texts))
        padded.append([text.ljust(width) for text in texts])
    return "\n".join("  ".join(row).rstrip() for row in zip(*padded, strict=True))


def ranking_json(runs: Sequence[Run]) -> str:
    differing, _ = compare_settings(runs)
    entries = []
    for run, rank in ranked(runs).items():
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
            "tasks": tasks,
            "differences": {key: run.settings.get(key) for key in differing},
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


def _setting(run: Run, key: str) -> str:
    value = run.settings.get(key)
    if value in (None, []):
        return NOT_SET
    if isinstance(value, list):
        return ", ".join(map(str, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def _on_one_line(text: str) -> str:
    """Escape line ends, control characters and lone surrogates, which would break the table or the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
