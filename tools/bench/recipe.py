"""The tokens and the time that today's recipes need to reach the final loss of release 0.2.0's, with each lr tuned."""

import json
import statistics
import sysconfig
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from argonne.model.config import ArgonneConfig
from argonne.training.recipe import lr_for
from tools.bench.measure import count_rounds
from tools.bench.race import CONTEXT, Entry, losses, seconds_a_token, tokens_to_reach
from tools.bench.table import section, table

CHARACTERS = 18_000_000
_FROM_A_FILE = 8_000  # so that a few generated files don't make up the text


@dataclass(frozen=True)
class Size:
    flags: Mapping[str, int]
    tokens: int  # of the baseline's run
    tuning_tokens: int
    seeds: int = 3


@dataclass(frozen=True)
class Side:
    flags: Mapping[str, Any]
    share: float = 1.0  # of the baseline's tokens, near where it should reach that loss


SMALL = {"n_layer": 2, "n_embd": 64, "mlp_width": 128}
SIZES = {  # the first two have 13 and 10 tokens for each of the baseline's parameters
    "small": Size(SMALL, 2_000_000, 1_000_000),
    "toy": Size({"n_embd": 128}, 6_300_000, 1_000_000),
    "vocabulary": Size(SMALL | {"vocab_size": 32768}, 1_000_000, 0, seeds=1),
}
QUICK = {"small": Size({"n_layer": 1, "n_embd": 32, "vocab_size": 300}, 40_000, 10_000, seeds=1)}
BASELINE = "0.2.0"
SIDES = {
    BASELINE: Side({"tie_embeddings": True}),
    "stock": Side({}, 0.75),
    "fast": Side({"arch": "fast"}, 0.4),
}
WITH_ADAMW = {f"{name}, AdamW": Side({**SIDES[name].flags, "optimizer": "adamw"}) for name in ("stock", "fast")}
MULTIPLES = (0.5, 1.0, 2.0)


def write_corpus(path: Path, characters: int) -> Path:
    """The beginnings of Python files in site-packages, in the order of their names' checksums."""
    root = Path(sysconfig.get_path("purelib"))
    with path.open("w") as corpus:
        for file in sorted(root.rglob("*.py"), key=lambda file: zlib.crc32(bytes(file.relative_to(root)))):
            text = file.read_text("utf-8", errors="ignore")[:_FROM_A_FILE]
            print(json.dumps({"text": text}), file=corpus)
            if (characters := characters - len(text)) <= 0:
                break
    return path


def entry_of(corpus: Path, size: Size, side: Side, tokens: float, multiple: float) -> Entry:
    """A run at a multiple of the rules' lr."""
    entry = Entry(corpus, {**size.flags, **side.flags}, round(tokens), lr=0)
    step_tokens = entry.batch_size * CONTEXT
    optimizer = side.flags.get("optimizer", "muon")
    config = ArgonneConfig(n_head=2, n_embd=size.flags["n_embd"], embedding_norm="tie_embeddings" not in side.flags)
    ruled = lr_for(optimizer, config, step_tokens, entry.tokens // step_tokens)
    return replace(entry, lr=multiple * ruled)


def tune(name: str, size: Size, corpus: Path, work: Path) -> tuple[list[tuple[str, ...]], dict[str, float]]:
    """Returns the table's rows, and each side's best multiple of the rules' lr."""
    sides = SIDES | WITH_ADAMW
    entries = [entry_of(corpus, size, side, size.tuning_tokens, each) for side in sides.values() for each in MULTIPLES]
    found = losses(entries, work)
    rows, best = [], {}
    for index, side in enumerate(sides):
        half, ruled, twice = own = found[3 * index : 3 * index + 3]
        best[side] = MULTIPLES[own.index(min(own))]
        figures = (f"{loss:.3f}" for loss in (half, ruled, twice, ruled - min(own)))
        rows.append((f"{name}, {side}", f"{entries[3 * index + 1].lr:g}", *figures))
    return rows, best


def race(size: Size, corpus: Path, multiples: Mapping[str, float], work: Path) -> dict[str, tuple[list[float], float]]:
    """Each side's loss for each seed, and the share of the baseline's tokens at which its mean would equal that's."""
    entries: dict[tuple[str, int], Entry] = {}
    for name, side in SIDES.items():
        entry = entry_of(corpus, size, side, side.share * size.tokens, multiples.get(name, 1.0))
        entries |= {(name, seed): replace(entry, seed=seed) for seed in range(size.seeds)}
        if name != BASELINE:  # a run of half the length gives the slope
            entries[name, -1] = replace(entry, tokens=entry.tokens // 2)
    found = dict(zip(entries, losses(entries.values(), work), strict=True))
    by_seed = {name: [found[name, seed] for seed in range(size.seeds)] for name in SIDES}
    goal = statistics.mean(by_seed[BASELINE])
    results = {BASELINE: (by_seed[BASELINE], 1.0)}
    for name in list(SIDES)[1:]:
        gain = found[name, -1] - found[name, 0]
        results[name] = by_seed[name], tokens_to_reach(goal, SIDES[name].share, statistics.mean(by_seed[name]), gain)
    return results


def run(corpora: Sequence[Path], sizes: Sequence[str], work: Path, quick: bool) -> str:
    """The lr is tuned on the first corpus alone."""
    corpora = corpora or [write_corpus(work / "site-packages.jsonl", 50_000 if quick else CHARACTERS)]
    chosen = QUICK if quick else {name: SIZES[name] for name in sizes or SIZES}
    lr_rows, race_rows = [], []
    for name, size in chosen.items():
        rows, multiples = tune(name, size, corpora[0], work) if size.tuning_tokens else ([], {})
        lr_rows += rows
        races = {corpus: race(size, corpus, multiples, work) for corpus in corpora}
        timed = {key: entry_of(corpora[0], size, side, side.share * size.tokens, 1.0) for key, side in SIDES.items()}
        seconds = seconds_a_token(timed, work, count_rounds(quick))
        for corpus, results in races.items():
            for side, (by_seed, share) in results.items():
                loss = f"{statistics.mean(by_seed):.3f} ± {(max(by_seed) - min(by_seed)) / 2:.3f}"
                time = share * seconds[side] / seconds[BASELINE]
                trained = f"{timed[side].tokens:,}"
                race_rows.append((f"{name}, {corpus.stem}, {side}", trained, loss, f"{share:.2f}x", f"{time:.2f}x"))
    return section(
        "The recipe",
        f"Final validation losses, as the seeds' mean ± half their range, and what it takes to reach {BASELINE}'s.",
        table(("", "Tokens", "Loss", "Tokens to reach it", "Time to reach it"), race_rows),
        f"The loss at half, once and twice the rules' lr, on {corpora[0].stem}.",
        table(("", "The rule's lr", "At half", "At it", "At twice", "Above the best"), lr_rows),
    )
